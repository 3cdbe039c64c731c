"""Stages: where tensors and work go, the schedules, and what a pipeline refuses."""

import itertools
import pickle

import numpy as np
import pytest

import pipelined_programs
import shardwise as sw
from harness import ROUNDS, Draw
from pipelined_programs import SCHEDULES, stage_of
from probes import close, cost_of
from staged import pipeline

H100 = sw.Hardware.named("h100")
RNG = np.random.default_rng(0)
LAYERS = [RNG.standard_normal((24, 24), np.float32) / 5 for _ in range(6)]
ROWS = RNG.standard_normal((7, 24), np.float32)


def stages_of(tensors):
    return [x.sharding.mesh.stage for x in sw.tree_leaves(tensors)]


def loss(layers, x):
    for w in layers:
        x = x + sw.tanh(x @ w)
    return sw.mean(x * x)


def descend(layers, x):
    value, gradients = sw.value_and_grad(loss)(layers, x)
    return [w - gradient / 64 for w, gradient in zip(layers, gradients, strict=True)], value


def on(mesh, arrays=LAYERS):
    return [sw.shard(array, mesh, ()) for array in arrays]


def language_loss(params, tokens):
    x = params["table"][tokens]
    for up, down in params["layers"]:
        y = sw.nn.rms_norm(x, sw.ones(x.shape[-1:], dtype=x.dtype))
        x = x + sw.nn.gelu(y @ up) @ down
    return sw.nn.cross_entropy(x @ params.get("head", params["table"]).T, tokens)


def language_program(layers=16, words=128, tied=False, count=16, axes=None, **options):
    """A step with AdamW and clipping, planned for GPUs. A layer has 32 Mi weights."""
    mesh = pipeline(H100, **(axes or {"stage": 4}))

    def absent(*shape):
        return sw.placeholder(shape, sw.bfloat16, mesh, ())

    params = {"table": absent(words, 2048)} | ({} if tied else {"head": absent(words, 2048)})
    params["layers"] = [(absent(2048, 8192), absent(8192, 2048)) for _ in range(layers)]
    optimizer = sw.optim.AdamW(1e-3)

    def step(params, state, tokens):
        gradients = sw.grad(language_loss)(params, tokens)
        norm = sw.sqrt(sum(sw.sum(g * g) for g in sw.tree_leaves(gradients)))
        return optimizer.update(params, sw.tree_map(lambda g: g / norm, gradients), state)

    rows = ("data", None) if "data" in mesh.shape else ()
    tokens = sw.placeholder((count * mesh.shape.get("data", 1), 8192), sw.int32, mesh, rows)
    jitted = sw.jit(step, donate=(0, 1), **{"microbatches": count} | options)
    return jitted.compile(params, optimizer.init(params), tokens)


ACTIVATION = 8192 * 2048 * 2  # bytes, of one microbatch


@pytest.mark.parametrize(
    ("check", "count"),
    [(pipelined_programs.check_random_program, 60), (pipelined_programs.check_random_model, 45)],
)
def test_random_steps_agree_with_themselves_under_random_stages_and_schedules(check, count):
    plans = [check(Draw(check.__name__, n, dtype=sw.float64)) for n in range(count * ROUNDS)]
    assert np.mean([plan is not None for plan in plans]) > 0.5
    assert {plan.schedule for plan in plans if plan} == {None, *SCHEDULES}


# ---- Meshes


def test_a_stage_is_a_submesh_that_knows_its_pipeline():
    mesh = pipeline(data=2, stage=3)
    second = stage_of(mesh, 1)
    assert (mesh.stages, mesh.stage, mesh.all_stages) == ("stage", None, mesh)
    assert (second.stage, second.all_stages, second.devices) == (1, mesh, (1, 4))
    assert mesh != sw.Mesh(mesh.shape) and sw.Mesh(mesh.shape).stages is None
    assert mesh.submesh(stage=slice(1, 3)).stages == "stage"
    for each in (mesh, second):
        assert pickle.loads(pickle.dumps(each)) == each == eval(repr(each), {"Mesh": sw.Mesh})


