"""Ends the steps of a loop that never calls `sync`.

Recorded work is launched when something reads it, and a read alone launches only what it needs. A
loss that is read after `backward` would then store every activation for the gradients, which are
still to run. And a loop that reads nothing would grow one graph for ever.

A *fitted* model has a memory limit or microbatches, and its activations must never be stored. So
while its backward pass is still to come, no step ends, and a read stores only what it reads.
"""

import contextlib
import threading
import warnings
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch

import shardwise as sw
from shardwise import _core

# A backward pass may never come. Other steps wait for it over this many reads and forward passes.
MOST_DELAYS = 8


class _Recorded(threading.local):
    """What this thread has recorded since its last step ended."""

    def __init__(self) -> None:
        self.backward = False
        self.update = False
        self.inferences: set[int] = set()  # the models that have run without gradients
        self.fitted: set[int] = set()  # the fitted models that have run
        self.awaiting: set[int] = set()  # those of them whose backward pass is still to come
        self.delays = 0


_recorded = _Recorded()

models: weakref.WeakValueDictionary[int, torch.nn.Module] = weakref.WeakValueDictionary()
# The fitted models whose hook has yet to see a batch.
never_marked: weakref.WeakSet[torch.nn.Module] = weakref.WeakSet()
_optimizers: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()


def _kept_for_optimizers() -> list[sw.Tensor]:
    """The fitted models' gradients and optimizer state, unless the step reads those anyway."""
    if _recorded.update:
        return []
    kept: list[Any] = []
    for model in (models[key] for key in _recorded.fitted if key in models):
        for weight in model.parameters():
            kept.append(weight.grad if weight.is_leaf else None)  # a cast may be in its place
            kept += [v for o in _optimizers for v in o.state.get(weight, {}).values()]
    return [x._mesh_storage.root.value for x in kept if hasattr(x, "_mesh_storage")]


@contextlib.contextmanager
def _launching() -> Iterator[None]:
    try:
        yield
    except (sw.MemoryLimitError, sw.ShardingError):
        # The work that was refused must not join the next step, and be held to its limit.
        _recorded.update = True
        raise


def end(wait: bool = False) -> None:
    beside = _kept_for_optimizers()
    _recorded.backward = _recorded.update = False
    _recorded.delays = 0
    for keys in _recorded.inferences, _recorded.fitted, _recorded.awaiting:
        keys.clear()
    with _launching():
        _core.end_step(beside, wait)


def _end_unless_awaited() -> bool:
    """Returns whether the step has ended."""
    if _recorded.awaiting and _recorded.delays < MOST_DELAYS:
        _recorded.delays += 1
        return False
    end()
    return True


def _is_tracing() -> bool:
    return _core.current_trace() is not None


def _has_any(model: torch.nn.Module | None, ids: set[int]) -> bool:
    return model is None or any(id(weight) in ids for weight in model.parameters())


def note_backward(leaves: Iterable[torch.Tensor], accumulates: bool) -> None:
    if _is_tracing():
        return
    ids = set(map(id, leaves)) if _recorded.awaiting else set()
    reached = {key for key in _recorded.awaiting if _has_any(models.get(key), ids)}
    _recorded.awaiting -= reached
    _recorded.backward |= accumulates or bool(reached)


def _warn_if_never_marked(weight: torch.Tensor) -> None:
    for model in [model for model in never_marked if _has_any(model, {id(weight)})]:
        never_marked.discard(model)
        warnings.warn(
            f"shard_module: {type(model).__name__} is being trained, but has seen no batch, so its "
            "memory_limit and microbatches do not hold. Call the model itself, and not its forward "
            "or its parts, with tensors or with dicts, lists and tuples of them.",
            stacklevel=1,
        )


def note_update(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    """The step does not end here, since gradients that `zero_grad` drops need never be stored."""
    first = next((p for group in optimizer.param_groups for p in group["params"]), None)
    if first is not None and first.device.type == "mesh" and not _is_tracing():
        _recorded.update = True
        _optimizers.add(optimizer)
        _warn_if_never_marked(first)


def before_read(value: sw.Tensor) -> sw.Tensor:
    """A finished value launches nothing, so that one process of a job can read it alone.

    A model that is traced for a plan may read its batch, though the mesh is for planning only.
    """
    if _is_tracing():
        return _core.off_planning_mesh(value)
    has_step = _recorded.backward or _recorded.update
    if not (has_step or _recorded.awaiting) or value.state != "pending":
        return value
    if not _core.can_capture([]):  # it is tracing
        return value
    if not (has_step and _end_unless_awaited()):
        with _launching():
            _core.compute_alone(value, _kept_for_optimizers())
    return value


def _launch_first_values(model: torch.nn.Module) -> None:
    """A pipeline is cut by the weights that a step reads, so the step must not also make them."""
    weights: list[Any] = [w for w in model.parameters() if isinstance(w, torch.nn.Parameter)]
    values = [w._mesh_storage.root.value for w in weights if hasattr(w, "_mesh_storage")]
    pending = [value for value in values if value.state == "pending"]
    if staged := [v for v in pending if v.annotation is not None and v.annotation.mesh.stages]:
        sw.sync(staged, wait=False)


def before_forward(model: int, trains: bool, fitted: int | None) -> None:
    """Ends the step that an optimizer has finished, or this model's last batch of inference.

    `fitted` is the fitted model that this one is, or is a part of. Each of its backward passes ends
    a step too, or else gradients that are accumulated would have all their batches in one launch.
    """
    if _is_tracing():
        return
    infers = not trains and not _recorded.backward
    has_step = _recorded.update or (fitted is not None and _recorded.backward)
    if has_step and model in _recorded.awaiting:  # a backward pass that never came
        end()
    elif has_step or (infers and model in _recorded.inferences):
        _end_unless_awaited()
    if not trains:
        _recorded.inferences.add(model)
    if fitted is None or (whole := models.get(fitted)) is None:
        return
    never_marked.discard(whole)
    if fitted not in _recorded.fitted and not _recorded.update:
        _launch_first_values(whole)
    _recorded.fitted.add(fitted)
    if trains and any(weight.requires_grad for weight in whole.parameters()):
        _recorded.awaiting.add(fitted)
