"""vmap, vjp and custom_vjp against Python's loops and formulas, and all transforms' errors."""

import dataclasses
import functools
import gc

import numpy as np
import pytest

import shardwise as sw
import test_scan
from harness import ROUNDS, Draw, as_list, assert_matches, boxes, bytes_exchanged
from op_table import ROWS as OPS
from probes import COLUMNS, ROWS, close, plan_of, same, shard_shapes, uploaded
from test_scan import all_close, total


def looped(f, in_axes=0):
    """vmap as a Python loop over dimension 0."""

    def stacked(*args):
        axes = in_axes if isinstance(in_axes, tuple) else (in_axes,) * len(args)
        count = next(x.shape[0] for x, axis in zip(args, axes, strict=True) if axis == 0)
        results = [
            f(*(x if axis is None else x[i] for x, axis in zip(args, axes, strict=True)))
            for i in range(count)
        ]
        return sw.tree_map(lambda *rows: sw.stack(rows), *results)

    return stacked


def halvings(x, loop=sw.while_loop):
    return loop(lambda c: sw.max(c[0]) > 1, lambda c: (c[0] / 2, c[1] + 1), (x, sw.asarray(0)))


# ---- vmap


@pytest.mark.parametrize("row", OPS, ids=lambda row: row.name)
def test_vmap_of_an_op_and_of_its_gradient(row):
    dtype = sw.float64 if sw.float64 in row.dtypes else row.dtypes[-1]
    for number in range(ROUNDS if row.elementwise else 3 * ROUNDS):
        draw = Draw("vmap", row.name, number, dtype=dtype)
        case = row.case(draw)
        if not case.arrays:
            continue
        floats = [i for i, array in enumerate(case.arrays) if array.dtype == np.float64]

        def f(*tensors, case=case, floats=floats):
            def loss(values):
                given = dict(enumerate(tensors)) | dict(zip(floats, values, strict=True))
                results = as_list(case.ours(*given.values()))
                return total([sw.zeros((), sw.float64), *results]), results

            values = [tensors[i] for i in floats]
            return sw.grad(loss, has_aux=True)(values) if row.gradient else loss(values)[1]

        # An example is the array in another order, so that its values stay valid.
        mesh, surely = draw.mesh(), draw.integer(0, len(case.arrays) - 1)
        axes = tuple(0 if i == surely or draw.chance() else None for i in range(len(case.arrays)))
        arrays = [
            x if axis is None else np.stack([x, np.flip(x), np.roll(x, 1)])
            for x, axis in zip(case.arrays, axes, strict=True)
        ]
        expected = looped(f, axes)(*map(sw.asarray, arrays))
        anywhere = [draw.spec(mesh, x.shape) for x in arrays]
        split = draw.spec(mesh, (3,))
        by_example = [
            () if axis is None else (*split, *[None] * (x.ndim - 1))
            for x, axis in zip(arrays, axes, strict=True)
        ]
        for specs in anywhere, by_example:
            print(case.description, axes, mesh, specs)
            tensors = [sw.shard(x, mesh, spec) for x, spec in zip(arrays, specs, strict=True)]
            actual, moved = bytes_exchanged(sw.vmap(f, axes), *tensors)
            sw.tree_map(functools.partial(assert_matches, tolerance=1e-6), actual, expected)
            assert specs is anywhere or moved == 0


def test_axes_may_be_negative_absent_or_prefixes(normal):
    @dataclasses.dataclass
    class Layer:
        w: sw.Tensor
        b: sw.Tensor

    def f(layer, inputs, name, *, shift):
        y = inputs["x"] @ layer.w + layer.b * inputs["pair"][0] - inputs["pair"][1] + shift
        return {"y": y, "shared": (layer.w * 2, name), "constant": 1.5}

    w, b, x, pair, shift = normal(4, 3), normal(3, 5), normal(2, 5, 4), normal(2, 5), normal(5)
    in_axes = Layer(None, -1), {"pair": 0, "x": 1}, None
    mapped = sw.vmap(f, in_axes, {"y": -2, "shared": None, "constant": 0})
    results = mapped(Layer(sw.asarray(w), b), {"x": x, "pair": list(pair)}, "name", shift=shift)
    close(results["y"], x @ w + (b * pair[0] - pair[1] + shift).T)
    close(results["shared"][0], 2 * w)
    assert results["shared"][1] == "name"
    same(results["constant"], np.full(5, 1.5, np.float32))