def test_a_mesh_or_a_spec_that_misuses_the_axis_is_refused():
    with pytest.raises(sw.ShardingError, match="no such axis"):
        sw.Mesh({"data": 2}, stages="stage")
    for mesh in (pipeline(stage=2), stage_of(pipeline(stage=2), 0), pipeline(stage=1)):
        with pytest.raises(sw.ShardingError, match="lives on one stage"):
            sw.shard(ROWS, mesh, ("stage", None))
    with pytest.raises(sw.ShardingError, match="devices or stages differ"):
        sw.shard(ROWS, pipeline(stage=2), ()) + sw.shard(ROWS, sw.Mesh({"stage": 2}), ())


def test_a_collective_over_the_stages_is_refused():
    with pytest.raises(sw.ShardingError, match="is the axis of the stages"):
        sw.shard_map(lambda x: sw.all_reduce(x, "stage"), pipeline(stage=2), [()], [()])(ROWS)


def test_one_stage_is_no_pipeline():
    mesh = pipeline(stage=1, data=2)
    x = sw.shard(ROWS, mesh, ("data", None))
    step = sw.jit(descend, microbatches=2, schedule="1f1b")
    close(step(on(mesh), x)[1], descend(LAYERS, ROWS)[1].numpy())
    plan = step.compile(on(mesh), x).plan
    assert (plan.schedule, plan.idle_share, plan.stage_peak_bytes) == (None, 0, [plan.peak_bytes])


# ---- Where tensors live


def test_a_weight_is_uploaded_once_and_only_to_its_stage():
    mesh = pipeline(stage=3)
    layers = on(mesh)
    assert cost_of(lambda: layers)["bytes_uploaded"] == 0
    np.testing.assert_array_equal(layers[5].numpy(), LAYERS[5])
    assert [w.sharding.mesh for w in layers] == [mesh] * 6
    uploaded = cost_of(lambda: sw.jit(loss)(layers, ROWS))["bytes_uploaded"]
    assert 0 <= uploaded - ROWS.nbytes - 6 * LAYERS[0].nbytes <= 64
    assert stages_of(layers) == [0, 0, 1, 1, 2, 2]


def test_state_is_made_on_the_stage_of_its_weight_and_a_loop_compiles_once():
    mesh, optimizer = pipeline(stage=3, data=2), sw.optim.AdamW(1e-3)
    layers = [sw.shard(sw.random.normal(i, (24, 24)) / 5, mesh, ("data", None)) for i in range(6)]
    state, x = optimizer.init(layers), sw.shard(ROWS, mesh, ("data", None))

    @sw.jit(donate=(0, 1), microbatches=2, schedule="1f1b")
    def step(layers, state, x):
        return optimizer.update(layers, sw.grad(loss)(layers, x), state)

    for count in range(4):
        if count == 2:
            sw.reset_metrics()
        layers, state = step(layers, state, x)
    assert sw.metrics()["compiles"] == 0
    moments = [x for x in sw.tree_leaves(state) if x.ndim == 2]
    assert stages_of(layers) == [0, 0, 1, 1, 2, 2]
    assert sorted(stages_of(moments)) == sorted(2 * stages_of(layers))


def test_what_no_model_has_placed_moves_to_where_the_first_one_reads_it():
    mesh = pipeline(stage=3)
    layers = [w * 1.0 for w in on(mesh)[::-1]][::-1]
    for w in layers:
        sw.sync(w)
    assert stages_of(layers) == [0] * 6
    close(loss(layers, ROWS), loss(LAYERS, ROWS).numpy())
    assert stages_of(layers) == [0, 0, 1, 1, 2, 2]
    close(loss(layers[::-1], ROWS), loss(LAYERS[::-1], ROWS).numpy())
    assert stages_of(layers) == [0, 0, 1, 1, 2, 2]


def test_a_transfer_into_weights_leaves_their_stages_open():
    layers = on(pipeline(stage=3), [np.zeros_like(w) for w in LAYERS])[::-1]
    sw.transfer([sw.asarray(w) for w in LAYERS[::-1]], layers[::-1])
    assert stages_of(layers) == [2, 1, 0, 2, 1, 0]
    close(loss(layers, ROWS), loss(LAYERS, ROWS).numpy())
    assert stages_of(layers) == [0, 0, 1, 1, 2, 2]


