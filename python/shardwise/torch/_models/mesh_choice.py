"""The sizes of the axes of the layout "axes" that a number of devices may have."""

import math
from collections.abc import Iterator

from shardwise import _core
from shardwise.torch._models.estimates import Estimator, Sizes, divisors
from shardwise.torch._models.recipe import Recipe

LEAST_TOKENS = 1024  # of a row, on each device of a context axis


def possible_sizes(devices: int, estimator: Estimator) -> Iterator[Sizes]:
    """All that leave no device without a row. A stage has a layer or more, `expert` divides the
    experts, and `model` stays in a host unless the batch has too few rows for anything else."""
    prober, rows = estimator.prober, estimator.rows
    longest = prober.length // LEAST_TOKENS if prober.has_tokens else 1
    for stage in _divisors_up_to(devices, prober.layers):
        for context in _divisors_up_to(devices // stage, longest):
            left = devices // (stage * context)
            widths = [n for n in divisors(left) if left // n <= rows]
            for model in [n for n in widths if n <= max(prober.host_size, widths[0])]:
                parts = left // model
                for expert in (n for n in divisors(parts) if prober.experts % n == 0):
                    for data in divisors(parts // expert):
                        yield Sizes(stage, parts // (expert * data), data, expert, context, model)


def sizes_of(recipe: Recipe) -> Sizes | None:
    """The sizes under "axes" that split a model as the recipe's layout does, if there are any."""
    if recipe.layout == "axes":
        return Sizes(**recipe.mesh.shape)
    sizes = [recipe.mesh.shape[axis] for axis in _core.axes_within_stage(recipe.mesh)] or [1]
    stage = recipe.mesh.size // math.prod(sizes)
    if recipe.layout == "tensor":
        return Sizes(stage, data=math.prod(sizes[:-1]), model=sizes[-1])
    if recipe.layout == "fsdp":
        return Sizes(stage, data=math.prod(sizes))
    return Sizes(stage, replica=math.prod(sizes)) if recipe.layout == "data" else None


def _divisors_up_to(number: int, most: int) -> list[int]:
    return [n for n in divisors(number) if n <= max(most, 1)]
