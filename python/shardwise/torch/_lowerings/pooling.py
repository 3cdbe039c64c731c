"""Maximum and average pooling, one dimension at a time.

A window of fixed size is a few strided slices, so a split image exchanges only its halo.
"""

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

import shardwise as sw
from shardwise import Tensor
from shardwise.torch._lowerings.operands import (
    Ints,
    along,
    aten,
    constant,
    is_float,
    lowest,
    masked,
    per_dimension,
    shaped,
    widened,
)
from shardwise.torch._lowerings.primitives import Lookup, narrow, pad_axis, pulled_back, record
from shardwise.torch._lowerings.registry import Lowering, Result, lowers

Pair = tuple[Tensor, Tensor]
Results = tuple[Result, Result]

# Beyond this many places in a kernel, a scatter is less work than a slice for each.
_MOST_TAPS = 49


class _Window(NamedTuple):
    """How a kernel slides along `axis`, which counts from the end, to give `outputs` values."""

    axis: int
    outputs: int
    kernel: int
    stride: int
    padding: int
    dilation: int

    def covers(self, x: Tensor) -> bool:
        return (
            self.outputs == 1 == self.dilation and self.kernel - self.padding >= x.shape[self.axis]
        )

    def taps(self, x: Tensor, fill: float) -> list[Tensor]:
        """For each place in the kernel, what every window has there."""
        span = (self.outputs - 1) * self.stride + (self.kernel - 1) * self.dilation + 1
        after = max(span - self.padding - x.shape[self.axis], 0)
        padded = pad_axis(x, self.axis, self.padding, after, fill)
        starts = range(0, self.kernel * self.dilation, self.dilation)
        return [narrow(padded, self.axis, start, self.outputs, self.stride) for start in starts]


def _windows(
    rank: int, shape: Ints, kernel: Ints, stride: Ints, padding: int | Ints, dilation: int | Ints
) -> list[_Window]:
    """The last dimension comes first. `shape` is the result's, so it tells of `ceil_mode`."""
    settings = [per_dimension(v, rank) for v in (kernel, stride or kernel, padding, dilation)]
    axes = range(-1, -1 - rank, -1)
    return [_Window(axis, shape[axis], *[values[axis] for values in settings]) for axis in axes]


def _places(x: Tensor, rank: int) -> Tensor:
    """The row-major index of each element within its image."""
    return sw.reshape(sw.arange(math.prod(x.shape[-rank:])), x.shape[-rank:])


def _best_along(x: Tensor, places: Tensor, axis: int) -> Pair:
    """As PyTorch's scan finds it: the first maximum, or the last NaN."""
    best = sw.max(x, axis, keepdims=True)
    first = sw.min(sw.where(x == best, places, np.iinfo(np.int64).max), axis, keepdims=True)
    last_nan = sw.max(masked(sw.isnan(x), places), axis, keepdims=True)
    return best, sw.where(sw.isnan(best), last_nan, first)


def _best_of_taps(x: Tensor, places: Tensor, window: _Window) -> Pair:
    (best, place), *rest = zip(
        window.taps(x, lowest(x.dtype)), window.taps(places, -1), strict=True
    )
    for tap, (value, its_place) in enumerate(rest):
        wins = (value > best) | sw.isnan(value)
        if tap * window.dilation < window.padding:  # even the lowest value beats padding
            wins = wins | (place < constant(0, place))
        best, place = sw.where(wins, value, best), sw.where(wins, its_place, place)
    return best, sw.broadcast_to(place, best.shape)


def _max_pool(
    rank: int,
    results: Results,
    x: Tensor,
    kernel: Ints,
    stride: Ints = (),
    padding: int | Ints = 0,
    dilation: int | Ints = 1,
    ceil_mode: bool = False,
) -> Pair:
    places = _places(x, rank)
    for window in _windows(rank, results[0].shape, kernel, stride, padding, dilation):
        if window.covers(x):
            x, places = _best_along(x, places, window.axis)
        else:
            x, places = _best_of_taps(x, places, window)
    return x, places


def _sent_to_places(
    rank: int, result: Result, gradient: Tensor, x: Tensor, places: Tensor
) -> Tensor:
    """The gradient of any max pooling. A split image is exchanged whole."""
    coordinates = []
    for length in reversed(x.shape[1 - rank :]):
        coordinates.append(places % constant(length, places))
        places = places // constant(length, places)
    table_dims = [*range(x.ndim - rank), *[-1] * rank]
    return Lookup([places, *coordinates[::-1]], table_dims, range(x.ndim)).sums(x.shape, gradient)


