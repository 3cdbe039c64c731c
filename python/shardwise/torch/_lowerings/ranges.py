"""Tensors whose elements are a function of their index."""

from typing import Any

import shardwise as sw
from shardwise import Tensor
from shardwise.torch._lowerings.operands import (
    FLOAT64,
    INT64,
    Operand,
    aten,
    cast,
    is_float,
    scaled,
)
from shardwise.torch._lowerings.registry import Result, lowers


@lowers(aten.arange.default)
def arange(result: Result, stop: float, dtype: Any = None) -> Tensor:
    return sw.arange(result.shape[0])


@lowers(aten.arange.start, aten.arange.start_step)
def arange_from(
    result: Result, start: float, stop: float, step: float = 1, dtype: Any = None
) -> Tensor:
    exact = FLOAT64 if is_float(result.dtype) else INT64
    return scaled(cast(sw.arange(result.shape[0]), exact), step) + cast(start, exact)


@lowers(
    aten.linspace.default,
    aten.linspace.Tensor_Tensor,
    aten.linspace.Tensor_Scalar,
    aten.linspace.Scalar_Tensor,
)
def linspace(
    result: Result, start: Operand, stop: Operand, count: int, dtype: Any = None
) -> Tensor:
    """Each half is measured from its own end, which decides how integers are truncated."""
    first, last = cast(start, FLOAT64), cast(stop, FLOAT64)
    if not is_float(result.dtype):
        first, last = sw.trunc(first), sw.trunc(last)
    index, step = sw.arange(count), (last - first) / max(count - 1, 1)
    is_early = index < max(count // 2, 1)
    return sw.where(is_early, first + step * index, last - step * (count - 1 - index))


@lowers(aten.eye.default, aten.eye.m)
def eye(result: Result, *lengths: int, dtype: Any = None) -> Tensor:
    rows, columns = result.shape
    return sw.eye(rows, columns, dtype=result.dtype)
