"""Distances between rows."""

import numpy as np

import shardwise as sw
from shardwise import Tensor
from shardwise.torch._lowerings.operands import aten, cast, masked, widened
from shardwise.torch._lowerings.primitives import Lookup
from shardwise.torch._lowerings.reductions import norm
from shardwise.torch._lowerings.registry import Result, lowers


def _differences(a: Tensor, b: Tensor) -> Tensor:
    return widened(a)[..., :, None, :] - widened(b)[..., None, :, :]


def _pulls(differences: Tensor, order: float, distances: Tensor, gradient: Tensor) -> Tensor:
    """The gradient by each difference. At a kink it is zero."""
    distances, gradient = distances[..., None], gradient[..., None]
    if order == 0:
        return sw.zeros(differences.shape, differences.dtype)
    if order == sw.inf:
        slope = cast(abs(differences) == distances, differences.dtype)
    else:
        slope = masked(differences != 0, (abs(differences) / distances) ** (order - 1))
    return sw.sign(differences) * slope * gradient


@lowers(aten._cdist_forward.default)
def cdist(result: Result, a: Tensor, b: Tensor, order: float, mode: int | None) -> Tensor:
    return norm(_differences(a, b), order, (-1,))


@lowers(aten._cdist_backward.default)
def cdist_backward(
    result: Result, gradient: Tensor, a: Tensor, b: Tensor, order: float, distances: Tensor
) -> Tensor:
    return sw.sum(_pulls(_differences(a, b), order, distances, gradient), -2)


def _pairs(x: Tensor) -> list[Lookup]:
    return [Lookup.of_slices(2, 0, sw.asarray(rows)) for rows in np.triu_indices(len(x), 1)]


@lowers(aten._pdist_forward.default)
def pdist(result: Result, x: Tensor, order: float = 2) -> Tensor:
    first, second = _pairs(x)
    return norm(widened(first.read(x)) - second.read(x), order, (-1,))


@lowers(aten._pdist_backward.default)
def pdist_backward(
    result: Result, gradient: Tensor, x: Tensor, order: float, distances: Tensor
) -> Tensor:
    first, second = _pairs(x)
    pulls = _pulls(widened(first.read(x)) - second.read(x), order, distances, gradient)
    return first.sums(x.shape, pulls) - second.sums(x.shape, pulls)
