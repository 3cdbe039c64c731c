"""The optimizers, against their textbook arithmetic in float64."""

import numpy as np
import pytest

import shardwise as sw
from harness import FLOATS, TOLERANCES, Draw, assert_matches, boxes, widened

MESH = sw.Mesh({"x": 3})


def sgd(momentum):
    def step(p, g, memory, t, lr):
        memory["velocity"] = momentum * memory.get("velocity", 0) + g
        return p - lr * memory["velocity"]

    return step


def adamw(p, g, memory, t, lr):
    memory["m"] = 0.8 * memory.get("m", 0) + 0.2 * g
    memory["v"] = 0.99 * memory.get("v", 0) + 0.01 * g * g
    m, v = memory["m"] / (1 - 0.8**t), memory["v"] / (1 - 0.99**t)
    return p * (1 - lr * 0.3) - lr * m / (np.sqrt(v) + 0.01)


OPTIMIZERS = {
    "SGD": (sw.optim.SGD(0.1), sgd(0)),
    "SGD with momentum": (sw.optim.SGD(0.1, momentum=0.9), sgd(0.9)),
    "AdamW": (sw.optim.AdamW(0.1, (0.8, 0.99), 0.01, weight_decay=0.3), adamw),
}


def placed(array):
    return sw.shard(array, MESH, (sw.Split("x", sizes=[5, 0, 2]), None))


@pytest.mark.parametrize("wrap", [lambda f: f, sw.jit], ids=["lazy", "jit"])
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_updates(name, dtype, wrap):
    (optimizer, reference), draw = OPTIMIZERS[name], Draw(name, dtype=dtype)
    array, memory, update = draw.array((7, 5)), {}, wrap(optimizer.update)
    params, expected = {"w": placed(array)}, widened(array)
    state = optimizer.init(params)
    for t, lr in enumerate([None, 0.05, 0.2, 0.0, 0.1], start=1):
        grad = draw.array((7, 5))
        sw.reset_metrics()
        params, state = update(params, {"w": placed(grad)}, state, lr)
        sw.sync(params, state)
        expected = reference(expected, widened(grad), memory, t, 0.1 if lr is None else lr)
        assert sw.metrics()["bytes_exchanged"] == 0
        assert t < 3 or sw.metrics()["compiles"] == 0
    assert_matches(params["w"], expected, tolerance=TOLERANCES[dtype] / 2)
    assert (params["w"].dtype, state["step"].dtype, state.pop("step").item()) == (dtype, "int32", 5)
    for tree in [params, *state.values()]:
        assert (tree["w"].annotation, boxes(tree["w"])) == (
            placed(array).annotation,
            boxes(placed(array)),
        )
        assert tree is params or tree["w"].dtype == sw.result_type(dtype, sw.float32)


def test_the_first_jitted_step_is_like_the_others():
    optimizer, params = sw.optim.AdamW(0.1), [placed(np.ones((7, 5), np.float32))]
    state, traces = optimizer.init(params), []

    @sw.jit
    def step(params, state):
        traces.append(None)
        return optimizer.update(params, params, state)

    for _ in range(3):
        params, state = step(params, state)
    assert len(traces) == 1


def test_trees_match_by_key_and_weight_decay_may_be_one():
    params = {"w": sw.ones(2), "rest": [sw.ones(()), None]}
    optimizer = sw.optim.AdamW(sw.asarray(0.5), weight_decay={"rest": [0, None], "w": 0.5})
    grads = {"rest": [0.0, None], "w": np.zeros(2)}
    params, _ = optimizer.update(params, grads, optimizer.init(params))
    assert sw.tree_map(sw.Tensor.tolist, params) == {"w": [0.75, 0.75], "rest": [1, None]}


def test_mismatches_are_named():
    optimizer, params = sw.optim.AdamW(0.1), {"a": {"b": sw.ones(2)}}
    state = optimizer.init(params)
    with pytest.raises(sw.ShapeError, match=r"AdamW.update: .*grads\['a'\]\['b'\]"):
        optimizer.update(params, {"a": {}}, state)
    with pytest.raises(sw.ShapeError, match=r"AdamW.update: .*\(2,\).*gradient has \(3,\)"):
        optimizer.update(params, {"a": {"b": sw.ones(3)}}, state)
    with pytest.raises(sw.ShapeError, match="init"):
        optimizer.update(params, params, sw.optim.SGD(0.1).init(params))
    with pytest.raises(sw.ShapeError, match=r"weight_decay\['a'\]"):
        sw.optim.AdamW(0.1, weight_decay={"c": 0}).init(params)
    with pytest.raises(sw.DTypeError, match="int64"):
        optimizer.init([sw.arange(2)])


@pytest.mark.parametrize(
    "settings", [{"lr": -1}, {"lr": np.nan}, {"betas": (1, 0)}, {"eps": -1}, {"weight_decay": [-1]}]
)
def test_bad_settings_are_refused(settings):
    with pytest.raises(sw.ShapeError, match=f"^AdamW: {next(iter(settings))}"):
        sw.optim.AdamW(**{"lr": 0.1} | settings)
