"""Activation functions and their gradients. GELU and softmax are among the composites."""

import shardwise as sw
from shardwise import Tensor
from shardwise.torch._lowerings.arithmetic import clamp
from shardwise.torch._lowerings.operands import (
    Operand,
    aten,
    cast,
    constant,
    masked,
    pointwise,
    scaled,
    widened,
)
from shardwise.torch._lowerings.registry import Result, lowers

pointwise(aten.sigmoid.default)(sw.nn.sigmoid)
pointwise(aten.silu.default)(sw.nn.silu)


@lowers(aten.relu.default)
def relu(result: Result, x: Tensor) -> Tensor:
    return sw.nn.relu(x)


@pointwise(aten.threshold.default)
def threshold(x: Tensor, limit: Tensor, value: Tensor) -> Tensor:
    return sw.where(x <= limit, value, x)


@pointwise(aten.threshold_backward.default)
def threshold_backward(gradient: Tensor, x: Tensor, limit: Tensor) -> Tensor:
    return sw.where(x <= limit, constant(0, gradient), gradient)


@pointwise(aten.sigmoid_backward.default)
def sigmoid_backward(gradient: Tensor, y: Tensor) -> Tensor:
    return gradient * (constant(1, y) - y) * y


@pointwise(aten.tanh_backward.default)
def tanh_backward(gradient: Tensor, y: Tensor) -> Tensor:
    return gradient * (constant(1, y) - y * y)


@pointwise(aten.silu_backward.default)
def silu_backward(gradient: Tensor, x: Tensor) -> Tensor:
    gate, one = sw.nn.sigmoid(x), constant(1, x)
    return gradient * gate * (one + x * (one - gate))


@lowers(aten.leaky_relu.default)
def leaky_relu(result: Result, x: Tensor, slope: Operand = 0.01) -> Tensor:
    return leaky_relu_backward(result, x, x, slope, False)


@lowers(aten.leaky_relu_backward.default)
def leaky_relu_backward(
    result: Result, gradient: Tensor, x: Tensor, slope: Operand, is_result: bool
) -> Tensor:
    if is_result and not isinstance(slope, Tensor) and slope < 0:
        raise sw.ShapeError(
            f"leaky_relu_: with the negative slope {slope}, the result does not tell the sign of "
            "the input, so there is no gradient. Use the form that is not in place."
        )
    gradient = widened(gradient)
    return sw.where(x > constant(0, x), gradient, scaled(gradient, slope))


@lowers(aten.elu.default)
def elu(
    result: Result, x: Tensor, alpha: Operand = 1, scale: Operand = 1, input_scale: Operand = 1
) -> Tensor:
    x = widened(x)
    below = scaled(sw.expm1(scaled(x, input_scale)), alpha)
    return scaled(sw.where(x > constant(0, x), x, below), scale)


@lowers(aten.elu_backward.default)
def elu_backward(
    result: Result,
    gradient: Tensor,
    alpha: Operand,
    scale: Operand,
    input_scale: Operand,
    is_result: bool,
    x: Tensor,
) -> Tensor:
    x = widened(x)
    gain = cast(scale, x.dtype)
    depth = scaled(gain, alpha)
    below = x + depth if is_result else depth * sw.exp(scaled(x, input_scale))
    return widened(gradient) * sw.where(x <= constant(0, x), scaled(below, input_scale), gain)


@lowers(aten.hardtanh.default)
def hardtanh(result: Result, x: Tensor, low: float = -1, high: float = 1) -> Tensor:
    return clamp(result, x, low, high)


@pointwise(aten.hardtanh_backward.default)
def hardtanh_backward(gradient: Tensor, x: Tensor, low: Tensor, high: Tensor) -> Tensor:
    return masked(~((x <= low) | (x >= high)), gradient)


@pointwise(aten.hardshrink_backward.default)
def hardshrink_backward(gradient: Tensor, x: Tensor, limit: Tensor) -> Tensor:
    return masked(~(abs(x) <= limit), gradient)


@lowers(aten.softplus.default)
def softplus(result: Result, x: Tensor, beta: Operand = 1, limit: Operand = 20) -> Tensor:
    x = widened(x)
    steep = scaled(x, beta)
    return sw.where(steep > limit, x, sw.log1p(sw.exp(steep)) / cast(beta, x.dtype))


@pointwise(aten.softplus_backward.default)
def softplus_backward(gradient: Tensor, x: Tensor, beta: Tensor, limit: Tensor) -> Tensor:
    steep = x * beta
    return sw.where(steep > limit, gradient, gradient * sw.nn.sigmoid(steep))


@lowers(aten.log_sigmoid_forward.default)
def log_sigmoid(results: tuple[Result, Result], x: Tensor) -> tuple[Tensor, Tensor]:
    """The second result is a buffer for the gradient, which ours does not read."""
    x = widened(x)
    return sw.minimum(x, constant(0, x)) - sw.log1p(sw.exp(-abs(x))), sw.zeros(results[1].shape)


@lowers(aten.log_sigmoid_backward.default)
def log_sigmoid_backward(result: Result, gradient: Tensor, x: Tensor, buffer: Tensor) -> Tensor:
    return widened(gradient) * sw.nn.sigmoid(-widened(x))