def test_nested_vmaps_make_all_pairs(normal, grid):
    a, b = normal(5, 4), normal(7, 4)
    distances = sw.vmap(sw.vmap(lambda a, b: sw.sum((a - b) ** 2), (None, 0)), (0, None))
    result, moved = bytes_exchanged(
        distances, sw.shard(a, grid, ROWS), sw.shard(b, grid, ("y", None))
    )
    close(result, ((a[:, None] - b) ** 2).sum(-1))
    assert moved == 0 and shard_shapes(result)[:3] == [(3, 3), (3, 3), (3, 1)]


def small_model(w, image, tokens):
    """Has every op whose gradient is an op of its own."""
    h = sw.nn.conv2d(image[None], w["filters"], padding=1).reshape(4, 9).T + w["table"][tokens]
    h = sw.moveaxis(sw.nn.layer_norm(h, w["scale"], w["scale"]).reshape(1, 9, 2, 2), 1, 2)
    h = sw.nn.attention(h, h[:, :1], h[:, 1:], causal=True).reshape(9, 4)
    h = sw.nn.rms_norm(sw.nn.gelu(h), w["scale"]) * sw.nn.softmax(h) + sw.prod(w["scale"] * h[0])
    return sw.nn.cross_entropy(h @ w["table"].T, tokens)


@pytest.mark.parametrize("split", ["x", sw.Split("x", sizes=[2, 0, 5])], ids=["blocks", "chosen"])
def test_gradients_by_example_move_nothing(split, normal, trio):
    w = {"filters": normal(4, 2, 3, 3), "table": normal(6, 4), "scale": normal(4)}
    images, tokens = normal(7, 2, 3, 3), np.random.default_rng(0).integers(0, 6, (7, 9))
    arguments = (
        sw.tree_map(lambda x: uploaded(x, trio, ()), w),
        uploaded(images, trio, (split, None, None, None)),
        uploaded(tokens, trio, (split, None)),
    )
    axes = None, 0, 0
    gradients, moved = bytes_exchanged(sw.jit(sw.vmap(sw.grad(small_model), axes)), *arguments)
    expected = looped(sw.grad(small_model), axes)(w, sw.asarray(images), sw.asarray(tokens))
    sw.tree_map(lambda a, b: assert_matches(a, b, tolerance=1e-4), gradients, expected)
    assert moved == 0
    for gradient in gradients.values():
        assert [box[0] for box in boxes(gradient)] == [box[0] for box in boxes(arguments[2])]


def test_a_shared_weight_is_not_repeated(trio):
    x, w = (
        sw.placeholder((600, 256), sw.float32, trio, ROWS),
        sw.placeholder((256, 256), sw.float32),
    )

    def step(layer):
        return plan_of(lambda w, x: sw.grad(lambda w: sw.sum(layer(x, w)))(w), w, x)

    by_hand = step(lambda x, w: sw.tanh(x @ w))
    mapped = step(sw.vmap(lambda row, w: sw.tanh(row @ w), (0, None)))
    assert (mapped.peak_bytes, mapped.bytes_exchanged) == (
        by_hand.peak_bytes,
        by_hand.bytes_exchanged,
    )
    branching = step(
        sw.vmap(
            lambda row, w: sw.cond(row[0] > 0, lambda: sw.tanh(row @ w), lambda: row), (0, None)
        )
    )
    assert branching.peak_bytes < 2 * by_hand.peak_bytes


def test_a_layout_inside_vmap_leaves_the_examples_where_they_are(normal, grid):
    x = normal(5, 6)
    result, moved = bytes_exchanged(
        sw.vmap(lambda row: sw.shard(row * 2, grid, ("y",))), sw.shard(x, grid, ROWS)
    )
    close(result, 2 * x)
    assert moved == 0 and shard_shapes(result) == [(3, 2)] * 3 + [(2, 2)] * 3


