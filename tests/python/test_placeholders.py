"""Tensors with no memory, and meshes on hardware that is not here."""

import copy
import pickle

import numpy as np
import pytest

import shardwise as sw
from probes import COLUMNS, ROWS, same, uploaded

RATES = {
    "flops": 4e14,
    "memory_bandwidth": 2e12,
    "devices_per_host": 4,
    "intra_host": 2e11,
    "inter_host": 2.5e10,
}
CLUSTER = sw.Hardware(**RATES)


def test_a_placeholder_of_any_size_has_a_type_and_a_layout(trio):
    sw.reset_metrics()
    table = sw.placeholder((10**8, 10**7), sw.bfloat16, trio, ROWS)
    assert (table.shape, table.dtype, table.state) == ((10**8, 10**7), sw.bfloat16, "placeholder")
    assert table.annotation == table.sharding == sw.Sharding(trio, ROWS, table.shape)
    assert sw.placeholder(table.shape, sw.int8, table.sharding).annotation == table.annotation
    assert sw.placeholder(3, sw.float32).sharding is None
    assert "placeholder" in repr(table) and "placeholder" in str(table)
    assert sw.metrics()["bytes_allocated"] == 0


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        (((2, -1), sw.float32), sw.ShapeError),
        (((2**40, 2**40), sw.float32), sw.ShapeError),
        (("4", sw.float32), sw.DTypeError),
        (((4,), np.complex64), sw.DTypeError),
        (((4,), sw.float32, sw.Mesh({"x": 2})), sw.ShardingError),
        (((4,), sw.float32, None, ("x",)), sw.ShardingError),
        (((4,), sw.float32, sw.Mesh({"x": 2}), ROWS), sw.ShardingError),
    ],
)
def test_a_bad_placeholder_is_refused(arguments, error):
    with pytest.raises(error):
        sw.placeholder(*arguments)


DERIVED = {
    "op": lambda w: np.ones(4, np.float32) * w,
    "view": lambda w: w.T[1:],
    "zeros_like": sw.zeros_like,
    "full_like of a result": lambda w: sw.full_like(w + 1, 2.0),
    "shard": lambda w: sw.shard(w, sw.Mesh({"x": 2}), COLUMNS),
    "shard elsewhere": lambda w: sw.shard(w + 1, sw.Mesh({"x": 5}), ROWS),
    "shard_like": lambda w: sw.shard_like(sw.ones((6, 4)), w),
    "mark": lambda w: sw.mark_sharding(w * 2, sw.Mesh({"x": 2}), ()),
    "clear": lambda w: sw.clear_sharding(copy.copy(w)),
    "copy_": lambda w: uploaded(np.ones((6, 4), np.float32), sw.Mesh({"x": 2}), ROWS).copy_(w),
    "grad": sw.grad(lambda w: sw.sum(w * w)),
    "grad of a constant": sw.grad(lambda w: sw.ones(())),
    "jit": sw.jit(lambda w: w @ w.T),
    "jit that ignores it": sw.jit(lambda w: sw.ones(3)),
    "jit that captures it": lambda w: sw.jit(lambda x: x + w)(sw.ones(4)),
    "moment": lambda w: sw.optim.AdamW(0.1).init([w])["exp_avg"][0],
    "step count": lambda w: sw.optim.AdamW(0.1).init([w])["step"],
}


@pytest.mark.parametrize("marked", [False, True])
@pytest.mark.parametrize("name", DERIVED)
def test_what_comes_of_a_placeholder_is_one(name, marked, pair):
    result = DERIVED[name](sw.placeholder((6, 4), sw.float32, *((pair, ROWS) if marked else ())))
    assert result.state == "placeholder"
    for use in (sw.Tensor.numpy, sw.Tensor.shards, sw.sync):
        with pytest.raises(sw.StateError, match="placeholder"):
            use(result)


def test_reading_a_huge_placeholder_says_what_it_is():
    for use in (sw.Tensor.numpy, sw.Tensor.shards, np.asarray):
        with pytest.raises(sw.StateError, match="placeholder"):
            use(sw.placeholder((10**7, 10**7), sw.float32))


def test_sync_and_the_flush_pass_placeholders_over(pair):
    sw.sync()
    chain, real = sw.placeholder((4,), sw.float32, pair, ("x",)), sw.ones(3) * 2
    sw.reset_metrics()
    for _ in range(80_000):
        chain = -chain
    assert sw.metrics()["executions"] == 0
    sw.sync()
    assert (chain.state, real.state) == ("placeholder", "ready")


