import pickle

import numpy as np
import pytest

import shardwise as sw
from probes import ROWS, same, uploaded

HUGE = (2**24, 2**24)


@pytest.mark.parametrize(
    "error, base",
    [
        (sw.ShapeError, ValueError),
        (sw.DTypeError, TypeError),
        (sw.ShardingError, ValueError),
        (sw.StateError, RuntimeError),
        (sw.MemoryLimitError, MemoryError),
        (sw.FormatError, ValueError),
        (sw.PeerError, RuntimeError),
    ],
)
def test_each_error_is_also_a_built_in_one(error, base):
    revived = pickle.loads(pickle.dumps(error("text")))
    assert isinstance(revived, sw.Error) and isinstance(revived, base)


def test_two_meshes_in_one_op(pair, trio):
    with pytest.raises(sw.ShardingError, match=r"^add: .*with shard"):
        sw.exp(sw.shard(np.ones(2), pair, ())) + sw.shard(np.ones(2), trio, ())


def cyclic():
    items = []
    items.append(items)
    return items


@pytest.mark.parametrize(
    "data, dtype, error",
    [
        ("text", None, sw.DTypeError),
        ("1.5", sw.float32, sw.DTypeError),
        (None, sw.float32, sw.DTypeError),
        ([1, None], None, sw.DTypeError),
        ({"a": 1}, None, sw.DTypeError),
        (1j, None, sw.DTypeError),
        (2**80, None, sw.DTypeError),
        (np.zeros(2, "datetime64[s]"), None, sw.DTypeError),
        (1.0, "complex64", sw.DTypeError),
        (1.0, "float33", sw.DTypeError),
        ([[1], [1, 2]], None, sw.ShapeError),
        (cyclic(), None, sw.ShapeError),
        ([np.zeros((1,) * 32).tolist()], None, sw.ShapeError),
        (np.broadcast_to(True, HUGE), None, sw.MemoryLimitError),
        (np.broadcast_to(0.0, HUGE), None, sw.MemoryLimitError),
        (np.broadcast_to(0.0, HUGE), sw.float32, sw.MemoryLimitError),
    ],
    ids=lambda value: type(value).__name__,
)
def test_what_is_no_tensor(data, dtype, error):
    with pytest.raises(error):
        sw.asarray(data, dtype=dtype)


def test_a_tree_that_contains_itself():
    for use in (sw.sync, sw.jit(len), sw.grad(len), lambda tree: sw.tree_map(abs, tree)):
        with pytest.raises(sw.ShapeError, match="contains itself"):
            use(cyclic())


def test_marking_needs_a_tensor_and_a_mesh(pair):
    with pytest.raises(sw.DTypeError, match="ndarray"):
        sw.mark_sharding(np.ones(2), pair, ())
    with pytest.raises(sw.ShardingError, match="Mesh"):
        sw.shard(np.ones(2), {"x": 2}, ())


@pytest.mark.parametrize("read", [sw.sync, sw.Tensor.numpy, sw.Tensor.shards, str])
def test_a_tensor_too_large_is_refused_when_it_is_launched(pair, read):
    x = sw.mark_sharding(sw.ones(HUGE), pair, ROWS)
    for _ in range(2):
        with pytest.raises(sw.MemoryLimitError):
            read(x)
    sw.sync()
    assert (x.state, x.sharding.sizes(0)) == ("pending", [2**23] * 2)
    assert sw.sum(sw.ones(3)).item() == 3


def test_sync_of_everything_reports_such_a_tensor_once_and_runs_the_rest():
    before, huge, after = sw.ones(2) + 1, sw.ones(HUGE), sw.ones(3) + 1
    with pytest.raises(sw.MemoryLimitError):
        sw.sync()
    sw.sync()
    assert (before.state, huge.state, after.state) == ("ready", "pending", "ready")


def test_a_bad_index_fails_what_depends_on_it_and_nothing_else(pair, trio):
    table = uploaded(np.arange(4.0), pair, ("x",))
    bad, good = table[sw.asarray([0, 4])], table + 1
    sw.sync()
    assert (bad.state, good.state) == ("failed", "ready")
    for heir in (bad, bad * 2, sw.shard(bad, trio, ()), sw.jit(sw.exp)(bad)):
        for read in (sw.sync, sw.Tensor.numpy, sw.Tensor.shards):
            with pytest.raises(IndexError) as caught:
                read(heir)
            assert isinstance(caught.value, sw.Error)
    same(sw.zeros_like(bad), np.zeros(2))
    same(bad.copy_([1, 2]), np.array([1.0, 2.0]))
