"""A mixture of two-layer experts, as one node of the IR and one more for its gradient."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

import shardwise as sw
from shardwise.torch._device.geometry import Geometry
from shardwise.torch._device.tensor import DEVICE_TYPE, MeshTensor, read, tensor_of
from shardwise.torch._handlers.composites import Composite, shaped_like, unmerged, whole
from shardwise.torch._lowerings.operands import cast


class Experts(NamedTuple):
    """Shardwise differentiates `activation` itself, so it must not detach or have a backward."""

    activation: Callable[[torch.Tensor], torch.Tensor]
    is_transposed: bool  # whether the matrices are (experts, inputs, outputs)

    def layer(self, rows: sw.Tensor, weight: sw.Tensor, bias: sw.Tensor | None) -> sw.Tensor:
        product = sw.tensordot(rows, weight, ([1], [0 if self.is_transposed else 1]))
        return product if bias is None else product + bias

    def run(self, params: list[Any], rows: sw.Tensor) -> sw.Tensor:
        hidden = self.layer(rows, *params[:2])
        with torch.no_grad(), torch.autocast(DEVICE_TYPE, enabled=False):
            active = read(self.activation(tensor_of(hidden)))
        return self.layer(cast(active, hidden.dtype), *params[2:])


def _mixture(experts: Experts, chosen: Any, x: Any, weights: Any, params: Any) -> sw.Tensor:
    mixed = sw.nn.experts(experts.run, params, cast(x, params[0].dtype), chosen, weights)
    return cast(mixed, x.dtype)


def _forward(x: Any, weights: Any, *rest: Any) -> tuple[Any, ...]:
    """It keeps the very values that it has read, which under a checkpoint lie behind barriers.

    The compiler then sees that the gradient is of this forward pass, and does not repeat it.
    """
    *params, chosen, experts = rest
    rows = read(x, unmerged(x))
    choices = (*rows.shape[:-1], chosen.shape[-1])
    picked, gates = read(chosen, choices), read(weights, choices)
    stacked = [None if p is None else read(p) for p in params]
    result = _mixture(experts, picked, rows, gates, stacked)
    geometry = Geometry.contiguous((*x.shape[:-1], result.shape[-1]), x.dtype)
    kept = [v if v is None else tensor_of(v) for v in (picked, rows, gates, *stacked)]
    return tensor_of(result, geometry), *kept


def _backward(grad: Any, *saved: Any) -> tuple[Any, ...]:
    kept, given, experts = saved[:7], saved[7:13], saved[-1]
    chosen, rows, gates, *params = [t if t is None else read(t) for t in kept]
    result, pullback = sw.vjp(lambda *a: _mixture(experts, chosen, *a), rows, gates, params)
    by_rows, by_gates, by_params = pullback(cast(read(grad, result.shape), result.dtype))
    pairs = zip((by_rows, by_gates, *by_params), given, strict=True)
    return tuple(None if model is None else shaped_like(value, model) for value, model in pairs)


_MIXTURE = Composite(_forward, _backward)


def _on_every_token(x: Any, weights: Any, *rest: Any) -> torch.Tensor:
    """The same from PyTorch's own ops, for forward mode, second derivatives, and tracers."""
    up, up_bias, down, down_bias, chosen, experts = rest

    def layer(rows: torch.Tensor, weight: torch.Tensor, bias: Any) -> torch.Tensor:
        product = rows @ (weight if experts.is_transposed else weight.mT)
        return product if bias is None else product + bias[:, None]

    hidden = layer(x.to(up.dtype), up, up_bias)
    active = experts.activation(hidden.flatten(0, 1)).unflatten(0, hidden.shape[:2])
    outputs = layer(active.to(up.dtype), down, down_bias)
    picked = outputs[chosen, torch.arange(len(x), device=x.device)[:, None]]
    mixed: torch.Tensor = (picked * weights[..., None]).sum(1)
    return mixed.to(x.dtype)


def mix(
    experts: Experts,
    x: torch.Tensor,
    chosen: torch.Tensor,
    weights: torch.Tensor,
    params: list[torch.Tensor | None],
) -> torch.Tensor:
    """`x` is (tokens, width). `params` are the matrices and the biases of both layers, in turn."""
    if torch.is_autocast_enabled(DEVICE_TYPE):
        dtype = torch.get_autocast_dtype(DEVICE_TYPE)
        params = [p if p is None or p.dtype == torch.float64 else p.to(dtype) for p in params]
    tensors = x, weights, *params, chosen
    if not all(t is None or isinstance(t, MeshTensor) for t in tensors):  # a tracer's
        return _on_every_token(*tensors, experts)
    return whole(_MIXTURE, _on_every_token, *tensors, experts)
