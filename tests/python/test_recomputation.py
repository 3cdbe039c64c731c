"""Under a memory limit the compiler recomputes, and works through wide products in parts."""

import itertools
import json

import numpy as np
import pytest

import shardwise as sw
from harness import ROUNDS, Draw
from limited_programs import check_random_program, check_wide_product, leanest_plan
from probes import ROWS, close, plan_of

WIDTH = 32


def layer(x, w, seed=None):
    hidden = sw.nn.gelu(sw.nn.rms_norm(x, sw.ones(x.shape[-1])) @ w["up"])
    return x + (hidden if seed is None else sw.nn.dropout(hidden, 0.25, seed)) @ w["down"]


def deep_loss(weights, x, layer=layer):
    for w in weights:
        x = layer(x, w)
    return sw.mean(x * x)


def model(make, layers, rows=512, width=WIDTH):
    weights = [
        {"up": make(width, 4 * width), "down": make(4 * width, width)} for _ in range(layers)
    ]
    return weights, make(rows, width)


def absent_on(mesh):
    return lambda *shape: sw.placeholder(shape, sw.float32, mesh, ROWS)


def present_on(mesh):
    rng = np.random.default_rng(0)

    def make(*shape):
        array = rng.standard_normal(shape, np.float32) / 8
        return sw.shard(array, mesh, ("x", *[None] * (array.ndim - 1)))

    return make


def assert_agree(actual, expected):
    for a, b in zip(sw.tree_leaves(actual), sw.tree_leaves(expected), strict=True):
        close(a, b.numpy())


def test_more_memory_never_costs_more_work(pair):
    f, arguments = sw.grad(deep_loss), model(absent_on(pair), 6, rows=8192, width=512)
    free, leanest = plan_of(f, *arguments), leanest_plan(f, *arguments)
    limits = np.linspace(leanest.peak_bytes, free.peak_bytes, 12).astype(int).tolist()
    plans = [plan_of(f, *arguments, memory_limit=limit) for limit in limits]
    assert leanest.peak_bytes < 0.45 * free.peak_bytes
    assert all(plan.peak_bytes <= limit for plan, limit in zip(plans, limits, strict=True))
    assert all(a.flops >= b.flops for a, b in itertools.pairwise(plans))
    assert [plan.recomputed_flops for plan in plans] == [plan.flops - free.flops for plan in plans]
    assert plans[-1].recomputed_flops == free.recomputed_flops == 0
    # The norms and the activations go before any product.
    assert 0 < plans[9].recomputed_flops < 0.01 * free.flops


def test_it_does_as_well_as_remat_by_hand_and_gathers_no_more():
    # Whether a gather is dearer than a product depends on the machine, so this one is fixed.
    machine = sw.Hardware(
        flops=1e11, memory_bandwidth=1e10, devices_per_host=2, intra_host=1e9, inter_host=1e9
    )
    arguments = model(absent_on(sw.Mesh({"x": 2}, backend=machine)), 8)
    by_hand = plan_of(sw.grad(lambda *a: deep_loss(*a, sw.remat(layer))), *arguments)
    found = plan_of(sw.grad(deep_loss), *arguments, memory_limit=by_hand.peak_bytes)
    assert by_hand.recomputed_flops == 0 < found.recomputed_flops
    assert found.flops <= by_hand.flops and found.bytes_exchanged <= by_hand.bytes_exchanged


def test_the_plan_says_what_is_recomputed(pair):
    plan = leanest_plan(sw.grad(deep_loss), *model(absent_on(pair), 3))
    assert json.loads(plan.to_json())["recomputed_flops"] == plan.recomputed_flops > 0
    assert "to meet the memory limit" in str(plan) and "to meet the memory limit" in plan.to_html()


def test_dropout_and_donated_weights_give_the_same_bits_within_the_exact_peak(pair):
    def step(weights, x):
        seeds = itertools.count()
        grads = sw.grad(deep_loss)(weights, x, lambda x, w: layer(x, w, next(seeds)))
        return sw.tree_map(lambda w, grad: w - grad, weights, grads)

    expected = [w.numpy() for w in sw.tree_leaves(sw.jit(step)(*model(present_on(pair), 5)))]
    sw.barrier()
    others = sw.metrics()["live_bytes"]
    arguments = model(present_on(pair), 5)
    sw.sync(arguments)
    limit = plan_of(step, *arguments, donate=0).peak_bytes // 2
    program = sw.jit(step, donate=0, memory_limit=limit).compile(*arguments)
    sw.reset_metrics()
    sw.sync(actual := program(*arguments))
    assert sw.metrics()["peak_bytes"] - others <= program.plan.peak_bytes <= limit
    assert sw.metrics()["bytes_exchanged"] == program.plan.bytes_exchanged
    for w, wanted in zip(sw.tree_leaves(actual), expected, strict=True):
        np.testing.assert_array_equal(w.numpy(), wanted)


def test_a_loop_recomputes_in_its_body(pair):
    def loss(weights, x):
        def block(x, _):
            for w in weights:
                x = layer(x, w)
            return x, None

        return sw.mean(sw.scan(block, x, None, length=3)[0] ** 2)

    f, arguments = sw.grad(loss), model(present_on(pair), 4)
    free = plan_of(f, *arguments)
    plans = []
    for share in (0.6, 0.8):
        program = sw.jit(f, memory_limit=share * free.peak_bytes).compile(*arguments)
        assert_agree(program(*arguments), f(*arguments))
        plans.append(program.plan)
    assert plans[0].recomputed_flops > plans[1].recomputed_flops > 0
    assert plans[0].flops == free.flops + plans[0].recomputed_flops


