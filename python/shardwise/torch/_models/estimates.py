"""Estimates a model's step for any sizes of axes, count of microbatches and schedule.

A plan of a deep model takes many seconds, and there are thousands of such settings. So the step is
put together from parts whose times and bytes the time model gives (see `probes`). The estimates
choose what is then planned in full.
"""

import heapq
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import shardwise as sw
from shardwise.torch._models.probes import Group, Probe, Prober, Weights
from shardwise.torch._models.recipe import Recipe

LEAST_KEPT = 1 / 16  # of the activations, which recomputation cannot free
FORWARD_SHARE = 1 / 3  # of a microbatch's time
CUTS_IN_A_LAYER = 2  # the places where a stage may end
MOST_CHUNKS = 8  # of the model, on each stage of an interleaved schedule
TRANSFER_DELAY = 1.5  # by which transfers and unequal chunks lengthen an interleaved bubble
EXCHANGE_DRAG = 0.15  # about what a kernel loses beside an exchange
GATHER_SHARE = 1 / 4  # of a layer's exchanges: those that gather the inputs of its products

# What a deferred weight gradient holds, over what the forward pass has kept. It is the operands of
# each product, on the last stage, and no recomputation frees them.
DEFERRED_SHARE = 1.2

AXIS_DOUBT = 0.01  # what each axis adds to an estimate, so that of two close ones the simpler wins

ROWS_STEP = 4  # probes have a power of this many rows, and stand for the counts up to the next
MANY_TOKENS = 1 << 14  # on a device; more in a microbatch make its kernels no more efficient
MOST_PROBES = 24


class Sizes(NamedTuple):
    """Of the axes of the layout "axes", in the order of the mesh."""

    stage: int = 1
    replica: int = 1
    data: int = 1
    expert: int = 1
    context: int = 1
    model: int = 1

    @property
    def parts_of_batch(self) -> int:
        return self.replica * self.data * self.expert

    def axes(self) -> dict[str, int]:
        return {axis: size for axis, size in self._asdict().items() if size > 1} or {"data": 1}


class Setting(NamedTuple):
    sizes: Sizes
    microbatches: int
    schedule: str | None


class Seconds(NamedTuple):
    """Where the time of a step goes."""

    work: float  # if it were shared out perfectly
    small_pieces: float  # what smaller kernels, and adding up microbatches, add to it
    layer_exchanges: float
    weight_exchanges: float
    recomputation: float
    idle: float


class Estimate(NamedTuple):
    """The better of two is the lesser."""

    excess: float  # the bytes by which it does not fit
    seconds: float
    setting: Setting
    parts: Seconds


class _State(NamedTuple):
    """What weights, gradients and the optimizer cost a device."""

    resident_bytes: float = 0
    gradient_bytes: float = 0
    copy_bytes: float = 0  # what keeping weights gathered and cast through all microbatches adds
    cast_seconds: float = 0
    gather_seconds: float = 0
    reduce_seconds: float = 0  # over the axes that split weights
    add_seconds: float = 0  # of one microbatch's gradients to their split sums
    whole_add_seconds: float = 0  # and to sums that are reduced once
    replica_seconds: float = 0  # to reduce gradients over replicas, and as long to gather weights


