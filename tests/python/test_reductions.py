"""Devices add up their own terms of a sum first, so that few exchanges finish it."""

import operator
import random

import numpy as np
import pytest

import shardwise as sw
from harness import assert_matches, read_checked
from plugins import mesh_of

TRIPS, ROWS, WIDTH = 5, 22, 12
BATCH = ("replica", "data")


@pytest.fixture(params=["cpu", "plugin"])
def mesh(request):
    axes = {"replica": 2, "data": 2}
    return sw.Mesh(axes) if request.param == "cpu" else mesh_of(**axes)


def normal(*shape, dtype=np.float32):
    return np.random.default_rng(shape).normal(size=shape).astype(dtype)


def run(function, mesh, *arguments, tolerance=None, **options):
    """Checks against one device, and returns the plan. Arguments are (array, spec)."""
    step = sw.jit(function, **options)
    placed = [sw.shard(array, mesh, spec) for array, spec in arguments]
    plan = step.compile(*placed).plan
    expected = function(*(sw.asarray(array) for array, _ in arguments))
    for got, want in zip(sw.tree_leaves(step(*placed)), sw.tree_leaves(expected), strict=True):
        assert got.dtype == want.dtype
        assert_matches(read_checked(got), want.numpy(), tolerance=tolerance)
    return plan


def all_reduce(array, devices=4):
    """These arrays are so small that each device takes the others' terms whole."""
    return devices * (devices - 1) * array.nbytes


def gradient(w, x):
    return sw.grad(lambda w: sw.sum(sw.tanh(x @ w)))(w)


def accumulated(term, start=sw.zeros_like):
    return lambda w, xs: sw.scan(lambda g, x: (g + term(w, x), None), start(w), xs)[0]


W, XS = normal(WIDTH, WIDTH) / 4, (normal(TRIPS, ROWS, WIDTH), (None, BATCH, None))

TERMS = {
    "product": gradient,
    "scaled": lambda w, x: -gradient(w, x) * 0.5 / 3,
    "viewed": lambda w, x: (
        sw.sum(x[:, :, None] * x[:, None] ** 2, 0).reshape(2, -1).T.reshape(w.shape)
    ),
    "several": lambda w, x: gradient(w, x) - 3 * (x.T @ x),
    "pieces": lambda w, x: sw.grad(lambda w: sw.sum(sw.tanh(x @ w[:, :3]) * (x @ w[:, 5:8])))(w),
    "lookups": lambda w, x: sw.grad(lambda w: sw.sum(w[sw.argmax(x, 1)] * x))(w),
}


@pytest.mark.parametrize("term", TERMS)
def test_a_loop_reduces_what_it_adds_up_once(mesh, term):
    assert run(accumulated(TERMS[term]), mesh, (W, ()), XS).bytes_exchanged == all_reduce(W)


def test_what_cancels_a_sum_or_makes_it_infinite_meets_the_finished_sum(mesh):
    def drift(xs, total):
        return sw.scan(lambda t, x: (t + (sw.sum(x) - total), None), sw.zeros(()), xs)[0]

    def corners(a, b, total, zero):
        return 1 / (sw.sum(a) - total + 1e-6 + sw.sum(b)), sw.sum(a) / zero + sw.sum(b)

    xs = np.full((4000, 4), 1000.125, np.float32)
    run(drift, mesh, (xs, (None, BATCH)), (np.float32(4000.5), ()))
    a, b = np.float32([1001, -1, 0, 0]), np.zeros(4, np.float32)
    run(corners, mesh, (a, (BATCH,)), (b, (BATCH,)), (np.float32(1000), ()), (np.float32(0), ()))


def test_an_accumulator_may_start_from_any_value(mesh):
    plan = run(accumulated(gradient, start=lambda w: w * 3), mesh, (W, ()), XS)
    assert plan.bytes_exchanged == all_reduce(W)


@pytest.mark.parametrize("dtype", [sw.bfloat16, sw.float32])
def test_narrow_gradients_are_added_up_in_float32(mesh, dtype):
    def term(w, x):
        return gradient(w.astype(sw.bfloat16), x.astype(sw.bfloat16)).astype(dtype)

    function = accumulated(term, start=lambda w: sw.zeros_like(w).astype(dtype))
    assert run(function, mesh, (W, ()), XS, tolerance=0.02).bytes_exchanged == all_reduce(W)


