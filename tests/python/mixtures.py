"""Expert functions and routings, and a mixture that runs every expert on every token."""

import numpy as np

import shardwise as sw

WIDTH, HIDDEN = 6, 10


def _rounded_with_a_straight_gradient(x):
    return sw.custom_vjp(lambda x: (sw.round(4 * x) / 4, None), lambda _, dy: (dy,))(x)


def _gated(p, rows):
    both = rows @ p["up"] + p["bias"]
    return (sw.nn.silu(both[:, ::2]) * both[:, 1::2]) @ p["down"][: HIDDEN // 2]


def _in_blocks(p, rows):
    blocks = sw.reshape(rows, (-1, 2, WIDTH // 2))
    matrices = sw.reshape(p["up"], (2, WIDTH // 2, HIDDEN))
    by_block = sw.einsum("nbk,bkh->nbh", blocks, matrices)
    return sw.reshape(sw.tanh(by_block) @ p["down"], (rows.shape[0], -1))


FUNCTIONS = {
    "mlp": lambda p, rows: sw.nn.gelu(rows @ p["up"] + p["bias"]) @ p["down"],
    "gated": _gated,
    "transposed": lambda p, rows: (p["down"].T @ sw.tanh(p["up"].T @ rows.T)).T,
    "in blocks": _in_blocks,
    "normed": lambda p, rows: sw.nn.layer_norm(rows @ (2 * p["up"]), p["bias"]),
    # Spare rows hold zeros, of which this makes NaN.
    "unit rows": lambda p, rows: rows / sw.sqrt(sw.sum(rows**2, 1, keepdims=True)) @ p["up"],
    "own rule": lambda p, rows: _rounded_with_a_straight_gradient(rows) @ p["up"],
    "no rows": lambda p, rows: sw.broadcast_to(p["bias"], (rows.shape[0], HIDDEN)),
    "no params": lambda p, rows: sw.remat(sw.sin)(rows),
    "lookup": lambda p, rows: p["up"][sw.argmax(rows, axis=1)] * rows[:, :1],
}


def routings(rng, tokens, experts, k):
    shape = (*tokens, k)
    return {
        "spread": rng.integers(experts, size=shape),
        "skewed": np.minimum(rng.geometric(0.6, size=shape) - 1, experts - 1),
        "all to the last": np.full(shape, experts - 1),
    }


def arguments(rng, tokens, experts, k):
    """The params, the tokens and the weights."""

    def normal(*shape):
        return rng.standard_normal(shape).astype(np.float32)

    params = {
        "up": normal(experts, WIDTH, HIDDEN) / 3,
        "bias": normal(experts, HIDDEN),
        "down": normal(experts, HIDDEN, WIDTH) / 3,
    }
    return params, normal(*tokens, WIDTH), normal(*tokens, k)


def dense(f, params, x, chosen, weights):
    rows = sw.reshape(x, (-1, x.shape[-1]))
    total = 0
    for expert in range(len(sw.tree_leaves(params)[0])):
        y = f(sw.tree_map(lambda w, expert=expert: w[expert], params), rows)
        share = sw.sum(weights * (chosen == expert), axis=-1, keepdims=True)
        total = total + share * sw.reshape(y, (*x.shape[:-1], y.shape[-1]))
    return total


def with_gradients(mixture, f, **options):
    """A function of (params, x, weights) and the choices."""

    def loss(given, chosen):
        return sw.mean(sw.sin(mixture(f, given[0], given[1], chosen, given[2])))

    return sw.jit(sw.value_and_grad(loss), **options)


def assert_alike(actual, expected, tolerance=2e-4):
    for ours, theirs in zip(sw.tree_leaves(actual), sw.tree_leaves(expected), strict=True):
        ours, theirs = (np.asarray(sw.astype(x, sw.float32)) for x in (ours, theirs))
        np.testing.assert_allclose(ours, theirs, atol=tolerance * max(np.abs(theirs).max(), 1e-6))