@pytest.mark.parametrize("round_", range(2 * ROUNDS))
@pytest.mark.parametrize("program", test_scan.PROGRAMS)
def test_grad_of_vmap_of_loops(program, round_):
    draw = Draw("vmap", program.__name__, round_, dtype=sw.float64)
    whole, _ = test_scan.arguments_for(draw)
    axes = draw.pick((0, None, None), (None, 0, None), (None, None, 0), (0, 0, None))
    whole = [
        x if axis is None else sw.stack([x, -x / 2]) for x, axis in zip(whole, axes, strict=True)
    ]
    mesh = draw.mesh()
    placed = [sw.shard(x.numpy(), mesh, draw.spec(mesh, x.shape)) for x in whole]

    def outcome(mapper):
        def loss(arguments):
            results = mapper(lambda *x: program(sw.scan, *x), axes)(*arguments)
            return total(results), results

        return sw.grad(loss, has_aux=True)

    all_close(outcome(sw.vmap)(placed), outcome(looped)(whole))


def test_grad_of_vmap_of_grad(normal, trio):
    def penalty(mapper):
        each = mapper(sw.grad(lambda w, x: total(sw.remat(sw.nn.softmax)(x @ w))), (None, 0))
        return sw.grad(lambda w, x: sw.sum(each(w, x) ** 2))

    w, x = sw.asarray(normal(4, 3)), normal(5, 4)
    all_close(
        sw.jit(penalty(sw.vmap))(w, sw.shard(x, trio, ROWS)), penalty(looped)(w, sw.asarray(x))
    )


def test_random_numbers_follow_the_seed_of_each_example(trio):
    def draw(seed):
        noise = sw.random.normal((7, seed), (4,))
        return noise, sw.nn.dropout(sw.ones(9), 0.5, seed), sw.random.uniform(7, (2,))

    seeds = np.arange(5)
    actual, expected = sw.vmap(draw)(sw.shard(seeds, trio, ("x",))), looped(draw)(sw.asarray(seeds))
    sw.tree_map(lambda a, b: same(a, b.numpy()), actual, expected)
    assert len(np.unique(actual[0].numpy())) == 20 and len(np.unique(actual[2].numpy())) == 2


def test_no_examples_give_empty_results(normal):
    w = {"filters": normal(4, 2, 3, 3), "table": normal(6, 4), "scale": normal(4)}
    each = sw.vmap(sw.grad(small_model), (None, 0, 0))
    assert each(w, normal(0, 2, 3, 3), np.zeros((0, 9), int))["table"].numpy().shape == (0, 6, 4)
    assert sw.vmap(halvings)(normal(0, 3))[1].numpy().shape == (0,)


def test_vmap_and_shard_map_nest_both_ways(normal, trio):
    def on_device(x, w):
        slope = sw.grad(lambda w: sw.sum(sw.tanh(x @ w)))(w)
        return sw.reduce_scatter(sw.all_gather(x, "x", 0) ** 2, "x", 0) @ slope

    x, w, specs = normal(4, 6, 5), sw.asarray(normal(5, 2)), ([ROWS, ()], [ROWS])
    expected = looped(sw.shard_map(on_device, trio, *specs), (0, None))(sw.asarray(x), w)
    all_close(sw.vmap(sw.shard_map(on_device, trio, *specs), (0, None))(x, w), expected)
    rows = None, "x", None
    all_close(sw.shard_map(sw.vmap(on_device, (0, None)), trio, [rows, ()], [rows])(x, w), expected)


# ---- vjp


def test_a_pullback_may_be_called_again_and_inside_jit(normal, trio):
    x, w = normal(5, 4), normal(4, 3)
    primals = {"x": sw.shard(x, trio, ROWS)}, sw.shard(w, trio, COLUMNS)
    (y, order, name), pullback = sw.vjp(
        lambda p, w: (sw.tanh(p["x"] @ w), sw.argmax(w), "name"), *primals
    )
    close(y, np.tanh(x @ w))
    assert (order.item(), name) == (w.argmax(), "name")
    jitted = sw.jit(pullback)
    for function in pullback, jitted, jitted, pullback:
        dy = normal(5, 3)
        dp, dw = function((dy, None, None))
        close(dp["x"], dy * (1 - np.tanh(x @ w) ** 2) @ w.T)
        close(dw, x.T @ (dy * (1 - np.tanh(x @ w) ** 2)))
        assert (boxes(dp["x"]), boxes(dw)) == (boxes(primals[0]["x"]), boxes(primals[1]))