def test_scalars_and_counts_are_accumulators_too(mesh):
    def totals(xs):
        def add(carry, x):
            return (carry[0] + sw.mean(x), carry[1] + sw.sum(x > 0)), None

        return sw.scan(add, (sw.asarray(2.0, sw.float32), sw.asarray(7)), xs)[0]

    once = run(lambda x: (sw.mean(x), sw.sum(x > 0)), mesh, XS)
    assert run(totals, mesh, XS).bytes_exchanged == once.bytes_exchanged


def test_a_split_accumulator_is_scattered_on_each_trip_and_reduced_over_replicas_once(mesh):
    plan = run(accumulated(lambda w, x: x.T @ sw.tanh(x)), mesh, (W, ("data", None)), XS)
    assert plan.bytes_exchanged == TRIPS * 2 * W.nbytes + all_reduce(W, devices=2)


def test_a_sum_that_is_wanted_split_is_scattered_after_the_loop(mesh):
    def step(w, state, xs):
        g = accumulated(gradient)(w, xs)
        return state + g / sw.sqrt(sw.sum(g * g))

    plan = run(step, mesh, (W, ()), (W, (BATCH, None)), XS)
    assert 0 <= plan.bytes_exchanged - 3 * W.nbytes < 100


def test_a_carry_that_the_loop_also_reads_is_finished_on_each_trip(mesh):
    def descend(w, xs):
        return sw.scan(lambda w, x: (w - 0.01 * gradient(w, x), None), w, xs)[0]

    def running(w, xs):
        return sw.scan(lambda g, x: (g + gradient(w, x),) * 2, sw.zeros_like(w), xs)

    for function in descend, running:
        assert run(function, mesh, (W, ()), XS).bytes_exchanged == TRIPS * all_reduce(W)


def test_a_while_loop_may_make_no_trip(mesh):
    def function(w, x, count):
        def body(carry):
            return carry[0] + 1, carry[1] + gradient(w, x * carry[0])

        return sw.while_loop(lambda carry: carry[0] < count, body, (sw.asarray(0), w))[1]

    for count in 0, 3:
        run(function, mesh, (W, ()), (XS[0][0], (BATCH, None)), (np.array(count), ()))


@pytest.mark.parametrize("spec", [(), (None, "data", None)], ids=["whole", "split"])
def test_the_stacked_gradient_of_layers_inside_the_loop_is_reduced_once(mesh, spec):
    def term(ws, x):
        return sw.grad(lambda ws: sw.sum(sw.scan(lambda x, w: (sw.tanh(x @ w), None), x, ws)[0]))(
            ws
        )

    ws = normal(3, WIDTH, WIDTH) / 4
    xs = normal(TRIPS, 64, WIDTH), XS[1]
    plan = run(accumulated(term), mesh, (ws, spec), xs)
    each_trip = 3 * 2 * ws.nbytes  # two gathers and a reduce-scatter in each replica
    assert plan.bytes_exchanged == (
        TRIPS * each_trip + all_reduce(ws, 2) if spec else all_reduce(ws)
    )


def test_the_search_gets_it_too():
    mesh, xs = sw.Mesh({"replica": 2, "data": 2}), (normal(TRIPS, 4096, WIDTH), XS[1])
    plan = run(accumulated(gradient), mesh, (W, ()), xs, auto=mesh, tolerance=1e-4)
    assert plan.bytes_exchanged <= TRIPS * 3 * W.nbytes + all_reduce(W)


@pytest.mark.parametrize("clips", [False, True], ids=["plainly", "clipped"])
@pytest.mark.parametrize(
    ("weight", "state"),
    [
        ((), (BATCH, None)),
        (("data", None), ("data", "replica")),
        (("data", None), (BATCH[::-1], None)),
    ],
    ids=["whole weights", "hybrid", "hybrid in one dimension"],
)
def test_split_optimizer_state_takes_a_reduce_scatter_and_a_gather(mesh, weight, state, clips):
    adam = sw.optim.AdamW(0.1, eps=1)

    def step(w, like, x):
        g = sw.grad(lambda w: sw.sum(sw.tanh(x @ w.T)))(w)
        if clips:
            g = g / sw.maximum(sw.sqrt(sw.sum(g * g)), sw.max(abs(g)))
        return adam.update(w, g, adam.init(like))

    plan = run(step, mesh, (W, weight), (W, state), (normal(64, WIDTH), (BATCH, None)))
    scalars = 2 * 48 * clips
    assert plan.bytes_exchanged <= 2 * 3 * W.nbytes + scalars


