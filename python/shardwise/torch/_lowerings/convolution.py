"""Convolutions over one to three dimensions, plain and transposed."""

from collections.abc import Sequence
from typing import Any

import shardwise as sw
from shardwise import Tensor
from shardwise.torch._lowerings.operands import (
    FLOAT64,
    Ints,
    along,
    aten,
    cast,
    is_float,
    per_dimension,
    shaped,
)
from shardwise.torch._lowerings.primitives import record
from shardwise.torch._lowerings.registry import Result, lowers


class _Sliding:
    """A convolution relates x, w and y, and each method computes one from the other two.

    A transposed convolution is the same relation, with its input as y and its result as x.
    """

    def __init__(self, rank: int, stride: Ints, padding: Ints, dilation: Ints, groups: int) -> None:
        if min(padding) < 0:
            raise sw.ShapeError(f"convolution: padding is {tuple(padding)}. Give 0 or more.")
        self._groups = groups
        self._attributes = {
            "strides": per_dimension(stride, rank - 2),
            "padding": per_dimension(padding, rank - 2),
            "dilations": per_dimension(dilation, rank - 2),
        }

    def y(self, x: Tensor, w: Tensor, shape: Ints) -> Tensor:
        return self._record("conv", (x, w), shape, group_axes=(1, 0, 1))

    def x(self, y: Tensor, w: Tensor, shape: Ints) -> Tensor:
        return self._record("conv_input_grad", (y, w), shape, group_axes=(1, 0, 1))

    def w(self, x: Tensor, y: Tensor, shape: Ints) -> Tensor:
        return self._record("conv_weight_grad", (x, y), shape, group_axes=(1, 1, 0))

    def _record(self, op: str, operands: Sequence[Tensor], shape: Ints, group_axes: Ints) -> Tensor:
        def grouped(shape: Ints, axis: int) -> tuple[int, ...]:
            return (*shape[:axis], self._groups, shape[axis] // self._groups, *shape[axis + 1 :])

        if 0 in shape or not all(x.size for x in operands):
            return sw.zeros(shape, operands[0].dtype)
        a, b = (
            shaped(x, grouped(x.shape, axis)) for x, axis in zip(operands, group_axes, strict=False)
        )
        result = record(op, a, b, shape=grouped(shape, group_axes[2]), **self._attributes)
        return shaped(result, shape)


@lowers(aten.convolution.default, aten._convolution.default)
def convolution(
    result: Result,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    transposed: bool,
    output_padding: Ints,
    groups: int,
    *for_cudnn: Any,
) -> Tensor:
    dtype = result.dtype if is_float(result.dtype) else FLOAT64
    sliding = _Sliding(x.ndim, stride, padding, dilation, groups)
    slide = sliding.x if transposed else sliding.y
    out = slide(cast(x, dtype), cast(weight, dtype), result.shape)
    return out if bias is None else out + along(cast(bias, dtype), 1, x.ndim)


@lowers(aten.convolution_backward.default)
def convolution_backward(
    results: tuple[Result | None, ...],
    gradient: Tensor,
    x: Tensor,
    weight: Tensor,
    bias_shape: Ints | None,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    transposed: bool,
    output_padding: Ints,
    groups: int,
    wanted: Sequence[bool],
) -> tuple[Tensor | None, ...]:
    sliding = _Sliding(x.ndim, stride, padding, dilation, groups)
    slide_back = sliding.y if transposed else sliding.x
    sides = (gradient, x) if transposed else (x, gradient)
    return (
        slide_back(gradient, weight, x.shape) if results[0] else None,
        sliding.w(*sides, weight.shape) if results[1] else None,
        sw.sum(gradient, (0, *range(2, x.ndim))) if results[2] else None,
    )