def test_a_placeholder_can_be_given_a_value(pair):
    w = sw.jit(lambda w: w + 1, donate=0)(sw.placeholder((4, 2), sw.float32, pair, ROWS))
    same(w.copy_(np.ones((4, 2), np.float32)), np.ones((4, 2), np.float32))
    assert w.sharding.spec == ROWS


@pytest.mark.parametrize(
    "derive",
    [lambda w: w.T * 2, sw.jit(lambda w: w.T * 2), sw.grad(lambda w: sw.sum(w * w)), sw.ones_like],
)
def test_a_derived_placeholder_is_laid_out_as_the_real_one(derive, trio, normal):
    def layout(w):
        return sw.jit(sw.exp).compile(derive(w)).plan.input_shardings[0]

    real = derive(uploaded(normal(7, 5), trio, ROWS))
    sw.sync(real)
    assert layout(sw.placeholder((7, 5), sw.float32, trio, ROWS)) == real.sharding


def test_a_call_on_placeholders_donates_and_runs_nothing(pair, normal):
    real = uploaded(normal(4, 2), pair, ROWS)
    sw.reset_metrics()
    result = sw.jit(lambda a, b: a + b, donate=0)(real, sw.placeholder((2,), sw.float32))
    assert (real.state, result.state, result.annotation) == ("ready", "placeholder", real.sharding)
    assert sw.metrics()["executions"] == 0


def test_hardware_is_part_of_a_mesh_s_identity():
    mesh = sw.Mesh({"x": 2, "y": 4}, backend=CLUSTER)
    twin = sw.Mesh({"x": 2, "y": 4}, backend=sw.Hardware(**RATES))
    assert mesh == twin == pickle.loads(pickle.dumps(mesh)) and hash(mesh) == hash(twin)
    assert mesh != sw.Mesh({"x": 2, "y": 4})
    assert mesh != sw.Mesh({"x": 2, "y": 4}, backend=sw.Hardware(**RATES | {"flops": 1e12}))
    assert mesh.submesh(x=slice(1, 2)).backend == mesh.reshape({"z": 8}).backend == CLUSTER
    assert eval(repr(mesh), vars(sw).copy()) == mesh
    here = sw.placeholder((4,), sw.float32, sw.Mesh({"x": 2, "y": 4}), ())
    with pytest.raises(sw.ShardingError, match="Hardware"):
        here + sw.placeholder((4,), sw.float32, mesh, ())


@pytest.mark.parametrize("bad", [0, -1, float("nan"), float("inf"), "fast", True])
@pytest.mark.parametrize("name", RATES)
def test_a_bad_rate_is_named(name, bad):
    with pytest.raises(sw.ShardingError, match=name):
        sw.Hardware(**RATES | {name: bad})


def test_a_backend_must_be_hardware():
    with pytest.raises(sw.ShardingError, match="Hardware"):
        sw.Mesh({"x": 2}, backend="gpu")


def test_hardware_is_planned_for_and_runs_nothing(pair, normal):
    mesh = sw.Mesh({"x": 2}, backend=CLUSTER)
    x, double = sw.shard(normal(4, 4), mesh, ROWS), sw.jit(lambda x: x * 2, donate=0)
    program, pending = double.compile(x), x + 1
    assert program.plan.output_shardings == x.sharding
    uses = [
        x.numpy,
        pending.numpy,
        lambda: sw.sync(x),
        lambda: double(x),
        lambda: program(x),
        lambda: sw.shard(uploaded(normal(4, 4), pair, ROWS), mesh, ROWS),
        lambda: sw.sync(sw.from_shards([normal(2), normal(2)], mesh, ("x",))),
    ]
    for use in uses:
        with pytest.raises(sw.StateError, match="planning only"):
            use()
    sw.sync()
    assert x.state == "pending"


def test_faster_hardware_is_estimated_to_be_faster():
    def seconds(flops):
        mesh = sw.Mesh({"x": 2}, backend=sw.Hardware(**RATES | {"flops": flops}))
        x = sw.placeholder((8192, 8192), sw.float32, mesh, ())
        return sw.jit(sw.matmul).compile(x, x).plan.estimated_seconds

    assert seconds(1e12) == pytest.approx(10 * seconds(1e13), rel=0.1)
