"""Reading and writing with NumPy's index rules."""

import copy

import numpy as np
import pytest

import shardwise as sw
from harness import DTYPES, FLOATS, ROUNDS, Case, Draw, check_gradients, check_values

ARRAY = np.arange(60, dtype=np.float32).reshape(3, 4, 5)


def split(array=ARRAY):
    return sw.shard(array, sw.Mesh({"x": 3}), (None, "x", None))


def random_key(d, shape):
    index_shape = tuple(d.integer(1, 3) for _ in range(d.integer(0, 2)))

    def entry(n):
        def bound():
            return d.pick(None, d.integer(-n - 2, n + 2))

        if n == 0 or d.chance():
            return d.pick(slice(None), slice(bound(), bound(), d.pick(None, 2, 3, -1, -2, 99)))
        indices = d.indices(d.broadcastable(index_shape), n).astype(np.int64)
        return d.pick(d.axis(n), indices, indices, indices.tolist())

    key = [entry(n) for n in shape]
    first = d.integer(0, len(key))
    if d.chance(0.4):
        key[first : d.integer(first, len(key))] = [...]
    elif d.chance(0.3):
        del key[first:]
    while d.chance(0.25):
        key.insert(d.integer(0, len(key)), None)
    return key


def indexing_case(d, writes):
    shape = d.shape()
    key = random_key(d, shape)
    arrays = [d.array(shape), *(entry for entry in key if isinstance(entry, np.ndarray))]
    if writes:
        arrays.append(d.array(d.broadcastable(arrays[0][tuple(key)].shape)))

    def apply(x, *others):
        others = iter(others)
        filled = tuple(next(others) if isinstance(entry, np.ndarray) else entry for entry in key)
        if not writes:
            return x[filled]
        result = copy.copy(np.asarray(x) if isinstance(x, np.generic) else x)
        result[filled] = next(others)
        return result

    description = f"{d.dtype} {[array.shape for array in arrays]} {key}"
    return Case(apply, apply, arrays, description, d.dtype, exact=True)


@pytest.mark.parametrize("writes", [False, True], ids=["read", "write"])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_random_keys(dtype, writes):
    for number in range(30 * ROUNDS):
        draw = Draw("keys", dtype.name, writes, number, dtype=dtype)
        case = indexing_case(draw, writes)
        check_values(case, draw)
        if dtype in FLOATS:
            check_gradients(case, draw)


@pytest.mark.parametrize(
    "key, value",
    [
        (ARRAY % 7 > 3, -1),
        (np.array([True, False, True]), ARRAY[0]),
        ((slice(None), np.array([True, False, False, True])), ARRAY[0, 0]),
        ((1, slice(None, None, -2), [True, False, True, True, False]), 9),
        ((..., ARRAY[0] > 6), np.float32(2)),
        (True, 4),
    ],
)
def test_assignment_under_a_mask(key, value):
    x, expected = split(), ARRAY.copy()
    x[key] = expected[key] = value
    np.testing.assert_array_equal(x, expected)
    assert x.annotation == split().annotation


def test_assignment_casts_as_numpy_does():
    x = sw.zeros(4, sw.int8)
    x[0], x[1:3], x[[3]] = 2.9, np.array([[-1.5, 7]]), True
    assert x.tolist() == [2, -1, 7, 1]
    with pytest.raises(sw.ShapeError, match="300 does not fit in int8"):
        x[0] = 300


def test_a_result_is_independent_of_its_source():
    x = split()
    whole, row = x[...], x[1]
    whole += 1
    row[0] = -1
    x[2] += 5
    np.testing.assert_array_equal(x, ARRAY + np.array([0, 0, 5])[:, None, None])
    np.testing.assert_array_equal(whole, ARRAY + 1)
    assert whole.annotation is None


def test_a_loop_over_integers_reuses_its_program():
    x, compiles = split(), []
    for i in [0, 1, 2, -1, np.int64(3)]:
        sw.reset_metrics()
        x[0, i] = x[1, i] * 2
        sw.sync(x)
        compiles.append(sw.metrics()["compiles"])
    assert compiles[2:] == [0, 0, 0]
    np.testing.assert_array_equal(x[0], ARRAY[1] * 2)


def test_length_and_iteration():
    assert len(split()) == 3
    assert (59 in split(), 60 in split()) == (True, False)
    np.testing.assert_array_equal([row.numpy() for row in split()], ARRAY)
    for function in (len, iter):
        with pytest.raises(TypeError, match=r"shape \(\)"):
            function(sw.zeros(()))


def test_unusual_keys():
    assert split()[[]].shape == (0, 4, 5)
    np.testing.assert_array_equal(split()[-(10**30) : 10**30 : 10**30], ARRAY[:1])
    np.testing.assert_array_equal(split()[:: -(10**30)], ARRAY[2:])
    np.testing.assert_array_equal(split()[range(2)], ARRAY[:2])


@pytest.mark.parametrize(
    "key, error, message",
    [
        (3, IndexError, r"3 is out of range for axis 0 of shape \(3, 4, 5\)"),
        ((..., -6), IndexError, r"-6 is out of range for axis 2"),
        (10**30, IndexError, "out of range"),
        ((0, 0, 0, 0), IndexError, r"4 indices for shape \(3, 4, 5\)"),
        ((..., ...), IndexError, "several ellipses"),
        (1.0, IndexError, "type float"),
        ("name", IndexError, "type str"),
        (ARRAY, IndexError, "holds no integers"),
        (slice(None, None, 0), sw.ShapeError, "step of 0"),
        (slice(0.5), sw.DTypeError, "Give an integer"),
        (([0, 1], [0, 1, 2]), sw.ShapeError, r"\(2,\) and \(3,\) do not broadcast"),
    ],
)
def test_a_bad_key_is_refused_at_the_call(key, error, message):
    x = split()
    with pytest.raises(error, match=f"^index: .*{message}"):
        x[key]
    with pytest.raises(error, match=f"^index assignment: .*{message}"):
        x[key] = 0
    np.testing.assert_array_equal(x, ARRAY)


def test_masks_that_need_their_values_are_refused():
    x = split()
    with pytest.raises(sw.ShapeError, match=r"boolean mask.*where"):
        x[x > 0]
    with pytest.raises(sw.ShapeError, match="number of True"):
        x[x > 57] = [1, 2]
    with pytest.raises(IndexError, match=r"mask has shape \(2,\)"):
        x[[True, False]] = 0


@pytest.mark.parametrize("bad", [4, -5, -9, np.uint64(2**64 - 1)])
def test_an_index_tensor_out_of_range_fails_when_read(bad):
    indices, written = sw.asarray(np.array([bad])), split()
    written[:, indices] = 0
    lookups = [split()[:, indices], sw.take(split(), indices, 1), written]
    for result in [*lookups, sw.index_add(split(), indices, 1.0, axis=1)]:
        with pytest.raises(IndexError):
            result.numpy()
