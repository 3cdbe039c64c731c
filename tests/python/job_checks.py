"""What every process of a healthy job runs. Starting one is slow, so a job runs all of CHECKS."""

import copy
import os
import subprocess
import sys
import threading

import numpy as np
import pytest

import long_attention
import shardwise as sw
from harness import ROUNDS, Draw, check_gradients, check_values
from probes import COLUMNS, ROWS, close, cost_of, same, uploaded
from random_programs import random_program
from routed_rows import arrays, check_routings, crossing_rows, mixture, routings
from shardwise._demo.gpt import GPT

INDEX, COUNT = sw.process_index(), sw.process_count()
CHECKS = []


def check(function):
    CHECKS.append(function)
    return function


def run_all():
    for function in CHECKS:
        function()
        if INDEX == 0:
            print("passed", function.__name__, flush=True)


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def line(per_process=2):
    return sw.Mesh({"x": per_process * COUNT})


def in_process(process, devices):
    return sw.Mesh({"x": devices}, devices=[process + COUNT * i for i in range(devices)])


def of_all_processes(number):
    return sw.from_shards([np.array([number])], line(1), ("x",)).tolist()


@check
def devices_lie_side_by_side():
    assert line().devices == tuple(d for p in range(COUNT) for d in (p, p + COUNT))
    assert repr(line()) == f'Mesh({{"x": {2 * COUNT}}})'
    assert of_all_processes(INDEX) == list(range(COUNT))
    assert set(of_all_processes(sw.device_count())) == {sw.device_count()}


@check
def a_process_holds_only_its_own_shards():
    array = normal(64 * COUNT, 256)
    x = sw.shard(array, line(), ROWS)
    assert cost_of(lambda: x)["bytes_uploaded"] == array.nbytes // COUNT
    assert [shard.coordinate for shard in x.shards()] == [(2 * INDEX,), (2 * INDEX + 1,)]
    alone = sw.shard(array, sw.Mesh({"x": 1}), ())
    assert cost_of(lambda: alone)["bytes_uploaded"] == (array.nbytes if INDEX == 0 else 0)
    sw.reset_metrics()
    same(x, array)
    same(alone, array)
    assert sw.metrics()["bytes_allocated"] == 0
    out = np.empty((256, 128 * COUNT), np.float32).T[::-2]
    np.testing.assert_array_equal(x.numpy(out=out), array)


@check
def random_programs_match_numpy():
    for number in range(60 * ROUNDS):
        draw = Draw("job", COUNT, number, dtype=(sw.float32, sw.float64)[number % 2])
        (check_gradients if number % 3 == 0 else check_values)(random_program(draw), draw)


@check
def any_layout_goes_to_any_other():
    for number in range(40 * ROUNDS):
        dtype = (sw.float32, sw.int8, sw.bfloat16, sw.int64)[number % 4]
        draw = Draw("moves", COUNT, number, dtype=dtype, large=number % 3 == 0)
        array = draw.array(draw.shape())
        x = sw.asarray(array)
        for _ in range(3):
            mesh = draw.mesh()
            x = sw.shard(x, mesh, draw.spec(mesh, array.shape))
            sw.sync(x)
            for shard in x.shards():
                np.testing.assert_array_equal(shard.data, array[shard.index])
        same(x, array)


@check
def large_reductions_leave_equal_replicas():
    for number in range(8 * ROUNDS):
        draw = Draw("sums", COUNT, number)
        mesh, length = draw.mesh(), draw.pick(9_000, 40_000, 700_000)
        axes = tuple(name for name in mesh.shape if draw.chance(0.7)) or ("x",)
        terms = normal(8, length, seed=number)
        total = sw.sum(sw.shard(terms, mesh, (axes, None)), axis=0)
        total = sw.shard(total, mesh, draw.pick((), draw.spec(mesh, (length,))))
        close(total, terms.sum(axis=0, dtype=np.float64))
        whole = total.numpy()
        assert all(s.data.tobytes() == whole[s.index].tobytes() for s in total.shards())
        assert len(set(of_all_processes(float(whole.sum(dtype=np.float64))))) == 1