def test_weights_stay_in_a_loop_that_reads_only_the_loss_and_in_two_steps_at_once():
    layers, wanted = on(pipeline(stage=3)), LAYERS
    for count in range(8):
        if count == 6:
            sw.reset_metrics()
        layers, value = descend(layers, ROWS)
        value.item()
    assert sw.metrics()["compiles"] == 0
    sw.sync(layers)
    assert stages_of(layers) == [0, 0, 1, 1, 2, 2]
    for _ in range(8):
        wanted = descend(wanted, ROWS)[0]
    close(layers[3], wanted[3].numpy())

    twice = sw.jit(lambda layers, x: descend(descend(layers, x)[0], x), donate=0)
    assert stages_of(twice(on(pipeline(stage=3)), ROWS)[0]) == [0, 0, 1, 1, 2, 2]


@pytest.mark.parametrize("scale", [1, np.nan])
def test_an_update_that_may_be_skipped_leaves_the_state_on_its_stages(scale):
    def guarded(layers, sums, x):
        value, gradients = sw.value_and_grad(loss)(layers, x)

        def update(layers, sums, gradients):
            sums = sw.tree_map(sw.add, sums, gradients)
            return sw.tree_map(sw.subtract, layers, sums), sums

        return sw.cond(sw.isfinite(value), update, lambda *old: old[:2], layers, sums, gradients)

    mesh, x = pipeline(stage=3), ROWS * np.float32(scale)
    results = sw.jit(guarded, donate=(0, 1), microbatches=2)(on(mesh), on(mesh), x)
    assert stages_of(results) == [0, 0, 1, 1, 2, 2] * 2
    sw.tree_map(lambda a, b: close(a, b.numpy()), results, sw.jit(guarded)(LAYERS, LAYERS, x))


@pytest.mark.parametrize("trains", [False, True])
def test_weights_that_are_made_in_the_first_step_find_their_stages(trains):
    def biased(layers, x):
        return loss([w + bias for w, bias in layers], x)

    mesh = pipeline(stage=3)
    rows = np.ones((32, 512), np.float32)  # so wide that work outweighs transfers on any processor
    layers = [on(mesh, [sw.random.normal(i, (512, 512)) / 25, sw.zeros(512)]) for i in range(6)]
    if trains:
        weights, _ = descend([w for w, _ in layers], rows)
        layers = [[w, bias] for w, (_, bias) in zip(weights, layers, strict=True)]
        sw.sync(layers)
    else:
        sw.sync(biased(layers, rows))
    assert stages_of([w for w, _ in layers]) == [0, 0, 1, 1, 2, 2]
    sw.sync(sw.jit(sw.grad(biased))(layers, rows))
    assert stages_of([bias for _, bias in layers]) == [0, 0, 1, 1, 2, 2]


def test_a_model_from_another_mesh_waits_on_all_stages():
    layers = on(sw.Mesh({"data": 2}))
    sw.sync(layers)
    assert sorted(stages_of(on(pipeline(stage=3), layers))) == [0, 0, 1, 1, 2, 2]


def test_a_matrix_that_every_layer_multiplies_by_is_copied_to_their_stages():
    def rotated(layers, rotation, x):
        for w in layers:
            x = sw.tanh(x @ w) @ rotation
        return sw.mean(x * x)

    mesh = pipeline(H100, stage=4)
    *layers, rotation, x = (
        sw.placeholder((rows, 4096), sw.bfloat16, mesh, ()) for rows in [4096] * 17 + [16 * 8192]
    )
    step = sw.jit(sw.grad(rotated), microbatches=16, schedule="1f1b")
    assert step.compile(layers, rotation, x).plan.idle_share < 0.3  # 3 in 19, and the transfers


def test_first_values_are_spread_over_the_stages():
    mesh = pipeline(stage=3)
    layers = sw.jit(lambda: on(mesh, [sw.random.normal(i, (24, 24)) for i in range(6)]))()
    assert sorted(stages_of(layers)) == [0, 0, 1, 1, 2, 2]


