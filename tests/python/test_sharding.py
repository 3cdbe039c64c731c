import pickle

import numpy as np
import pytest

import shardwise as sw
from probes import COLUMNS, ROWS, cost_of, same, shard_shapes, uploaded


@pytest.mark.parametrize(
    "entry, sizes",
    [
        (None, [7]),
        ("y", [3, 3, 1]),
        (("x", "y"), [2, 2, 2, 1, 0, 0]),
        (["y", "x"], [2, 2, 2, 1, 0, 0]),
        (sw.Split("y", sizes=[0, 7, 0]), [0, 7, 0]),
        (sw.Split("y", weights=[1, 0, 2.5]), [2, 0, 5]),
    ],
    ids=str,
)
def test_shards_are_the_boxes_of_the_cuts(grid, normal, entry, sizes):
    array = normal(2, 7)
    x = sw.shard(array, grid, (None, entry))
    assert x.sharding.sizes(1) == x.sharding.sizes(-1) == sizes
    shards = x.shards()
    assert [shard.coordinate for shard in shards] == grid.coordinates()
    assert {shard.data.shape[1] for shard in shards} == set(sizes)
    for shard in shards:
        np.testing.assert_array_equal(shard.data, array[shard.index])


def test_a_sharding_is_a_value(grid):
    def of(spec):
        return sw.shard(np.zeros((4, 6)), grid, spec).sharding

    assert of(()) == of((None, None)) != of(ROWS)
    assert len({of(ROWS), of((("x",), None)), of((sw.Split("x", sizes=[2, 2]), None))}) == 1
    assert of((("y", "x"), sw.ANY)).spec == (("y", "x"), sw.ANY)
    assert of(ROWS).mesh == grid
    weighted = of((sw.Split("x", weights=[3, 1]), sw.ANY))
    assert pickle.loads(pickle.dumps(weighted)) == weighted


def test_a_sharding_stands_for_a_mesh_and_a_spec_on_any_shape(pair):
    sharding = sw.shard(np.zeros(4), pair, (sw.Split("x", weights=[3, 1]),)).sharding
    assert sw.shard(np.zeros(4), sharding).annotation == sharding
    assert sw.mark_sharding(sw.zeros(8), sharding).sharding.sizes(0) == [6, 2]
    replicated = sw.shard(np.zeros(4), pair, ()).sharding
    assert shard_shapes(sw.shard(np.zeros((2, 3)), replicated)) == [(2, 3)] * 2


def test_any_is_left_to_the_compiler(grid, normal):
    a, b = normal(40, 30), normal(40, 30)
    x = sw.shard(a, grid, ("x", sw.ANY))
    same(x + uploaded(b, grid, ("x", "y")), a + b)
    assert (x.annotation.spec, x.sharding.spec) == (("x", sw.ANY), ("x", "y"))


def test_each_device_is_sent_its_box_alone(trio, normal):
    array = normal(100, 8)
    cost = cost_of(lambda: sw.shard(array, trio, ROWS))
    assert cost["bytes_uploaded"] == array.nbytes
    assert cost["compiles"] == cost["executions"] == cost["bytes_exchanged"] == 0


def test_the_layout_that_a_tensor_has_costs_nothing(trio, normal):
    x = uploaded(normal(5, 4), trio, ROWS)
    cost = cost_of(lambda: sw.shard(x, trio, ROWS))
    assert cost["executions"] == cost["bytes_exchanged"] == cost["bytes_uploaded"] == 0


@pytest.mark.parametrize("prepare", [lambda x: x, lambda x: x + 0], ids=["ready", "pending"])
def test_shard_moves_to_other_devices(pair, normal, prepare):
    array, other = normal(5, 4), sw.Mesh({"x": 3}, devices=[2, 0, 5])
    x = prepare(uploaded(array, pair, ROWS))
    y = sw.shard(x, other, COLUMNS)
    assert shard_shapes(y) == [(5, 2), (5, 2), (5, 0)]
    same(y * 2, array * 2)
    assert shard_shapes(x) == [(3, 4), (2, 4)]


def test_meshes_over_the_same_devices_mix(grid, normal):
    a, b = normal(7, 5), normal(7, 5)
    same(sw.shard(a, grid, ("y", "x")) - sw.shard(b, grid.reshape({"x": 6}), ROWS), a - b)


