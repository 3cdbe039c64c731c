"""Special functions, composed in float64 from their series and continued fractions."""

import math
from typing import Any

import shardwise as sw
from shardwise import Tensor
from shardwise.torch._lowerings.operands import FLOAT64, aten, cast, constant
from shardwise.torch._lowerings.registry import Result, lowers

# The Bernoulli numbers B2, B4, ..., whose asymptotic series are exact to rounding from _SHIFT on.
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6)
_SHIFT = 10

_FRACTION_FROM, _FRACTION_TERMS = 3, 32
_ROOT_PI = math.sqrt(math.pi)


def _series(coefficients: list[float], x: Tensor) -> Tensor:
    total = constant(coefficients[-1], x)
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + constant(coefficient, x)
    return total


def _tail(x: Tensor) -> Tensor:
    """exp(x**2) * erfc(x) by Laplace's continued fraction, for where 1 - erf(x) would cancel."""
    denominator = x
    for term in range(_FRACTION_TERMS, 0, -1):
        denominator = x + constant(term / 2, x) / denominator
    return 1 / (denominator * _ROOT_PI)


def _erfc(x: Tensor) -> Tensor:
    return sw.where(x > _FRACTION_FROM, sw.exp(-x * x) * _tail(x), 1 - sw.erf(x))


@lowers(aten.special_erfcx.default)
def erfcx(result: Result, x: Tensor) -> Tensor:
    x = cast(x, FLOAT64)
    return sw.where(x > _FRACTION_FROM, _tail(x), sw.exp(x * x) * (1 - sw.erf(x)))


@lowers(aten.erfc.default)
def erfc(result: Result, x: Tensor) -> Tensor:
    return _erfc(cast(x, FLOAT64))


@lowers(aten.erfinv.default)
def erfinv(result: Result, y: Tensor) -> Tensor:
    """Winitzki's estimate, which is within 0.3%, and then Halley's steps."""
    y = cast(y, FLOAT64)
    size, a = abs(y), 0.147
    log = sw.log1p(-size * size)
    middle = log / 2 + 2 / (math.pi * a)
    x = sw.sqrt(sw.sqrt(middle * middle - log / a) - middle)
    for _ in range(3 if result.dtype == FLOAT64 else 2):
        miss = sw.erf(x) - size
        if result.dtype == FLOAT64:
            miss = sw.where(x > _FRACTION_FROM, (1 - size) - _erfc(x), miss)
        x = x - miss / (sw.exp(-x * x) * (2 / _ROOT_PI) + x * miss)
    return sw.copysign(sw.where(size == 1, sw.inf, x), y)


def _mirrored(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Whether the reflection formula is needed, the argument that it takes, and its angle."""
    is_negative = x < 0
    return is_negative, sw.where(is_negative, 1 - x, x), (x - sw.round(x)) * math.pi


@lowers(aten.lgamma.default)
def lgamma(result: Result, x: Tensor) -> Tensor:
    x = cast(x, FLOAT64)
    is_negative, z, angle = _mirrored(x)
    is_small = z < _SHIFT
    skipped = sw.where(is_small, math.prod([z + step for step in range(1, _SHIFT)], start=z), 1)
    far = sw.where(is_small, z + _SHIFT, z)
    terms = [b / (2 * k * (2 * k - 1)) for k, b in enumerate(_BERNOULLI, 1)]
    stirling = (far - 0.5) * sw.log(far) - far + math.log(2 * math.pi) / 2
    value = stirling + _series(terms, 1 / (far * far)) / far - sw.log(skipped)
    value = sw.where(is_negative, math.log(math.pi) - sw.log(abs(sw.sin(angle))) - value, value)
    return sw.where(sw.isinf(x), sw.inf, sw.where((x == 1) | (x == 2), 0, value))


@lowers(aten.digamma.default)
def digamma(result: Result, x: Tensor) -> Tensor:
    is_negative, z, angle = _mirrored(cast(x, FLOAT64))
    far = z + _SHIFT
    terms = [0.0, *[b / (2 * k) for k, b in enumerate(_BERNOULLI, 1)]]
    value = sw.log(far) - 0.5 / far - _series(terms, 1 / (far * far)) - 1 / z
    for step in range(1, _SHIFT):
        value = value - 1 / (z + step)
    reflected = sw.where(angle == 0, sw.nan, value - math.pi / sw.tan(angle))
    return sw.where(is_negative, reflected, value)


@lowers(aten.polygamma.default)
def polygamma(result: Result, order: int, x: Tensor) -> Any:
    """Up to the gradient of digamma."""
    if order != 1:
        return digamma(result, x) if order == 0 else NotImplemented
    is_negative, z, angle = _mirrored(cast(x, FLOAT64))
    far = z + _SHIFT
    value = (_series([1, *_BERNOULLI], 1 / (far * far)) + 0.5 / far) / far
    for step in range(_SHIFT):
        value = value + 1 / sw.square(z + step)
    return sw.where(is_negative, sw.square(math.pi / sw.sin(angle)) - value, value)
