"""scan, against the same loop unrolled."""

import numpy as np
import pytest

import shardwise as sw
from harness import ROUNDS, Draw
from probes import COLUMNS, ROWS, close, cost_of, same, shard_shapes, uploaded
from shardwise._trees import flatten


def unrolled(body, carry, xs, length=None):
    ys = []
    for i in range(flatten(xs)[0][0].shape[0] if length is None else length):
        carry, y = body(carry, sw.tree_map(lambda x, i=i: x[i], xs))
        ys.append(y)
    return carry, sw.tree_map(lambda *rows: sw.stack(rows), *ys)


def all_close(tree, expected):
    sw.tree_map(lambda a, b: close(a, b.numpy()), tree, expected)


def total(tree):
    return sum(sw.sum(sw.sin(leaf)) for leaf in flatten(tree)[0] if leaf.dtype.kind == "f")


# Each takes the way to loop, then x (batch, width), w (layers, width, width) and b (width).


def layers(loop, x, w, b):
    return loop(lambda x, w: (sw.tanh(x @ w + b), None), x, w)


def trees_and_integers(loop, x, w, b):
    def body(carry, row):
        h = sw.nn.softmax(carry["h"] @ row["w"]) * b + carry["step"]
        return {"step": carry["step"] + 1, "h": h}, (sw.sum(h, axis=0), [h, carry["step"]])

    return loop(body, {"h": x, "step": sw.asarray(1, sw.int8)}, {"w": w, "unused": w})


def carries_that_trade_places(loop, x, w, b):
    def body(carry, w):
        first, second, kept = carry
        return (second, sw.tanh(first @ w), kept), kept

    return loop(body, (x, x * b, b), w)


def a_carry_that_only_later_matters(loop, x, w, b):
    def body(carry, w):
        return (carry[1], carry[2] * b, sw.tanh(carry[2] @ w)), None

    return loop(body, (x, x, x), w)[0][0]


def a_carry_that_is_replaced_or_turned(loop, x, w, b):
    def body(carry, row):
        return (row, carry[1].T + carry[0], x), carry[2][::-1] * b

    return loop(body, (w[0], w[0], x), w)


def no_carry(loop, x, w, b):
    return loop(lambda _, w: (None, x @ w + b), None, w)


def no_xs(loop, x, w, b):
    return loop(lambda x, _: (sw.tanh(x @ w[0]) * b, sw.sum(x)), x, None, length=3)


def a_loop_in_a_loop(loop, x, w, b):
    def outer(x, w):
        x, sums = loop(lambda h, row: (sw.tanh(h @ w + row * b), sw.sum(h)), x, w[:3])
        return x, sums * 0.5

    return loop(outer, x, w)


def a_gradient_in_the_body(loop, x, w, b):
    def body(b, w):
        loss, gradient = sw.value_and_grad(lambda b: sw.mean(sw.tanh(x @ w + b) ** 2))(b)
        return b - 0.1 * gradient, loss

    return loop(body, b, w)


def remat_and_jit_in_the_body(loop, x, w, b):
    block = sw.remat(sw.jit(lambda x, w: sw.nn.gelu(x @ w) * b))
    return loop(lambda x, w: (x + block(x, w), None), x, w)


def a_loop_in_remat(loop, x, w, b):
    return sw.remat(layers)(loop, x, w, b)


PROGRAMS = [
    layers,
    trees_and_integers,
    carries_that_trade_places,
    a_carry_that_only_later_matters,
    a_carry_that_is_replaced_or_turned,
    no_carry,
    no_xs,
    a_loop_in_a_loop,
    a_gradient_in_the_body,
    remat_and_jit_in_the_body,
    a_loop_in_remat,
]


