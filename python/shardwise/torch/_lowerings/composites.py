"""GELU and softmax, which are composites of the IR with tuned kernels, and their gradients."""

import math
from typing import Any

import shardwise as sw
from shardwise import Tensor, _core
from shardwise.torch._lowerings.operands import (
    aten,
    cast,
    constant,
    masked,
    scalars_as_vectors,
)
from shardwise.torch._lowerings.registry import Result, lowers


@lowers(aten.gelu.default)
def gelu(result: Result, x: Tensor, *, approximate: str = "none") -> Tensor:
    return sw.nn.gelu(x, approximate == "tanh")


@lowers(aten.gelu_backward.default)
def gelu_backward(result: Result, grad: Tensor, x: Tensor, *, approximate: str = "none") -> Tensor:
    name = "gelu_tanh_grad" if approximate == "tanh" else "gelu_grad"
    operands = [sw.broadcast_to(cast(each, result.dtype), result.shape) for each in (x, grad)]
    return _core.record(name, operands)[0]


@lowers(aten._softmax.default)
@scalars_as_vectors
def softmax(result: Result, x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    return sw.nn.softmax(cast(x, result.dtype), dim)


@lowers(aten._log_softmax.default)
@scalars_as_vectors
def log_softmax(result: Result, x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    return sw.nn.log_softmax(cast(x, result.dtype), dim)


@lowers(aten._safe_softmax.default)
@scalars_as_vectors
def safe_softmax(result: Result, x: Tensor, dim: int, dtype: Any = None) -> Tensor:
    x = cast(x, result.dtype)
    sees_any = sw.any(x != constant(-math.inf, x), dim, keepdims=True)
    return masked(sees_any, sw.nn.softmax(x, dim))


def _softmax_gradient(grad: Tensor, y: Tensor, dim: int, in_logs: bool) -> Tensor:
    operands = [y, cast(grad, y.dtype)]
    return _core.record("softmax_grad", operands, axis=dim % y.ndim, log=int(in_logs))[0]


@lowers(aten._softmax_backward_data.default)
@scalars_as_vectors
def softmax_backward(result: Result, grad: Tensor, y: Tensor, dim: int, dtype: Any) -> Tensor:
    return _softmax_gradient(grad, y, dim, False)


@lowers(aten._log_softmax_backward_data.default)
@scalars_as_vectors
def log_softmax_backward(result: Result, grad: Tensor, y: Tensor, dim: int, dtype: Any) -> Tensor:
    return _softmax_gradient(grad, y, dim, True)
