import copy

import numpy as np
import pytest

import shardwise as sw
from probes import COLUMNS, ROWS, close, cost_of, same, shard_shapes, uploaded

BY_ROWS, BY_COLUMNS = [(3, 6), (2, 6)], [(5, 3), (5, 3)]


def ready(array, mesh):
    x = uploaded(array, mesh, ROWS) + 0
    sw.sync(x)
    return x


# Unannotated tensors, in every state.
STATES = {
    "virtual": lambda array, mesh: sw.asarray(array),
    "pending on no mesh": lambda array, mesh: sw.asarray(array) + 0,
    "ready on no mesh": lambda array, mesh: sw.jit(lambda x: x + 0)(array),
    "pending": lambda array, mesh: uploaded(array, mesh, ROWS) + 0,
    "ready": ready,
}


@pytest.mark.parametrize("state", STATES)
def test_marking_moves_nothing_until_the_value_is_needed(pair, normal, state):
    array = normal(5, 6)
    x = STATES[state](array, pair)
    sw.reset_metrics()
    assert sw.mark_sharding(x, pair, COLUMNS) is x
    assert x.sharding == x.annotation == sw.Sharding(pair, COLUMNS, x.shape)
    assert sw.metrics()["bytes_uploaded"] == sw.metrics()["bytes_exchanged"] == 0
    assert shard_shapes(x) == BY_COLUMNS
    same(x, array)


@pytest.mark.parametrize("state", STATES)
@pytest.mark.parametrize("computed", [False, True])
def test_a_cleared_tensor_takes_any_new_mark(pair, trio, normal, state, computed):
    array = normal(5, 6)
    x = sw.mark_sharding(STATES[state](array, pair), pair, COLUMNS)
    sw.sync([x] if computed else [])
    with pytest.raises(sw.ShardingError, match=r"shard .*clear_sharding"):
        sw.mark_sharding(x, trio, COLUMNS)
    assert sw.clear_sharding(x).annotation is None
    assert shard_shapes(sw.mark_sharding(x, trio, COLUMNS)) == [(5, 2)] * 3
    same(x, array)


def test_a_mark_belongs_to_one_tensor(pair, trio, normal):
    array = normal(5, 60)
    x = sw.asarray(array)
    twin, earlier = copy.copy(x), x * 2
    sw.mark_sharding(x, pair, ROWS)
    assert twin.annotation is None
    same(twin + earlier + sw.shard(array, trio, ROWS), array + array * 2 + array)
    assert shard_shapes(x) == [(3, 60), (2, 60)]


UPDATES = {
    "+=": lambda x, y: x.__iadd__(y),
    "set item": lambda x, y: x.__setitem__(slice(None), y),
    "copy_": lambda x, y: x.copy_(y),
    "copy_ of a result": lambda x, y: x.copy_(y * 1),
}


@pytest.mark.parametrize("update", UPDATES)
def test_updates_keep_the_annotation(pair, normal, update):
    array, x = normal(5, 6), uploaded(np.zeros((5, 6), np.float32), pair, ROWS)
    UPDATES[update](x, uploaded(array, pair, COLUMNS))
    assert (x.annotation.spec, shard_shapes(x)) == (ROWS, BY_ROWS)
    same(x, array)


@pytest.mark.parametrize("state", STATES)
def test_copy_gives_its_annotation_to_a_tensor_with_none(pair, normal, state):
    array, x = normal(5, 6), STATES[state](normal(5, 6), pair)
    x.copy_(sw.shard(array, pair, COLUMNS))
    assert (x.annotation.spec, shard_shapes(x)) == (COLUMNS, BY_COLUMNS)
    same(x, array)


@pytest.mark.parametrize("state", ["pending", "ready"])
def test_copy_keeps_a_layout_that_the_compiler_chose(pair, normal, state):
    array, x = normal(5, 6), STATES[state](normal(5, 6), pair)
    same(x.copy_(array), array)
    assert (x.annotation, shard_shapes(x)) == (None, BY_ROWS)


@pytest.mark.parametrize("heir", [copy.copy, copy.deepcopy, sw.ones_like, sw.empty_like])
def test_copies_inherit_the_annotation_but_results_do_not(pair, normal, heir):
    x = sw.shard(normal(5, 6), pair, COLUMNS)
    assert (heir(x).annotation, shard_shapes(heir(x))) == (x.annotation, BY_COLUMNS)
    assert (heir(x * 2).annotation, shard_shapes(heir(x * 2))) == (None, BY_COLUMNS)


def test_an_unmarked_array_is_uploaded_once_into_the_layout_that_it_needs(trio, normal):
    x, array = uploaded(normal(90, 8), trio, ROWS), normal(90, 8)
    other = sw.asarray(array)
    same(other, array)
    assert other.sharding is None
    first, second = cost_of(lambda: x * other), cost_of(lambda: x * other)
    assert (first["bytes_uploaded"], first["bytes_exchanged"]) == (array.nbytes, 0)
    assert (second["bytes_uploaded"], second["compiles"]) == (0, 0)
    assert (other.annotation, other.sharding) == (None, x.sharding)


def test_a_tensor_on_no_mesh_joins_each_mesh_that_it_meets(pair, normal):
    array, far = normal(30, 4), sw.Mesh({"x": 3}, devices=[5, 6, 7])
    free = sw.tanh(sw.asarray(array))
    assert shard_shapes(free) == [(30, 4)]
    for mesh in (pair, far, pair):
        total = free + sw.shard(array, mesh, ROWS)
        close(total, np.tanh(array) + array)
        assert total.sharding.mesh == total.device == mesh
