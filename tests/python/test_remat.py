"""remat changes what a gradient keeps, and nothing else."""

import pytest

import shardwise as sw
from harness import ROUNDS, Draw
from probes import ROWS, close, cost_of, same, shard_shapes, uploaded


def block(x, w):
    return sw.tanh(x @ w) @ w.T


def deep_gradient(layer):
    def loss(weights, x):
        for w in weights:
            x = layer(x, w)
        return sw.mean(x * x)

    return sw.grad(loss)


def peak_of(action):
    sw.sync()
    return cost_of(action)["peak_bytes"] - sw.metrics()["live_bytes"]


@pytest.mark.parametrize("round_", range(12 * ROUNDS))
def test_first_and_second_gradients_are_unchanged(round_):
    draw = Draw("remat", round_, dtype=sw.float64)
    mesh, width = draw.mesh(), draw.integer(1, 7)
    shapes = (draw.integer(1, 7), width), (width, width), (width,)
    arguments = [sw.shard(draw.array(s, -1, 1), mesh, draw.spec(mesh, s)) for s in shapes]

    def gradients(wrap):
        def loss(arguments):
            x, w, b = arguments

            def layer(x):
                h = sw.nn.dropout(wrap(block)(x, w), 0.25, seed=3) * b
                return sw.nn.rms_norm(h + x, b), sw.argmax(h), x, sw.sum(h)

            h, _, given, _ = wrap(layer)(wrap(layer)(x)[0])
            return sw.sum(sw.sin(h * given))

        def both(arguments):
            first = sw.grad(loss)
            return first(arguments) + sw.grad(lambda a: sw.sum(first(a)[1] ** 2))(arguments)

        return (sw.jit(both) if round_ % 2 else both)(arguments)

    for got, expected in zip(gradients(sw.remat), gradients(lambda f: f), strict=True):
        close(got, expected.numpy())
        assert got.annotation == expected.annotation


def test_any_arguments_and_results_pass_through(normal, trio):
    @sw.remat
    def f(tree, name, *, scale):
        """Its own text."""
        return {name: sw.shard(tree["x"] * scale, trio, ROWS), "rest": (tree["x"], "text", None)}

    x = uploaded(normal(4, 2), trio, ())
    result = f({"x": x}, "y", scale=2)
    same(result["y"], x.numpy() * 2)
    assert (result["y"].annotation.spec, result["rest"][1:]) == (ROWS, ("text", None))
    assert shard_shapes(result["y"]) == [(2, 2), (2, 2), (0, 2)]
    assert (result["rest"][0].state, result["rest"][0].annotation) == ("ready", x.annotation)
    assert (f.__doc__, sw.remat(lambda: 3)()) == ("Its own text.", 3)


def test_a_read_inside_keeps_the_gradient():
    def f(x):
        y = x * x
        return y * x if y.item() > 1 else y

    assert sw.grad(sw.remat(f))(sw.asarray(2.0)).item() == 12


@pytest.mark.parametrize("devices", [1, 4])
@pytest.mark.parametrize("stage", [lambda f: f, sw.jit], ids=["lazy", "jit"])
def test_peak_memory_falls(normal, devices, stage):
    mesh = sw.Mesh({"x": devices})
    weights = [uploaded(normal(8, 256) / 16, mesh, ROWS) for _ in range(12)]
    x = uploaded(normal(1024, 8), mesh, ROWS)
    plain, lean = (
        peak_of(lambda layer=layer: stage(deep_gradient(layer))(weights, x))
        for layer in (block, sw.remat(block))
    )
    assert lean < plain / 3


def test_a_dropout_mask_is_drawn_again(normal):
    def peak(count):
        def loss(x):
            for i in range(count):
                x = sw.remat(lambda x, i: sw.nn.dropout(x @ wide, 0.5, seed=i) @ wide.T)(x, i)
            return sw.sum(x * x)

        return peak_of(lambda: sw.jit(sw.grad(loss))(x))

    wide, x = sw.asarray(normal(2, 512)), sw.asarray(normal(512, 2))
    assert peak(12) - peak(4) < 512 * 512


def test_other_scalars_do_not_compile_again(normal):
    x = sw.asarray(normal(3))

    def gradient(rate):
        return sw.grad(sw.remat(lambda x: sw.sum(sw.tanh(x * rate))))(x)

    cost_of(lambda: gradient(0.5))
    assert cost_of(lambda: gradient(0.25))["compiles"] == 0


def test_only_a_function_is_taken():
    with pytest.raises(sw.DTypeError, match="remat: a NoneType is not callable"):
        sw.remat(None)
