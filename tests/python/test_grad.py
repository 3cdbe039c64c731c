import numpy as np
import pytest

import shardwise as sw
from probes import COLUMNS, ROWS, close, cost_of, shard_shapes, uploaded


def cube(x):
    return sw.sum(x * x * x)


def test_a_tree_of_gradients_with_further_arguments(pair, normal):
    def f(p, x, *, scale):
        return sw.sum(x @ p["w"]) * scale + cube(p["rest"][0]), {"note": "aux", "w": p["w"]}

    w, x, v = normal(4, 3), normal(2, 4), normal(5)
    params = {"w": sw.shard(w, pair, ROWS), "rest": [v, 2.0, None]}
    (value, aux), grads = sw.value_and_grad(f, has_aux=True)(params, x, scale=2)
    close(value, 2 * (x @ w).sum() + (v**3).sum())
    close(grads["w"], 2 * x.T @ np.ones((2, 3)))
    close(grads["rest"][0], 3 * v**2)
    assert (grads["rest"][1].item(), grads["rest"][2], aux["note"]) == (0, None, "aux")
    close(aux["w"], w)
    assert sw.grad(f, has_aux=True)(params, x, scale=2)[1]["note"] == "aux"


def test_a_gradient_is_laid_out_like_its_argument(trio, normal):
    w, other = sw.shard(normal(5, 6), trio, COLUMNS), sw.shard(normal(5, 6), trio, ROWS)
    for argument in (w, w * 2):
        for f in (lambda w: sw.sum(sw.shard(w, trio, ROWS) * other), lambda w: sw.sum(other)):
            gradient = sw.grad(f)(argument)
            assert gradient.annotation == argument.annotation
            assert shard_shapes(gradient) == [(5, 2)] * 3


def test_only_the_argument_is_differentiated_not_its_other_names():
    x = sw.asarray(3.0)
    assert [g.item() for g in sw.grad(lambda p: p[0] * p[1] * p[1])([x, x])] == [9, 18]
    assert sw.grad(lambda y: y * x)(x).item() == 3
    assert sw.grad(lambda y: y)(x).item() == 1


@pytest.mark.parametrize("look", [str, sw.sync, sw.Tensor.shards, lambda x: sw.sync()])
def test_reading_inside_does_not_cut_the_gradient(pair, normal, look):
    def f(x):
        look(x)
        h = sw.mark_sharding(sw.tanh(x), pair, COLUMNS)
        look(h)
        loss = sw.sum(sw.top_k(sw.shard(h, pair, COLUMNS), 4)[0])
        look(loss)
        return loss

    array = normal(3, 4)
    close(sw.grad(f)(sw.shard(array, pair, ROWS)), 1 - np.tanh(array) ** 2)


def test_control_flow_on_values():
    slope = sw.grad(lambda x: x * x if x > 0 else -x)
    assert [slope(x).item() for x in (3.0, -3.0)] == [6, -1]


def test_updates_in_place_are_followed_and_stay_inside():
    def f(x):
        x *= 3
        x[0] = 0
        return cube(sw.zeros(2).copy_(x))

    x = sw.ones(2)
    sw.sync(x)
    assert (sw.grad(f)(x).tolist(), x.tolist()) == ([0, 81], [1, 1])


def test_nested_gradients_keep_their_variables_apart():
    assert sw.grad(sw.grad(sw.grad(cube)))(2.0).item() == 6
    assert sw.grad(lambda x: x * sw.grad(lambda y: x + y)(x))(5.0).item() == 1

    def outer(x):
        inner = sw.grad(lambda y: x * y * y)(x)
        assert inner.item() == 50
        return inner

    assert sw.grad(outer)(5.0).item() == 20


def test_grad_and_jit_nest_either_way(pair, normal):
    array, fast = normal(5), sw.jit(cube)
    x = sw.shard(array, pair, ("x",))
    fast(x)
    close(sw.grad(fast)(x), 3 * array**2)
    close(sw.jit(sw.grad(fast))(x), 3 * array**2)
    close(sw.grad(lambda x: sw.jit(lambda: cube(x))())(x), 3 * array**2)


def test_value_and_gradient_share_one_forward_pass(normal):
    w = uploaded(normal(128, 128), sw.Mesh({"x": 1}), ())
    assert cost_of(lambda: sw.value_and_grad(cube)(w))["executions"] == 1
    value, gradient = sw.value_and_grad(lambda w: sw.sum(sw.exp(w)))(w)
    cost = cost_of(lambda: value)
    before = cost["live_bytes"]
    sw.sync(gradient)
    sw.sync()
    assert sw.metrics()["live_bytes"] <= before + 1024  # the gradient replaces the saved exp(w)


@pytest.mark.parametrize(
    "f, argument, has_aux, message",
    [
        (lambda x: x, np.ones(2), False, r"shape \(2,\)"),
        (sw.argmax, np.ones(2), False, "int64"),
        (cube, np.arange(2), False, "int64"),
        (cube, 3, False, "int64"),
        (lambda x: (x, x), 1.0, False, "has_aux=True"),
        (lambda x: x, 1.0, True, "pair"),
        (lambda x: x.item(), 1.0, False, "float, not a Tensor"),
    ],
)
def test_what_has_no_gradient(f, argument, has_aux, message):
    with pytest.raises(sw.Error, match=f"^grad: .*{message}"):
        sw.grad(f, has_aux=has_aux)(argument)


def test_the_devices_cannot_change_inside(pair, trio):
    with pytest.raises(sw.ShardingError, match="inside jit, grad or scan"):
        sw.grad(lambda x: sw.sum(sw.shard(x, trio, ())))(sw.shard(np.ones(2), pair, ()))
    assert len(sw.shard(uploaded(np.ones(2), pair, ()), trio, ()).shards()) == 3
