"""Ops on a large split dimension leave it split, and move little."""

import numpy as np
import pytest

import shardwise as sw
from harness import assert_matches, boxes, bytes_exchanged

SHAPE = (2003, 96)
ROWS = np.array([2002, 0, 700, 700, 1500])
KERNEL = np.linspace(-1, 1, 18, dtype=np.float32).reshape(2, 1, 3, 3)
VECTOR = np.linspace(0.5, 1.5, SHAPE[0], dtype=np.float32)
MATRIX = np.linspace(-1, 1, 96 * 8, dtype=np.float32).reshape(96, 8)


def assigned(key):
    def assign(x):
        y = x * 2
        y[key(x) if callable(key) else key] = 1
        return y

    return assign


LOCAL = {
    "astype": lambda x: sw.astype(x, sw.float64),
    "broadcast": lambda x: x * MATRIX[:, 0] + VECTOR[:, None],
    "clip": lambda x: sw.clip(x, -0.5, 0.5),
    "concat across": lambda x: sw.concat([x, x], axis=1),
    "dropout": lambda x: sw.nn.dropout(x, 0.3, (1, 2)),
    "flatten": lambda x: x.reshape(-1) * 2,
    "index across": lambda x: x[:, 3:50:2] + x[:, 7, None],
    "layer norm": lambda x: sw.nn.layer_norm(x, MATRIX[:, 0], MATRIX[:, 1]),
    "mask assignment": assigned(lambda x: x > 0),
    "matmul": lambda x: x @ MATRIX,
    "row assignment": assigned(1200),
    "slice assignment": assigned(slice(300, 1700, 3)),
    "sort across": lambda x: sw.sort(x, axis=1),
    "split heads": lambda x: x.reshape(-1, 12, 8).transpose(1, 0, 2) * 2,
    "stack": lambda x: sw.stack([x, x], axis=1),
    "take along axis": lambda x: sw.take_along_axis(x, sw.argmax(x, 1, keepdims=True), 1),
    "triangle": lambda x: sw.tril(x, -900),
}

NEARLY_LOCAL = {
    "all": lambda x: sw.all(x > -1, axis=0),
    "argmax": lambda x: sw.argmax(x, axis=0),
    "argmin of all": sw.argmin,
    "attention over split keys": lambda x: sw.nn.attention(
        MATRIX.T[None, None], x[None, None], x[None, None]
    ),
    "convolution": lambda x: sw.nn.conv2d(x[None], KERNEL, padding=1),
    "cross-entropy": lambda x: sw.nn.cross_entropy(x.T, sw.arange(96) * 20, weight=VECTOR),
    "cumulative sum": lambda x: sw.cumulative_sum(x, axis=0),
    "diagonal": lambda x: sw.einsum("ii->i", x[:96]),
    "diff": lambda x: sw.diff(x, axis=0),
    "dynamic slice": lambda x: sw.dynamic_slice(x, sw.asarray(500), 4),
    "dynamic update": lambda x: sw.dynamic_update_slice(x, MATRIX.T, sw.asarray(498)),
    "embedding": lambda x: x[ROWS],
    "index add": lambda x: sw.index_add(x, ROWS, MATRIX.T[:5]),
    "layer norm": lambda x: sw.nn.layer_norm(x.T, VECTOR, VECTOR),
    "logsumexp": lambda x: sw.logsumexp(x, axis=0),
    "matmul": lambda x: x.T @ x[:, :4],
    "max": lambda x: sw.max(x, axis=0),
    "one row": lambda x: x[1200],
    "pad": lambda x: sw.pad(x, [(2, 3), (1, 0)]),
    "pooling": lambda x: sw.nn.max_pool2d(x[None], 3, stride=2, padding=1),
    "rms norm": lambda x: sw.nn.rms_norm(x.T, VECTOR),
    "roll": lambda x: x + sw.roll(x, 2, axis=0),
    "searchsorted": lambda x: sw.searchsorted(sw.cumulative_sum(sw.ones_like(x).ravel()), ROWS),
    "shift": lambda x: x[2:] - x[:-2],
    "softmax": lambda x: sw.nn.softmax(x, axis=0),
    "strided convolution": lambda x: sw.nn.conv2d(x[None], KERNEL, stride=2, dilation=2),
    "sum": lambda x: sw.sum(x, axis=0),
    "top-k": lambda x: sw.top_k(x, 2, axis=0)[0],
    "variance": lambda x: sw.var(x, axis=0),
}

