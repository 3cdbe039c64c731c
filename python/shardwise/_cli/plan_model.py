"""The flags of `shardwise plan` that are about a Hugging Face model.

PyTorch and transformers take seconds to import, so that waits until the flags have been checked.
"""

import argparse
import contextlib
import gc
import importlib.util
import warnings
from typing import Any

import shardwise as sw
from shardwise import _core
from shardwise._cli.plan_meshes import mesh_for_a_model
from shardwise._cli.plan_report import Answer
from shardwise._command_line import InputError, integer, json_object

LAYOUTS = {
    "axes": "laid out by the names of the axes",
    "auto": "laid out by the search",
    "fsdp": "fully sharded",
    "data": "data-parallel",
    "tensor": "tensor-parallel",
}
AXES = "stage", "replica", "data", "expert", "context", "model"
SCHEDULES = "gpipe", "1f1b", "interleaved", "zero-bubble"
SEQUENCE = 2048
MAX_TOKENS = 1 << 28  # in a batch, whose tokens and mask are real arrays
MAX_RANK = 1 << 16


def add_arguments(group: Any) -> None:
    add = group.add_argument
    add(
        "--layout",
        type=layout,
        help="axes (the default, if all axes are named stage, replica, data, expert, context or "
        "model): by those names; fsdp (the default otherwise) or data: over all axes; tensor: over "
        "the last axis, and fully sharded over the others; auto: by search; or a JSON file of "
        "patterns, with the batch over the first axis unless they say otherwise. Under any of "
        "them, an axis named stage makes a pipeline",
    )
    add("--schedule", choices=SCHEDULES, help="of a pipeline; default: the fastest that fits")
    add(
        "--batch",
        type=integer(1, MAX_TOKENS),
        help="rows; default: one per part of the batch (in a pipeline, four per stage), or with "
        "--devices one per device",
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
    by_names = all(axis in AXES for axis in axes)
    chosen: str | dict[str, Any] = flags.layout
    if chosen is None:
        chosen = "axes" if by_names else "fsdp"
    if flags.schedule and "stage" not in axes and not (flags.devices and chosen == "axes"):
        raise InputError(
            "--schedule is for a pipeline. Give --mesh an axis named stage, or leave it out."
        )
    if chosen == "auto" and "stage" in axes:
        raise InputError(
            "--layout auto does not search a pipeline. Give --devices in place of both it and "
            "--mesh, or leave out the stage axis."
        )
    if chosen == "axes":
        _core.AxisUses(mesh_for_a_model(axes, flags))
    return chosen


def answers(flags: argparse.Namespace) -> list[Answer]:
    # The imports make a million objects that stay, so the collector is kept away from them.
    with contextlib.ExitStack() as later:
        if gc.isenabled():
            gc.disable()
            later.callback(gc.enable)
        try:
            import transformers.modeling_utils  # noqa: F401

            import shardwise.torch  # noqa: F401
        except ImportError as error:
            raise sw.StateError(f"{error}. Run: pip install 'shardwise[torch]'") from None
        gc.freeze()
    try:
        return _answers(flags)
    finally:
        gc.unfreeze()


def _answers(flags: argparse.Namespace) -> list[Answer]:
    import transformers

    from shardwise._cli.plan_step import StepPlanner
    from shardwise.torch._integrations import pretrained

    transformers.logging.set_verbosity_error()
    config = pretrained.read_config(flags.model)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)
            return StepPlanner(config, flags).answers()
    except sw.Error:
        raise
    except Exception as error:  # the model's own code refuses its settings in many ways
        raise sw.FormatError(
            f"{flags.model!r} failed with these settings: {type(error).__name__}: "
            f"{pretrained.summary_of(error)}."
        ) from error