def test_vmap_of_a_pullback_is_the_jacobian(normal, trio):
    @sw.jit
    def jacobian(x):
        return sw.vmap(sw.vjp(sw.nn.softmax, x)[1])(sw.eye(5))[0]

    x = normal(5)
    p = np.exp(x) / np.exp(x).sum()
    close(jacobian(sw.shard(x, trio, ("x",))), np.diag(p) - np.outer(p, p))


def test_a_pullback_is_differentiable(normal):
    x, v = normal(4), normal(4)
    _, pullback = sw.vjp(sw.sin, x)
    close(sw.grad(lambda v: sw.sum(pullback(v)[0] ** 2))(v), 2 * v * np.cos(x) ** 2)
    close(sw.grad(lambda x: sw.sum(sw.vjp(sw.sin, x)[1](v)[0]))(x), -v * np.sin(x))


def test_numbers_and_none_are_cotangents(normal):
    x = normal(3).astype(np.float64)
    _, pullback = sw.vjp(lambda x, unused: {"sum": sw.sum(x * x), "copy": x}, x, x)
    dx, unused = pullback({"copy": None, "sum": 0.1})
    same(dx, 0.2 * x)
    same(unused, np.zeros(3))


def test_a_pullback_keeps_only_what_it_reads(trio):
    x = uploaded(np.ones((300, 1000), np.float32), trio, ROWS)
    gc.collect()
    before = sw.metrics()["live_bytes"]
    y, pullback = sw.vjp(lambda x: sw.sum(sw.sin(x * 2 + 1) * 3 - x), x)
    assert y.item() == pytest.approx(300_000 * (3 * np.sin(3) - 1), rel=1e-4)
    assert sw.metrics()["live_bytes"] - before < 1.5 * 1_200_000
    close(pullback(1.0)[0], np.full(x.shape, 6 * np.cos(3) - 1))


def test_a_pullback_outlives_the_donation_of_its_primal(normal, trio):
    x = normal(300, 40)
    tensor = uploaded(x, trio, ROWS)
    y, pullback = sw.vjp(sw.sin, tensor)
    sw.sync(y)
    sw.sync(sw.jit(lambda x: x + 1, donate=(0,))(tensor))
    close(pullback(sw.ones_like(y))[0], np.cos(x))


def test_vjp_in_shard_map_sums_over_the_devices_as_grad_does(normal, trio):
    def on_device(x, w):
        (y, _), pullback = sw.vjp(lambda x, w: (x @ w, sw.sum(w * w)), x, w)
        return pullback((y, 1.0))

    x, w = normal(6, 4), normal(4, 2)
    dx, dw = sw.shard_map(on_device, trio, [ROWS, ()], [ROWS, ()])(x, w)
    close(dx, x @ w @ w.T)
    close(dw, x.T @ x @ w + 2 * w)


# ---- custom_vjp

# The gradient of x * w, with that by w clipped for each call.
clipped = sw.custom_vjp(
    lambda x, w: (x * w, (x, w)),
    lambda saved, dy: (dy * saved[1], sw.clip(dy * saved[0], -0.5, 0.5)),
)


def scanned(f):
    return lambda x, w: sw.scan(lambda carry, row: (carry, f(row, w)), None, x)[1]


def in_a_branch(f):
    return sw.vmap(lambda x, w: sw.cond(x[0] < 99, f, lambda x, w: x / 0, x, w), (0, None))


def on_devices(f):
    return sw.shard_map(sw.vmap(f, (0, None)), sw.Mesh({"x": 3}), [ROWS, ()], [ROWS])


