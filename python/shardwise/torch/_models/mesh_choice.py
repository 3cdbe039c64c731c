"""Chooses the sizes of the "replica", "data" and "model" axes for a number of devices.

Planning a deep model takes seconds, so each mesh is judged by the plans of the same model with one
layer and with two, which are extended to its real depth. Memory is estimated only to find how many
rows a microbatch can have, and how much must be recomputed.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import shardwise as sw
from shardwise.torch._integrations import pretrained
from shardwise.torch._models import model_plan
from shardwise.torch._models.recipe import Recipe

MANY_TOKENS = 1 << 18  # so that activations, and not weights, fill the peak
STATE_SHARE = 1 / 3  # of the memory; weights are replicated only while they take no more
LEAST_KEPT = 1 / 16  # of the activations, which recomputation cannot free
FORWARD_SHARE = 1 / 3  # of a step's time


class _Sizes(NamedTuple):
    replica: int
    data: int
    model: int


class _Estimate(NamedTuple):
    excess: float  # bytes over the limit
    seconds: float


def likely_meshes(config: Any, recipe: Recipe, rows: int, length: int) -> list[sw.Mesh]:
    """Meshes of as many devices as the recipe's: the one that should be fastest among those that
    fit, and then the leanest, in case it does not."""
    if recipe.mesh.size == 1:
        return [recipe.mesh]
    chooser = _Chooser(config, recipe, rows, length)
    widths = chooser.widths()
    estimates: dict[_Sizes, _Estimate] = {}
    for width in widths:
        best = min(estimates.values(), default=None)
        estimates |= {sizes: chooser.estimate(sizes) for sizes in chooser.sizes_with(width)}
        # A wider model axis only adds exchanges, once it has stopped paying for them.
        if best is not None and best.excess == 0 and min(estimates.values()) == best:
            break
    fastest = min(estimates, key=estimates.__getitem__)
    leanest = chooser.sizes_with(widths[-1])[0]
    return [chooser.mesh_of(sizes) for sizes in dict.fromkeys([fastest, leanest])]


def _divisors(number: int) -> list[int]:
    small = [n for n in range(1, math.isqrt(number) + 1) if number % n == 0]
    return sorted({*small, *(number // n for n in small)})


class _Chooser:
    def __init__(self, config: Any, recipe: Recipe, rows: int, length: int) -> None:
        assert recipe.memory_limit is not None
        self._recipe, self._rows, self._length = recipe, rows, length
        self._limit, self._devices = recipe.memory_limit, recipe.mesh.size
        self._layers, self._configs = pretrained.shallow_configs(config)
        self._weight_bytes = recipe.dtype.itemsize * self._extended(
            lambda shallow: pretrained.build(shallow, recipe.dtype).num_parameters()
        )
        many, alone = math.ceil(MANY_TOKENS / length), _Sizes(1, 1, 1)
        peak = self._extended(lambda shallow: self._plan(shallow, alone, many, 1).peak_bytes)
        self._row_bytes = max(peak - self._state_bytes(alone), 1) / many

    def widths(self) -> list[int]:
        """The model axis stays inside a host, unless the batch has too few rows for that."""
        backend = self._recipe.mesh.backend
        host = backend.devices_per_host if isinstance(backend, sw.Hardware) else self._devices
        divisors = _divisors(self._devices)
        busy = next(n for n in divisors if self._devices // n <= self._rows)
        inside = [n for n in divisors if n <= host]
        return sorted({n for n in inside if n >= busy} | {inside[-1], busy})

    def sizes_with(self, width: int) -> list[_Sizes]:
        """Fully sharded, and then with as many replicas as leave room."""
        parts = self._devices // width
        every = [_Sizes(parts // data, data, width) for data in _divisors(parts)]
        roomy = [sizes for sizes in every if self._state_bytes(sizes) <= STATE_SHARE * self._limit]
        return list(dict.fromkeys([every[-1], *roomy[:1]]))

    def mesh_of(self, sizes: _Sizes) -> sw.Mesh:
        shape = {axis: size for axis, size in sizes._asdict().items() if size > 1}
        return sw.Mesh(shape or {"data": 1}, backend=self._recipe.mesh.backend)

    def estimate(self, sizes: _Sizes) -> _Estimate:
        gathered = self._weight_bytes / self._layers / sizes.model * 2
        room = self._limit - self._state_bytes(sizes) - gathered
        rows = math.ceil(self._rows / (sizes.replica * sizes.data))
        row_bytes = self._row_bytes / sizes.model
        count = self._recipe.microbatches
        if not isinstance(count, int):
            count = math.ceil(rows / max(room // row_bytes, 1))
        activations = math.ceil(rows / count) * row_bytes
        may_recompute = self._recipe.trains and self._recipe.recompute == "auto"
        excess = activations * (LEAST_KEPT if may_recompute else 1) - room
        if excess > 0:
            return _Estimate(excess, 0)
        seconds = self._extended(
            lambda shallow: self._plan(shallow, sizes, self._rows, count).estimated_seconds
        )
        # The compiler frees first what is cheapest to compute again, so the cost rises faster than
        # the share that it frees.
        freed = max(1 - room / activations, 0)
        return _Estimate(0, seconds * (1 + FORWARD_SHARE * freed**2))

    def _state_bytes(self, sizes: _Sizes) -> float:
        """Of weights, gradients and moments on one device. Adapters are too small to count."""
        weights = self._weight_bytes / (sizes.data * sizes.model)
        is_trained = self._recipe.trains and not self._recipe.lora
        return 2 * weights + 2 * weights / sizes.replica if is_trained else weights

    def _extended(self, figure: Callable[[Any], float]) -> float:
        """A figure of the whole model, from those of the shallow ones."""
        figures = [figure(shallow) for shallow in self._configs]
        return figures[0] + max(figures[-1] - figures[0], 0) * (self._layers - 1)

    def _plan(self, config: Any, sizes: _Sizes, rows: int, microbatches: int) -> sw.Plan:
        recipe = dataclasses.replace(
            self._recipe, mesh=self.mesh_of(sizes), memory_limit=None, microbatches=microbatches
        )
        model = pretrained.build(config, recipe.dtype)
        batch = pretrained.example_batch(model, rows, self._length, recipe.trains)
        return model_plan.plan(model, batch, recipe).plan
