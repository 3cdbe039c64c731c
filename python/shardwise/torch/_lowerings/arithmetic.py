"""Elementwise arithmetic, comparisons and choices."""

import math
from collections.abc import Callable

import numpy as np

import shardwise as sw
from shardwise import Tensor, _core
from shardwise.torch._lowerings.operands import (
    BOOL,
    DType,
    Operand,
    aten,
    cast,
    constant,
    highest,
    is_float,
    lowest,
    pointwise,
    promoted,
    scaled,
    wide,
)
from shardwise.torch._lowerings.refusals import checked, fitted, require_fit
from shardwise.torch._lowerings.registry import Lowering, Result, lowers

Binary = Callable[[Tensor, Tensor], Tensor]

# These need no call of pow, and are few, so that a changing exponent soon stops compiling.
_CHEAP_EXPONENTS = {-1, -0.5, 0.5, 1, 2, 3, 4}


def _overloads(name: str) -> list[object]:
    """The overloads that differ only in whether an operand is a tensor or a number."""
    packet = getattr(aten, name)
    forms = {"default", "Tensor", "Scalar", "Tensor_Scalar", "Scalar_Tensor"}
    return [getattr(packet, form) for form in forms.intersection(packet.overloads())]


def _in_result_dtype(function: Callable[..., Tensor]) -> Lowering:
    return lambda result, *operands: function(*[cast(x, result.dtype) for x in operands])


def _in_own_dtype(function: Callable[..., Tensor]) -> Lowering:
    return lambda result, *operands: function(*operands)


def _in_promoted_dtype(function: Binary) -> Lowering:
    def lowering(result: Result, a: Operand, b: Operand) -> Tensor:
        dtype = promoted(a, b)
        return function(cast(a, dtype), cast(b, dtype))

    return lowering