@pytest.mark.parametrize(
    "over_rows",
    [
        lambda f: looped(sw.jit(f), (0, None)),
        lambda f: sw.vmap(sw.remat(f), (0, None)),
        scanned,
        in_a_branch,
        on_devices,
    ],
    ids=["jit", "vmap of remat", "scan", "cond", "shard_map"],
)
def test_a_rule_applies_to_each_call(over_rows, normal, trio):
    x, w = normal(6, 4), normal(4)
    dx, dw = sw.jit(sw.grad(lambda p: sw.sum(over_rows(clipped)(*p))))((sw.shard(x, trio, ROWS), w))
    close(dx, np.broadcast_to(w, x.shape))
    close(dw, np.clip(x, -0.5, 0.5).sum(0))


def test_a_rule_takes_trees_numbers_and_integers(normal):
    def forward(p, index, power):
        return {"y": p["a"][index] ** power, "index": index, "n": power}, (p["a"], index, power)

    def backward(saved, cotangent):
        a, index, power = saved
        assert power == 3 and cotangent["n"] is None
        return (
            {"b": None, "a": sw.where(sw.arange(4) == index, cotangent["y"] * 7, a * 0)},
            None,
            None,
        )

    f = sw.custom_vjp(forward, backward)
    p = {"a": normal(4), "b": normal(2)}
    value, gradient = sw.value_and_grad(lambda p: f(p, sw.asarray(2), 3)["y"])(p)
    close(value, p["a"][2] ** 3)
    assert (gradient["a"].tolist(), gradient["b"].tolist()) == ([0, 0, 7, 0], [0, 0])


def test_a_rule_gives_a_while_loop_gradients_of_any_order():
    def newton(a):
        root = sw.while_loop(lambda r: abs(r * r - a) > 1e-12, lambda r: (r + a / r) / 2, a)
        return root, root

    root = sw.custom_vjp(newton, lambda root, dy: (dy / (2 * root),))
    a = np.array([0.25, 2, 9])
    close(sw.vmap(sw.grad(root))(a), a**-0.5 / 2)
    close(sw.vmap(sw.grad(sw.grad(sw.grad(root))))(a), 3 / 8 * a**-2.5)


def test_a_rule_may_call_its_own_function(normal):
    flip = sw.custom_vjp(lambda x: (sw.stop_gradient(x[::-1]), None), lambda _, dy: (flip(dy),))
    x, v = normal(4), normal(4)
    slope = sw.grad(lambda x: sw.sum(flip(x) ** 3 * v))
    close(slope(x), 3 * x**2 * v[::-1])
    close(sw.grad(lambda x: sw.sum(slope(x)))(x), 6 * x * v[::-1])


def test_a_gradient_by_what_forward_closes_over_is_refused(normal):
    def loss(x, w, through=lambda w: w):
        return sw.sum(sw.custom_vjp(lambda x: (x * through(w), None), lambda _, dy: (dy * 2,))(x))

    x, w = sw.asarray(normal(3)), sw.asarray(normal(3))
    close(sw.grad(loss)(x, w), np.full(3, 2))
    close(sw.grad(lambda x: sw.sum(sw.vmap(loss)(x, w)))(x), np.full(3, 2))
    close(sw.grad(lambda x: loss(x, x, sw.stop_gradient))(x), np.full(3, 2))
    with pytest.raises(sw.Error, match=r"closes over .* Pass it as an argument"):
        sw.grad(lambda w: loss(x, w))(w)


# ---- Errors

V, M = np.ones(3, np.float32), np.ones((2, 3), np.float32)


def same_tree(*x):
    return x


def gradient_with(backward, forward=lambda x: (x, None)):
    return sw.grad(lambda x: sw.sum(sw.custom_vjp(forward, backward)(x)))(V)