def test_shard_like(pair, trio, normal):
    a, model = normal(6, 4), sw.shard(normal(6, 4), trio, COLUMNS) * 2
    for source in (a, sw.shard(a, trio, ROWS), uploaded(a, pair, ROWS), uploaded(a, pair, ()) + 0):
        result = sw.shard_like(source, model + 1)
        assert (shard_shapes(result), result.annotation) == ([(6, 2), (6, 2), (6, 0)], None)
        same(result, a)
    with pytest.raises(sw.ShapeError, match=r"shard_like.*\(3,\).*\(6, 4\)"):
        sw.shard_like(sw.zeros(3), model)


def test_from_shards_cuts_two_dimensions(grid, normal):
    array, rows, columns = normal(5, 6), [(0, 4), (4, 5)], [(0, 1), (1, 1), (1, 6)]
    parts = [array[slice(*r), slice(*c)] for r in rows for c in columns]
    x = sw.from_shards(parts, grid, ("x", "y"))
    expected, array[:] = array.copy(), 0
    assert (x.annotation.sizes(0), x.annotation.sizes(1)) == ([4, 1], [1, 0, 5])
    same(sw.shard(x, grid, ("y", None)), expected)
    same(x, expected)


def test_from_shards_takes_equal_replicas(grid):
    parts = [np.array([np.nan, 1])] * 3 + [np.array([2.0])] * 3
    same(sw.from_shards(parts, grid, ("x",)), np.array([np.nan, 1, 2]))


@pytest.mark.parametrize(
    "arrays, spec, error",
    [
        ([np.ones(2)], ("x",), sw.ShardingError),
        ([np.ones(2), np.ones(2, int)], ("x",), sw.DTypeError),
        ([np.ones(2), np.ones((2, 1))], ("x",), sw.ShapeError),
        ([np.ones(2), np.ones(3)], (), sw.ShapeError),
        ([np.ones(2), np.zeros(2)], (), sw.ShardingError),
        ([np.ones(2), np.ones(3)], (sw.Split("x", sizes=[3, 2]),), sw.ShardingError),
        ([np.ones(2), np.ones(2)], (sw.ANY,), sw.ShardingError),
        ([np.ones(2), np.ones(2)], ROWS, sw.ShardingError),
    ],
)
def test_from_shards_refuses_what_does_not_fit(pair, arrays, spec, error):
    with pytest.raises(error, match="from_shards"):
        sw.from_shards(arrays, pair, spec)


@pytest.mark.parametrize(
    "spec",
    [
        "x",
        None,
        ("x",),
        (0, None),
        ("z", None),
        ("x", ("y", "x")),
        (("x", None), None),
        (sw.Split("x", sizes=[4]), None),
        (sw.Split("x", sizes=[5, -1]), None),
        (sw.Split("x", weights=[0, 0]), None),
        (sw.Split("x", weights=[1, float("nan")]), None),
    ],
    ids=str,
)
def test_a_bad_spec_changes_nothing(grid, spec):
    x = sw.zeros((4, 6))
    with pytest.raises(sw.ShardingError, match=r"^mark_sharding: "):
        sw.mark_sharding(x, grid, spec)
    assert x.annotation is None


@pytest.mark.parametrize(
    "options", [{"sizes": [1.5]}, {"sizes": 3}, {"weights": ["a"]}, {"sizes": [1], "weights": [1]}]
)
def test_a_bad_split(options):
    with pytest.raises(sw.ShardingError, match="Split"):
        sw.Split("x", **options)


def test_visualize_draws_boxes_and_their_holders(grid, capsys):
    sw.visualize(sw.shard(np.zeros((2, 5)), grid, (None, "y")) * 2)
    assert capsys.readouterr().out.splitlines()[1:] == [
        "+--------------+--------------+--------------+",
        "| devices 0, 3 | devices 1, 4 | devices 2, 5 |",
        "|  [0:2, 0:2]  |  [0:2, 2:4]  |  [0:2, 4:5]  |",
        "+--------------+--------------+--------------+",
    ]


def test_visualize_stays_short_and_launches_nothing_on_a_large_mesh(capsys):
    x = sw.mark_sharding(sw.zeros((512, 8, 8)), sw.Mesh({"x": 512, "y": 8}), ("x", None, "y"))
    sw.visualize(x)
    lines = capsys.readouterr().out.splitlines()
    assert (len(lines) < 60, "512 x 8" in lines[-1], x.state) == (True, True, "pending")