for _name in (
    *("abs", "ceil", "floor", "round", "trunc", "reciprocal", "sqrt", "rsqrt", "erf"),
    *("exp", "expm1", "log", "log1p", "log2", "log10"),
    *("sin", "cos", "tan", "asin", "acos", "atan"),
    *("sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
    *("atan2", "hypot", "nextafter", "logaddexp", "maximum", "minimum"),
):
    lowers(getattr(aten, _name).default)(_in_result_dtype(getattr(sw, _name)))
lowers(aten.neg.default)(_in_result_dtype(sw.negative))
lowers(aten.bitwise_not.default)(_in_result_dtype(sw.bitwise_invert))
lowers(aten.copysign.Tensor, aten.copysign.Scalar)(_in_result_dtype(sw.copysign))

for _name, _function in {
    "bitwise_and": sw.bitwise_and,
    "bitwise_or": sw.bitwise_or,
    "bitwise_xor": sw.bitwise_xor,
    "bitwise_left_shift": sw.bitwise_left_shift,
    "bitwise_right_shift": sw.bitwise_right_shift,
    "__lshift__": sw.bitwise_left_shift,
    "__rshift__": sw.bitwise_right_shift,
}.items():
    lowers(*_overloads(_name))(_in_result_dtype(_function))

for _name in (
    *("isnan", "isinf", "signbit"),
    *("logical_not", "logical_and", "logical_or", "logical_xor"),
):
    lowers(getattr(aten, _name).default)(_in_own_dtype(getattr(sw, _name)))

lowers(aten.eq.Tensor, aten.eq.Scalar)(_in_promoted_dtype(sw.equal))
lowers(aten.ne.Tensor, aten.ne.Scalar)(_in_promoted_dtype(sw.not_equal))
lowers(aten.lt.Tensor, aten.lt.Scalar)(_in_promoted_dtype(sw.less))
lowers(aten.le.Tensor, aten.le.Scalar)(_in_promoted_dtype(sw.less_equal))
lowers(aten.gt.Tensor, aten.gt.Scalar)(_in_promoted_dtype(sw.greater))
lowers(aten.ge.Tensor, aten.ge.Scalar)(_in_promoted_dtype(sw.greater_equal))

pointwise(aten.mul.Tensor, aten.mul.Scalar)(sw.multiply)
pointwise(aten.div.Tensor, aten.div.Scalar)(sw.divide)


@lowers(aten.add.Tensor, aten.add.Scalar)
def add(result: Result, a: Operand, b: Operand, alpha: Operand = 1) -> Tensor:
    dtype = wide(result.dtype)
    require_fit(alpha, dtype)
    return cast(a, dtype) + scaled(cast(b, dtype), alpha)


@lowers(aten.sub.Tensor, aten.sub.Scalar)
def sub(result: Result, a: Operand, b: Operand, alpha: Operand = 1) -> Tensor:
    dtype = wide(result.dtype)
    require_fit(-alpha, dtype)
    return cast(a, dtype) - scaled(cast(b, dtype), alpha)


@lowers(aten.rsub.Tensor, aten.rsub.Scalar)
def rsub(result: Result, a: Operand, b: Operand, alpha: Operand = 1) -> Tensor:
    return sub(result, b, a, alpha)


@lowers(aten.addcmul.default)
def addcmul(result: Result, x: Tensor, a: Tensor, b: Tensor, value: Operand = 1) -> Tensor:
    dtype = wide(result.dtype)
    return cast(x, dtype) + scaled(cast(a, dtype), value) * cast(b, dtype)


@lowers(aten.addcdiv.default)
def addcdiv(result: Result, x: Tensor, a: Tensor, b: Tensor, value: Operand = 1) -> Tensor:
    dtype = wide(result.dtype)
    return cast(x, dtype) + scaled(cast(a, dtype), value) / cast(b, dtype)


@lowers(aten.lerp.Scalar, aten.lerp.Tensor)
def lerp(result: Result, start: Tensor, end: Tensor, weight: Operand) -> Tensor:
    """Goes from the nearer end, so that a weight of 0 or 1 gives that end exactly."""
    dtype = wide(result.dtype)
    start, end = cast(start, dtype), cast(end, dtype)
    if isinstance(weight, Tensor):
        weight = cast(weight, dtype)
        is_near_start = abs(weight) < constant(0.5, weight)
        step = sw.where(is_near_start, weight, weight - constant(1, weight))
    else:
        is_near_start = cast(abs(weight) < 0.5, BOOL)
        step = cast(weight if abs(weight) < 0.5 else weight - 1, dtype)
    return sw.where(is_near_start, start, end) + step * (end - start)


class DivisionByZeroError(sw.Error, ZeroDivisionError, RuntimeError):
    """Also a RuntimeError, which is what PyTorch raises for an integer divisor of 0."""


_BY_ZERO = "ZeroDivisionError: an integer tensor was divided by 0. Give another divisor"


def _division_operands(dtype: DType, a: Operand, b: Operand) -> tuple[Tensor, Tensor]:
    divisor = cast(b, dtype)
    if is_float(dtype) or (isinstance(a, Tensor) and not a.size):
        return cast(a, dtype), divisor
    if not isinstance(b, Tensor):
        if b % (1 << 8 * dtype.itemsize) == 0:  # the number wraps round
            raise DivisionByZeroError(f"{_BY_ZERO}.")
    else:
        divisor = checked(divisor, divisor != constant(0, divisor), _BY_ZERO)
    return cast(a, dtype), divisor


@lowers(aten.remainder.Tensor, aten.remainder.Scalar, aten.remainder.Scalar_Tensor)
def remainder(result: Result, a: Operand, b: Operand) -> Tensor:
    return sw.remainder(*_division_operands(result.dtype, a, b))


@lowers(aten.fmod.Tensor, aten.fmod.Scalar)
def fmod(result: Result, a: Operand, b: Operand) -> Tensor:
    return _core.truncated_remainder(*_division_operands(result.dtype, a, b))


@lowers(aten.floor_divide.default, aten.floor_divide.Scalar)
def floor_divide(result: Result, a: Operand, b: Operand) -> Tensor:
    return sw.floor_divide(*_division_operands(wide(result.dtype), a, b))


@lowers(aten.div.Tensor_mode, aten.div.Scalar_mode)
def div(result: Result, a: Operand, b: Operand, rounding_mode: str | None) -> Tensor:
    if rounding_mode == "floor":
        return floor_divide(result, a, b)
    a, b = _division_operands(wide(result.dtype), a, b)
    if rounding_mode is None:
        return a / b
    if is_float(a.dtype):
        return sw.trunc(cast(a / b, result.dtype))
    return _core.truncated_quotient(a, b)


@lowers(aten.pow.Tensor_Tensor, aten.pow.Tensor_Scalar, aten.pow.Scalar)
def power(result: Result, base: Operand, exponent: Operand) -> Tensor:
    dtype = np.dtype(np.uint8) if result.dtype == BOOL else wide(result.dtype)
    if not isinstance(exponent, Tensor):
        if not is_float(dtype) and exponent < 0:
            raise sw.ShapeError(
                f"pow: integers cannot be raised to the negative power {exponent}. Convert them to "
                "floats first."
            )
        if exponent in _CHEAP_EXPONENTS:
            return sw.pow(cast(base, dtype), exponent)
    return sw.pow(cast(base, dtype), fitted(exponent, dtype))


@pointwise(aten.exp2.default)
def exp2(x: Tensor) -> Tensor:
    return sw.pow(constant(2, x), x)


@pointwise(aten.sign.default, aten.sgn.default)
def sign(x: Tensor) -> Tensor:
    """Unlike NumPy's, it gives 0 for NaN."""
    return x if x.dtype == BOOL else sw.where(sw.isnan(x), constant(0, x), sw.sign(x))


@lowers(aten.round.decimals)
def round_to_decimals(result: Result, x: Tensor, decimals: int) -> Tensor:
    x, unit = cast(x, wide(result.dtype)), 10.0 ** abs(decimals)
    return sw.round(x / unit) * unit if decimals < 0 else sw.round(x * unit) / unit


@pointwise(aten.fmax.default)
def fmax(a: Tensor, b: Tensor) -> Tensor:
    return sw.where((a < b) | sw.isnan(a), b, a)


@pointwise(aten.fmin.default)
def fmin(a: Tensor, b: Tensor) -> Tensor:
    return sw.where((b < a) | sw.isnan(a), b, a)


@lowers(aten.clamp.default, aten.clamp.Tensor, aten.clamp_min.default, aten.clamp_min.Tensor)
def clamp(
    result: Result, x: Tensor, low: Operand | None = None, high: Operand | None = None
) -> Tensor:
    dtype = result.dtype
    x = cast(x, dtype)
    sides = (low, sw.maximum, sw.less_equal), (high, sw.minimum, sw.greater_equal)
    for bound, nearer, reaches in sides:
        if isinstance(bound, (int, float)) and not is_float(dtype):  # must not wrap round
            bound = min(max(bound, lowest(dtype)), highest(dtype))
        if isinstance(bound, (int, float)) and not math.isnan(bound):
            # Inside an expert Shardwise takes the gradient, and PyTorch's is zero at the bound.
            x = sw.where(reaches(x, fitted(bound, dtype)), fitted(bound, dtype), x)
        elif bound is not None:
            x = nearer(x, fitted(bound, dtype))
    return x


@lowers(aten.clamp_max.default, aten.clamp_max.Tensor)
def clamp_max(result: Result, x: Tensor, high: Operand) -> Tensor:
    return clamp(result, x, None, high)


@lowers(aten.where.self)
def where(result: Result, condition: Tensor, a: Operand, b: Operand) -> Tensor:
    return sw.where(condition, cast(a, result.dtype), cast(b, result.dtype))


@lowers(aten.masked_fill.Scalar, aten.masked_fill.Tensor)
def masked_fill(result: Result, x: Tensor, mask: Tensor, value: Operand) -> Tensor:
    return where(result, mask, fitted(value, x.dtype), x)