def _max_pool_backward(
    rank: int,
    result: Result,
    gradient: Tensor,
    x: Tensor,
    kernel: Ints,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    ceil_mode: bool,
    winners: Tensor,
) -> Tensor:
    """Pixels that are a stride apart meet the same taps, so each such grid is a sum of slices."""
    windows = _windows(rank, gradient.shape, kernel, stride, padding, dilation)[::-1]
    if math.prod(window.kernel for window in windows) > _MOST_TAPS:
        return _sent_to_places(rank, result, gradient, x, winners)
    gradient = widened(gradient)
    reaches: list[list[tuple[int, slice]]] = []
    for window in windows:
        offsets = [tap * window.dilation - window.padding for tap in range(window.kernel)]
        length, before = x.shape[window.axis], max(offsets[-1], 0) // window.stride
        after = max(-((offsets[0] - length) // window.stride) - window.outputs, 0)
        gradient, winners = (pad_axis(t, window.axis, before, after) for t in (gradient, winners))
        # For each tap: the first pixel of its grid, and the windows in which it meets that grid.
        reaches.append([])
        for shift, first in (divmod(offset, window.stride) for offset in offsets):
            count = len(range(first, length, window.stride))
            reaches[-1].append((first, slice(before - shift, before - shift + count)))

    places, steps = _places(x, rank), [window.stride for window in windows]
    grids: dict[tuple[int, ...], Tensor] = {}
    for reach in itertools.product(*reaches):
        firsts, met = zip(*reach, strict=True)
        pixels = places[tuple(map(slice, firsts, x.shape[-rank:], steps))]
        if pixels.size:
            term = masked(winners[(..., *met)] == pixels, gradient[(..., *met)])
            grids[firsts] = grids[firsts] + term if firsts in grids else term
    leading = x.ndim - rank
    return record(
        "update_slice",
        sw.zeros(x.shape, gradient.dtype),
        *grids.values(),
        starts=[start for firsts in grids for start in (*[0] * leading, *firsts)],
        steps=[*[1] * leading, *steps] * len(grids),
    )


def _averaged(
    x: Tensor, windows: Sequence[_Window], counts_padding: bool, divisor: int | None
) -> Tensor:
    sizes = sw.ones((), sw.int64)
    for window in windows:
        margin = window.padding if counts_padding else 0
        starts = sw.arange(window.outputs) * window.stride - window.padding
        ends = sw.minimum(starts + window.kernel, x.shape[window.axis] + margin)
        sizes = sizes * along(ends - sw.maximum(starts, -margin), window.axis, x.ndim)
        if window.covers(x):
            x = sw.sum(x, window.axis, keepdims=True)
        else:
            x = functools.reduce(operator.add, window.taps(x, 0))
    if divisor is not None:
        sizes = sw.full((), divisor)
    return x / sizes if is_float(x.dtype) else sw.sign(x) * sw.sign(sizes) * (abs(x) // abs(sizes))


def _avg_pool(
    rank: int,
    result: Result,
    x: Tensor,
    kernel: Ints,
    stride: Ints = (),
    padding: int | Ints = 0,
    ceil_mode: bool = False,
    counts_padding: bool = True,
    divisor: int | None = None,
) -> Tensor:
    windows = _windows(rank, result.shape, kernel, stride, padding, 1)
    return _averaged(widened(x), windows, counts_padding, divisor)


def _avg_pool_backward(
    rank: int, result: Result, gradient: Tensor, x: Tensor, *rest: Any
) -> Tensor:
    pooled = Result(gradient.shape, gradient.dtype)
    return pulled_back(lambda at: _avg_pool(rank, pooled, at, *rest), x, gradient)


def _adaptive_windows(x: Tensor, axis: int, outputs: int, repeats_last: bool) -> Pair:
    """`x` with `axis` as (window, place in it), and each window's size.

    Shorter windows are filled up with zeros, or with their last element.
    """
    length, axis = x.shape[axis], axis % x.ndim
    if outputs and length % outputs == 0:
        shape = (*x.shape[:axis], outputs, length // outputs, *x.shape[axis + 1 :])
        return shaped(x, shape), sw.full((1,), length // outputs)
    bounds = np.arange(outputs + 1)[:, None] * length
    starts, ends = bounds[:-1] // max(outputs, 1), -(-bounds[1:] // max(outputs, 1))
    table = starts + np.arange((ends - starts).max(initial=1))
    table = np.where(table < ends, table, ends - 1 if repeats_last else -1)
    lookup = Lookup.of_slices(x.ndim, axis, sw.asarray(table), "drop")
    return lookup.read(x), sw.asarray((ends - starts)[:, 0])


def _adaptive_avg_pool(rank: int, result: Result, x: Tensor, *size: Any) -> Tensor:
    x = widened(x)
    for axis in range(-rank, 0):
        windows, sizes = _adaptive_windows(x, axis, result.shape[axis], repeats_last=False)
        x = sw.sum(windows, axis) / along(sizes, axis, x.ndim)
    return x


def _adaptive_avg_pool_backward(rank: int, result: Result, gradient: Tensor, x: Tensor) -> Tensor:
    pooled = Result(gradient.shape, gradient.dtype)
    return pulled_back(lambda at: _adaptive_avg_pool(rank, pooled, at), x, gradient)


def _adaptive_max_pool(rank: int, results: Results, x: Tensor, size: Ints) -> Pair:
    places = _places(x, rank)
    for axis in range(-1, -1 - rank, -1):
        outputs = results[0].shape[axis]
        x, places = (_adaptive_windows(t, axis, outputs, repeats_last=True)[0] for t in (x, places))
        x, places = (sw.squeeze(t, axis) for t in _best_along(x, places, axis))
    return x, places


_BY_RANK: dict[str, Lowering] = {
    "max_pool{}d_with_indices": _max_pool,
    "max_pool{}d_with_indices_backward": _max_pool_backward,
    "adaptive_max_pool{}d": _adaptive_max_pool,
    "adaptive_max_pool{}d_backward": _sent_to_places,
    "avg_pool{}d": _avg_pool,
    "avg_pool{}d_backward": _avg_pool_backward,
    "_adaptive_avg_pool{}d": _adaptive_avg_pool,
    "_adaptive_avg_pool{}d_backward": _adaptive_avg_pool_backward,
}
for _rank, (_name, _lowering) in itertools.product((2, 3), _BY_RANK.items()):
    lowers(getattr(aten, _name.format(_rank)).default)(functools.partial(_lowering, _rank))