@pytest.mark.parametrize(
    "pins",
    [(0, 1, 1, 1, 1, 2), (2, 2, 1, 1, 0, 0), (0, 1, 2, 0, 1, 2), (None, 0, 0, 0, None, None)],
)
def test_work_follows_pinned_weights(pins):
    mesh = pipeline(stage=3)
    homes = [mesh if pin is None else stage_of(mesh, pin) for pin in pins]
    layers = [sw.shard(w, home, ()) for w, home in zip(LAYERS, homes, strict=True)]
    step = sw.jit(descend, donate=0, microbatches=7)
    crossings = step.compile(layers, ROWS).plan.bytes_exchanged / (2 * ROWS.nbytes)
    layers, _ = step(layers, ROWS)
    for actual, wanted in zip(layers, descend(LAYERS, ROWS)[0], strict=True):
        close(actual, wanted.numpy())
    stages = stages_of(layers)
    assert stages == [0, 0, 0, 0, 1, 2] if None in pins else stages == list(pins)
    cuts = sum(a != b for a, b in itertools.pairwise(stages))
    assert cuts <= crossings <= cuts + 0.5  # a second stage may read the batch


@pytest.mark.parametrize("pins", [{0: 2}, {0: 0, 5: 0}, {5: 1}])
def test_a_few_pins_leave_no_stage_without_work(pins):
    mesh = pipeline(stage=3)
    homes = [stage_of(mesh, pins[i]) if i in pins else mesh for i in range(6)]
    layers = [sw.shard(w, home, ()) for w, home in zip(LAYERS, homes, strict=True)]
    stages = stages_of(sw.jit(descend, donate=0, microbatches=7)(layers, ROWS)[0])
    assert all(stages[i] == pin for i, pin in pins.items())
    assert set(stages) == {0, 1, 2} and max(map(stages.count, stages)) <= 3


def test_a_model_trains_in_whatever_order_its_parts_have_run_before():
    layers = on(pipeline(stage=3))
    sw.sync(loss([layers[i] for i in (3, 1, 4, 2)], ROWS))
    close(sw.jit(descend, microbatches=7)(layers, ROWS)[0][0], descend(LAYERS, ROWS)[0][0].numpy())


def test_tensors_of_different_stages_meet_anywhere():
    mesh = pipeline(stage=3, data=2)
    a, b, c = (sw.shard(LAYERS[i], stage_of(mesh, i), ("data", None)) for i in range(3))
    wanted = LAYERS[0] @ LAYERS[1] + LAYERS[2]
    close(a @ b + c, wanted)
    close(sw.jit(lambda a, b, c: a @ b + c)(a, b, c), wanted)
    close(sw.vmap(lambda a, c: a @ b + c)(a, c), wanted)
    close(sw.scan(lambda x, row: (x, row @ b), a, a)[1] + c, wanted)
    spec = ("data", None)
    close(sw.shard_map(lambda x, y: x + y, mesh, [spec, spec], [spec])(a @ b, c), wanted)
    assert stages_of([a, b, c]) == [0, 1, 2]

    moved = sw.shard(a, stage_of(mesh, 2), (None, "data"))
    sw.transfer([b], [c])[0].wait()
    a.copy_(a + b)
    sw.sync(moved, a)
    assert stages_of([moved, c, a]) == [2, 2, 0]
    for actual, wanted in [(moved, LAYERS[0]), (c, LAYERS[1]), (a, LAYERS[0] + LAYERS[1])]:
        close(actual, wanted)


def test_a_norm_over_all_weights_moves_only_scalars():
    layers = on(pipeline(stage=3))
    sw.sync(loss(layers, ROWS))
    cost = cost_of(lambda: sum(sw.sum(w * w) for w in layers))
    assert 0 < cost["bytes_exchanged"] <= 6 * 4


def test_batches_come_from_a_loader_or_from_shards():
    mesh = pipeline(stage=2, data=2)
    layers, step = on(mesh), sw.jit(loss, microbatches=2)
    pieces = [ROWS[:4], ROWS[4:]] * 2
    for x in (*sw.prefetch([ROWS] * 2, mesh, "data"), sw.from_shards(pieces, mesh, ("data", None))):
        close(step(layers, x), loss(LAYERS, ROWS).numpy())


