"""Plans the step of a Hugging Face model that the flags of `shardwise plan` describe."""

import argparse
import dataclasses
import functools
from typing import Any

import torch

import shardwise as sw
from shardwise._cli.plan_meshes import mesh_for_a_model, shapes_for
from shardwise._cli.plan_model import LAYOUTS, MAX_TOKENS, SEQUENCE
from shardwise._cli.plan_report import Answer
from shardwise._cli.plan_search import search
from shardwise.torch._integrations import pretrained
from shardwise.torch._models import model_plan
from shardwise.torch._models.estimates import Estimator, Setting
from shardwise.torch._models.mesh_choice import sizes_of
from shardwise.torch._models.recipe import Recipe

MANY_LAYERS = 12  # beyond which the compiler takes long to try counts of microbatches
ROWS_PER_STAGE = 4  # by default; a pipeline is then idle for less than a fifth of the time


class StepPlanner:
    def __init__(self, config: Any, flags: argparse.Namespace) -> None:
        self._config, self._flags = config, flags
        mesh = mesh_for_a_model(flags.mesh or {"data": flags.devices}, flags)
        self._recipe = _recipe(config, mesh, flags)
        self._rows = flags.batch or flags.devices or _usual_rows(self._recipe)
        self._length = _sequence(flags, pretrained.longest_sequence(config), self._rows)

    def answers(self) -> list[Answer]:
        """One for each mesh that is left to choose from."""
        flags = self._flags
        if flags.devices and flags.layout == "axes":
            return [search(flags.devices, self._estimator, self._for_setting)]
        return [self._for_mesh(mesh_for_a_model(shape, flags)) for shape in shapes_for(flags)]

    @functools.cached_property
    def _estimator(self) -> Estimator:
        return Estimator(self._config, self._recipe, self._rows, self._length)

    def _for_setting(self, setting: Setting) -> Answer:
        mesh = mesh_for_a_model(setting.sizes.axes(), self._flags)
        return self._planned(_with_setting(self._recipe, mesh, setting))

    def _for_mesh(self, mesh: sw.Mesh) -> Answer:
        """Only the compiler's own choice may find that a step does not fit."""
        recipe = dataclasses.replace(self._recipe, mesh=mesh)
        if (setting := self._likely_setting(recipe)) is not None:
            answer = self._planned(_with_setting(recipe, mesh, setting))
            if answer.fits:
                return answer
        return self._planned(recipe)

    def _likely_setting(self, recipe: Recipe) -> Setting | None:
        """The count of microbatches for a deep model, unless the compiler is to choose it."""
        sizes = sizes_of(recipe)
        if recipe.microbatches != "auto" or sizes is None or self._rows <= sizes.parts_of_batch:
            return None
        if self._estimator.prober.layers <= MANY_LAYERS:
            return None
        best = next(self._estimator.ranked(self._estimator.settings(sizes)), None)
        return None if best is None or best.excess else best.setting

    def _planned(self, recipe: Recipe) -> Answer:
        flags, model = self._flags, pretrained.build(self._config, recipe.dtype)
        name, weights = type(model).__name__, model.num_parameters()
        batch = pretrained.example_batch(model, self._rows, self._length, recipe.trains)
        found = model_plan.plan(model, batch, recipe)

        how = [
            LAYOUTS[flags.layout] if isinstance(flags.layout, str) else "laid out by patterns",
            *found.recipe.in_words(),
            *["not quantized"] * hasattr(self._config, "quantization_config"),
        ]
        description = (
            f"{'An AdamW step' if recipe.trains else 'A forward pass'} of {name} "
            f"({weights:,} weights) on {flags.hardware.name}: a batch of "
            f"{tuple(batch[model.main_input_name].shape)}, {', '.join(how)}."
        )
        has_tokens = "input_ids" in batch or "decoder_input_ids" in batch
        return Answer(
            found.plan,
            name,
            description,
            recipe.mesh.size,
            flags.hardware,
            flags.memory,
            _way_out(flags),
            tokens=self._rows * self._length if has_tokens else None,
            model_flops=found.model_flops,
            memory_parts=found.memory_parts(),
            instructions=found.recipe.as_python(name, batch),
        )


def _with_setting(recipe: Recipe, mesh: sw.Mesh, setting: Setting) -> Recipe:
    return dataclasses.replace(
        recipe, mesh=mesh, microbatches=setting.microbatches, schedule=setting.schedule
    )


def _usual_rows(recipe: Recipe) -> int:
    stages = recipe.mesh.shape.get("stage", 1)
    return model_plan.parts_of_batch(recipe) * (ROWS_PER_STAGE * stages if stages > 1 else 1)


def _recipe(config: Any, mesh: sw.Mesh, flags: argparse.Namespace) -> Recipe:
    trains = not flags.inference
    is_mixed = trains and not flags.dtype and not flags.autocast
    if flags.dtype or flags.autocast:
        dtype = getattr(torch, flags.dtype or "float32")
    elif trains:
        dtype = torch.bfloat16 if flags.lora else torch.float32  # frozen weights need no more
    else:
        dtype = pretrained.stored_dtype(config)
    return Recipe(
        mesh,
        flags.layout,
        flags.memory,
        dtype,
        compute_dtype=torch.bfloat16 if is_mixed else None,
        autocast=torch.bfloat16 if flags.autocast else None,
        microbatches=flags.microbatches,
        schedule=flags.schedule,
        recompute=flags.recompute,
        lora=flags.lora,
        trains=trains,
    )


def _sequence(flags: argparse.Namespace, longest: int | None, rows: int) -> int:
    length: int = flags.sequence or min(SEQUENCE, longest or SEQUENCE)
    if longest is not None and length > longest:
        raise sw.ShapeError(f"the model has {longest} positions. Lower --sequence to that.")
    if rows * length > MAX_TOKENS:
        raise sw.ShapeError(
            f"a batch of {rows} x {length} has more than {MAX_TOKENS} tokens. Lower --batch or "
            "--sequence."
        )
    return length


def _way_out(flags: argparse.Namespace) -> str:
    trains = not flags.inference
    options = [
        *["--recompute auto"] * (trains and flags.recompute == "none"),
        *["--microbatches auto"] * (flags.microbatches != "auto"),
        *["no --schedule"] * bool(flags.schedule),
        *["--layout fsdp"] * (flags.layout == "data"),
        *["--devices in place of --mesh"] * bool(flags.mesh),
        *["--lora"] * (trains and not flags.lora),
        "a shorter --sequence",
    ]
    return f"Try {', '.join(options)}, or more devices."
