"""Asks the time model about the parts of a step, with plans that take a fraction of a second.

A *probe* is the plan of one microbatch, for the model with one layer and with two, on only the
devices that share a layer's work. Its figures are extended to the whole depth.
"""

import dataclasses
import functools
import json
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import shardwise as sw
from shardwise.torch._integrations import pretrained
from shardwise.torch._models import model_plan
from shardwise.torch._models.recipe import Recipe
from shardwise.torch._models.stacked_experts import stacked_experts

AMPLE_MEMORY = 1 << 60
PARTS = 8  # so many that the compiler gathers weights once, outside the microbatches
LARGE_TENSOR = 1 << 28  # in elements: the time of a pass over it is all bandwidth


class Group(NamedTuple):
    """The devices that share a layer's work, and the rows that each has in a microbatch."""

    expert: int
    context: int
    model: int
    rows: int


class Probe(NamedTuple):
    """One microbatch's way through all layers, on one device of a Group."""

    seconds: float
    exchange_seconds: float  # the part of them in which it only exchanges
    saved_bytes: float  # what the layers keep for the backward pass
    working_bytes: float  # all other temporaries, such as logits
    result_bytes: float  # what a forward pass returns

    def times(self, factor: float) -> "Probe":
        return Probe(*(figure * factor for figure in self))


class Weights(NamedTuple):
    """Some weights of the whole model."""

    matrices: float
    elements: float
    trained: float  # of the elements
    bytes: float


class Prober:
    """For one model, one length of rows, and one recipe, of whose mesh only the backend counts."""

    def __init__(self, config: Any, recipe: Recipe, length: int) -> None:
        self.layers, self._configs = pretrained.shallow_configs(config)
        self.length, self._recipe = length, recipe
        self.can_split = True  # into microbatches; the first probe finds out
        self.update_seconds = 0.0  # of the optimizer, if one device had all the weights
        self.layer_share = 1 / self.layers  # of a microbatch's time
        self._gathers: dict[tuple[int, int], tuple[float, float]] = {}

        models = [recipe.adapt(pretrained.build(c, recipe.dtype)) for c in self._configs]
        self.dense = Weights(*self._extended([_weights_of(m, False) for m in models]))
        self.routed = Weights(*self._extended([_weights_of(m, True) for m in models]))
        stacks = stacked_experts(models[-1])
        self.experts = max(map(len, stacks), default=1)
        largest = max(weight.numel() for weight in models[-1].parameters() if weight not in stacks)
        self.largest_share = largest / self.dense.elements
        self.has_tokens = models[-1].main_input_name == "input_ids"

    def probe(self, group: Group) -> Probe:
        try:
            return self._probe(group, PARTS if self.can_split else 1)
        except sw.ShardingError:
            if group[:3] != (1, 1, 1) or not self.can_split:
                raise
        self.can_split = False  # on one device, only a model that needs all its rows at once fails
        return self._probe(group, 1)

    def _probe(self, group: Group, count: int) -> Probe:
        sizes = {"expert": group.expert, "context": group.context, "model": group.model}
        shape = {"data": 1} | {axis: size for axis, size in sizes.items() if size > 1}
        recipe = dataclasses.replace(
            self._recipe,
            mesh=sw.Mesh(shape, backend=self._recipe.mesh.backend),
            layout="tensor" if self._recipe.layout == "tensor" and group.model > 1 else "axes",
            memory_limit=AMPLE_MEMORY,
            microbatches=count,
            schedule=None,
        )
        found = []
        for config in self._configs:
            model = pretrained.build(config, recipe.dtype)
            rows = count * group.expert * group.rows
            batch = pretrained.example_batch(model, rows, self.length, recipe.trains)
            found.append(_figures_of(model_plan.plan(model, batch, recipe).plan))
        working, exchanging, temporaries, results, outside = self._extended(found)
        seconds = working + exchanging
        if group[:3] == (1, 1, 1):
            self.update_seconds = outside
            if len(found) > 1:
                self.layer_share = max(found[1][0] - found[0][0], 0) / working
        saved = max(found[-1][2] - found[0][2], 0) * self.layers
        saved = min(saved, temporaries) if len(found) > 1 else temporaries
        return Probe(seconds, exchanging, saved, temporaries - saved, results)

    def _extended(self, found: Sequence[Sequence[float]]) -> list[float]:
        """The figures of the whole model, from those of the shallow ones."""
        pairs = zip(found[0], found[-1], strict=True)
        return [one + max(two - one, 0) * (self.layers - 1) for one, two in pairs]

    @functools.cached_property
    def seconds_per_byte(self) -> float:
        """Of an elementwise kernel, for each byte that it reads or writes."""
        return self._seconds(lambda x: x + x, {"x": 1}, LARGE_TENSOR) / (8 * LARGE_TENSOR)

    def gather_seconds(self, devices: int, apart: int, size: float, count: float) -> float:
        """The time to gather `count` tensors, of `size` bytes together, among devices whose numbers
        are that far apart. A reduce-scatter takes as long."""
        if devices == 1 or size == 0:
            return 0
        key = devices, min(apart, self.host_size)
        if key not in self._gathers:
            axes = {"x": devices, "between": key[1]}
            small, large = (
                self._seconds(lambda x: sw.shard(x, x.sharding.mesh, ()), axes, elements)
                for elements in (devices, devices * math.ceil(LARGE_TENSOR / devices))
            )
            self._gathers[key] = small, (large - small) / (4 * LARGE_TENSOR)
        latency, per_byte = self._gathers[key]
        return count * latency + size * per_byte

    @functools.cached_property
    def host_size(self) -> int:
        mesh = self._recipe.mesh
        return mesh.backend.devices_per_host if isinstance(mesh.backend, sw.Hardware) else 1

    def _seconds(self, f: Callable[[Any], Any], axes: dict[str, int], elements: int) -> float:
        mesh = sw.Mesh(axes, backend=self._recipe.mesh.backend)
        x = sw.placeholder((elements,), sw.float32, mesh, ("x",))
        return sw.jit(f).compile(x).plan.estimated_seconds


def _weights_of(model: Any, are_routed: bool) -> Weights:
    stacks = stacked_experts(model)
    own = [weight for weight in model.parameters() if (weight in stacks) == are_routed]
    return Weights(
        sum(weight.ndim > 1 for weight in own),
        sum(weight.numel() for weight in own),
        sum(weight.numel() for weight in own if model.training and weight.requires_grad),
        sum(weight.numel() * weight.element_size() for weight in own),
    )


def _figures_of(plan: sw.Plan) -> list[float]:
    """One microbatch's work, exchanges, temporaries and results; and all other seconds."""
    facts, count = json.loads(plan.to_json()), plan.microbatches
    whole = {key: facts[key] for key in ("estimated_seconds", "exchange_seconds")}
    loops = facts["loops"] if count > 1 else [whole | facts["memory"]]
    seconds = sum(loop["estimated_seconds"] for loop in loops)
    exchanging = sum(loop["exchange_seconds"] for loop in loops)
    return [
        (seconds - exchanging) / count,
        exchanging / count,
        max(loop["arena_bytes"] for loop in loops),
        facts["memory"]["output_bytes"] / count,
        plan.estimated_seconds - seconds,
    ]