def arguments_for(draw):
    """The same tensors on no mesh, and at random on one."""
    length, batch, width = draw.integer(1, 4), draw.integer(1, 7), draw.integer(1, 7)
    shapes = (batch, width), (length, width, width), (width,)
    arrays = [draw.array(shape, -0.7, 0.7) for shape in shapes]
    mesh = draw.mesh()
    placed = [
        sw.shard(a, mesh, draw.spec(mesh, a.shape)) if draw.chance(0.8) else sw.asarray(a)
        for a in arrays
    ]
    return [sw.asarray(a) for a in arrays], placed


@pytest.mark.parametrize("round_", range(6 * ROUNDS))
@pytest.mark.parametrize("program", PROGRAMS)
def test_values_and_gradients_are_those_of_the_unrolled_loop(program, round_):
    def outcome(loop):
        def loss(arguments):
            results = program(loop, *arguments)
            return total(results), results

        return sw.grad(loss, has_aux=True)

    whole, placed = arguments_for(Draw(program.__name__, round_, dtype=sw.float64))
    gradients, results = (sw.jit(outcome(sw.scan)) if round_ % 2 else outcome(sw.scan))(placed)
    all_close((gradients, results), outcome(unrolled)(whole))
    for gradient, argument in zip(gradients, placed, strict=True):
        assert gradient.annotation == argument.annotation


@pytest.mark.parametrize("program", PROGRAMS)
def test_second_gradients_are_those_of_the_unrolled_loop(program):
    def second(loop):
        first = sw.grad(lambda arguments: total(program(loop, *arguments)))
        return sw.jit(sw.grad(lambda arguments: total(first(arguments))))

    whole, placed = arguments_for(Draw(program.__name__, dtype=sw.float64))
    all_close(second(sw.scan)(placed), second(unrolled)(whole))


def test_the_body_is_traced_once_and_plain_values_are_taken():
    calls = []

    def body(count, x):
        calls.append(1)
        return count + x, 7

    count, sevens = sw.scan(body, 0, np.arange(5))
    assert (count.item(), len(calls)) == (10, 1)
    same(sevens, np.full(5, 7))


def test_no_rows_leave_the_carry_and_give_no_ys(normal, pair):
    x, w = sw.shard(normal(3, 2), pair, ROWS), sw.zeros((0, 2, 2))
    last, ys = sw.scan(lambda x, w: (x @ w, x), x, w)
    same(last, x.numpy())
    assert ys.numpy().shape == (0, 3, 2)
    dx, dw = sw.grad(lambda p: sw.sum(sw.scan(lambda x, w: (x @ w, None), *p)[0]))((x, w))
    same(dx, np.ones((3, 2), np.float32))
    assert dw.numpy().shape == (0, 2, 2)


def test_nothing_in_gives_nothing_out():
    assert sw.scan(lambda carry, x: (carry, x), (), None, length=3) == ((), None)


def test_a_carry_that_the_loss_ignores_gives_no_nan():
    def loss(x):
        (x, _), _ = sw.scan(lambda c, _: ((c[0] * 2, sw.sqrt(c[0] * 0)), None), (x, x), None, 3)
        return x

    assert sw.grad(loss)(sw.asarray(1.0)).item() == 8


def test_the_gradient_of_a_half_is_summed_in_float32():
    def loss(b):
        return sw.sum(sw.scan(lambda _, x: (None, x * b), None, sw.ones(1024, dtype=b.dtype))[1])

    assert sw.grad(loss)(sw.asarray(1.0, sw.bfloat16)).item() == 1024


def test_a_carry_keeps_its_annotation_and_a_row_loses_one_dimension(normal, grid):
    x = sw.shard(normal(5, 4), grid, ROWS)
    w = sw.shard(normal(3, 4, 4), grid, ("x", None, sw.Split("y", sizes=[1, 0, 3])))

    def body(h, row):
        assert h.annotation == x.annotation
        assert (row.annotation.spec, row.annotation.sizes(1)) == ((None, "y"), [1, 0, 3])
        return sw.shard(h @ row, grid, COLUMNS), None

    last, _ = sw.scan(body, x, w)
    assert last.annotation == x.annotation
    assert shard_shapes(last) == shard_shapes(x)


