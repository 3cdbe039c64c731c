"""Estimates a deep model's step from the plans of the same model with one layer and with two.

Each plan of a deep model takes seconds, which is too long to try many meshes and counts of
microbatches. These estimates only choose what is then planned in full, and are never shown.
"""

import dataclasses
import json
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import shardwise as sw
from shardwise.torch._integrations import pretrained
from shardwise.torch._models import model_plan
from shardwise.torch._models.layouts import annotation_of
from shardwise.torch._models.recipe import Recipe
from shardwise.torch._models.stacked_experts import stacked_experts
from shardwise.torch._models.staging import on_device

LEAST_KEPT = 1 / 16  # of the activations, which recomputation cannot free
FORWARD_SHARE = 1 / 3  # of a step's time
NEGLIGIBLE = 0.01  # of a step's time


class Estimate(NamedTuple):
    """The better of two is the lesser."""

    excess: float  # the bytes by which it does not fit
    seconds: float
    microbatches: int


class _Figures(NamedTuple):
    """Of a step. Bytes are those of one device."""

    seconds: float
    inputs: float
    temporaries: float
    gradients: float


def divisors(number: int) -> list[int]:
    small = [n for n in range(1, math.isqrt(number) + 1) if number % n == 0]
    return sorted({*small, *(number // n for n in small)})


class Estimator:
    """For one model and one shape of batch."""

    def __init__(self, config: Any, rows: int, length: int) -> None:
        self.layers, self._configs = pretrained.shallow_configs(config)
        self.rows, self.length = rows, length
        self._batch: dict[str, Any] = {}
        self._known: dict[Recipe, _Figures] = {}

    def weight_count(self, recipe: Recipe) -> float:
        return self._extended(lambda c: [pretrained.build(c, recipe.dtype).num_parameters()])[0]

    def expert_count(self, recipe: Recipe) -> int:
        """The experts in a layer of the shallow model, or 1 if it has none."""
        weights = stacked_experts(pretrained.build(self._configs[-1], recipe.dtype))
        return max(map(len, weights), default=1)

    def estimate(self, recipe: Recipe, to_beat: float = math.inf) -> Estimate:
        """With the recipe's count of microbatches, or with the fastest one for "auto". It gives up
        early on a count that cannot take less than `to_beat` seconds."""
        rows = math.ceil(self.rows / model_plan.parts_of_batch(recipe))
        if isinstance(recipe.microbatches, int):
            return self._with_count(recipe, min(recipe.microbatches, rows), to_beat)
        least = self._figures(recipe, 1).seconds
        best = self._with_count(recipe, 1, to_beat)
        # Of the counts that leave room the least is fastest, but a smaller one may recompute.
        counts = divisors(rows)
        roomy = next(
            (i for i, n in enumerate(counts) if self._kept(recipe, n) >= 1), len(counts) - 1
        )
        for count in reversed(counts[1 : roomy + 1]):
            if best.excess == 0:
                to_beat = min(to_beat, best.seconds * (1 - NEGLIGIBLE))
            if least < to_beat:
                best = min(best, self._with_count(recipe, count, to_beat))
        return best

    def _kept(self, recipe: Recipe, count: int) -> float:
        """The share of one part's activations that there is room for. It may be more than 1."""
        assert recipe.memory_limit is not None
        whole = self._figures(recipe, 1)
        sums = whole.gradients if count > 1 else 0
        return (recipe.memory_limit - whole.inputs - sums) * count / max(whole.temporaries, 1)

    def _with_count(self, recipe: Recipe, count: int, to_beat: float) -> Estimate:
        assert recipe.memory_limit is not None
        whole, kept = self._figures(recipe, 1), min(self._kept(recipe, count), 1)
        room = recipe.memory_limit - whole.inputs
        least_kept = LEAST_KEPT if recipe.trains and recipe.recompute == "auto" else 1
        excess = max(whole.gradients - room, (least_kept - kept) * whole.temporaries / count, 0)
        # The compiler frees first what is cheapest to compute again, so the cost rises faster than
        # the share that it frees.
        repeated = whole.seconds * FORWARD_SHARE * (1 - kept) ** 2
        if excess > 0 or count == 1 or whole.seconds + repeated >= to_beat:
            return Estimate(excess, whole.seconds + repeated, count)
        try:
            return Estimate(0, self._figures(recipe, count).seconds + repeated, count)
        except sw.ShardingError:  # the model needs all its rows at once
            return Estimate(math.inf, math.inf, count)

    def _figures(self, recipe: Recipe, count: int) -> _Figures:
        """With no limit, and so with no recomputation by the compiler."""
        recipe = dataclasses.replace(
            recipe,
            memory_limit=None,
            microbatches=count,
            recompute="full" if recipe.checkpoints else "none",
        )

        def of_shallow(config: Any) -> list[float]:
            model = pretrained.build(config, recipe.dtype)
            if not self._batch:
                batch = pretrained.example_batch(model, self.rows, self.length, recipe.trains)
                self._batch = sw.tree_map(on_device, batch)
            plan = model_plan.plan(model, self._batch, recipe).plan
            inputs = json.loads(plan.to_json())["memory"]["input_bytes"]
            trained = [p for p in model.parameters() if recipe.trains and p.requires_grad]
            gradients = sum(map(_bytes_on_a_device, trained))
            return [plan.estimated_seconds, inputs, plan.peak_bytes - inputs, gradients]

        if recipe not in self._known:
            self._known[recipe] = _Figures(*self._extended(of_shallow))
        return self._known[recipe]

    def _extended(self, figures_of: Callable[[Any], list[float]]) -> list[float]:
        """The figures of the whole model, from those of the shallow ones."""
        found = [figures_of(config) for config in self._configs]
        pairs = zip(found[0], found[-1], strict=True)
        return [one + max(two - one, 0) * (self.layers - 1) for one, two in pairs]


def _bytes_on_a_device(weight: Any) -> int:
    mark = annotation_of(weight)
    shape = weight.shape if mark is None else [max(mark.sizes(d)) for d in range(weight.ndim)]
    return int(math.prod(shape) * weight.element_size())
