"""PyTorch's rules for dtypes, numbers and dimensions, which every family of lowerings follows."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

import shardwise as sw
from shardwise import Tensor, _core
from shardwise.torch._lowerings.registry import Lowering, Result, lowers

aten: Any = torch.ops.aten

DType = np.dtype[Any]
Ints = Sequence[int]
# PyTorch passes a Python number even where the schema says Tensor.
Operand = Tensor | float

BOOL, INT64 = np.dtype(np.bool_), np.dtype(np.int64)
FLOAT32, FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)
_HALVES = {np.dtype(sw.float16), np.dtype(sw.bfloat16)}
_KINDS = {"b": 0, "i": 1, "u": 1}
_FLOAT_KIND = 2


def _kind(dtype: DType) -> int:
    return _KINDS.get(dtype.kind, _FLOAT_KIND)


def is_float(dtype: DType) -> bool:
    return dtype.kind not in _KINDS


def wide(dtype: DType) -> DType:
    """The dtype in which PyTorch computes a result of `dtype`, before it rounds it once."""
    return FLOAT32 if dtype in _HALVES else dtype


def cast(value: Operand, dtype: DType) -> Tensor:
    """A number becomes a run-time input, so that another value needs no other Program."""
    if isinstance(value, Tensor):
        return value if value.dtype == dtype else sw.astype(value, dtype)
    if isinstance(value, int) and dtype.kind in "iu":
        info = sw.iinfo(dtype)
        value = (value - info.min) % (1 << info.bits) + info.min
    return sw.full((), value, dtype)


def widened(x: Tensor) -> Tensor:
    return cast(x, wide(x.dtype))


def constant(value: float, like: Tensor) -> Tensor:
    """A number that belongs to an op's definition, and so to the Program."""
    return _core.constant_scalar(value, like.dtype)


def masked(condition: Tensor, x: Tensor) -> Tensor:
    """`x` where the condition holds, and zero elsewhere, even if `x` is NaN there."""
    return sw.where(condition, x, constant(0, x))


def scaled(x: Tensor, factor: Operand) -> Tensor:
    """Only the int 1, which is every schema's default, is skipped: a float may pass through 1."""
    return x if isinstance(factor, int) and factor == 1 else x * cast(factor, x.dtype)


def lowest(dtype: DType) -> float:
    if is_float(dtype):
        return -sw.inf
    return False if dtype == BOOL else sw.iinfo(dtype).min


def highest(dtype: DType) -> float:
    if is_float(dtype):
        return sw.inf
    return True if dtype == BOOL else sw.iinfo(dtype).max


def promoted(a: Operand, b: Operand) -> DType:
    """`torch.result_type`: a number, and then a 0-d tensor, counts only if of a higher kind."""

    def standing(value: Operand) -> tuple[int, int, DType]:
        if isinstance(value, Tensor):
            return _kind(value.dtype), 2 if value.ndim else 1, value.dtype
        if isinstance(value, float):
            is_double = torch.get_default_dtype() == torch.float64
            return _FLOAT_KIND, 0, FLOAT64 if is_double else FLOAT32
        dtype = BOOL if isinstance(value, bool) else INT64
        return _kind(dtype), 0, dtype

    first, second = standing(a), standing(b)
    if first[:2] == second[:2]:
        return sw.result_type(first[2], second[2])
    return first[2] if first[:2] > second[:2] else second[2]


def pointwise(*ops: Any) -> Callable[[Callable[..., Tensor]], Callable[..., Tensor]]:
    """Registers a formula, which gets its tensors and numbers in the dtype that it computes in."""

    def register(formula: Callable[..., Tensor]) -> Callable[..., Tensor]:
        @lowers(*ops)
        def lowering(result: Result, *operands: Operand) -> Tensor:
            dtype = wide(result.dtype)
            return formula(*[cast(operand, dtype) for operand in operands])

        return formula

    return register


def axes_of(x: Tensor, dims: int | Ints | None) -> tuple[int, ...]:
    """No dimensions mean all of them. A 0-d tensor accepts 0 and -1, and has none."""
    listed = [dims] if isinstance(dims, int) else dims or range(x.ndim)
    return tuple(dim % x.ndim for dim in listed) if x.ndim else ()


def shaped(x: Tensor, shape: Ints) -> Tensor:
    return x if x.shape == tuple(shape) else sw.reshape(x, shape)


def along(vector: Tensor, axis: int, rank: int) -> Tensor:
    """A vector that broadcasts along `axis` of a tensor of that rank."""
    return shaped(vector, vector.shape + (1,) * (rank - 1 - axis % rank))


def per_dimension(values: int | Ints, count: int) -> list[int]:
    """One value stands for every spatial dimension."""
    listed = [values] if isinstance(values, int) else list(values)
    return listed * count if len(listed) == 1 else listed


def scalars_as_vectors(lowering: Lowering) -> Lowering:
    """For an op along a dimension, which takes a 0-d tensor as a vector of one element."""

    def lifted(value: Any) -> Any:
        return sw.reshape(value, (1,)) if isinstance(value, Tensor) and not value.ndim else value

    @functools.wraps(lowering)
    def lower(result: Any, *args: Any, **kwargs: Any) -> Any:
        values = lowering(result, *map(lifted, args), **kwargs)
        if isinstance(result, Result):
            return shaped(values, result.shape)
        return tuple(shaped(x, wanted.shape) for x, wanted in zip(values, result, strict=True))

    return lower
