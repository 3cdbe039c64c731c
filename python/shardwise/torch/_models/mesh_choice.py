"""Chooses the sizes of the "replica", "data" and "model" axes for a number of devices."""

import dataclasses
import math

import shardwise as sw
from shardwise.torch._models.estimates import Estimate, Estimator, divisors
from shardwise.torch._models.recipe import Recipe

STATE_SHARE = 1 / 3  # of the memory; weights are replicated only while they take no more


def likely_meshes(estimator: Estimator, recipe: Recipe) -> list[sw.Mesh]:
    """Meshes of as many devices as the recipe's: the one that should be fastest among those that
    fit, and then the leanest, in case that one does not."""
    widths = _widths(recipe.mesh, estimator.rows)
    weight_bytes = estimator.weight_count(recipe) * recipe.dtype.itemsize
    leanest = _meshes_with(widths[-1], recipe, weight_bytes)[0]
    best, fastest = Estimate(math.inf, math.inf, 1), leanest
    for width in widths:
        before = best
        for mesh in _meshes_with(width, recipe, weight_bytes):
            to_beat = math.inf if best.excess else best.seconds
            estimate = estimator.estimate(dataclasses.replace(recipe, mesh=mesh), to_beat)
            if estimate < best:
                best, fastest = estimate, mesh
        if best is before and best.excess == 0:
            break  # a wider model axis only adds exchanges, once it has stopped paying for them
    return list(dict.fromkeys([fastest, leanest]))


def _widths(mesh: sw.Mesh, rows: int) -> list[int]:
    """The sizes of the model axis. It stays in a host, unless the batch has too few rows."""
    host = mesh.backend.devices_per_host if isinstance(mesh.backend, sw.Hardware) else mesh.size
    every = divisors(mesh.size)
    least = next(n for n in every if mesh.size // n <= rows)  # that leaves no device idle
    inside = [n for n in every if n <= host]
    return sorted({n for n in inside if n >= least} | {inside[-1], least})


def _meshes_with(width: int, recipe: Recipe, weight_bytes: float) -> list[sw.Mesh]:
    """The fully sharded mesh, and then the one with as many replicas as leave room."""
    assert recipe.memory_limit is not None
    parts = recipe.mesh.size // width

    def state_bytes(data: int) -> float:
        """Of weights, gradients and moments on one device. Adapters are too small to count."""
        weights = weight_bytes / (data * width)
        return weights * (2 + 2 * data / parts if recipe.trains and not recipe.lora else 1)

    roomy = [n for n in divisors(parts) if state_bytes(n) <= STATE_SHARE * recipe.memory_limit]
    meshes = []
    for data in dict.fromkeys([parts, *roomy[:1]]):
        sizes = {"replica": parts // data, "data": data, "model": width}
        shape = {axis: size for axis, size in sizes.items() if size > 1} or {"data": 1}
        meshes.append(sw.Mesh(shape, backend=recipe.mesh.backend))
    return meshes
