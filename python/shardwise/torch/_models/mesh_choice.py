"""Chooses the sizes of the axes of the layout "axes" for a number of devices."""

import dataclasses
import math
from typing import NamedTuple

import shardwise as sw
from shardwise.torch._models.estimates import Estimate, Estimator, divisors
from shardwise.torch._models.recipe import Recipe

STATE_SHARE = 1 / 3  # of the memory; weights are replicated only while they take no more
LEAST_TOKENS = 2048  # of a row, on each device of a context axis


class _Model(NamedTuple):
    weight_bytes: float
    experts: int


def likely_meshes(estimator: Estimator, recipe: Recipe) -> list[sw.Mesh]:
    """Meshes of as many devices as the recipe's: the one that should be fastest among those that
    fit, and then the leanest, in case that one does not."""
    widths = _widths(recipe.mesh, estimator)
    weight_bytes = estimator.weight_count(recipe) * recipe.dtype.itemsize
    model = _Model(weight_bytes, estimator.expert_count(recipe))
    leanest = _meshes_with(widths[-1], recipe, estimator, model)[0]
    best, fastest = Estimate(math.inf, math.inf, 1), leanest
    for width in widths:
        before = best
        for mesh in _meshes_with(width, recipe, estimator, model):
            to_beat = math.inf if best.excess else best.seconds
            estimate = estimator.estimate(dataclasses.replace(recipe, mesh=mesh), to_beat)
            if estimate < best:
                best, fastest = estimate, mesh
        if best is before and best.excess == 0:
            break  # a wider model axis only adds exchanges, once it has stopped paying for them
    return list(dict.fromkeys([fastest, leanest]))


def _host_size(mesh: sw.Mesh) -> int:
    return mesh.backend.devices_per_host if isinstance(mesh.backend, sw.Hardware) else mesh.size


def _context_size(parts: int, estimator: Estimator) -> int:
    """Of `parts` devices, those that the rows leave over split the sequence, if it is long."""
    if parts <= estimator.rows:
        return 1
    context = parts // math.gcd(parts, estimator.rows)
    return context if estimator.length >= LEAST_TOKENS * context else 1


def _widths(mesh: sw.Mesh, estimator: Estimator) -> list[int]:
    """The sizes of the model axis. It stays in a host, unless the batch has too few rows, and too
    short ones."""
    every = divisors(mesh.size)
    least = next(n for n in every if mesh.size // n <= estimator.rows)  # that leaves no device idle
    inside = [n for n in every if n <= _host_size(mesh)]
    widths = {n for n in inside if n >= least} | {inside[-1]}
    with_context = [n for n in inside if _context_size(mesh.size // n, estimator) > 1]
    return sorted(widths | {with_context[0] if with_context else least})


def _meshes_with(width: int, recipe: Recipe, estimator: Estimator, model: _Model) -> list[sw.Mesh]:
    """The fully sharded mesh, and then the one with as many replicas as leave room. A mixture has
    its experts split inside a host in the first, and as widely as they go in the second."""
    assert recipe.memory_limit is not None
    context = _context_size(recipe.mesh.size // width, estimator)
    parts = recipe.mesh.size // (width * context)

    def state_bytes(data: int) -> float:
        """Of weights, gradients and moments on one device. Adapters are too small to count."""
        weights = model.weight_bytes / (data * context * width)
        return weights * (2 + 2 * data / parts if recipe.trains and not recipe.lora else 1)

    if (widest := math.gcd(parts, model.experts)) > 1:
        in_host = math.gcd(widest, max(_host_size(recipe.mesh) // (width * context), 1))
        options = [(parts // expert, expert) for expert in (in_host, widest)]
    else:
        roomy = [n for n in divisors(parts) if state_bytes(n) <= STATE_SHARE * recipe.memory_limit]
        options = [(data, 1) for data in (parts, *roomy[:1])]
    meshes = []
    for data, expert in dict.fromkeys(options):
        sizes = {"replica": parts // (data * expert), "data": data, "expert": expert}
        sizes |= {"context": context, "model": width}
        shape = {axis: size for axis, size in sizes.items() if size > 1} or {"data": 1}
        meshes.append(sw.Mesh(shape, backend=recipe.mesh.backend))
    return meshes