def test_a_mark_in_the_body_puts_the_loop_on_its_mesh(normal, trio):
    xs = normal(4, 6)
    _, ys = sw.scan(lambda _, x: (None, sw.shard(x * 2, trio, ("x",))), None, xs)
    same(ys, xs * 2)
    assert shard_shapes(ys) == [(4, 2)] * 3


def test_other_scalars_do_not_compile_again(normal):
    xs = sw.asarray(normal(4, 3))

    def decayed(rate):
        return sw.scan(lambda h, x: (h * rate + x, None), sw.zeros(3), xs)[0]

    cost_of(lambda: decayed(0.5))
    assert cost_of(lambda: decayed(0.25))["compiles"] == 0
    close(decayed(0.25), sum(row * 0.25 ** (3 - i) for i, row in enumerate(xs.numpy())))


def test_every_trip_counts_its_bytes(normal, trio):
    x = uploaded(normal(6, 5), trio, ROWS)

    def centred(length):
        return sw.scan(lambda x, _: (x - sw.mean(x, axis=0), None), x, None, length)[0]

    once = cost_of(lambda: centred(1))["bytes_exchanged"]
    assert once > 0
    assert cost_of(lambda: centred(3000))["bytes_exchanged"] == 3000 * once


@pytest.mark.parametrize("weights_first", [False, True])
def test_fully_sharded_layers_are_gathered_one_at_a_time(normal, weights_first):
    mesh, count, width = sw.Mesh({"x": 4}), 6, 32
    w = uploaded(normal(count, width, width) / 6, mesh, (None, "x", None))
    x = uploaded(normal(256, width), mesh, ROWS)

    def layer(x, w):
        return sw.tanh(sw.einsum("io,bi->bo", w, x) if weights_first else x @ w), None

    gradient = sw.grad(lambda w: sw.sum(sw.scan(layer, sw.tanh(x), w)[0]))
    # Each layer is gathered for the step, the step again and dx; dw is reduce-scattered.
    moved = cost_of(lambda: gradient(w))["bytes_exchanged"]
    assert moved <= 4 * count * (mesh.size - 1) * 4 * width * width


@pytest.mark.parametrize("devices", [1, 2, 5])
def test_steps_that_are_large_enough_to_share(normal, devices):
    mesh = sw.Mesh({"x": devices})
    arguments = (
        sw.shard(normal(130, 200), mesh, COLUMNS),
        sw.shard(normal(4, 200, 200) / 20, mesh, (None, "x", None)),
        sw.asarray(normal(200)),
    )

    def gradients(loop):
        return sw.grad(lambda a: total(a_loop_in_a_loop(loop, *a)) / 1000)(arguments)

    all_close(gradients(sw.scan), gradients(unrolled))


def test_many_trips_update_the_results_in_place():
    # Copying the stack on each trip would move a terabyte.
    xs = sw.ones((100_000, 16))
    gradient = sw.grad(lambda xs: sw.sum(sw.scan(lambda h, x: (x, h * x), xs[0], xs)[1]))(xs)
    same(gradient[1:-1], np.full((99_998, 16), 2, np.float32))


def test_a_bad_index_fails_the_loop_and_nothing_else(normal, trio):
    table = sw.shard(normal(5, 2), trio, ROWS)
    last, _ = sw.scan(lambda h, i: (h + table[i], None), sw.zeros(2), np.array([1, 9, 7, 0]))
    other = table + 1
    with pytest.raises(IndexError, match=r"index 7 is outside.*length 5.*test_scan\.py"):
        sw.sync(last, other)
    close(other, table.numpy() + 1)


