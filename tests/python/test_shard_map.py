"""shard_map and its collectives, against a NumPy simulation of the devices."""

import dataclasses
import math

import numpy as np
import pytest

import shardwise as sw
from harness import ROUNDS, Case, Draw, as_list, bytes_exchanged, check_gradients, check_values
from op_table import ROWS as OPS
from probes import COLUMNS, ROWS, close, same, uploaded

BOTH = ("x", "y")
GROUPS = [("x",), ("y",), ("x", "y"), ("y", "x")]


def stacked(f, mesh, varying):
    """Runs `f` on arguments that have a leading dimension for each axis that they vary over.

    Every result has one for each axis of the mesh, and then each device's elements in a row.
    """

    def run(*tensors):
        def body(*shards):
            own = [x.reshape(x.shape[len(axes) :]) for x, axes in zip(shards, varying, strict=True)]
            results = as_list(f(*own))
            return {i: y.reshape((1,) * len(mesh.shape) + (y.size,)) for i, y in enumerate(results)}

        in_specs = [
            (*axes, *[None] * (x.ndim - len(axes)))
            for x, axes in zip(tensors, varying, strict=True)
        ]
        return list(sw.shard_map(body, mesh, in_specs, [(*mesh.shape, None)])(*tensors).values())

    return run


def on_every_device(case, draw, may_shuffle):
    """The case of running `case` on each device. Arguments vary over random axes."""
    mesh = sw.Mesh({"x": 2, "y": draw.pick(1, 2, 3)})
    varying = [draw.pick((), *GROUPS) for _ in case.arrays]
    arrays = []
    for array, axes in zip(case.arrays, varying, strict=True):
        sizes = [mesh.shape[name] for name in axes]
        shuffled = [draw.rng.permutation(array.ravel()) for _ in range(math.prod(sizes))]
        # Indices may have other bounds in other places, so they only move along the last axis.
        if array.dtype.kind in "iu" and array.ndim > 0:
            shuffled = [np.roll(array, i, -1) for i in range(len(shuffled))]
        if not may_shuffle:
            shuffled = [array] * len(shuffled)
        arrays.append(np.stack(shuffled).reshape((*sizes, *array.shape)))

    def reference(*wholes):
        per_device = []
        for coordinate in mesh.coordinates():
            at = dict(zip(mesh.shape, coordinate, strict=True))
            own = [
                whole[(*(at[name] for name in axes), ...)]
                for whole, axes in zip(wholes, varying, strict=True)
            ]
            per_device.append([np.ravel(y) for y in as_list(case.reference(*own))])
        return [
            np.stack(ys).reshape(*mesh.shape.values(), ys[0].size)
            for ys in zip(*per_device, strict=True)
        ]

    return dataclasses.replace(
        case,
        ours=stacked(case.ours, mesh, varying),
        reference=reference,
        arrays=arrays,
        description=f"{case.description} varying over {varying}",
        mesh=mesh,
    )


@pytest.mark.parametrize("row", OPS, ids=[row.name for row in OPS])
def test_every_op_runs_on_each_device(row):
    dtype = sw.float64 if sw.float64 in row.dtypes else row.dtypes[-1]
    for number in range(ROUNDS * (1 if row.elementwise else 4)):
        draw = Draw("shard_map", row.name, number, dtype=dtype)
        case = on_every_device(row.case(draw), draw, may_shuffle=row.name != "searchsorted")
        check_values(case, draw)
        if row.gradient and dtype == sw.float64:
            check_gradients(case, draw)
        if case.arrays:
            assert moved_by(case) == 0, case.description


def moved_by(case):
    """The bytes that it exchanges when its arguments start out whole on every device."""
    return bytes_exchanged(case.ours, *(sw.shard(a, case.mesh, ()) for a in case.arrays))[1]


def ring(count):
    return [(i, (i + 1) % count) for i in range(count)]


def all_to_all(split, concat):
    def simulated(shards):
        blocks = [np.split(x, len(shards), split) for x in shards]
        return [np.concatenate(received, concat) for received in zip(*blocks, strict=True)]

    return lambda x, g, n: sw.all_to_all(x, g, split, concat), simulated, lambda n: (n - 1) / n