LAYOUTS = {
    "even": (sw.Mesh({"x": 4}), ("x", None)),
    "chosen": (sw.Mesh({"x": 2, "y": 2}), (sw.Split(("y", "x"), sizes=[700, 0, 801, 502]), None)),
}


def check(function, layout, limit):
    array = np.random.default_rng(0).standard_normal(SHAPE, np.float32)
    result, moved = bytes_exchanged(function, sw.shard(array, *LAYOUTS[layout]))
    assert moved <= limit * array.nbytes
    if result.size > array.size / 8:
        assert max(shard.data.size for shard in result.shards()) < result.size / 2
    assert_matches(result, function(sw.asarray(array)))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", LOCAL)
def test_local_work_moves_nothing(name, layout):
    check(LOCAL[name], layout, 0)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", NEARLY_LOCAL)
def test_work_along_the_split_moves_little(name, layout):
    check(NEARLY_LOCAL[name], layout, 1 / 8)


WITHOUT_GRADIENT = {"all", "argmax", "argmin of all", "searchsorted"}
DIFFERENTIABLE = {f"local {name}": function for name, function in LOCAL.items()} | {
    name: function for name, function in NEARLY_LOCAL.items() if name not in WITHOUT_GRADIENT
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_gradients_move_little(name, layout):
    check(sw.grad(lambda x: sw.sum(sw.square(DIFFERENTIABLE[name](x)))), layout, 1 / 4)


STENCILS = {
    "roll": lambda x: sw.roll(x, 2, axis=0) + x,
    "shift": lambda x: x + sw.pad(x[:-1], [(1, 0), (0, 0)]),
    "second difference": lambda x: x + sw.pad(x[2:] - 2 * x[1:-1] + x[:-2], [(1, 1), (0, 0)]),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", STENCILS)
def test_a_stencil_does_not_shift_the_cuts(name, layout):
    """Otherwise each step of a loop over it would need a new Program."""
    x = sw.shard(np.ones(SHAPE, np.float32), *LAYOUTS[layout]) * 1
    assert boxes(STENCILS[name](x)) == boxes(x)


@pytest.mark.parametrize(
    "shape, spec, new_shape",
    [
        ((2, 9001), (None, "x"), (18002,)),
        ((18002,), ("x",), (2, 9001)),
        ((3, 2, 4000), (None, None, "x"), (2, 12000)),
    ],
)
def test_a_reshape_of_a_few_long_rows_stays_spread(shape, spec, new_shape):
    array = np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
    y = sw.reshape(sw.shard(array, sw.Mesh({"x": 8}), spec), new_shape)
    assert max(shard.data.size for shard in y.shards()) < 1.2 * array.size / 8
    np.testing.assert_array_equal(y.numpy(), array.reshape(new_shape))


@pytest.mark.parametrize("length, gathered", [(16, "tokens"), (2048, "weights")])
def test_sequence_parallelism_gathers_the_smaller_side(length, gathered, normal):
    mesh = sw.Mesh({"data": 2, "model": 2})
    tokens = ("data", "model", None)
    x, up, down = normal(2, length, 64), normal(64, 256) / 8, normal(256, 64) / 8

    def block(x, up, down):
        return sw.shard(sw.tanh(x @ up) @ down, mesh, tokens)

    y, moved = bytes_exchanged(
        block,
        sw.shard(x, mesh, tokens),
        sw.shard(up, mesh, (None, "model")),
        sw.shard(down, mesh, ("model", None)),
    )
    assert moved == {"tokens": 2 * x.nbytes, "weights": 2 * (up.nbytes + down.nbytes)}[gathered]
    assert_matches(y, np.tanh(x @ up) @ down)


def test_flattening_split_sequences_does_not_split_their_features(normal):
    mesh = sw.Mesh({"data": 2, "sequence": 2})
    x, weight = normal(4, 32, 64), normal(64, 256)
    y, moved = bytes_exchanged(
        lambda x: x.reshape(-1, 64) @ weight, sw.shard(x, mesh, ("data", "sequence", None))
    )
    assert moved == x.nbytes // 2
    assert [shard.data.shape for shard in y.shards()] == [(32, 256)] * 4
    assert_matches(y, x.reshape(-1, 64) @ weight)