@check
def processes_together_move_what_the_plan_says():
    x, w = uploaded(normal(40, 600), line(), COLUMNS), uploaded(normal(600, 300), line(), ROWS)
    step = sw.jit(lambda x, w: sw.shard(x @ w, line(), ()) + sw.shard(x, line(), ROWS)[:, :300])
    moved = cost_of(lambda: step(x, w))["bytes_exchanged"]
    assert sum(of_all_processes(moved)) == step.compile(x, w).plan.bytes_exchanged > 0


@check
def attention_crosses_processes_in_every_way():
    axes, case = {"x": 2 * COUNT}, long_attention.Case
    ways = case(axes, 201, heads=2 * COUNT, kv_heads=2 * COUNT, width=32).check()
    ways |= case(axes, 951, segments="packed").check()
    ways |= case(axes, 401, window=120, mask="padding").check()
    ways |= case(axes, 203, heads=1, width=64, causal=False, is_leanest=True).check()
    assert ways >= {"heads", "balance", "gathers", "halo", "ring"}


@check
def loops_and_manual_collectives_cross_processes():
    mesh, weights, x = line(), normal(5, 12, 12), normal(7, 12)
    carry, _ = sw.scan(
        lambda h, w: (sw.tanh(h @ w), ()),
        sw.shard(x, mesh, COLUMNS),
        sw.shard(weights, mesh, (None, "x", None)),
    )
    for w in weights:
        x = np.tanh(x @ w)
    np.testing.assert_allclose(carry, x, atol=1e-3)
    ring = [(i, (i + 1) % mesh.size) for i in range(mesh.size)]
    shift = sw.shard_map(lambda x: sw.collective_permute(x, "x", ring), mesh, [ROWS], [ROWS])
    same(shift(normal(mesh.size, 3)), np.roll(normal(mesh.size, 3), 1, axis=0))


DOUBLES_UNTIL_100 = """
"func.func"() <{sym_name = "main"}> ({
^bb0(%x: tensor<5xf32>):
  %r = "stablehlo.while"(%x) ({
  ^bb0(%a: tensor<5xf32>):
    %end = "stablehlo.constant"() <{value = dense<1.0e4> : tensor<f32>}> : () -> tensor<f32>
    %square = "stablehlo.dot_general"(%a, %a) <{dot_dimension_numbers = #stablehlo.dot<
      lhs_contracting_dimensions = [0], rhs_contracting_dimensions = [0]>
    }> : (tensor<5xf32>, tensor<5xf32>) -> tensor<f32>
    %on = "stablehlo.compare"(%square, %end) <{
      comparison_direction = #stablehlo<comparison_direction LT>
    }> : (tensor<f32>, tensor<f32>) -> tensor<i1>
    "stablehlo.return"(%on) : (tensor<i1>) -> ()
  }, {
  ^bb0(%b: tensor<5xf32>):
    %twice = "stablehlo.add"(%b, %b) : (tensor<5xf32>, tensor<5xf32>) -> tensor<5xf32>
    "stablehlo.return"(%twice) : (tensor<5xf32>) -> ()
  }) : (tensor<5xf32>) -> tensor<5xf32>
  "func.return"(%r) : (tensor<5xf32>) -> ()
}) : () -> ()
"""


@check
def all_processes_leave_a_loop_on_the_same_trip():
    double = sw.from_stablehlo(DOUBLES_UNTIL_100)
    for mesh in (line(), line(1), in_process(COUNT - 1, 2)):
        for start, end in (1, 64), (50, 50):
            (result,) = double(sw.shard(np.full(5, start, np.float32), mesh, ("x",)))
            same(result, np.full(5, end, np.float32))


@check
def all_processes_find_the_same_layouts():
    def step(w, x):
        return w - 0.1 * sw.grad(lambda w: sw.mean(sw.tanh(x @ w) ** 2))(w)

    x, results = normal(256, 256), []
    for mesh in (None, sw.Mesh({"data": COUNT, "model": 2})):
        w, jitted = sw.asarray(normal(256, 512) / 16), sw.jit(step, donate=0, auto=mesh)
        results.append(jitted(jitted(w, x), x))
    assert results[1].sharding.mesh == mesh
    np.testing.assert_allclose(*results, atol=1e-5)