# Ours, what it does to a group's shards, and how many shards' worth each device receives.
COLLECTIVES = {
    "all_reduce": (
        lambda x, g, n: sw.all_reduce(x, g),
        lambda shards: [sum(shards)] * len(shards),
        lambda n: 2 * (n - 1) / n,
    ),
    "all_gather": (
        lambda x, g, n: sw.all_gather(x, g, -1),
        lambda shards: [np.concatenate(shards, -1)] * len(shards),
        lambda n: n - 1,
    ),
    "reduce_scatter": (
        lambda x, g, n: sw.reduce_scatter(x, g, 1),
        lambda shards: np.split(sum(shards), len(shards), 1),
        lambda n: (n - 1) / n,
    ),
    "all_to_all": all_to_all(0, 1),
    "all_to_all_in_one_axis": all_to_all(1, 1),
    "ring": (
        lambda x, g, n: sw.collective_permute(x, g, ring(n)),
        lambda shards: [shards[-1], *shards[:-1]],
        lambda n: 1,
    ),
    "one_pair": (
        lambda x, g, n: sw.collective_permute(x, g, [(n - 1, 0)]),
        lambda shards: [shards[-1], *(0 * x for x in shards[1:])],
        lambda n: 1 / n,
    ),
    "axis_index": (
        lambda x, g, n: x * sw.axis_index(g).astype(x.dtype),
        lambda shards: [x * i for i, x in enumerate(shards)],
        lambda n: 0,
    ),
}


def collective_case(name, mesh, group, varying, array):
    ours, simulated, _ = COLLECTIVES[name]
    count = math.prod(mesh.shape[axis] for axis in group)

    def reference(whole):
        others = [axis for axis in mesh.shape if axis not in varying]
        order = [*others, *varying]
        whole = np.broadcast_to(whole, (*(mesh.shape[axis] for axis in others), *whole.shape))
        wanted = [*(axis for axis in mesh.shape if axis not in group), *group]
        whole = np.moveaxis(whole, [order.index(axis) for axis in wanted], [0, 1])
        groups = whole.reshape(-1, count, *whole.shape[2:])
        results = np.array([simulated(list(shards)) for shards in groups])
        results = results.reshape(*whole.shape[:2], -1)
        return results if wanted == list(mesh.shape) else results.swapaxes(0, 1)

    function = stacked(lambda x: ours(x, group, count), mesh, [varying])
    return Case(function, reference, [array], f"{name} {group} {varying}", array.dtype, mesh=mesh)


@pytest.mark.parametrize("group", GROUPS, ids="".join)
@pytest.mark.parametrize("name", COLLECTIVES)
def test_collectives_and_their_gradients(grid, name, group):
    for varying in [(), *GROUPS[:3]]:
        draw = Draw(name, group, varying, dtype=sw.float64)
        array = draw.array((*(grid.shape[axis] for axis in varying), 6, 12))
        case = collective_case(name, grid, group, varying, array)
        check_values(case, draw)
        check_gradients(case, draw)


@pytest.mark.parametrize("group", GROUPS, ids="".join)
@pytest.mark.parametrize("name", COLLECTIVES)
def test_collectives_move_no_more_than_they_must(grid, normal, name, group):
    array = normal(2, 3, 120, 240)
    case = collective_case(name, grid, group, BOTH, array)
    moved = bytes_exchanged(case.ours, sw.shard(array, grid, (*BOTH, None, None)))[1]
    count = math.prod(grid.shape[axis] for axis in group)
    assert moved == round(array.nbytes * COLLECTIVES[name][2](count))


@pytest.mark.parametrize("spec", [BOTH, ("y", "x"), (BOTH, None), (None, ("y", "x")), ROWS])
def test_entering_and_leaving_move_nothing(grid, normal, spec):
    array = normal(12, 18)
    double = sw.shard_map(lambda x: x * x, grid, [spec], [spec])
    x = uploaded(array, grid, spec)
    y, moved = bytes_exchanged(double, x)
    gradient, moved_back = bytes_exchanged(sw.grad(lambda x: sw.sum(double(x))), x)
    assert (moved, moved_back, y.annotation) == (0, 0, x.annotation)
    close(y, array * array)
    close(gradient, 2 * array)


def test_the_gradient_of_a_gathered_weight_is_reduce_scattered(trio, normal):
    x, w = normal(6, 30), normal(30, 40)
    layer = sw.shard_map(lambda w, x: x @ sw.all_gather(w, "x", 0), trio, [ROWS, ROWS], [ROWS])
    gradient, moved = bytes_exchanged(
        sw.grad(lambda w, x: sw.sum(layer(w, x))), uploaded(w, trio, ROWS), uploaded(x, trio, ROWS)
    )
    close(gradient, x.T @ np.ones((6, 40)))
    assert moved == 2 * w.nbytes