def test_exit_does_not_wait_for_an_endless_loop(run_script):
    for devices in (1, 3):
        printed = run_script(f"""
            x = sw.shard(np.ones(6, np.float32), sw.Mesh({{"x": {devices}}}), ("x",))
            last, _ = sw.scan(lambda x, _: (x / sw.sum(x), None), x, None, 10**12)
            sw.sync(last, wait=False)
            print("launched")
        """)
        assert printed == "launched"


def test_a_stand_in_has_no_value():
    kept = []
    with pytest.raises(sw.StateError, match="traced by scan"):
        sw.scan(lambda h, x: (h + x.item(), None), 0.0, sw.ones(3))
    sw.scan(lambda h, x: (h, kept.append(x)), 0.0, sw.ones(3))
    with pytest.raises(sw.StateError, match="escaped from the function that scan traced"):
        kept[0] + 1


def test_the_body_may_not_change_devices(pair, trio):
    x = sw.shard(sw.ones(6), pair, ("x",))
    with pytest.raises(sw.ShardingError, match="inside jit, grad or scan"):
        sw.scan(lambda x, _: (sw.shard(x, trio, ("x",)), None), x, None, 2)


def keep(carry, x):
    return carry, x


V, M = np.zeros(2, np.float32), np.zeros((3, 2), np.float32)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((keep, V, (M, V)), sw.ShapeError, r"shapes \(3, 2\) and \(2,\)"),
        ((keep, V, M, 4), sw.ShapeError, r"shape \(3, 2\), but the length is 4"),
        ((keep, V, None), sw.ShapeError, "Give `length`"),
        ((keep, V, None, -1), sw.ShapeError, "the length is -1"),
        ((keep, V, None, 2**70), sw.ShapeError, "64 bits"),
        ((keep, V, None, 1.5), sw.DTypeError, "the length is a float"),
        ((keep, V, 1.0), sw.ShapeError, r"shape \(\)"),
        ((lambda c, _: (c, c), V, None, 2**62), sw.ShapeError, "elements"),
        ((None, V, M), sw.DTypeError, "not callable"),
        ((lambda c, x: c, V, M), sw.DTypeError, "not a pair"),
        ((lambda c, x: (c[:1], x), V, M), sw.ShapeError, r"shape \(2,\).* returns \(1,\)"),
        ((lambda c, x: (c > 0, x), V, M), sw.DTypeError, "float32, but the body returns bool"),
        ((lambda c, x: ((c, c), x), V, M), sw.ShapeError, "changes the carry's tree"),
        ((lambda c, x: (None, x), V, M), sw.ShapeError, "changes the carry's tree"),
        ((lambda c, x: ({"b": x}, x), {"a": V}, M), sw.ShapeError, r"tree.*\['a'\]"),
    ],
)
def test_bad_arguments_are_refused_at_the_call(arguments, error, message):
    with pytest.raises(error, match=f"^scan: .*{message}"):
        sw.scan(*arguments)


@pytest.mark.parametrize("is_nested", [False, True])
def test_a_loop_meets_every_limit_from_its_leanest_peak_up(trio, is_nested):
    def layer(x, w):
        return sw.tanh(x @ w[0]) @ w[1], None

    def layers(x, weights):
        return sw.scan(layer, x, weights)

    def loss(weights, x):
        if is_nested:
            return sw.sum(sw.scan(lambda x, _: layers(x, weights), x, None, length=2)[0])
        return sw.sum(layers(x, weights)[0])

    weights = [sw.placeholder((4, 192, 192), sw.float32, trio, (None, *ROWS)) for _ in range(2)]
    x = sw.placeholder((6, 192), sw.float32, trio, ROWS)

    def peak_within(limit):
        return sw.jit(sw.grad(loss), memory_limit=limit).compile(weights, x).plan.peak_bytes

    with pytest.raises(sw.MemoryLimitError) as caught:
        peak_within(1)
    leanest, free = caught.value.plan.peak_bytes, peak_within(None)
    assert leanest < free
    for limit in (leanest, (leanest + free) // 2, free):
        assert peak_within(limit) <= limit
