"""Registers the "mesh" device with PyTorch, which then has it as `torch.mesh`."""

import functools
import os
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from shardwise import _core
from shardwise.torch import _internals
from shardwise.torch._device import accelerator, replay, steps
from shardwise.torch._device.backward import run_backward
from shardwise.torch._device.dispatch import dispatch, handles
from shardwise.torch._device.moving import takes_data_of
from shardwise.torch._device.storage import Storage
from shardwise.torch._device.tensor import DEVICE_TYPE, MeshTensor
from shardwise.torch._lowerings.operands import aten


@_internals.untraced
def _kernel(op: _internals.Op, *args: Any, **kwargs: Any) -> Any:
    return dispatch(op, args, kwargs)


@_internals.untraced
def _meta_takes_data_of(tensor: torch.Tensor, other: torch.Tensor) -> Any:
    if isinstance(other, MeshTensor):
        return takes_data_of(tensor, other)
    plain = _internals.plain_kernel(aten._has_compatible_shallow_copy_type.default)
    return plain(tensor, other)


# A registration lasts as long as its Library object does.
ATEN = torch.library.Library("aten", "IMPL")
FALLBACKS = torch.library.Library("_", "IMPL")


def _define_kernel(op: _internals.Op) -> None:
    ATEN.impl(op, functools.partial(_kernel, op), "PrivateUse1")


def define_above_autograd(op: _internals.Op, kernel: Callable[..., Any]) -> None:
    """Defines `op` by `kernel`, so that autograd sees the ops which that calls, and not `op`."""
    ATEN.impl(op, _internals.untraced(kernel), "AutogradPrivateUse1")
    handles(op)(kernel)  # for inference mode, which bypasses autograd


def _describe_device() -> None:
    """C++ calls these with no Python frame above them, which could keep Dynamo out."""
    _internals.untraced(Storage.__init__)
    _core.describe_device(
        tensor_type=MeshTensor,
        storage_type=Storage,
        device=MeshTensor.DEVICE,
        layout=torch.strided,
        make_wrapper=_internals.make_wrapper,
        is_neg=torch.Tensor.is_neg,
        default_dtype=torch.get_default_dtype,
        is_inference_mode=torch.is_inference_mode_enabled,
        next_node_number=_internals.next_node_number,
        recomputation=_internals.untraced(_internals.recomputation),
        describe_other=_internals.untraced(replay.describe_other),
        dispatch=_internals.untraced(dispatch),
        recordings=replay.RECORDINGS,
    )


def register() -> None:
    _internals.register_device(DEVICE_TYPE, accelerator.MODULE)
    accelerator.register()
    MeshTensor.DEVICE = torch.device(DEVICE_TYPE, 0)
    _describe_device()
    _internals.wrap_backward(run_backward)
    register_optimizer_step_post_hook(_internals.untraced(steps.note_update))
    _internals.prefer_list_ops(MeshTensor)

    # Factories have no tensor to dispatch on, and `torch.tensor` turns subclasses off while it
    # copies and reads. The fallback fails then.
    FALLBACKS.fallback(_kernel, "PrivateUse1")
    for op in (aten._copy_from.default, aten._local_scalar_dense.default):
        _define_kernel(op)
    _define_kernel(aten.silu_backward.default)  # PyTorch would take it apart for want of one
    define_above_autograd(aten._has_compatible_shallow_copy_type.default, takes_data_of)
    # If either tensor of `a.data = b` is on the meta device, PyTorch asks that device.
    ATEN.impl(aten._has_compatible_shallow_copy_type.default, _meta_takes_data_of, "AutogradMeta")
    # Uploads gain nothing from pinned memory, but data loaders ask the accelerator for it.
    ATEN.impl(aten._pin_memory.default, lambda tensor, device=None: tensor.clone(), "CPU")
    # nn.Transformer's shortcut for inference needs nested tensors, and has no switch per device.
    torch.backends.mha.set_fastpath_enabled(False)
    _core.record_sources_outside(os.fsencode(os.path.dirname(torch.__file__) + os.sep))
