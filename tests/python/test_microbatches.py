"""Each device works through its rows in microbatches, and the answer is the whole batch's."""

import json

import numpy as np
import pytest

import shardwise as sw
from harness import ROUNDS, Draw
from limited_programs import leanest_plan
from microbatched_programs import check_random_model, check_random_program
from probes import ROWS, close

MESH = sw.Mesh({"x": 2})
H100S = sw.Mesh({"x": 4}, backend=sw.Hardware.named("h100"))


def random(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32) / 2


def loss(weights, x):
    for w in weights:
        x = x + sw.nn.gelu(x @ w)
    return sw.mean(x * x)


def step(weights, x):
    gradients = sw.grad(loss)(weights, x)
    return [w - gradient for w, gradient in zip(weights, gradients, strict=True)]


def plan_of(f, rows, spec=(), mesh=H100S, layers=4, **options):
    weights = [sw.placeholder((256, 256), sw.float32, mesh, spec) for _ in range(layers)]
    x = sw.placeholder((rows, 512, 256), sw.float32, mesh, ("x", None, None))
    return sw.jit(f, **options).compile(weights, x).plan


@pytest.mark.parametrize("check", [check_random_program, check_random_model])
def test_random_steps_agree_with_themselves_under_random_counts(check):
    were_split = [check(Draw(check.__name__, n, dtype=sw.float64)) for n in range(80 * ROUNDS)]
    assert np.mean(were_split) > 0.5


