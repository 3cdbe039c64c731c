"""Plans a recipe's step for a transformers model that has no weights."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

import shardwise as sw
from shardwise import _core
from shardwise._jit import Jitted, plan_or_leanest
from shardwise.torch._models import arguments as _arguments
from shardwise.torch._models import auto as _auto
from shardwise.torch._models import layouts as _layouts
from shardwise.torch._models import precision as _precision
from shardwise.torch._models.recipe import Recipe
from shardwise.torch._models.staging import Step, on_device


class ModelPlan(NamedTuple):
    plan: sw.Plan  # the leanest that was found, if none meets the limit
    recipe: Recipe  # that runs this plan, with nothing left to choose
    model_flops: float
    trained_shapes: set[tuple[int, ...]]  # each is sorted, since a gradient may be transposed
    tokens: int  # in one microbatch

    def memory_parts(self) -> dict[str, int]:
        """What the fullest device holds at the peak, by use. The parts add up to the peak.

        Weights include their gathered and cast copies. Any other temporary with the shape of a
        trained weight counts as a gradient, unless it has a row for each token. All the rest counts
        as activations.
        """
        parts = {"weights": 0, "optimizer": 0, "gradients": 0}
        for tensor in json.loads(self.plan.to_json())["memory"]["at_peak"]:
            origin = tensor["name"].split(" of ", 1)[-1]
            if origin.startswith(("parameters[", "buffers[")) and not origin.endswith("[...]"):
                parts["weights"] += tensor["bytes"]
            elif origin.startswith("optimizer["):
                parts["optimizer"] += tensor["bytes"]
            elif (
                tensor["role"] == "temporary"
                and tuple(sorted(tensor["shape"])) in self.trained_shapes
                and (tensor["shape"][:1] != [self.tokens] or tensor["name"] == "loop")
            ):
                parts["gradients"] += tensor["bytes"]
        parts["activations"] = self.plan.peak_bytes - sum(parts.values())
        return (
            parts if self.recipe.trains else {use: parts[use] for use in ("weights", "activations")}
        )


def plan(model: Any, batch: Mapping[str, Any], recipe: Recipe) -> ModelPlan:
    """The recipe's layout may also be one that only the command has: "fsdp" over all axes, "data",
    or patterns that leave the batch to the first axis."""
    model = recipe.adapt(model)
    recipe = dataclasses.replace(recipe, layout=_layout_for_shard_module(model, batch, recipe))
    recipe.shard(model)
    step = recipe.step(model, sw.tree_map(on_device, dict(batch)))
    found = _plan_of(step, recipe)
    # A plan that does not fit is the one that the compiler makes for its own peak.
    limit = recipe.memory_limit and max(recipe.memory_limit, found.peak_bytes)
    recipe = dataclasses.replace(
        recipe, memory_limit=limit, microbatches=found.microbatches, schedule=found.schedule
    )
    trained = {tuple(sorted(p.shape)) for p in model.parameters() if p.requires_grad}
    main = next(value for value in batch.values() if isinstance(value, torch.Tensor))
    tokens = main.shape[:2].numel() // found.microbatches
    return ModelPlan(found, recipe, step.model_flops, trained if recipe.trains else set(), tokens)


def parts_of_batch(recipe: Recipe) -> int:
    """The number of parts into which the recipe's layout splits the rows of a batch."""
    return len(sw.Sharding(recipe.mesh, _leading_spec(recipe)[:1], (1,)).sizes(0))


def _leading_spec(recipe: Recipe) -> list[Any]:
    """How the first dimensions of the batch are split. Of patterns, the first for it decides."""
    axes = tuple(_core.axes_within_stage(recipe.mesh))
    if isinstance(recipe.layout, Mapping):
        specs = (spec for pattern, spec in recipe.layout.items() if _arguments.name_in(pattern))
        return next((spec or [None] for spec in specs if isinstance(spec, list)), [*axes, None][:1])
    if recipe.layout == "axes":
        axes = tuple(_core.AxisUses(recipe.mesh).batch)
    return [(axes[:-1] if recipe.layout == "tensor" else axes) or None]


def _layout_for_shard_module(
    model: Any, batch: Mapping[str, Any], recipe: Recipe
) -> str | Mapping[str, Any]:
    layout, mesh = recipe.layout, recipe.mesh
    within_stage = tuple(_core.axes_within_stage(mesh))
    if layout in ("axes", "tensor") or (layout == "fsdp" and len(within_stage) <= 1):
        return layout
    if layout == "auto":
        return _searched(model, batch, recipe)
    leading = _leading_spec(recipe)
    tensors = {name: value for name, value in batch.items() if isinstance(value, torch.Tensor)}
    specs = {name: [*leading, *[None] * x.ndim][: x.ndim] for name, x in tensors.items()}
    if isinstance(layout, Mapping):
        return _arguments.as_patterns(specs) | dict(layout)
    axes = within_stage if layout == "fsdp" else ()
    shardings: list[Any] = _core.fully_sharded(_layouts.describe(model), mesh, axes)
    by_name = dict(zip(dict(model.named_parameters()), shardings, strict=True))
    return _arguments.as_patterns(specs) | _core.patterns_of(_layouts.describe(model, by_name))


def _searched(model: Any, batch: Mapping[str, Any], recipe: Recipe) -> dict[str, Any]:
    """The fastest layout that fits as the step is written, or else the leanest, as patterns."""
    if recipe.compute_dtype is not None:
        _precision.compute_in(model, recipe.compute_dtype)
    try:
        choice = _auto.search(
            model, recipe.mesh, batch, recipe.memory_limit, recipe.trains, recipe.autocast
        )
        members, arguments = choice.members, choice.arguments
    except sw.MemoryLimitError as error:
        if error.plan is None:
            raise
        members, arguments = error.plan.input_shardings[0], error.plan.output_shardings[1]
    specs = {name: sharding.spec for name, sharding in arguments.items()}
    return _arguments.as_patterns(specs) | _core.patterns_of(_layouts.describe(model, members))


def _plan_of(step: Step, recipe: Recipe) -> sw.Plan:
    may_recompute = recipe.recompute != "none"
    jitted = Jitted(
        step.function, step.donated, recipe.memory_limit, None, may_recompute=may_recompute
    )
    return plan_or_leanest(jitted, *step.arguments())