def test_products_that_are_added_through_views_and_casts_share_an_exchange(mesh):
    def function(h, a, b, residual):
        first = (h @ a).reshape(2, -1, WIDTH).astype(sw.float64)
        second = (sw.tanh(h) @ b).reshape(2, -1, WIDTH).astype(sw.float64)
        return (residual + first) + 2 * second

    h, residual = normal(ROWS, WIDTH), normal(2, ROWS // 2, WIDTH, dtype=np.float64)
    weights = [(w, (BATCH, None)) for w in (W, W.T)]
    plan = run(function, mesh, (h, (None, BATCH)), *weights, (residual, ()), tolerance=1e-5)
    assert plan.bytes_exchanged == all_reduce(residual)


@pytest.mark.parametrize("seed", range(30))
def test_random_sums_in_random_layouts_keep_their_values(seed):
    rng = random.Random(seed)
    mesh = sw.Mesh({"a": 2, "b": 3})

    def spec():
        return rng.choice(
            [(None, None), (None, None), ("a", None), (None, "b"), ("b", "a"), (("a", "b"), None)]
        )

    def marked(choice):
        return lambda t: sw.shard(t, mesh, choice) if is_placed else t

    def expression(depth):
        if depth == 0:
            return rng.choice(
                [TERMS["pieces"], lambda w, x: x.T @ x, lambda w, x: x.T @ sw.tanh(x), gradient] * 2
                + [lambda w, x: w]
            )
        first, second = expression(depth - 1), expression(rng.randrange(depth))
        unary = rng.choice(
            [
                lambda t: t.T,
                lambda t: -t / 3,
                lambda t: t.reshape(-1).reshape(WIDTH // 2, -1).T.reshape(t.shape),
                lambda t: t.astype(sw.float64).astype(sw.float32),
                lambda t: t / sw.sqrt(sw.sum(t * t)),
                lambda t: sw.concat([t[:5], W[5:]]),
                marked(spec()),
                lambda t: t,
            ]
        )
        join = rng.choice([operator.add, operator.add, operator.sub])
        return lambda w, x: join(unary(first(w, x)), second(w, x))

    terms, last = [expression(rng.randrange(3)) for _ in range(2)], expression(1)

    def function(w, state, xs):
        def trip(g, x):
            return (terms[0](w, x) + g) - terms[1](w, x), None

        g = sw.scan(trip, w * (seed % 2), xs)[0] + last(w, xs[0])
        return state + g / sw.max(abs(g))

    rows = rng.choice([("a", None), (("b", "a"), None), ("b", "a")])
    arguments = (W, spec()), (W.T, spec()), (normal(3, 37, WIDTH), (None, *rows))
    is_placed = False
    expected = function(*(sw.asarray(array) for array, _ in arguments)).numpy()
    is_placed = True
    placed = [sw.shard(array, mesh, entries) for array, entries in arguments]
    assert_matches(read_checked(sw.jit(function)(*placed)), expected, tolerance=1e-4)


def test_gradients_of_two_passes_over_split_weights_are_never_all_whole():
    mesh = sw.Mesh({"x": 8})
    weights = [sw.placeholder((512, 512), sw.float32, mesh, ("x", None)) for _ in range(32)]
    x = sw.placeholder((8, 512), sw.float32, mesh, ("x", None))

    def loss(weights, x):
        for w in weights:
            x = sw.tanh(x @ w)
        return sw.mean(x)

    plan = sw.jit(sw.grad(lambda w, x: loss(w, x) + loss(w, 2 * x))).compile(weights, x).plan
    assert plan.peak_bytes < 0.75 * sum(w.nbytes for w in weights)