def test_grad_inside_sums_over_the_devices_that_share_a_value(trio, normal):
    w, x = normal(4, 2), normal(6, 4)

    def loss(both):
        return sw.sum(sw.tanh(both[1] @ both[0]))

    def step(w, x):
        value, (dw, dx) = sw.value_and_grad(loss)((w, x))
        summed = sw.grad(lambda w: sw.all_reduce(loss((w, x)), "x"))(w)
        second = sw.grad(lambda w: sw.sum(sw.grad(loss)((w, x))[0] ** 2))(w)
        return sw.all_reduce(value, "x"), dw, dx, summed, second

    value, dw, dx, summed, second = sw.shard_map(step, trio, [(), ROWS], [(), (), ROWS, (), ()])(
        w, x
    )
    expected, gradients = sw.value_and_grad(loss)((w, x))
    close(value, expected.numpy())
    close(dw, gradients[0].numpy())
    close(dx, gradients[1].numpy())
    close(summed, gradients[0].numpy())
    close(second, sw.grad(lambda w: sw.sum(sw.grad(loss)((w, x))[0] ** 2))(w).numpy())


@pytest.mark.parametrize("wrap", [lambda f: f, sw.remat, sw.jit], ids=["plain", "remat", "jit"])
def test_a_ring_in_a_scan(trio, normal, wrap):
    x, scales = normal(6, 2), normal(3, 6, 2)

    def body(carry, scale):
        total, passing = carry
        total = total + passing * scale
        return (total, sw.collective_permute(passing, "x", ring(3))), total

    def on_device(x, scales):
        (total, _), totals = sw.scan(wrap(body), (sw.zeros(x.shape), x), scales)
        return total, totals

    def unrolled(x, scales):
        totals = sw.cumulative_sum(
            sw.stack([sw.roll(x, 2 * i, axis=0) for i in range(3)]) * scales, axis=0
        )
        return totals[-1], totals

    def with_gradients(f):
        def loss(arguments):
            total, totals = f(*arguments)
            return sw.sum(total * total) + sw.sum(sw.sin(totals)), totals

        (_, totals), gradients = sw.value_and_grad(loss, has_aux=True)((x, scales))
        return totals, *gradients

    stack = (None, *ROWS)
    mapped = sw.shard_map(on_device, trio, [ROWS, stack], [ROWS, stack])
    for actual, expected in zip(with_gradients(mapped), with_gradients(unrolled), strict=True):
        close(actual, expected.numpy())


def test_inside_a_scan_with_a_grad_inside_it(pair, normal):
    w, xs = normal(3), normal(4, 6, 3)

    def descend(w, x):
        return w - 0.1 * sw.grad(lambda w: sw.sum(sw.tanh(x @ w)))(w)

    def train(step, w, xs):
        return sw.scan(lambda w, x: (step(w, x), None), w, xs)[0]

    expected = train(descend, w, xs).numpy()
    close(train(sw.shard_map(descend, pair, [(), ROWS], [()]), w, xs), expected)
    whole = sw.shard_map(lambda w, xs: train(descend, w, xs), pair, [(), (None, *ROWS)], [()])
    close(whole(w, xs), expected)


def test_value_and_grad_inside_runs_a_loop_forwards_once(pair, normal):
    def loss(x):
        return sw.sum(
            sw.scan(lambda x, _: (sw.tanh(sw.all_reduce(x, "x") + x), None), x, None, 3)[0]
        )

    def both(x):
        value, gradient = sw.value_and_grad(loss)(x)
        return gradient + value

    x = uploaded(normal(4, 5), pair, ROWS)
    moved = [
        bytes_exchanged(sw.shard_map(f, pair, [ROWS], [ROWS]), x)[1] for f in (sw.grad(loss), both)
    ]
    assert moved[0] == moved[1] > 0


def test_trees_closures_and_numbers(pair, normal):
    a, b, bias = normal(4, 2), normal(4, 2), sw.shard(normal(2), pair, ("x",))

    def f(named, both, scale):
        assert (named["a"].shape, named["b"].shape, both[1].shape) == ((2, 2), (4, 1), (2, 2))
        return {"sum": both[0] + both[1] + bias + sw.zeros_like(bias)}, named["b"] * scale

    mapped = sw.shard_map(f, pair, [{"b": COLUMNS, "a": ROWS}, ROWS, ()], [ROWS, COLUMNS])
    for run in (mapped, sw.jit(mapped)):
        sums, scaled = run({"a": a, "b": b.astype(np.float16)}, [a, b], 2.0)
        close(sums["sum"], a + b + bias.numpy())
        same(scaled, b.astype(np.float16) * 2)


def test_gradients_reach_what_it_closes_over(pair, normal):
    x = normal(4, 3)

    def loss(w):
        return sw.sum(sw.shard_map(lambda x: x * w, pair, [ROWS], [ROWS])(x))

    close(sw.grad(loss)(normal(3)), x.sum(0))