def test_a_checkpoint_is_restored_to_the_stages_of_its_model(tmp_path):
    layers = on(pipeline(stage=3))
    sw.save(tmp_path / "unplaced", layers)
    sw.sync(loss(layers, ROWS))
    sw.save(tmp_path / "placed", layers)
    for name in ("unplaced", "placed"):
        restored = sw.load(tmp_path / name, like=on(pipeline(stage=2)))
        close(loss(restored, ROWS), loss(LAYERS, ROWS).numpy())
        assert stages_of(restored) == [0, 0, 0, 1, 1, 1]
        restored = sw.load(tmp_path / name, like=layers)
        close(loss(restored, ROWS), loss(LAYERS, ROWS).numpy())
        assert stages_of(restored) == stages_of(layers)


# ---- Schedules and balance


@pytest.mark.parametrize(
    ("schedule", "least", "most"),
    [("gpipe", 3, 3), ("1f1b", 3, 3), ("interleaved", 3 / 8, 3 / 2), ("zero-bubble", 0.9, 1.2)],
)
def test_the_bubble_is_as_many_microbatches_long_as_theory_says(schedule, least, most):
    plan = language_program(schedule=schedule).plan
    assert plan.schedule == schedule
    assert least / (16 + least) - 0.01 < plan.idle_share < most / (16 + most) + 0.02


def test_with_no_schedule_the_fastest_is_taken():
    times = [language_program(schedule=name).plan.estimated_seconds for name in SCHEDULES]
    assert language_program().plan.estimated_seconds <= 1.01 * min(times)


def test_a_stage_holds_as_many_microbatches_as_its_schedule_has_in_flight():
    few, many, all_at_once = (
        language_program(count=count, schedule=name).plan.stage_peak_bytes
        for count, name in [(8, "1f1b"), (32, "1f1b"), (8, "gpipe")]
    )
    assert many == pytest.approx(few, rel=0.01)
    each = few[1] - few[2]
    assert few[0] - few[1] == pytest.approx(each, rel=0.1)
    assert all_at_once[1] - few[1] == pytest.approx((8 - 3) * each, rel=0.1)


@pytest.mark.parametrize("rows", [16, 19])
def test_microbatches_of_two_sizes_share_one_schedule(rows):
    plan = language_program(count=rows, microbatches=16, schedule="1f1b").plan
    assert plan.microbatches == 16 and plan.idle_share < 0.27


@pytest.mark.parametrize("layers", [7, 13, 18])
def test_any_number_of_layers_is_balanced_around_a_large_head(layers):
    plan = language_program(layers, words=50_000, count=64, schedule="1f1b").plan
    assert plan.idle_share < (0.3 if layers == 7 else 0.16)


def test_only_activations_cross_and_a_tied_table_twice_in_a_step():
    apart, tied = (language_program(15, words=16384, tied=tied, schedule="1f1b") for tied in (0, 1))
    assert apart.plan.bytes_exchanged == pytest.approx(16 * 3 * 2 * ACTIVATION, rel=0.001)
    table = 16384 * 2048 * 2
    extra = tied.plan.bytes_exchanged - apart.plan.bytes_exchanged
    assert 2 * table <= extra + 1000 <= 3.01 * table  # its gradient is a float32 sum
    assert tied.plan.input_shardings[0]["table"].mesh.stage == 0


def test_a_gradient_is_reduced_once_however_many_microbatches_there_are():
    def reduced(count):
        plan = language_program(count=count, axes={"stage": 4, "data": 2}, schedule="1f1b").plan
        return sum(each.bytes for each in plan.collectives if each.axes == ("data",))

    assert reduced(32) == pytest.approx(reduced(4), rel=0.001)


def test_a_value_that_skips_stages_goes_straight_to_its_reader():
    def skipping(layers, x):
        first = x = sw.tanh(x @ layers[0])
        for w in layers[1:-1]:
            x = sw.tanh(x @ w)
        return (x @ layers[-1]) * first

    mesh = pipeline(stage=6)
    plan = sw.jit(skipping, microbatches=7).compile(on(mesh), ROWS).plan
    assert plan.bytes_exchanged == (5 + 1) * ROWS.nbytes


