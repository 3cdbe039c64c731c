"""Lookups in a table that is split, and larger than all that is looked up."""

import numpy as np
import pytest

import shardwise as sw

WORDS, WIDTH = 3001, 1024


def loss(table, words):
    return sw.sum(sw.sin(table[words]))


@pytest.mark.parametrize(
    ("axes", "table_spec", "words_spec"),
    [
        ({"x": 3}, ("x", None), ("x", None)),
        ({"x": 4}, (sw.Split("x", weights=(3, 0, 1, 2)), None), (None, "x")),
        ({"x": 2, "y": 3}, ("y", None), ("x", "y")),
        ({"x": 3, "y": 2}, ("x", "y"), ("x", None)),
    ],
)
def test_only_the_rows_that_are_named_travel(axes, table_spec, words_spec):
    rng, mesh = np.random.default_rng(0), sw.Mesh(axes)
    table = rng.standard_normal((WORDS, WIDTH), np.float32)
    split, step = sw.shard(table, mesh, table_spec), sw.jit(sw.value_and_grad(loss))
    for words in (
        rng.integers(-WORDS, WORDS, size=(5, 401)),
        rng.integers(900, size=(5, 401)),
        np.minimum(rng.zipf(1.2, size=(5, 401)), WORDS - 1),
    ):
        placed = sw.shard(words, mesh, words_spec)
        np.testing.assert_array_equal(split[placed], table[words])
        expected = np.zeros_like(table)
        np.add.at(expected, words, np.cos(table[words]))
        np.testing.assert_allclose(step(split, placed)[1], expected, rtol=1e-4, atol=1e-4)
    lookup = sw.jit(lambda table, words: table[words])
    assert lookup.compile(split, placed).plan.bytes_exchanged < words.size * WIDTH * 4


def test_a_word_that_does_not_exist_is_a_bad_index():
    mesh, words = sw.Mesh({"x": 3}), np.arange(2000)
    words[5] = WORDS
    rows = sw.shard(sw.zeros((WORDS, WIDTH)), mesh, ("x", None))[sw.shard(words, mesh, ("x",))]
    with pytest.raises(IndexError, match=str(WORDS)):
        np.asarray(rows)


def test_the_cost_of_a_device_does_not_grow_with_the_cluster():
    def plan(devices):
        mesh = sw.Mesh({"x": devices}, backend=sw.Hardware.named("h100"))
        table = sw.placeholder((10**6 * devices, 256), sw.float32, mesh, ("x", None))
        words = sw.placeholder((8192 * devices,), sw.int32, mesh, ("x",))
        return sw.jit(sw.value_and_grad(loss)).compile(table, words).plan

    few, many = plan(8), plan(256)
    assert many.peak_bytes <= 1.01 * few.peak_bytes <= 2.1 * 10**6 * 256 * 4
    assert many.bytes_exchanged <= 1.05 * 2 * 8192 * 256 * 256 * 4