def test_the_search_recomputes_only_where_no_layout_fits(pair):
    rng = np.random.default_rng(0)
    arguments = model(lambda *shape: rng.standard_normal(shape, np.float32) / 8, 4)
    f = sw.grad(deep_loss)
    free, leanest = plan_of(f, *arguments, auto=pair), leanest_plan(f, *arguments, auto=pair)
    assert plan_of(f, *arguments, auto=pair, memory_limit=free.peak_bytes).recomputed_flops == 0
    assert leanest.peak_bytes < 0.6 * free.peak_bytes
    program = sw.jit(f, auto=pair, memory_limit=leanest.peak_bytes).compile(*arguments)
    assert program.plan.recomputed_flops > 0
    assert_agree(program(*arguments), sw.jit(f)(*arguments))


def test_the_cuda_compiler_keeps_what_is_recomputed_apart():
    mesh = sw.Mesh({"x": 2}, backend=sw.Hardware.named("h100"))
    f, arguments = sw.grad(deep_loss), model(absent_on(mesh), 4, rows=1 << 16, width=128)
    limit = int(0.6 * plan_of(f, *arguments).peak_bytes)
    program = sw.jit(f, memory_limit=limit).compile(*arguments)
    assert program.plan.recomputed_flops > 0 and program.vendor_peak_bytes() <= 1.05 * limit


# ---- Wide products


def logits_loss(w, x, labels):
    return sw.nn.cross_entropy(sw.reshape(x @ w, (-1, w.shape[1])), sw.reshape(labels, (-1,)))


@pytest.mark.parametrize("rows, length", [(2, 4096), (3, 1023), (64, 127)])
@pytest.mark.parametrize("words", [None, "y"])
def test_logits_are_never_whole_and_their_weight_is_reduced_once(rows, length, words):
    mesh = sw.Mesh({"x": 2, "y": 2})
    arguments = (
        sw.placeholder((16, 20001), sw.float32, mesh, (None, words)),
        sw.placeholder((rows, length, 16), sw.float32, mesh, ("x", None, None)),
        sw.placeholder((rows, length), sw.int32, mesh, ROWS),
    )
    f = sw.value_and_grad(logits_loss)
    free = plan_of(f, *arguments)
    plan = plan_of(f, *arguments, memory_limit=free.peak_bytes // 8)
    assert plan.flops < 1.02 * free.flops and plan.bytes_exchanged == free.bytes_exchanged


def test_a_gradient_that_needs_the_whole_loss_takes_a_second_pass(pair):
    make, labels = present_on(pair), np.arange(256).reshape(4, 64)
    arguments = make(8, 400), make(4, 64, 8), labels
    for loss, products in (logits_loss, 0), (lambda *a: logits_loss(*a) ** 2, 1):
        f = sw.grad(loss)
        limit = plan_of(f, *arguments).peak_bytes // 2
        program = sw.jit(f, memory_limit=limit).compile(*arguments)
        assert round(program.plan.recomputed_flops / (2 * 256 * 8 * 400)) == products
        assert_agree(program(*arguments), f(*arguments))


def test_a_bad_label_is_still_reported(pair):
    make, labels = present_on(pair), np.arange(256).reshape(4, 64) + 200
    arguments = make(8, 400), make(4, 64, 8), labels
    limit = plan_of(logits_loss, *arguments).peak_bytes // 2
    with pytest.raises(IndexError):
        sw.jit(logits_loss, memory_limit=limit)(*arguments).item()


@pytest.mark.parametrize("check", [check_random_program, check_wide_product])
def test_random_programs_agree_with_themselves_under_random_limits(check):
    dtypes = sw.float32, sw.float64
    draws = [Draw(check.__name__, n, dtype=dtypes[n % 2]) for n in range(40 * ROUNDS)]
    assert np.mean([check(draw).recomputed_flops > 0 for draw in draws]) > 0.25


@pytest.mark.parametrize("microbatches", [None, 2])
@pytest.mark.parametrize("reverse", [False, True])
def test_the_residuals_of_a_jax_scan_are_computed_again(reverse, microbatches):
    jax = pytest.importorskip("jax")

    def loss(weights, x):
        def layer(x, row):
            up, down, number = row
            keep = jax.random.bernoulli(jax.random.key(number), 0.8, x.shape)
            return x + keep * (jax.nn.gelu(x @ up) @ down), x.mean()

        x, means = jax.lax.scan(layer, x, (*weights, np.arange(12)), reverse=reverse)
        return (x * x).mean() + means.sum()

    rng, mesh = np.random.default_rng(0), sw.Mesh({"x": 2})
    *weights, x = (
        rng.standard_normal(shape, np.float32) / 8 for shape in [(12, 8, 32), (12, 32, 8), (256, 8)]
    )
    gradient = jax.jit(jax.grad(loss))
    imported = sw.from_stablehlo(gradient.lower(weights, x).as_text())
    arguments = *weights, sw.shard(x, mesh, ROWS)
    free = plan_of(imported, *arguments, microbatches=microbatches)
    lean = sw.jit(imported, memory_limit=free.peak_bytes // 3, microbatches=microbatches)
    assert 0 < lean.compile(*arguments).plan.recomputed_flops < 0.8 * free.flops
    for actual, expected in zip(lean(*arguments), gradient(weights, x), strict=True):
        close(actual, expected)
