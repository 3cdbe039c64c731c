"""Ops that PyTorch takes apart before the device sees them, with checks that only the CPU gets."""

from collections.abc import Callable
from typing import Any

import torch

from shardwise.torch._device.registration import define_above_autograd
from shardwise.torch._device.tensor import MeshTensor, read, tensor_of
from shardwise.torch._internals import Op, plain_kernel
from shardwise.torch._lowerings.operands import aten
from shardwise.torch._lowerings.refusals import within


def _one_hot(labels: torch.Tensor, classes: int = -1) -> Any:
    if isinstance(labels, MeshTensor) and labels.dtype == torch.int64 and labels.numel():
        if classes == -1:
            classes = max(int(labels.max()), 0) + 1
        refusal = f"one_hot: a class is out of range. Give classes from 0 to {classes - 1}"
        labels = tensor_of(within(read(labels), 0, classes - 1, refusal))
    return plain_kernel(aten.one_hot.default)(labels, classes)


def _quantile_of(op: Op) -> Callable[..., Any]:
    def quantile(x: torch.Tensor, q: Any, *args: Any, **options: Any) -> Any:
        if isinstance(q, MeshTensor) and q.is_floating_point():
            value = read(q)
            refusal = "quantile: q is out of range. Give values from 0 to 1"
            q = q + tensor_of(within(value, 0, 1, refusal) - value)  # the sum keeps q's gradient
        return plain_kernel(op)(x, q, *args, **options)

    return quantile


def register() -> None:
    define_above_autograd(aten.one_hot.default, _one_hot)
    for op in aten.quantile.default, aten.nanquantile.default:
        define_above_autograd(op, _quantile_of(op))
