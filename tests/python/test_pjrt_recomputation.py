"""A plugin runs what the compiler recomputes, or works through in parts."""

import numpy as np
import pytest

import shardwise as sw
from harness import assert_matches
from microbatched_programs import check_random_model
from plugins import PluginDraw, mesh_of


@pytest.mark.parametrize("devices", [1, 3])
def test_a_step_under_a_limit_has_the_same_gradients(devices):
    def loss(weights, x, labels):
        for seed, w in enumerate(weights[:-1]):
            x = x + sw.nn.dropout(sw.tanh(x @ w), 0.25, seed) @ w.T
        return sw.nn.cross_entropy(x @ weights[-1], labels)

    mesh, rng = mesh_of(x=devices), np.random.default_rng(0)
    shapes = [(8, 64)] * 6 + [(8, 1000)]
    weights = [sw.shard(rng.standard_normal(s, np.float32) / 8, mesh, ("x", None)) for s in shapes]
    x = sw.shard(rng.standard_normal((5, 256, 8), np.float32), mesh, ("x", None, None))
    arguments = weights, x, rng.integers(1000, size=(5, 256))

    free = sw.jit(sw.grad(loss)).compile(*arguments)
    lean = sw.jit(sw.grad(loss), memory_limit=free.plan.peak_bytes // 3).compile(*arguments)
    assert lean.plan.recomputed_flops > 0
    for actual, expected in zip(lean(*arguments), free(*arguments), strict=True):
        assert_matches(actual, expected)


def test_random_models_in_microbatches():
    assert sum(check_random_model(PluginDraw("microbatches", n)) for n in range(4)) > 0


def test_attention_in_microbatches_drops_the_same_weights():
    torch, swt = pytest.importorskip("torch"), pytest.importorskip("shardwise.torch")

    def gradient(x):
        q = swt.wrap(x).requires_grad_()
        out = torch.nn.functional.scaled_dot_product_attention(q, q, q, dropout_p=0.3)
        return swt.unwrap(torch.autograd.grad(out.square().sum(), q)[0])

    array = np.random.default_rng(0).standard_normal((7, 2, 5, 4), np.float32)
    x, results = sw.shard(array, mesh_of(x=2), ("x", None, None, None)), []
    for count in (None, 3):
        torch.manual_seed(0)
        results.append(sw.jit(gradient, microbatches=count)(x))
    assert_matches(*results)