@pytest.mark.parametrize("rows", [64, 60, 58])
def test_memory_follows_the_part_and_no_work_is_added(rows):
    whole, parts = plan_of(step, rows), plan_of(step, rows, microbatches=8)
    assert (whole.microbatches, parts.microbatches) == (1, 8)
    assert json.loads(parts.to_json())["microbatches"] == 8
    assert "in 8 microbatches" in str(parts)
    batch = -(-rows // 4) * 512 * 256 * 4
    copies = 1 if rows == 64 else 2  # rows that do not divide are sorted by the size of their part
    assert parts.peak_bytes - copies * batch < (whole.peak_bytes - batch) / 4
    assert parts.flops < 1.01 * whole.flops


@pytest.mark.parametrize("rows", [64, 60, 58, 29])
def test_no_row_moves_and_the_gradient_of_a_whole_weight_is_reduced_once(rows):
    def with_rows(weights, x):
        return step(weights, x), x @ weights[0]

    whole, parts = (plan_of(with_rows, rows, microbatches=n) for n in (None, 8))
    assert parts.bytes_exchanged == whole.bytes_exchanged


def test_a_split_weight_is_gathered_by_each_part_unless_the_limit_leaves_room():
    whole, each = plan_of(step, 64, ROWS), plan_of(step, 64, ROWS, microbatches=8)
    assert each.bytes_exchanged == 8 * whole.bytes_exchanged
    once = plan_of(step, 64, ROWS, microbatches=8, memory_limit=2 * each.peak_bytes)
    assert once.bytes_exchanged <= whole.bytes_exchanged


def test_a_weight_that_is_used_many_times_has_one_accumulator():
    def unrolled(weights, x):
        return sw.grad(lambda w: loss([w] * 12, x))(weights[0])

    plan = plan_of(unrolled, 16, layers=1, microbatches=4)
    assert plan.bytes_exchanged == 2 * 3 * 256 * 256 * 4
    assert len(plan.collectives) == 1


def test_the_split_passes_through_a_scan_over_layers():
    def scanned(weights, x):
        def loss_of(stack):
            return sw.mean(sw.scan(lambda x, w: (sw.tanh(x @ w), None), x, stack)[0] ** 2)

        return sw.grad(loss_of)(sw.stack(weights))

    whole, parts = plan_of(scanned, 64), plan_of(scanned, 64, microbatches=16)
    assert parts.peak_bytes < whole.peak_bytes / 4
    assert parts.flops < 1.01 * whole.flops


def test_a_loss_that_needs_its_finished_sum_takes_a_second_pass():
    gradient = sw.grad(lambda weights, x: sw.log(loss(weights, x)))
    whole, parts = plan_of(gradient, 64), plan_of(gradient, 64, microbatches=8)
    assert 1.2 * whole.flops < parts.flops < 1.45 * whole.flops
    assert parts.peak_bytes < whole.peak_bytes / 3


def test_an_index_that_counts_the_rows_keeps_them_apart():
    def picked(weights, x):
        y = x @ weights[0]
        return sw.mean(y[sw.arange(len(y)), sw.argmax(x[:, :, 0], axis=1)] ** 2)

    whole, parts = (plan_of(sw.grad(picked), 64, layers=1, microbatches=n) for n in (None, 8))
    assert whole.bytes_exchanged == parts.bytes_exchanged == 2 * 3 * 256 * 256 * 4
    assert parts.flops < 1.01 * whole.flops
    assert parts.peak_bytes < 0.7 * whole.peak_bytes


def test_two_updates_in_one_step_each_get_their_loop():
    def twice(weights, x):
        return step(step(weights, x), x)

    weights, x = [sw.asarray(random(4, 4))], sw.shard(random(10, 4), MESH, ROWS)
    close(sw.jit(twice, microbatches=3)(weights, x)[0], twice(weights, x)[0])
    assert plan_of(twice, 64, microbatches=8).flops < 1.01 * plan_of(twice, 64).flops


def test_rows_that_are_shuffled_first_are_still_worked_through_in_parts():
    def shuffled(weights, x):
        return step(weights, sw.flip(x, 0))

    assert plan_of(shuffled, 64, microbatches=8).peak_bytes < plan_of(shuffled, 64).peak_bytes / 2


@pytest.mark.parametrize("spec", [(), ROWS], ids=["whole", "split"])
def test_auto_takes_the_fastest_count_that_fits(spec):
    limit = plan_of(step, 32, spec).peak_bytes // 3
    chosen = plan_of(step, 32, spec, microbatches="auto", memory_limit=limit)
    assert chosen.peak_bytes <= limit
    for count in (2, 4, 8):
        try:
            fixed = plan_of(step, 32, spec, microbatches=count, memory_limit=limit)
        except sw.MemoryLimitError:
            continue
        assert chosen.estimated_seconds <= fixed.estimated_seconds
    assert plan_of(step, 32, spec, microbatches="auto").microbatches == 1
    assert plan_of(step, 32, spec, microbatches="auto", memory_limit="1GiB").microbatches == 1


def test_the_smallest_limit_that_auto_names_can_be_met():
    arguments = [sw.placeholder((64, 64), sw.float32)] * 3, sw.placeholder((12, 64, 64), sw.float32)
    least = leanest_plan(step, *arguments, microbatches="auto").peak_bytes
    plan = sw.jit(step, microbatches="auto", memory_limit=least).compile(*arguments).plan
    assert plan.peak_bytes == least


def test_the_search_lays_out_a_step_in_microbatches():
    weights, x = [random(16, 16), random(16, 16) / 2], random(12, 8, 16)
    program = sw.jit(step, auto=MESH, microbatches=3).compile(weights, x)
    assert program.plan.microbatches == 3
    for actual, expected in zip(program(weights, x), sw.jit(step)(weights, x), strict=True):
        close(actual, expected)


def test_a_step_from_jax_with_a_scan_and_dropout():
    jax = pytest.importorskip("jax")

    def loss_of(stack, x):
        def layer(x, row):
            keep = jax.random.bernoulli(jax.random.fold_in(jax.random.key(0), row[1]), 0.8, x.shape)
            return x + keep * jax.numpy.tanh(x @ row[0].T), None

        return (jax.lax.scan(layer, x, (stack, np.arange(len(stack))))[0] ** 2).mean()

    arrays = random(6, 8, 8), random(16, 32, 8)
    gradient = jax.jit(jax.value_and_grad(loss_of))
    imported = sw.from_stablehlo(gradient.lower(*arrays).as_text())
    arguments = arrays[0], sw.shard(arrays[1], MESH, ("x", None, None))
    whole, parts = (sw.jit(imported, microbatches=n).compile(*arguments) for n in (None, 4))
    for actual, expected in zip(parts(*arguments), gradient(*arrays), strict=True):
        close(actual, expected)
    assert parts.plan.peak_bytes < whole.plan.peak_bytes / 2
    assert parts.plan.flops < 1.05 * whole.plan.flops
    assert parts.plan.bytes_exchanged == whole.plan.bytes_exchanged


def with_a_running_total(weights, x):
    def layer(carry, w):
        return (sw.tanh(carry[0] @ w), carry[1] + sw.mean(carry[0] ** 2) + w[0, 0]), None

    return sw.scan(layer, (x, weights[0][1, 1]), sw.stack(weights))[0][1]


def with_a_shard_map(weights, x):
    layer = sw.shard_map(lambda w, x: sw.tanh(x @ w), MESH, [(), ROWS], [ROWS])
    return sw.mean(layer(weights[0], x) ** 2)


def with_an_infinity(weights, x):
    y = x @ weights[0]
    return sw.stop_gradient(sw.sum(y) / 0) + sw.sum(y * y)


@pytest.mark.parametrize("f", [with_a_running_total, with_a_shard_map, with_an_infinity])
def test_steps_that_treat_each_row_alone_are_split(f):
    arguments = [random(4, 4), random(4, 4) / 2], sw.shard(random(10, 4), MESH, ROWS)
    whole, parts = (
        sw.jit(sw.value_and_grad(f), microbatches=n).compile(*arguments) for n in (None, 3)
    )
    assert parts.plan.microbatches == 3
    for actual, expected in zip(
        *(sw.tree_leaves(g(*arguments)) for g in (parts, whole)), strict=True
    ):
        close(actual, expected)


def normalized(weights, x):
    h = x @ weights[0]
    mean = sw.mean(h, axis=0)
    return sw.mean(sw.tanh((h - mean) / sw.std(h, axis=0)) @ weights[1])


def test_batch_norm_is_refused_with_its_line_and_auto_does_without():
    line = normalized.__code__.co_firstlineno + 2
    with pytest.raises(sw.ShardingError, match=rf"test_microbatches.py:{line} needs all 16 rows"):
        plan_of(sw.grad(normalized), 16, microbatches=2)
    limit = plan_of(sw.grad(normalized), 16).peak_bytes - 1
    assert (
        plan_of(sw.grad(normalized), 16, microbatches="auto", memory_limit=limit).microbatches == 1
    )


@pytest.mark.parametrize(
    ("batch", "count", "message"),
    [
        ([(5, 4)], 4, "microbatches is 4, but no device has more than 3"),
        ([(6, 4), (4, 4)], 2, r"`batch\[0\]` has shape \(6, 4\), and `batch\[1\]` has \(4, 4\)"),
        ([], 2, "holds no tensor with rows"),
    ],
)
def test_a_batch_that_cannot_be_split_is_refused_before_anything_is_donated(batch, count, message):
    def update(w, batch):
        return w + sum(sw.sum(x @ w) for x in batch)

    w = sw.shard(random(4, 4), MESH, ())
    with pytest.raises(sw.ShapeError, match=message):
        sw.jit(update, donate=0, microbatches=count)(
            w, [sw.shard(random(*shape), MESH, ROWS) for shape in batch]
        )
    close(w, random(4, 4))


@pytest.mark.parametrize("count", [0, -1, 2.0, True, "2", "all", 2**70])
def test_a_count_is_a_positive_integer_or_auto(count):
    with pytest.raises((sw.ShapeError, sw.DTypeError), match=r'a whole number from 1, or "auto"'):
        sw.jit(step, microbatches=count)


def test_the_batch_may_be_a_keyword_and_hold_scalars():
    def scaled(weights, batch):
        return loss(weights, batch["x"]) * batch["scale"]

    weights, batch = [random(3, 3)], {"x": random(8, 3), "scale": 2.0}
    program = sw.jit(scaled, microbatches=4).compile(batch=batch, weights=weights)
    assert program.plan.microbatches == 4
    close(program(batch=batch, weights=weights), sw.jit(scaled)(weights, batch))


def test_a_loop_that_recomputes_still_hides_its_exchanges():
    weights = [sw.placeholder((2048, 2048), sw.bfloat16, H100S, ROWS) for _ in range(12)]
    x = sw.placeholder((8, 16384, 2048), sw.bfloat16, H100S, ("x", None, None))
    free = sw.jit(step, microbatches=2).compile(weights, x).plan
    lean = sw.jit(step, microbatches=2, memory_limit=0.8 * free.peak_bytes).compile(weights, x).plan
    waits = [json.loads(plan.to_json())["exchange_seconds"] for plan in (free, lean)]
    assert lean.recomputed_flops > 0
    assert waits[1] < 2 * waits[0]
