"""A new batch ends the step before it, and brings a warning if shapes keep changing."""

import functools
import warnings

import torch

from shardwise.torch._device import steps
from shardwise.torch._device.effects import at_each_call
from shardwise.torch._device.tensor import MeshTensor
from shardwise.torch._internals import whole_in_graphs

MANY_SHAPES = 6
LENGTH_STEP = 16  # lengths that are multiples of this have been padded already

_shapes: dict[int, set[tuple[int, ...]]] = {}  # of each model's batches, up to MANY_SHAPES


def watch(model: torch.nn.Module) -> int:
    """The number by which `before_forward` knows the model, as a compiled graph can hold it."""
    _shapes[id(model)] = set()
    steps.models[id(model)] = model
    return id(model)


def _note_shape(model: int, shape: tuple[int, ...]) -> None:
    seen = _shapes.get(model)
    if seen is None or shape in seen or (len(shape) > 1 and shape[1] % LENGTH_STEP == 0):
        return
    seen.add(shape)
    if len(seen) == MANY_SHAPES:
        _shapes.clear()  # once is enough, also for the models inside this one
        warnings.warn(
            f"The model has had batches of {MANY_SHAPES} shapes, the last of them {shape}, and "
            "each shape compiles the step again. Give the collator, or the tokenizer, "
            f"pad_to_multiple_of={4 * LENGTH_STEP}, and the loader one batch size.",
            stacklevel=1,
        )


@whole_in_graphs
@torch.fx.node.has_side_effect
def before_forward(argument: torch.Tensor, model: int, fitted: int | None) -> None:
    if isinstance(argument, MeshTensor):  # and not one of Dynamo's fakes
        trains = torch.is_grad_enabled()
        at_each_call(functools.partial(steps.before_forward, model, trains, fitted))
        if trains:
            at_each_call(functools.partial(_note_shape, model, tuple(argument.shape)))
