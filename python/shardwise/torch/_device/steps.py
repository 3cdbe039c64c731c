"""Ends the steps of a loop that never calls `sync`.

Recorded work is launched when something reads it, and a read alone launches only what it needs. A
loss that is read after `backward` would then store every activation for the gradients, which are
still to run. And a loop that reads nothing would grow one graph for ever.
"""

import threading
import weakref
from typing import Any

import torch

import shardwise as sw
from shardwise import _core


class _Recorded(threading.local):
    """What this thread has recorded since its last step ended."""

    def __init__(self) -> None:
        self.backward = False
        self.update = False
        self.inferences: set[int] = set()  # the models that have run without gradients
        self.fitted: set[int] = set()  # those that have run under a limit, or in microbatches
        self.awaits_backward = False  # one of those has, with gradients


_recorded = _Recorded()

models: weakref.WeakValueDictionary[int, torch.nn.Module] = weakref.WeakValueDictionary()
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


def end(wait: bool = False) -> None:
    beside = _kept_for_optimizers()
    _recorded.backward = _recorded.update = _recorded.awaits_backward = False
    _recorded.inferences.clear()
    _recorded.fitted.clear()
    _core.end_step(beside, wait)


def _is_tracing() -> bool:
    return _core.current_trace() is not None


def note_backward() -> None:
    if not _is_tracing():
        _recorded.backward = True


def note_update(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    """The step does not end here, since gradients that `zero_grad` drops need never be stored."""
    first = next((p for group in optimizer.param_groups for p in group["params"]), None)
    if first is not None and first.device.type == "mesh" and not _is_tracing():
        _recorded.update = True
        _optimizers.add(optimizer)


def before_read(value: sw.Tensor) -> sw.Tensor:
    """A finished value launches nothing, so that one process of a job can read it alone.

    A model that is traced for a plan may read its batch, though the mesh is for planning only.
    """
    if _is_tracing():
        return _core.off_planning_mesh(value)
    has_step = _recorded.backward or _recorded.update
    if not (has_step or _recorded.awaits_backward) or value.state != "pending":
        return value
    if not _core.can_capture([]):  # it is tracing
        return value
    if has_step:
        end()
    else:
        _core.compute_alone(value, _kept_for_optimizers())  # and not the whole batch's activations
    return value


def before_forward(model: int, trains: bool, is_fitted: bool) -> None:
    """Ends the step that an optimizer has finished, or this model's last batch of inference."""
    if _is_tracing():
        return
    infers = not trains and not _recorded.backward
    if _recorded.update or (infers and model in _recorded.inferences):
        end()
    if not trains:
        _recorded.inferences.add(model)
    if is_fitted:
        _recorded.fitted.add(model)
        _recorded.awaits_backward |= trains
