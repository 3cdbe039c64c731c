"""Checks a function of tensors against NumPy on the whole arrays, over random meshes and cuts.

SHARDWISE_TEST_ROUNDS multiplies the number of random cases. A failure prints its case, whose seed
depends only on the test's name and the round.
"""

import contextlib
import math
import os
import zlib
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

import shardwise as sw

ROUNDS = int(os.environ.get("SHARDWISE_TEST_ROUNDS", "1"))

FLOATS = (sw.float16, sw.bfloat16, sw.float32, sw.float64)
SIGNED = (sw.int8, sw.int16, sw.int32, sw.int64)
UNSIGNED = (sw.uint8, sw.uint16, sw.uint32, sw.uint64)
INTEGERS = SIGNED + UNSIGNED
NUMBERS = INTEGERS + FLOATS
DTYPES = (sw.bool, *NUMBERS)

# Relative to the largest magnitude in the result, or to 1.
TOLERANCES = {sw.float16: 4e-3, sw.bfloat16: 3e-2, sw.float32: 2e-5, sw.float64: 1e-11}


class Draw:
    """Random shapes, arrays of one dtype, meshes and specs.

    Large shapes span several of a kernel's tiles, and are shared among a device's threads.
    """

    def __init__(self, *seed, dtype=sw.float32, large=False):
        self.rng = np.random.default_rng(zlib.crc32(repr(seed).encode()))
        self.dtype, self.large = dtype, large

    def integer(self, low, high):
        """From low to high, both included."""
        return int(self.rng.integers(low, high + 1))

    def chance(self, probability=0.5):
        return bool(self.rng.random() < probability)

    def pick(self, *options):
        return options[self.integer(0, len(options) - 1)]

    def length(self, least=0):
        """Mostly short; sometimes empty, or longer than a few SIMD vectors."""
        if self.large and self.chance(0.7):
            return self.integer(60, 400)
        if least == 0 and self.chance(0.04):
            return 0
        return self.integer(16, 70) if self.chance(0.12) else self.integer(max(least, 1), least + 7)

    def shape(self, min_rank=0, max_rank=4, least=0):
        rank = max(self.integer(min_rank, max_rank), self.integer(min_rank, min(max_rank, 2)))
        most = 200_000 if self.large else 4000
        while math.prod(shape := tuple(self.length(least) for _ in range(rank))) > most:
            pass
        return shape

    def small_shape(self, max_rank=2):
        return tuple(
            self.pick(0, *range(1, 6), *range(1, 6)) for _ in range(self.integer(0, max_rank))
        )

    def broadcastable(self, shape):
        """A shape that broadcasts to `shape`."""
        if self.chance():
            return shape
        return tuple(self.pick(n, n, 1) for n in shape[self.integer(0, len(shape)) :])

    def axis(self, rank):
        return self.integer(-rank, rank - 1)

    def permutation(self, count):
        return tuple(self.rng.permutation(count).tolist())

    def axes(self, rank):
        """None, one axis, or a tuple of them."""
        if rank == 0 or self.chance(0.2):
            return None
        return self.axis(rank) if self.chance() else self.permutation(rank)[: self.integer(0, rank)]

    def array(self, shape, low=-3.0, high=3.0):
        if self.dtype == sw.bool:
            return np.asarray(self.rng.random(shape) < 0.5)
        if self.dtype in FLOATS:
            return np.asarray(self.rng.uniform(low, high, shape)).astype(self.dtype)
        low = math.ceil(max(low, 0) if self.dtype in UNSIGNED else low)
        return np.asarray(self.rng.integers(low, math.floor(high) + 1, shape)).astype(self.dtype)

    def indices(self, shape, length):
        dtype = self.pick(sw.int64, sw.int64, sw.int32, sw.int8, sw.uint8, sw.uint64)
        low = 0 if dtype in UNSIGNED else -min(length, 128)
        return np.asarray(self.rng.integers(low, min(length, 128), shape)).astype(dtype)

    def mesh(self):
        while math.prod(sizes := [self.pick(1, 2, 2, 3, 4) for _ in range(self.integer(1, 3))]) > 8:
            pass
        axes = dict(zip("xyz", sizes, strict=False))
        return sw.Mesh(axes, devices=self.permutation(math.prod(sizes)) if self.chance() else None)

    def is_placed(self):
        """Whether an argument gets a layout, rather than join the others."""
        return self.chance(0.9)

    def spec(self, mesh, shape):
        owners = [[] for _ in shape]
        for name in self.rng.permutation(list(mesh.shape)).tolist():
            if shape and self.chance(0.8):
                self.pick(*owners).append(name)
        return tuple(self._entry(mesh, tuple(o), n) for o, n in zip(owners, shape, strict=True))

    def _entry(self, mesh, axes, length):
        if not axes:
            return None
        parts = math.prod(mesh.shape[name] for name in axes)
        if self.chance(0.55):
            return axes
        if self.chance(0.3):
            return sw.Split(axes, weights=[self.integer(1, 4) for _ in range(parts)])
        cuts = np.sort(self.rng.integers(0, length + 1, parts - 1))
        return sw.Split(axes, sizes=np.diff(cuts, prepend=0, append=length).tolist())