@pytest.mark.parametrize(
    ("action", "error", "message"),
    [
        (lambda: sw.vmap(3), sw.DTypeError, "vmap: a int is not callable"),
        (lambda: sw.vmap(same_tree, "x"), sw.DTypeError, "in_axes holds a str"),
        (lambda: sw.vmap(same_tree, 0, (True,)), sw.DTypeError, "out_axes holds a bool"),
        (lambda: sw.vmap(same_tree, 2**70), sw.ShapeError, "Give a smaller axis"),
        (lambda: sw.vmap(same_tree, None)(V), sw.ShapeError, "no tensor is mapped"),
        (lambda: sw.vmap(same_tree, (0, 0))(V), sw.ShapeError, "args is a tuple of 1, but .* of 2"),
        (lambda: sw.vmap(same_tree, ({"a": 0},))({"b": V}), sw.ShapeError, r"args\[0\] .* \['b'\]"),
        (lambda: sw.vmap(same_tree, 1)({"a": V}), sw.ShapeError, r"axis 1 of args\[0\]\['a'\]"),
        (lambda: sw.vmap(same_tree)(V, 2.0), sw.ShapeError, r"args\[1\], which has shape \(\)"),
        (lambda: sw.vmap(same_tree)(V, "a"), sw.DTypeError, r"args\[1\] is a str.*None"),
        (lambda: sw.vmap(same_tree)(V, M), sw.ShapeError, r"2 examples .* args\[0\] has 3"),
        (lambda: sw.vmap(same_tree, 0, None)(V), sw.ShapeError, r"result\[0\].*depends on the ex"),
        (lambda: sw.vmap(same_tree, 0, 2)(M), sw.ShapeError, "from -2 to 1"),
        (lambda: sw.vmap(sw.sin, 0, (0, 0))(M), sw.ShapeError, "out_axes does not match"),
        (lambda: sw.vmap(lambda x: x.item())(V), sw.StateError, "traced by vmap"),
        (lambda: sw.vjp(sw.abs, np.arange(3)), sw.DTypeError, "vjp: cannot differentiate .* int64"),
        (lambda: sw.vjp(sw.sin, V)[1](M), sw.ShapeError, r"shape \(3,\), but its cotangent"),
        (lambda: sw.vjp(sw.sin, V)[1](np.ones(3)), sw.DTypeError, "cotangent has float64"),
        (lambda: sw.vjp(same_tree, V, V)[1](V), sw.ShapeError, "result is a tuple of 2"),
        (lambda: gradient_with(same_tree, lambda x: x), sw.DTypeError, r"Return \(result, saved\)"),
        (lambda: gradient_with(lambda _, dy: dy), sw.DTypeError, r"as in \(dx,\)"),
        (lambda: gradient_with(lambda _, dy: (dy, dy)), sw.ShapeError, "2 gradients, for 1"),
        (lambda: gradient_with(lambda _, dy: ([dy],)), sw.ShapeError, r"args\[0\] is a Tensor"),
        (lambda: gradient_with(lambda _, dy: (M,)), sw.ShapeError, r"backward returns \(2, 3\)"),
        (lambda: gradient_with(lambda _, dy: (dy > 0,)), sw.DTypeError, "backward returns bool"),
        (lambda: clipped(V, w=V), sw.DTypeError, "`w` is passed by keyword"),
        (lambda: sw.while_loop(lambda x: x > 0, sw.sin, V), sw.ShapeError, "must be a scalar"),
        (lambda: sw.while_loop(sw.sum, sw.sin, V), sw.DTypeError, "must be a bool"),
        (lambda: sw.while_loop(lambda x: None, sw.sin, V), sw.DTypeError, "is a NoneType"),
        (lambda: sw.while_loop(sw.any, same_tree, V), sw.ShapeError, "changes the carry's tree"),
        (lambda: sw.while_loop(sw.any, sw.sum, V), sw.ShapeError, r"^while_loop: .* returns \(\)"),
        (lambda: sw.while_loop(sw.any, sw.isnan, V), sw.DTypeError, "the body returns bool"),
        (lambda: sw.cond(V > 0, sw.sin, sw.cos, V), sw.ShapeError, "predicate has shape .* vmap"),
        (lambda: sw.cond(1, sw.sin, sw.cos, V), sw.DTypeError, "must be a bool"),
        (lambda: sw.cond(True, sw.sin, V, V), sw.DTypeError, "not callable"),
        (lambda: sw.cond(True, sw.sin, same_tree, V), sw.ShapeError, "different trees"),
        (lambda: sw.cond(True, sw.sin, sw.sum, V), sw.ShapeError, r"\(3,\) in if_true, but \(\)"),
        (lambda: sw.cond(True, sw.sin, sw.isnan, V), sw.DTypeError, "bool in if_false"),
    ],
)
def test_an_error_names_its_cause(action, error, message):
    with pytest.raises(error, match=message):
        action()
