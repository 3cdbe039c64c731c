"""A mixture of experts under routings that strain its exchanges, and its answer from NumPy."""

import numpy as np

import shardwise as sw

EXPERTS, HIDDEN, CHOICES = 7, 11, 2


def routings(tokens):
    rng = np.random.default_rng(tokens)
    return {
        "spread": rng.integers(EXPERTS, size=(tokens, CHOICES)),
        "all to one expert": np.full((tokens, CHOICES), EXPERTS - 1),
        "all to the far end": np.sort(rng.integers(EXPERTS, size=(tokens, CHOICES)), 0)[::-1],
        "to a few": rng.choice([0, 4], size=(tokens, CHOICES), p=[0.9, 0.1]),
    }


def arrays(tokens, width):
    """The tokens, and each expert's matrices. The second is stored as PyTorch stores it."""
    rng = np.random.default_rng(width)
    shapes = (tokens, width), (EXPERTS, width, HIDDEN), (EXPERTS, width, HIDDEN)
    return [rng.standard_normal(shape, np.float32) / 4 for shape in shapes]


def mixture(x, up, down, chosen):
    def expert(p, rows):
        return sw.tanh(rows @ p[0]) @ p[1].T

    return sw.nn.experts(expert, (up, down), x, chosen, sw.ones(chosen.shape, x.dtype))


def result_and_gradients(x, up, down, chosen):
    """The gradients are those of half the result's squared norm."""
    y, pull_back = sw.vjp(lambda *values: mixture(*values, chosen), x, up, down)
    return [y, *pull_back(y)]


def expected(x, up, down, chosen):
    x, up, down = (array.astype(np.float64) for array in (x, up, down))
    counts = (chosen == np.arange(EXPERTS)[:, None, None]).sum(-1, keepdims=True)
    hidden = np.tanh(x @ up)
    y = (counts * hidden @ down.mT).sum(0)
    inner = counts * (y @ down) * (1 - hidden**2)
    return [y, (inner @ up.mT).sum(0), x.T @ inner, y.T @ (counts * hidden)]


def check_routings(mesh, of_tokens, of_experts, tokens, width, dtype=sw.float32, tolerance=1e-4):
    given = [array.astype(dtype) for array in arrays(tokens, width)]
    specs = (of_tokens, None), of_experts, of_experts
    values = [sw.shard(array, mesh, spec) for array, spec in zip(given, specs, strict=True)]
    step = sw.jit(result_and_gradients)
    for name, chosen in routings(tokens).items():
        found = step(*values, sw.shard(chosen, mesh, specs[0]))
        for tensor, array in zip(found, expected(*given, chosen), strict=True):
            actual, limit = tensor.numpy().astype(np.float64), tolerance * np.abs(array).max()
            np.testing.assert_allclose(actual, array, rtol=0, atol=limit, err_msg=name)


def crossing_rows(chosen, devices):
    """How many choices name an expert of another device, if both are cut evenly."""
    homes = np.arange(len(chosen)) // -(-len(chosen) // devices)
    return int(np.sum(chosen // -(-EXPERTS // devices) != homes[:, None]))