def losses_of_training(mesh, is_jitted):
    model, optimizer = GPT(1, 2, 16, 37, 8), sw.optim.AdamW(1e-2, eps=1e-5)
    params = model.random_params(mesh, seed=0)
    state, losses = optimizer.init(params), []

    def step(params, state, tokens):
        loss, grads = sw.value_and_grad(model.loss)(params, tokens)
        return *optimizer.update(params, grads, state), loss

    step = sw.jit(step, donate=(0, 1)) if is_jitted else step
    batches = (np.random.default_rng(i).integers(37, size=(5, 8)) for i in range(4))
    for tokens in sw.prefetch(batches, mesh, ("data", None)):
        params, state, loss = step(params, state, tokens)
        sw.sync(wait=False)
        losses.append(loss)
    return [loss.item() for loss in losses]


@check
def training_matches_one_device():
    expected = losses_of_training(sw.Mesh({"data": 1, "model": 1}), True)
    mesh = sw.Mesh({"data": COUNT, "model": 2})
    losses = losses_of_training(mesh, True)
    assert losses == losses_of_training(mesh, True)
    np.testing.assert_allclose(losses, expected, rtol=1e-4)
    across = sw.Mesh({"model": 3, "data": 2})
    np.testing.assert_allclose(losses_of_training(across, False), expected, rtol=1e-4)


@check
def one_process_may_read_what_it_holds():
    x = uploaded(normal(9, 4), line(), ROWS)
    total, plain = sw.sum(x), sw.asarray(normal(100, 4)) * 2
    sw.sync(total, plain, wait=False)
    if INDEX == COUNT - 1:
        close(total, normal(9, 4).sum())
        same(plain, normal(100, 4) * 2)
        assert len(x.shards()) == 2
        sw.sync(total)
        sw.jit(sw.exp).compile(x)


@check
def one_process_may_compile_ahead():
    w = uploaded(normal(64, 64) / 8, line(), COLUMNS)
    for example in (normal(64, 64), sw.placeholder((64, 64), sw.float32, line(), ROWS)):
        step = sw.jit(lambda h, w: sw.tanh(h @ w))
        if INDEX == 0:
            step.compile(example, w)
        h = expected = normal(64, 64)
        for _ in range(3):
            h, expected = step(h, w), np.tanh(expected @ normal(64, 64) / 8)
        np.testing.assert_allclose(h, expected, atol=1e-4)


@check
def processes_may_keep_different_tensors():
    x, kept = uploaded(np.zeros((4 * COUNT, 1024), np.float32), line(), ROWS), []
    add = sw.jit(lambda x: x + 1, donate=0)
    for number in range(6):
        old = copy.copy(x)
        middle = x + 1
        view = middle.T
        x = view.T * 1
        if number % COUNT == INDEX:
            kept += [(old, 2 * number), (middle, 2 * number + 1), (view, 2 * number + 1)]
        del old, middle, view
        sw.sync(x)
        if INDEX == 0:
            kept.append((copy.copy(x), 2 * number + 1))
        x = add(x)
    if INDEX == 0:
        kept.append((copy.copy(x), 12))
    x.copy_(np.ones(x.shape, np.float32))
    same(x, np.ones(x.shape, np.float32))
    for tensor, value in kept:
        assert all((shard.data == value).all() for shard in tensor.shards())


@check
def a_bare_sync_launches_what_is_pending_everywhere():
    a, b = (uploaded(normal(6, 2, seed=seed), line(), ROWS) * 1 for seed in range(2))
    sw.sync(a, b)
    own = b * 2 if INDEX == COUNT - 1 else None
    for_a_log = a * 100 if INDEX == 0 else None
    first, second = a * 2, a * 2
    if INDEX == 0:
        del first
    sw.sync()
    assert second.state == "ready"
    for tensor in (own, for_a_log):
        assert tensor is None or tensor.state == ("pending" if COUNT > 1 else "ready")
    same(second + 1, normal(6, 2) * 2 + 1)


@check
def a_graph_that_nobody_reads_is_flushed():
    if COUNT != 2:  # once is enough, for it is slow
        return
    x = y = uploaded(np.ones((4, 1), np.float32), line(), ROWS)
    kept, before = [], sw.metrics()["executions"]
    for _ in range(70_000):
        y = -y
        if INDEX == 0:
            kept = [y]
    assert sw.metrics()["executions"] == before + 1
    same(y, x.numpy())
    del kept