def test_a_loop_compiles_once(pair, normal):
    x = uploaded(normal(4, 3), pair, ROWS)
    for step in range(3):
        sw.reset_metrics()
        y = sw.shard_map(lambda x, s=step: sw.all_reduce(x * (s + 0.5), "x"), pair, [ROWS], [()])(x)
        close(y, (x.numpy()[:2] + x.numpy()[2:]) * (step + 0.5))
    assert sw.metrics()["compiles"] == 0


def test_a_plan_names_each_collective_and_its_line():
    mesh = sw.Mesh({"x": 64})

    def f(x):
        x = sw.all_to_all(x, "x", 1, 0)
        x = sw.collective_permute(x, "x", ring(64))
        return sw.all_reduce(x, "x")

    mapped, x = (
        sw.shard_map(f, mesh, [ROWS], [()]),
        sw.placeholder((4096, 4096), sw.float32, mesh, ROWS),
    )
    assert mapped(x).state == "placeholder"
    lines = {}
    for collective in sw.jit(mapped).compile(x).plan.collectives:
        lines[collective.kind] = int(collective.source.rsplit(":")[-1]) - f.__code__.co_firstlineno
    assert lines == {"all_to_all": 1, "permute": 2, "all_reduce": 3}


def mapping(f, in_specs=(ROWS,), out_specs=(ROWS,), shape=(4, 3)):
    return lambda mesh: sw.shard_map(f, mesh, in_specs, out_specs)(np.zeros(shape, np.float32))


@pytest.mark.parametrize(
    ("action", "error", "message"),
    [
        (mapping(abs, shape=(5, 3)), sw.ShardingError, r"shard_map: .*\(5, 3\) into unequal"),
        (mapping(abs, [(sw.Split("x", sizes=[1, 3]), None)]), sw.ShardingError, "unequal"),
        (mapping(abs, [ROWS], [(sw.Split("x", sizes=[1, 3]), None)]), sw.ShardingError, "unequal"),
        (mapping(abs, [(sw.ANY, None)]), sw.ShardingError, "shard_map: ANY"),
        (mapping(abs, [ROWS], [("x", sw.ANY)]), sw.ShardingError, "shard_map: ANY"),
        (mapping(abs, [("z", None)]), sw.ShardingError, 'shard_map: .*axis "z"'),
        (mapping(abs, ROWS), sw.ShardingError, "in_specs is 2, but that of arguments is 1"),
        (mapping(lambda x: (x, x)), sw.ShardingError, "out_specs is 1, but that of results is 2"),
        (mapping(abs, [ROWS], [("x",)]), sw.ShardingError, "one entry per dimension"),
        (mapping(abs, [ROWS], [()]), sw.ShardingError, 'varies over the axis "x"'),
        (mapping(lambda x: sw.axis_index("x"), [()], [()]), sw.ShardingError, "varies over"),
        (lambda _: sw.all_reduce(sw.zeros(2), "x"), sw.ShardingError, "all_reduce: .*outside"),
        (mapping(lambda x: sw.all_reduce(x, "z")), sw.ShardingError, 'no axis "z"'),
        (mapping(lambda x: sw.all_reduce(x, ("x", "x"))), sw.ShardingError, "twice"),
        (mapping(lambda x: sw.all_reduce(x, None)), sw.ShardingError, "Give a string"),
        (mapping(lambda x: sw.all_reduce(x > 0, "x")), sw.DTypeError, "all_reduce: "),
        (mapping(lambda x: sw.all_gather(x, "x", 2)), sw.ShapeError, "all_gather: "),
        (mapping(lambda x: sw.reduce_scatter(x, "x", 1)), sw.ShapeError, "among 2 devices"),
        (mapping(lambda x: sw.all_to_all(x, "x", 1, 0)), sw.ShapeError, "all_to_all: .*among 2"),
        (mapping(lambda x: sw.collective_permute(x, "x", [(0, 2)])), sw.ShardingError, "no device"),
        (mapping(lambda x: sw.collective_permute(x, "x", [0, 1])), sw.ShardingError, "no pair"),
        (
            mapping(lambda x: sw.collective_permute(x, "x", [(0, 1), (1, 1)])),
            sw.ShardingError,
            "at most once",
        ),
        (mapping(lambda x: sw.shard(x, sw.Mesh({"x": 2}), ())), sw.ShardingError, "shard: inside"),
        (mapping(lambda x: mapping(abs)(sw.Mesh({"x": 2}))), sw.ShardingError, "shard_map: inside"),
        (mapping(lambda x: sw.axis_index("x").item()), sw.StateError, "shard_map"),
    ],
)
def test_bad_input(pair, action, error, message):
    with pytest.raises(error, match=message):
        action(pair)
    close(mapping(lambda x: x + 1)(pair), np.ones((4, 3)))
