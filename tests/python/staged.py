"""A small model for tests of how pipelines run and are reported."""

import numpy as np

import shardwise as sw

WORDS = 11


def pipeline(backend=None, devices=None, **axes):
    return sw.Mesh(axes, devices, backend, stages="stage")


def weights(mesh=None, layers=6, width=16):
    rng = np.random.default_rng(0)
    arrays = {
        "words": rng.standard_normal((WORDS, width), np.float32),
        "layers": [rng.standard_normal((width, width), np.float32) / width for _ in range(layers)],
    }
    return sw.tree_map(lambda x: sw.asarray(x) if mesh is None else sw.shard(x, mesh, ()), arrays)


def tokens(mesh=None, rows=13):
    array = np.random.default_rng(1).integers(WORDS, size=(rows, 5))
    return sw.shard(array, mesh, ("data", None)) if mesh and "data" in mesh.shape else array


def loss(params, batch):
    x = params["words"][batch]
    for w in params["layers"]:
        x = x + sw.tanh(x @ w)
    return sw.mean((x @ params["words"].T) ** 2)


def sgd(params, rate, batch):
    value, grads = sw.value_and_grad(loss)(params, batch)
    return sw.tree_map(lambda p, g: p - rate * g, params, grads), value


def losses(mesh=None, steps=3, **options):
    step, params, found = sw.jit(sgd, donate=0, **options), weights(mesh), []
    for number in range(steps):
        params, value = step(params, 0.01 / (1 + number), tokens(mesh))
        found.append(value)
    return [value.item() for value in found]


def check_losses(mesh, **options):
    np.testing.assert_allclose(losses(mesh, **options), losses(), rtol=2e-5)