@check
def a_bad_index_fails_everywhere():
    indices = np.zeros(2 * COUNT, np.int64)
    indices[-1] = 99
    table = uploaded(normal(5, 3), line(), ())
    rows, fine = table[sw.shard(indices, line(), ("x",))], table * 2
    sw.sync(wait=True)
    assert (rows.state, fine.state) == ("failed", "ready")
    moved = sw.shard(sw.shard(rows, in_process(0, 1), ()), in_process(COUNT - 1, 2), ROWS)
    for tensor in (rows, rows + 1, moved):
        with pytest.raises(IndexError, match="index 99"):
            tensor.numpy()
    same(fine, normal(5, 3) * 2)


@check
def each_process_brings_its_own_shards():
    sizes = [(3, 0, 1, 2)[device % 4] for device in range(2 * COUNT)]
    parts = [normal(size, 2, seed=device) for device, size in enumerate(sizes)]
    x = sw.from_shards(parts[2 * INDEX : 2 * INDEX + 2], line(), ROWS)
    assert x.sharding.sizes(0) == sizes
    same(sw.shard(x, line(3), COLUMNS), np.concatenate(parts))
    same(sw.from_shards(parts[:1] if INDEX == 0 else [], in_process(0, 1), ()), parts[0])
    if COUNT > 1:
        with pytest.raises(sw.ShardingError, match="replicas under this spec, but differ"):
            sw.from_shards([normal(2, seed=INDEX)], line(1), ())
        with pytest.raises(sw.ShardingError, match="that this process holds"):
            sw.from_shards(parts, line(), ROWS)


@check
def each_process_brings_its_own_rows():
    def rows_of(process, step):
        return normal(4 if step == 0 else (3, 0, 5, 1)[process], 6, seed=10 * step + process)

    grid = sw.Mesh({"x": COUNT, "y": 2})
    for mesh, spec in [(line(), ROWS), (grid, ("x", "y")), (line(), ()), (line(), COLUMNS)]:
        loader = ({"rows": rows_of(INDEX, step), "step": step} for step in range(2))
        for batch in sw.prefetch(loader, mesh, spec, local=True):
            expected = np.concatenate([rows_of(p, batch["step"]) for p in range(COUNT)])
            assert batch["rows"].state == "ready"
            assert batch["rows"].annotation == sw.shard(expected, mesh, spec).annotation
            same(batch["rows"], expected)
    sw.reset_metrics()
    sw.sync(list(sw.prefetch([rows_of(INDEX, 0)], line(), ROWS, local=True)))
    assert sw.metrics()["bytes_exchanged"] == 0
    if COUNT > 1:
        with pytest.raises(sw.ShapeError, match="only the number of rows may differ"):
            next(sw.prefetch([normal(2, 1 + INDEX)], line(), ROWS, local=True))


@check
def rows_are_joined_by_name():
    names = ("ab", "ba")[INDEX % 2]
    own = {name: np.full(2, ord(name) + INDEX) for name in names}
    batch = next(sw.prefetch([own], line(), ("x",), local=True))
    assert list(batch) == list(names)
    for name in "ab":
        same(batch[name], ord(name) + np.arange(COUNT).repeat(2))


@check
def a_loader_may_yield_tensors():
    x = uploaded(normal(8, 2), in_process(0, 1), ())
    for number, batch in enumerate(sw.prefetch((x + i for i in range(3)), line(), ROWS)):
        close(sw.sum(x), normal(8, 2).sum())
        same(batch, normal(8, 2) + number)


@check
def transfers_cross_processes_in_place():
    trainer, server = in_process(0, 2), in_process(COUNT - 1, 3)
    shapes = [(1001, 64), (5, 7), (0, 3)]
    served = [uploaded(np.zeros(shape, np.float32), server, COLUMNS) for shape in shapes]
    events, clone = [], None
    for seed in range(3):
        trained = [uploaded(normal(*shape, seed=seed), trainer, ROWS) for shape in shapes]
        sw.reset_metrics()
        events = sw.transfer(trained, served, after=events)
        for event in events:
            event.wait()
        assert sw.metrics()["bytes_allocated"] == 0
        same(served[0], normal(1001, 64, seed=seed))
    reader = served[1] * 2
    if INDEX == COUNT - 1:
        clone = copy.copy(served[0])
    sw.transfer([tensor * 0 for tensor in trained], served)
    same(reader, normal(5, 7, seed=2) * 2)
    same(served[0], np.zeros(shapes[0], np.float32))
    for shard in clone.shards() if clone is not None else []:
        np.testing.assert_array_equal(shard.data, normal(1001, 64, seed=2)[shard.index])


