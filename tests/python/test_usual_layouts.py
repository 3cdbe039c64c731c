"""Sequence parallelism, and the gradients of scanned layers, with few marks or none."""

import collections

import numpy as np
import pytest

import shardwise as sw
from harness import assert_matches
from stablehlo_support import assert_same, jax

MESH = sw.Mesh({"data": 2, "model": 2})
WIDTH, HEADS, LAYERS = 16, 4, 2
SPECS = dict.fromkeys(["q", "k", "v", "gate", "up"], ("data", "model"))
SPECS |= dict.fromkeys(["out", "down"], ("model", "data"))


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


def block(x, w):
    def heads(y):
        return y.reshape(*y.shape[:2], HEADS, -1).transpose(0, 2, 1, 3)

    def norm(y):
        return sw.nn.rms_norm(y, sw.ones(WIDTH))

    h = norm(x)
    mixed = sw.nn.attention(*(heads(h @ w[name]) for name in "qkv"), causal=True)
    x = x + mixed.transpose(0, 2, 1, 3).reshape(x.shape) @ w["out"]
    h = norm(x)
    return x + (sw.tanh(h @ w["gate"]) * (h @ w["up"])) @ w["down"]


def unrolled(x, layers, layer=block):
    for i in range(LAYERS):
        x = layer(x, {name: w[i] for name, w in layers.items()})
    return x


STACKS = {
    "unrolled": unrolled,
    "recomputed": lambda x, layers: unrolled(x, layers, sw.remat(block)),
    "scanned": lambda x, layers: sw.scan(lambda x, w: (block(x, w), None), x, layers)[0],
}


@pytest.mark.parametrize("stack", STACKS)
def test_one_mark_gives_sequence_parallelism_however_long_the_sequence(stack):
    def loss(layers, x):
        return sw.mean(STACKS[stack](sw.tanh(x), layers) ** 2)

    layers = {name: normal(LAYERS, WIDTH, WIDTH, seed=i) / 4 for i, name in enumerate(SPECS)}
    x = normal(4, 64, WIDTH)
    placed = {name: sw.shard(w, MESH, (None, *SPECS[name])) for name, w in layers.items()}
    arguments = placed, sw.shard(x, MESH, ("data", "model", None))
    step = sw.jit(sw.grad(loss))
    plan = step.compile(*arguments).plan

    moved = collections.Counter()
    for each in plan.collectives:
        assert each.axes in (("data",), ("model",))
        moved[each.kind, each.axes[0]] += each.bytes
    assert {kind for kind, _ in moved} == {"all_gather", "reduce_scatter"}
    # Attention and the MLP each gather once and scatter once, in each pass over a layer.
    passes = 2 if stack == "unrolled" else 3
    for kind in "all_gather", "reduce_scatter":
        assert 0 < moved[kind, "model"] <= LAYERS * passes * 2 * x.nbytes

    expected = sw.grad(loss)(sw.tree_map(sw.asarray, layers), sw.asarray(x))
    for name, gradient in step(*arguments).items():
        assert_matches(gradient.numpy(), expected[name].numpy(), tolerance=1e-4)


def test_weights_that_are_only_stored_split_are_gathered_for_a_long_sequence():
    mesh, x = sw.Mesh({"x": 2}), normal(1, 256, WIDTH)
    up, down = (sw.shard(normal(WIDTH, WIDTH, seed=i), mesh, (None, "x")) for i in range(2))
    step = sw.jit(lambda x, up, down: sw.tanh(x @ up) @ down)
    plan = step.compile(sw.shard(x, mesh, (None, "x", None)), up, down).plan
    assert plan.bytes_exchanged == up.nbytes + down.nbytes


def scanned_loss(w, x):
    return jax.lax.scan(lambda x, w: (jax.numpy.tanh(x @ w), None), x, w)[0].mean()


def descend(w, x):
    return w - jax.grad(scanned_loss)(w, x)


def descend_in_parts(w, x):
    def add(total, rows):
        return total + jax.grad(scanned_loss)(w, rows), None

    parts = x.reshape(-1, 2, x.shape[1]).swapaxes(0, 1)
    return w - jax.lax.scan(add, jax.numpy.zeros(w.shape), parts)[0]


@pytest.mark.parametrize("step", [descend, descend_in_parts])
def test_the_gradient_of_jaxs_scan_is_as_split_as_its_layers(step):
    mesh, w, x = sw.Mesh({"data": 8}), normal(32, 64, 64) / 8, normal(16, 64)
    function = sw.jit(sw.from_stablehlo(jax.jit(step).lower(w, x).as_text()))
    arguments = sw.shard(w, mesh, (None, "data", None)), sw.shard(x, mesh, ("data", None))
    plan = function.compile(*arguments).plan
    assert plan.peak_bytes < 0.7 * w.nbytes
    assert {each.kind for each in plan.collectives} == {"all_gather", "reduce_scatter"}
    assert_same(function(*arguments), step(w, x), atol=1e-5)


def test_the_gradient_of_a_scan_is_as_split_as_its_layers():
    def loss(w, x):
        return sw.mean(sw.scan(lambda x, w: (sw.tanh(x @ w), None), x, w)[0])

    mesh, w, x = sw.Mesh({"data": 8}), normal(32, 64, 64) / 8, normal(16, 64)
    step = sw.jit(lambda w, x: w - sw.grad(loss)(w, x))
    arguments = sw.shard(w, mesh, (None, "data", None)), sw.shard(x, mesh, ("data", None))
    assert step.compile(*arguments).plan.peak_bytes < 0.7 * w.nbytes
    assert_same([step(*arguments)], descend(w, x), atol=1e-5)
