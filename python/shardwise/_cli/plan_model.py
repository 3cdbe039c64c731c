"""The part of `shardwise plan` that is about a Hugging Face model.

PyTorch and transformers take seconds to import, so that waits until the flags have been checked.
"""

import argparse
import contextlib
import gc
import importlib.util
import sys
import warnings
from collections.abc import Iterator
from typing import Any

import shardwise as sw
from shardwise import _core
from shardwise._cli.plan_meshes import meshes_for
from shardwise._cli.plan_report import Answer
from shardwise._command_line import InputError, integer, json_object

LAYOUTS = {
    "axes": "laid out by the names of the axes",
    "auto": "laid out by the search",
    "fsdp": "fully sharded",
    "data": "data-parallel",
    "tensor": "tensor-parallel",
}
AXES = "replica", "data", "model"
RESERVED_AXES = "stage", "expert", "context"
SEQUENCE = 2048
MAX_TOKENS = 1 << 28  # in a batch, whose tokens and mask are real arrays
MAX_RANK = 1 << 16


def add_arguments(group: Any) -> None:
    add = group.add_argument
    add(
        "--layout",
        type=layout,
        help="axes (the default, if all axes are named replica, data or model): by those names; "
        "fsdp (the default otherwise) or data: over all axes; tensor: over the last axis, and "
        "fully sharded over the others; auto: by search; or a JSON file of patterns, with the "
        "batch over the first axis unless they say otherwise",
    )
    add(
        "--batch",
        type=integer(1, MAX_TOKENS),
        help="rows; default: one per part of the batch, or per device",
    )
    add("--sequence", type=integer(1, MAX_TOKENS), help=f"default: {SEQUENCE}, or the model's most")
    add(
        "--dtype",
        choices=["float32", "bfloat16", "float16"],
        help="of weights, work, gradients and optimizer state; default: work in bfloat16 and the "
        "rest in float32, or for inference the configuration's",
    )
    add("--autocast", action="store_true", help="keep float32 weights, and use torch.autocast")
    add(
        "--lora",
        type=integer(1, MAX_RANK),
        metavar="RANK",
        help="freeze the model, and train PEFT's adapters on its linear layers",
    )
    add("--inference", action="store_true", help="one forward pass, and not an AdamW step")


def layout(text: str) -> str | dict[str, Any]:
    if text in LAYOUTS:
        return text
    try:
        return json_object(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(
            f"{text!r} is neither one of {', '.join(LAYOUTS)}, nor a JSON file of patterns such as "
            f'{{"*.up.weight": ["model", null]}}: {error}'
        ) from None


def checked_layout(flags: argparse.Namespace) -> str | dict[str, Any]:
    """The layout that the flags ask for. Raises if they ask for what cannot be planned."""
    if flags.lora and importlib.util.find_spec("peft") is None:
        raise InputError("--lora needs PEFT. Run: pip install peft")
    axes = flags.mesh or {}
    by_names = all(axis in AXES + RESERVED_AXES for axis in axes)
    chosen: str | dict[str, Any] = flags.layout
    if chosen is None:
        chosen = "axes" if by_names else "fsdp"
    if chosen != "axes":
        return chosen
    if reserved := [axis for axis in axes if axis in RESERVED_AXES]:
        raise InputError(
            f"a model cannot be split over a {reserved[0]!r} axis yet. Use {', '.join(AXES)}, or "
            "give --layout fsdp."
        )
    _core.AxisUses(sw.Mesh(axes, backend=flags.hardware.backend))
    return chosen


@contextlib.contextmanager
def _without_collections() -> Iterator[None]:
    """Importing PyTorch and tracing make millions of objects that all stay alive, so Python's
    collector would only go through them again and again."""
    if not gc.isenabled() or "torch" in sys.modules:  # then this is a part of another program
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


@_without_collections()
def answers(flags: argparse.Namespace) -> list[Answer]:
    try:
        import transformers

        from shardwise.torch._integrations import pretrained
    except ImportError as error:
        raise sw.StateError(f"{error}. Run: pip install 'shardwise[torch]'") from None

    transformers.logging.set_verbosity_error()
    config = pretrained.read_config(flags.model)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)
            if flags.devices and flags.layout == "axes":
                return _answers_by_axes(config, flags)
            return [_answer(config, mesh, flags) for mesh in meshes_for(flags)]
    except sw.Error:
        raise
    except Exception as error:  # the model's own code refuses its settings in many ways
        raise sw.FormatError(
            f"{flags.model!r} failed with these settings: {type(error).__name__}: "
            f"{pretrained.summary_of(error)}."
        ) from error


def _answers_by_axes(config: Any, flags: argparse.Namespace) -> list[Answer]:
    from shardwise.torch._integrations import pretrained
    from shardwise.torch._models.mesh_choice import likely_meshes

    rows = flags.batch or flags.devices
    length = _sequence(flags, pretrained.longest_sequence(config), rows)
    line = sw.Mesh({"data": flags.devices}, backend=flags.hardware.backend)
    found: list[Answer] = []
    for mesh in likely_meshes(config, _recipe(config, line, flags), rows, length):
        if not any(answer.fits for answer in found):
            found.append(_answer(config, mesh, flags))
    return found


def _recipe(config: Any, mesh: sw.Mesh, flags: argparse.Namespace) -> Any:
    import torch

    from shardwise.torch._integrations import pretrained
    from shardwise.torch._models.recipe import Recipe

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
        recompute=flags.recompute,
        lora=flags.lora,
        trains=trains,
    )


def _answer(config: Any, mesh: sw.Mesh, flags: argparse.Namespace) -> Answer:
    from shardwise.torch._integrations import pretrained
    from shardwise.torch._models import model_plan

    recipe = _recipe(config, mesh, flags)
    model = pretrained.build(config, recipe.dtype)
    name, weights = type(model).__name__, model.num_parameters()
    rows = flags.batch or flags.devices or model_plan.parts_of_batch(model, recipe)
    length = _sequence(flags, pretrained.longest_sequence(config), rows)
    batch = pretrained.example_batch(model, rows, length, recipe.trains)
    found = model_plan.plan(model, batch, recipe)

    how = [
        LAYOUTS[flags.layout] if isinstance(flags.layout, str) else "laid out by patterns",
        *found.recipe.in_words(),
        *["not quantized"] * hasattr(config, "quantization_config"),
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
        mesh.size,
        flags.hardware,
        flags.memory,
        _way_out(flags),
        tokens=rows * length if has_tokens else None,
        model_flops=found.model_flops,
        memory_parts=found.memory_parts(),
        instructions=found.recipe.as_python(name, batch),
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
        *["--layout fsdp"] * (flags.layout == "data"),
        *["--devices in place of --mesh"] * bool(flags.mesh),
        *["--lora"] * (trains and not flags.lora),
        "a shorter --sequence",
    ]
    return f"Try {', '.join(options)}, or more devices."