def test_a_model_that_runs_twice_keeps_its_stages_busy():
    mesh = pipeline(H100, stage=4)
    *layers, x = (
        sw.placeholder((rows, 4096), sw.bfloat16, mesh, ()) for rows in [4096] * 16 + [32 * 8192]
    )
    step = sw.jit(sw.grad(lambda layers, x: loss(layers * 2, x)), microbatches=32, schedule="1f1b")
    assert step.compile(layers, x).plan.idle_share < 0.3


def test_the_count_of_microbatches_can_be_left_open():
    plan = language_program(count=32, microbatches="auto", schedule="1f1b").plan
    assert plan.microbatches == 32


# ---- Memory


def test_a_limit_is_met_by_recomputing_only_as_much_as_it_needs():
    free = language_program(schedule="1f1b").plan
    with pytest.raises(sw.MemoryLimitError, match="largest tensors") as refusal:
        language_program(schedule="1f1b", memory_limit=1)
    least = refusal.value.plan.peak_bytes
    assert least < 0.6 * free.peak_bytes
    limits = [free.peak_bytes, (3 * free.peak_bytes + least) // 4, least]
    plans = [language_program(schedule="1f1b", memory_limit=limit).plan for limit in limits]
    assert all(plan.peak_bytes <= limit for plan, limit in zip(plans, limits, strict=True))
    shares = [plan.recomputed_flops / free.flops for plan in plans]
    assert shares[0] == 0 and shares[1] < 0.05 and shares[1] < shares[2] < 0.7


def test_large_logits_are_taken_in_parts():
    whole = language_program(4, words=200_000, axes={"stage": 2}).plan
    limit = whole.peak_bytes - 8192 * 200_000 * 2 // 2
    parts = language_program(4, words=200_000, axes={"stage": 2}, memory_limit=limit).plan
    assert parts.peak_bytes <= limit and parts.recomputed_flops < 0.01 * whole.flops


# ---- Bad input


def test_an_unknown_schedule_is_refused_at_once():
    with pytest.raises(sw.ShardingError, match=r'no schedule "1F1B".*"1f1b"'):
        sw.jit(loss, schedule="1F1B")


def test_more_stages_than_weights_are_refused():
    with pytest.raises(sw.ShardingError, match="has 7 stages, but the step has only 6 weights"):
        sw.jit(descend, microbatches=2)(on(pipeline(stage=7)), ROWS)


def test_a_step_that_is_mostly_a_stack_of_layers_is_refused():
    def stacked(weights, x):
        first, stack, last = weights
        return loss([last], sw.scan(lambda x, w: (sw.tanh(x @ w), None), x @ first, stack)[0])

    mesh = pipeline(H100, stage=2)
    shapes = (4096, 4096), (24, 4096, 4096), (4096, 4096), (8192, 4096)
    *weights, x = (sw.placeholder(shape, sw.bfloat16, mesh, ()) for shape in shapes)
    with pytest.raises(sw.ShardingError, match=r"loop at .*test_pipelines.py:\d+ over a stack"):
        sw.jit(sw.grad(stacked), microbatches=2).compile(weights, x)


def test_a_model_inside_a_loop_is_refused():
    def by_rows(layers, x):
        return sw.scan(lambda total, row: (total + loss(layers, row), None), sw.zeros(()), x)[0]

    with pytest.raises(sw.ShardingError, match="weights are read inside a loop"):
        sw.jit(by_rows)(on(pipeline(stage=3)), ROWS)


def test_weights_that_are_pinned_in_no_order_are_refused_only_under_a_schedule():
    mesh = pipeline(stage=3)
    pins = (0, 1, 2, 1, 0, 2)
    layers = [sw.shard(w, stage_of(mesh, pin), ()) for w, pin in zip(LAYERS, pins, strict=True)]
    with pytest.raises(sw.ShardingError, match="stages 0, 1, 2, 1, 0, 2, in that order"):
        sw.jit(descend, microbatches=2)(layers, ROWS)
    close(sw.jit(descend)(layers, ROWS)[1], loss(LAYERS, ROWS).numpy())


def test_the_search_for_layouts_is_not_for_pipelines():
    with pytest.raises(sw.ShardingError, match="has several stages"):
        sw.jit(loss, auto=pipeline(stage=2, data=2))(LAYERS, ROWS)
