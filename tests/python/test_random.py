"""Random numbers and dropout. Seeds are fixed, and bounds are about five standard deviations."""

import math

import numpy as np
import pytest

import shardwise as sw
from harness import FLOATS, INTEGERS, ROUNDS, Draw, assert_matches, read_checked, widened
from references import erf

COUNT = 100_000
GENERATORS = {
    "uniform": sw.random.uniform,
    "normal": sw.random.normal,
    "normal float64": lambda seed, shape: sw.random.normal(seed, shape, sw.float64),
    "integers": lambda seed, shape: sw.random.integers(seed, shape, -5, 1000),
    "wide integers": lambda seed, shape: sw.random.integers(seed, shape, 0, 10**18),
    "dropout": lambda seed, shape: sw.nn.dropout(sw.ones(shape), 0.5, seed),
}


def assert_uniform(fractions, grid=0.0):
    """The Kolmogorov-Smirnov distance is small."""
    steps = np.arange(len(fractions)) / len(fractions)
    assert np.abs(np.sort(fractions) - steps).max() < 2.5 / math.sqrt(len(fractions)) + grid


@pytest.mark.parametrize("name", GENERATORS)
def test_values_depend_on_the_flat_index_alone(name):
    for number in range(8 * ROUNDS):
        draw = Draw(name, number)
        mesh, shape = draw.mesh(), draw.shape(1)
        expected = GENERATORS[name](number, math.prod(shape)).numpy().reshape(shape)
        sw.reset_metrics()
        x = sw.mark_sharding(GENERATORS[name](number, shape), mesh, draw.spec(mesh, shape))
        np.testing.assert_array_equal(read_checked(x), expected)
        assert sw.metrics()["bytes_exchanged"] == 0


def test_every_form_of_a_seed_agrees():
    expected = sw.random.uniform((-3, 4), 9).tolist()
    for seed in [[-3, 4], (np.int8(-3), sw.asarray(np.uint16(4))), ((-3,), 4)]:
        assert sw.random.uniform(seed, 9).tolist() == expected
    assert sw.jit(lambda step: sw.random.uniform((step, 4), 9))(np.int32(-3)).tolist() == expected


def test_seeds_and_functions_are_uncorrelated():
    rows = [generate(0, COUNT) for name, generate in GENERATORS.items() if " " not in name]
    rows += [sw.random.uniform(seed, COUNT) for seed in [1, 2**32, (0, 0), (0, 1), (1, 0)]]
    rows.append(sw.roll(rows[0], 1))
    correlations = np.corrcoef([row.numpy() for row in rows]) - np.eye(len(rows))
    assert np.abs(correlations).max() < 5 / math.sqrt(COUNT)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_float_distributions(dtype):
    uniform, normal = sw.random.uniform(1, COUNT, dtype), sw.random.normal(1, COUNT, dtype)
    assert uniform.dtype == normal.dtype == dtype
    fractions, values = widened(uniform.numpy()), widened(normal.numpy())
    assert fractions.min() >= 0
    assert fractions.max() < 1
    assert_uniform(fractions, sw.finfo(dtype).eps)
    assert_uniform((1 + erf(values / math.sqrt(2))) / 2, sw.finfo(dtype).eps)
    assert 3.5 < np.abs(values).max() < 6


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_integers_cover_their_range_evenly(dtype):
    low, most = sw.iinfo(dtype).min, sw.iinfo(dtype).max
    for count in [3, (most - low) // 3 * 2, most - low]:
        values = sw.random.integers(2, COUNT, low, low + count, dtype).numpy()
        assert values.dtype == dtype
        assert values.max() < low + count
        assert_uniform([(value - low) / count for value in values.tolist()], 1 / count)


def test_integers_of_a_wide_range_have_no_favourites():
    # Scaling 64 bits to 3 * 2**62 values would make the multiples of 3 twice as likely.
    values = sw.random.integers(3, COUNT, 0, 3 * 2**62, sw.uint64).numpy()
    assert abs((values % np.uint64(3) == 0).mean() - 1 / 3) < 0.008


@pytest.mark.parametrize("rate", [0, 0.25, 1])
def test_dropout(rate):
    x = sw.shard(np.full(COUNT, 3, np.float32), sw.Mesh({"x": 3}), ("x",))
    y = sw.nn.dropout(x, rate, 5).numpy()
    assert abs((y == 0).mean() - rate) <= 5 * math.sqrt(rate * (1 - rate) / COUNT)
    np.testing.assert_allclose(y[y != 0] * (1 - rate), 3, rtol=1e-6)
    assert_matches(sw.grad(lambda x: sw.sum(sw.nn.dropout(x, rate, 5)))(x), y / 3)
    assert_matches(sw.jit(sw.nn.dropout)(x, rate, 5), y)