def divisors(number: int) -> list[int]:
    small = [n for n in range(1, math.isqrt(number) + 1) if number % n == 0]
    return sorted({*small, *(number // n for n in small)})


class Estimator:
    """For one model, one shape of batch, and what the recipe fixes apart from the mesh's shape."""

    def __init__(self, config: Any, recipe: Recipe, rows: int, length: int) -> None:
        self.prober, self.recipe, self.rows = Prober(config, recipe, length), recipe, rows
        self._probes: dict[Group, Probe] = {}
        self._bounds: dict[Group, Probe] = {}
        self._refused: set[Group] = set()
        self._states: dict[Sizes, _State] = {}

    def settings(self, sizes: Sizes) -> Iterator[Setting]:
        """The counts and schedules that are worth trying for a mesh."""
        rows, asked = math.ceil(self.rows / sizes.parts_of_batch), self.recipe.microbatches
        for count in _counts(rows) if isinstance(asked, str) else [min(asked, rows)]:
            schedules: list[str | None] = [None]
            if sizes.stage > 1 and count > 1:
                schedules = [self.recipe.schedule or "1f1b"]
                if self.recipe.schedule is None and self.recipe.trains:
                    schedules += ["zero-bubble"]
                    schedules += ["interleaved"] * (self._chunks(sizes) > 1)
            for schedule in schedules:
                yield Setting(sizes, count, schedule)

    def ranked(
        self, settings: Iterable[Setting], on_probe: Callable[[Group], None] = lambda _: None
    ) -> Iterator[Estimate]:
        """The estimates, best first.

        A setting whose Group has not been probed is taken to be as efficient as the probes with
        larger pieces of work allow. Only when it is then the best is its Group probed.
        """
        if not self._probes:
            self._probe(self._group(Sizes(), self.rows), on_probe)
        queue = [(self._estimate(setting), len(self._probes)) for setting in settings]
        heapq.heapify(queue)
        while queue:
            estimate, known = heapq.heappop(queue)
            setting = estimate.setting
            group = self._group(setting.sizes, self._rows_of_part(setting))
            is_optional = setting.microbatches > 1 and self.recipe.microbatches == "auto"
            if group in self._refused or (is_optional and not self.prober.can_split):
                continue
            if known == len(self._probes) and group not in self._probes:
                if known >= MOST_PROBES and not estimate.excess:
                    continue
                try:
                    if known < MOST_PROBES:
                        self._probe(group, on_probe)
                except sw.ShardingError:  # the model cannot be split in that way
                    self._refused.add(group)
                    continue
            if known == len(self._probes):
                yield estimate
            else:
                heapq.heappush(queue, (self._estimate(setting), len(self._probes)))

    def _rows_of_part(self, setting: Setting) -> int:
        return math.ceil(self.rows / (setting.sizes.parts_of_batch * setting.microbatches))

    def _group(self, sizes: Sizes, rows: int) -> Group:
        enough = MANY_TOKENS * sizes.context / self.prober.length
        probed = 1
        while probed * ROWS_STEP <= rows and probed < enough:
            probed *= ROWS_STEP
        return Group(sizes.expert, sizes.context, sizes.model, probed)

    def _probe(self, group: Group, on_probe: Callable[[Group], None]) -> None:
        """Keeps the figures of one row, added up over the devices that share it, and without the
        time that adds up its gradients."""
        on_probe(group)
        probe = self.prober.probe(group)
        if self.prober.can_split:
            state = self._state(Sizes(1, 1, 1, *group[:3]))
            probe = probe._replace(seconds=max(probe.seconds - state.whole_add_seconds, 0))
        probe = probe.times(group.context * group.model / group.rows)
        # The peak of a shallow model may lie outside its layers, and then hides what those keep.
        if self._probes:
            probe = probe._replace(saved_bytes=max(probe.saved_bytes, self._whole.saved_bytes))
        self._probes[group] = probe
        self._bounds.clear()

    def _per_row(self, group: Group) -> Probe:
        if group not in self._probes and group not in self._bounds:
            coarser = [
                probe
                for other, probe in self._probes.items()
                if other.rows >= group.rows and all(map(int.__le__, other[:3], group[:3]))
            ]
            self._bounds[group] = max(coarser, default=self._whole)
        return self._probes.get(group) or self._bounds[group]

    @property
    def _whole(self) -> Probe:
        """The first probe, which has one device and the most rows."""
        return next(iter(self._probes.values()))

    def _estimate(self, setting: Setting) -> Estimate:
        """The compiler gathers weights once for all microbatches, if that is faster."""
        once = [self._estimate_with(setting, True)] if setting.microbatches > 1 else []
        return min([self._estimate_with(setting, False), *once])

    def _estimate_with(self, setting: Setting, gathers_once: bool) -> Estimate:
        sizes, count, _ = setting
        rows, state = self._rows_of_part(setting), self._state(sizes)
        per_row = self._per_row(self._group(sizes, rows))
        part = per_row.times(rows / (sizes.context * sizes.model * sizes.stage))
        excess, kept = self._fit(setting, part, gathers_once)

        # Parts may be uneven, and the fullest device has this many of the largest part's size.
        full_parts = math.ceil(self.rows / sizes.parts_of_batch) / rows
        exchanging = full_parts * part.exchange_seconds
        repeated = full_parts * self._repeated(part, per_row, kept)
        if gathers_once:
            upkeep = state.cast_seconds + count * state.whole_add_seconds
            waits, at_ends = 0.0, state.gather_seconds + state.reduce_seconds
        else:
            upkeep = count * (state.cast_seconds + state.add_seconds * (count > 1))
            waits, at_ends = count * self._exposed(state, part.seconds, count), 0.0
        at_ends += state.replica_seconds * (2 if count > 1 else 1)

        devices = math.prod(sizes)
        work = self.rows * self._whole.seconds / devices
        busy = full_parts * part.seconds + upkeep + repeated + waits
        parts = Seconds(
            work + self.prober.update_seconds / devices,
            busy - work - exchanging - repeated - waits,
            exchanging,
            waits + at_ends,
            repeated,
            busy * (self._slowest_stage(setting) * (1 + self._bubble(setting)) - 1),
        )
        return Estimate(excess, sum(parts) * (1 + AXIS_DOUBT * len(sizes.axes())), setting, parts)

    def _repeated(self, part: Probe, per_row: Probe, kept: float) -> float:
        """The seconds that a microbatch takes to make again the activations that are not kept.

        The compiler frees first what is cheapest. That is the copies which devices have gathered
        from each other, and after those the cost rises faster than the share that it frees.
        """
        own = min(self._whole.saved_bytes / max(per_row.saved_bytes, 1), 1) or 1
        gathering = GATHER_SHARE * part.exchange_seconds * min((1 - kept) / max(1 - own, 1e-9), 1)
        return gathering + part.seconds * FORWARD_SHARE * (1 - min(kept / own, 1)) ** 2

    def _exposed(self, state: _State, seconds: float, count: int) -> float:
        """How long a microbatch of that many seconds waits for weights and gradients to travel."""
        if not self.recipe.trains:
            return _left_over(state.gather_seconds, seconds)
        backward = (
            state.gather_seconds + state.reduce_seconds + state.replica_seconds * (count == 1)
        )
        return _left_over(state.gather_seconds, seconds * FORWARD_SHARE) + _left_over(
            backward, seconds * (1 - FORWARD_SHARE)
        )

    def _fit(self, setting: Setting, part: Probe, gathers_once: bool) -> tuple[float, float]:
        """The bytes by which it does not fit, and the share of its activations that it can keep."""
        assert self.recipe.memory_limit is not None
        (sizes, count, _), state = setting, self._state(setting.sizes)
        activations = part.saved_bytes * self._in_flight(setting) + part.working_bytes * sizes.stage
        room = self.recipe.memory_limit - state.resident_bytes - count * part.result_bytes
        if count > 1 or sizes.stage > 1:
            room -= state.gradient_bytes + state.copy_bytes * gathers_once
        may_free = self.recipe.trains and self.recipe.recompute == "auto"
        least = activations * (LEAST_KEPT if may_free else 1)
        if setting.schedule == "zero-bubble":
            least = max(least, DEFERRED_SHARE * part.saved_bytes * self._in_flight(setting))
        if count == 1:  # gradients take the place of activations
            least = max(least, state.gradient_bytes / sizes.replica)
        kept = min(max(room, 0) / max(activations, 1), 1) if may_free else 1
        return max(least - room, 0), kept

    def _in_flight(self, setting: Setting) -> float:
        """The microbatches whose activations the first stage holds at once."""
        stages, count = setting.sizes.stage, setting.microbatches
        if not self.recipe.trains:
            return 1
        if setting.schedule == "gpipe":
            return count
        further = (stages - 1) / self._chunks(setting.sizes)
        return min(count, stages + further * (setting.schedule == "interleaved"))

    def _chunks(self, sizes: Sizes) -> int:
        """On each stage, if it is interleaved: a power of two, each of about a layer or more."""
        layers = max(self.prober.layers / sizes.stage, 1)
        return int(min(2 ** round(math.log2(layers)), MOST_CHUNKS))

    def _bubble(self, setting: Setting) -> float:
        """The time in which the pipeline fills and drains, over the slowest stage's work."""
        shares = {
            "interleaved": min(TRANSFER_DELAY / self._chunks(setting.sizes), 1),
            "zero-bubble": FORWARD_SHARE,
        }
        stages, count = setting.sizes.stage, setting.microbatches
        share = shares.get(setting.schedule or "", 1) if count >= stages else 1
        return share * (stages - 1) / count

    def _slowest_stage(self, setting: Setting) -> float:
        """Its work over the mean. No stage can have less than the largest matrix."""
        stages, prober = setting.sizes.stage, self.prober
        if stages == 1:
            return 1
        piece = prober.layer_share / CUTS_IN_A_LAYER
        head = min(1 - prober.layers * prober.layer_share, prober.largest_share)
        return max(1 + stages * piece / 2, stages * head)

    def _state(self, sizes: Sizes) -> _State:
        if sizes not in self._states:
            inner = sizes.context * sizes.model
            dense = self._state_of(
                self.prober.dense, sizes, sizes.data * sizes.expert * sizes.context, sizes.model
            )
            apart = sizes.model if sizes.context > 1 else sizes.expert * inner
            routed = self._state_of(self.prober.routed, sizes, sizes.data * sizes.context, apart)
            self._states[sizes] = _State(*map(sum, zip(dense, routed, strict=True)))
        return self._states[sizes]

    def _state_of(self, weights: Weights, sizes: Sizes, shards: int, apart: int) -> _State:
        """For weights that are gathered from `shards` devices, whose numbers are `apart`."""
        if weights.elements == 0:
            return _State()
        recipe, prober = self.recipe, self.prober
        one_copy = math.prod(sizes) // sizes.replica
        share = shards / one_copy  # of the weights, that a device computes with
        matrices = weights.matrices / sizes.stage
        work_size = (recipe.compute_dtype or recipe.autocast or recipe.dtype).itemsize
        narrow, stored = share * weights.elements * work_size, share * weights.bytes
        sums = share * weights.trained * (4 if recipe.lora else recipe.dtype.itemsize)
        moments = 2 * sums / shards / (1 if recipe.layout == "data" else sizes.replica)
        is_cast = narrow < stored
        add_bytes = 2 * sums + share * weights.trained * work_size
        return _State(
            resident_bytes=stored / shards + moments,
            gradient_bytes=sums / shards,
            copy_bytes=narrow * (is_cast or shards > 1) + sums - sums / shards,
            cast_seconds=is_cast * (stored + narrow) / shards * prober.seconds_per_byte,
            gather_seconds=prober.gather_seconds(shards, apart, narrow, matrices),
            reduce_seconds=prober.gather_seconds(shards, apart, sums, matrices),
            add_seconds=add_bytes / shards * prober.seconds_per_byte,
            whole_add_seconds=add_bytes * prober.seconds_per_byte,
            replica_seconds=prober.gather_seconds(
                sizes.replica, one_copy // sizes.stage, sums / shards, matrices
            ),
        )


def _left_over(exchanging: float, working: float) -> float:
    """The time that exchanges add to the work that they run beside. Neither comes evenly, so they
    begin to show long before they take as long as the work."""
    return math.hypot(exchanging, working) - working + EXCHANGE_DRAG * min(exchanging, working)


def _counts(rows: int) -> list[int]:
    """Counts of microbatches, whose sizes are at least 1.4 times apart. They divide the rows, or
    are twice the one before where those that do lie far apart."""
    counts = [1]
    while counts[-1] < rows:
        near = range(math.ceil(1.4 * counts[-1]), min(2 * counts[-1], rows))
        counts.append(next((n for n in near if rows % n == 0), min(2 * counts[-1], rows)))
    return counts