@dataclass
class Case:
    """`ours` takes tensors; `reference` takes the same arrays, with floats in float64."""

    ours: Callable
    reference: Callable
    arrays: list
    description: str
    float_dtype: np.dtype  # of the results that the reference gives as floats
    exact: bool = False
    mesh: sw.Mesh | None = None


def widened(array):
    return array.astype(np.float64) if array.dtype in FLOATS else array


def as_list(results):
    return list(results) if isinstance(results, (list, tuple)) else [results]


def assert_matches(actual, expected, *, tolerance=None):
    """Shapes and special values agree, and the rest within the tolerance of actual's dtype."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert actual.shape == expected.shape
    if actual.dtype not in FLOATS:
        return np.testing.assert_array_equal(actual, expected)
    if tolerance is None:
        tolerance = TOLERANCES[actual.dtype]
    with np.errstate(all="ignore"):
        expected = widened(expected.astype(actual.dtype))
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=1)
    np.testing.assert_allclose(widened(actual), expected, rtol=0, atol=tolerance * scale)


def boxes(tensor):
    return [shard.index for shard in tensor.shards()]


def read_checked(tensor):
    """The whole value, after checking that the shards are exactly its boxes and cover it."""
    whole, covered = tensor.numpy(), np.zeros(tensor.shape, bool)
    for shard in tensor.shards():
        assert shard.data.shape == whole[shard.index].shape
        assert shard.data.tobytes() == whole[shard.index].tobytes()
        covered[shard.index] = True
    assert covered.all() or sw.process_count() > 1
    return whole


def bytes_exchanged(function, *tensors):
    """The results of a function of resident tensors, and what it moved between devices."""
    sw.sync(*tensors)
    sw.reset_metrics()
    results = function(*tensors)
    sw.sync(results)
    return results, sw.metrics()["bytes_exchanged"]


@contextlib.contextmanager
def _placed(case, draw):
    """Yields the arrays as tensors in random layouts, and jit or the identity."""
    mesh = case.mesh or draw.mesh()
    specs = [draw.spec(mesh, a.shape) if draw.is_placed() else None for a in case.arrays]
    tensors = [
        sw.asarray(array) if spec is None else sw.shard(array, mesh, spec)
        for array, spec in zip(case.arrays, specs, strict=True)
    ]
    is_resident, is_jitted = draw.chance(), draw.chance(0.3)
    try:
        if is_resident:
            sw.sync(tensors)
        with np.errstate(all="ignore"):
            yield tensors, sw.jit if is_jitted else lambda function: function
    except Exception:
        print(f"{case.description}\n{mesh}\n{specs}\n{is_resident=} {is_jitted=}")
        raise


def check_values(case, draw):
    with _placed(case, draw) as (tensors, wrap):
        results = as_list(wrap(case.ours)(*tensors))
        references = as_list(case.reference(*map(widened, case.arrays)))
        for result, reference in zip(results, map(np.asarray, references), strict=True):
            assert not any(result is tensor for tensor in tensors)
            is_float = reference.dtype in FLOATS
            assert result.dtype == (case.float_dtype if is_float else reference.dtype)
            assert_matches(read_checked(result), reference, tolerance=0 if case.exact else None)


def check_gradients(case, draw):
    """In float64 against finite differences of the reference, and otherwise against float64."""
    wide = [widened(array) for array in case.arrays]
    varied = [i for i, array in enumerate(wide) if array.dtype == np.float64]
    with np.errstate(all="ignore"):
        outputs = [np.asarray(output) for output in as_list(case.reference(*wide))]
    weights = [draw.rng.integers(-4, 5, output.shape) / 4 for output in outputs]

    def loss(function, values, arguments, to_float64):
        arguments = dict(enumerate(arguments)) | dict(zip(varied, values, strict=True))
        results = zip(as_list(function(*arguments.values())), weights, strict=True)
        return sum((to_float64(r) * w).sum() for r, w in results if r.dtype in FLOATS)

    def gradient_of_ours(*tensors):
        def ours(values):
            return loss(case.ours, values, tensors, lambda x: sw.astype(x, sw.float64))

        return sw.grad(ours)([tensors[i] for i in varied])

    with _placed(case, draw) as (tensors, wrap):
        gradients = wrap(gradient_of_ours)(*tensors)
        for i, gradient in zip(varied, gradients, strict=True):
            assert (gradient.shape, gradient.dtype) == (tensors[i].shape, tensors[i].dtype)
            assert tensors[i].annotation is None or boxes(gradient) == boxes(tensors[i])
        values = [read_checked(gradient) for gradient in gradients]

        if any(value.dtype != np.float64 for value in values):
            precise = gradient_of_ours(*map(sw.asarray, wide))
            for value, expected in zip(values, precise, strict=True):
                assert_matches(value, expected, tolerance=4 * TOLERANCES[value.dtype])
            return
        for i, value in zip(varied, values, strict=True):
            step = 1e-7 * draw.rng.standard_normal(value.shape)
            above, below = (
                loss(
                    case.reference,
                    [wide[j] + s if j == i else wide[j] for j in varied],
                    wide,
                    np.asarray,
                )
                for s in (step, -step)
            )
            size = sum(np.abs(o[np.isfinite(o)]).sum() for o in outputs if o.dtype in FLOATS)
            slack = 1e-5 * np.linalg.norm(value * step) + 1e-14 * (1 + size)
            assert abs((above - below) / 2 - (value * step).sum()) <= slack, f"argument {i}"


def check_second_gradients(case, draw):
    """In float64, the Hessian times a vector against finite differences of our gradient."""
    varied = [i for i, array in enumerate(case.arrays) if array.dtype == np.float64]
    steps = [1e-7 * draw.rng.standard_normal(case.arrays[i].shape) for i in varied]

    def gradient(values, arguments):
        def loss(values):
            given = dict(enumerate(arguments)) | dict(zip(varied, values, strict=True))
            results = as_list(case.ours(*given.values()))
            return sum(sw.sum(sw.tanh(result)) for result in results if result.dtype in FLOATS)

        return sw.grad(loss)(values)

    def product(*tensors):
        def slope(values):
            return sum(sw.sum(g * s) for g, s in zip(gradient(values, tensors), steps, strict=True))

        return sw.grad(slope)([tensors[i] for i in varied])

    with _placed(case, draw) as (tensors, wrap):
        above, below = (
            gradient([tensors[i] + sign * s for i, s in zip(varied, steps, strict=True)], tensors)
            for sign in (1, -1)
        )
        for value, high, low in zip(wrap(product)(*tensors), above, below, strict=True):
            assert_matches(value * 1e7, (high - low) * 5e6, tolerance=1e-4)