@check
def another_thread_may_take_over():
    x, results = uploaded(normal(6, 2), line(), ROWS), []
    thread = threading.Thread(target=lambda: results.append((x * 2).numpy()))
    thread.start()
    thread.join()
    np.testing.assert_array_equal(results[0], normal(6, 2) * 2)
    sw.barrier()


@check
def many_small_pieces_travel_together():
    mesh = line(12)
    for shape in [(100, 90), (700, 700), (24 * COUNT, 40_000)]:
        array = normal(*shape)
        weights = [1 + 30 * (i % 5 == 0) for i in range(mesh.size)]
        x = uploaded(array, mesh, ROWS)
        for columns in ("x", sw.Split("x", weights=weights)):
            same(sw.shard(x.T, mesh, (columns, None)), array.T)
            same(sw.shard(x + 1, mesh, (None, columns)), array + 1)


@check
def a_donor_that_one_process_holds_is_refused_by_all():
    w = uploaded(normal(512, 512), line(), ROWS)
    step = sw.jit(lambda w: w + 1, donate=0, memory_limit=w.nbytes // COUNT * 3 // 4)
    holder = copy.copy(w) if INDEX == 0 else None
    with pytest.raises(sw.MemoryLimitError):
        step(w)
    del holder
    same(step(w), normal(512, 512) + 1)


@check
def unread_work_is_flushed_by_bytes():
    batch, other = np.ones((1024, 1024), np.float32), uploaded(normal(4), line(), ("x",))
    for syncs, count in [(True, 20), (False, 40)]:
        total = first = sw.sum(sw.shard(batch, line(), ROWS), axis=0)
        for _ in range(count - 1):
            total = total + sw.sum(sw.shard(batch, line(), ROWS), axis=0)
            if syncs:
                sw.sync(other + 1)
        assert first.state == "ready"
        same(total, np.full(1024, 1024 * count, np.float32))


@check
def rows_reach_their_experts_under_any_routing():
    check_routings(line(), "x", ("x", None, None), 1201, 40)
    grid = sw.Mesh({"x": COUNT, "y": 2})
    check_routings(grid, "x", ("x", "y", None), 601, 7)
    check_routings(grid, ("x", "y"), ("y", None, None), 601, 7)


@check
def only_the_rows_in_use_travel():
    mesh, step, others = line(1), sw.jit(mixture), set()
    x, *weights = arrays(1200, 64)
    values = [uploaded(x, mesh, ROWS), *(uploaded(w, mesh, ("x", None, None)) for w in weights)]
    for chosen in routings(1200).values():
        choices = uploaded(chosen, mesh, ROWS)
        moved = cost_of(lambda choices=choices: step(*values, choices))["bytes_exchanged"]
        others.add(sum(of_all_processes(moved)) - 2 * crossing_rows(chosen, COUNT) * 64 * 4)
    assert len(others) == 1 and 0 < others.pop() < 2048


@check
def a_child_is_no_member_of_the_job():
    if INDEX == 0:
        code = "import shardwise as sw; print(sw.process_count(), sw.sum(sw.ones(3)).item())"
        output = subprocess.check_output([sys.executable, "-c", code], env=dict(os.environ))
        assert output.split() == [b"1", b"3.0"]
    sw.barrier()


@check
def work_that_others_need_outlasts_the_exit():
    """It comes last: all but process 0 now exit, with their part still queued."""
    expected, w = normal(300, 300, seed=1), normal(300, 300) / 20
    x = sw.shard(expected, line(), COLUMNS)
    for _ in range(10):
        x, expected = sw.tanh(x @ w), np.tanh(expected @ w)
        sw.sync(x, wait=False)
    total = sw.sum(x * x)
    sw.sync(total, wait=False)
    if INDEX == 0:
        close(total, np.sum(expected**2, dtype=np.float64))
