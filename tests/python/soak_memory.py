"""Trains with a new shape at every step, and checks that the process stops growing."""

import argparse
import itertools
import math
import resource
import sys
import warnings
from pathlib import Path

import numpy as np

import shardwise as sw

VOCABULARY, WIDTH, HEADS = 51, 24, 3
REPORTS = 10
ALLOWED_GROWTH = 4 << 20  # in the second half: under 1 KiB for each of its 5,000 steps


def loss_of(params, tokens):
    x = params["words"][tokens]
    heads = sw.reshape(x @ params["mix"], (*tokens.shape, HEADS, -1)).transpose(0, 2, 1, 3)
    mixed = sw.nn.attention(heads, heads, heads, causal=True).transpose(0, 2, 1, 3)
    x = sw.nn.gelu(x + sw.reshape(mixed, x.shape))
    return sw.nn.cross_entropy(x @ params["words"].T, tokens)


def losses(steps):
    """Lazy and jitted steps take turns. No two have one shape, and the sizes have no trend."""
    mesh, optimizer = sw.Mesh({"data": 2, "model": 2}), sw.optim.AdamW(1e-3)
    params = {
        "words": sw.shard(sw.random.normal(0, (VOCABULARY, WIDTH)) / 4, mesh, ("model", None)),
        "mix": sw.shard(sw.random.normal(1, (WIDTH, WIDTH)) / 4, mesh, (None, "model")),
    }
    state = optimizer.init(params)

    def lazy(params, state, tokens):
        loss, grads = sw.value_and_grad(loss_of)(params, tokens)
        return *optimizer.update(params, grads, state), loss

    rng = np.random.default_rng(0)
    shapes = rng.permutation(list(np.ndindex((math.isqrt(steps) + 1,) * 2)))[:steps] + 1
    for shape, step in zip(shapes, itertools.cycle([lazy, sw.jit(lazy, donate=(0, 1))])):
        tokens = sw.shard(rng.integers(VOCABULARY, size=shape), mesh, ("data", None))
        params, state, loss = step(params, state, tokens)
        del tokens
        sw.sync(params, state, loss)
        yield loss.item()


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=10_000, help="caches fill in the first half")
    steps = parser.parse_args().steps
    warnings.filterwarnings("ignore", ".*traced")

    resident, live = [], set()
    for done, loss in enumerate(losses(steps), 1):
        assert math.isfinite(loss)
        resident.append(resident_bytes())
        live.add(sw.metrics()["live_bytes"])
        if done % max(steps // REPORTS, 1) == 0:
            print(f"step {done:,}: {resident[-1] / 2**20:.1f} MiB resident", flush=True)

    # Cached blocks come and go with the shapes, so compare typical steps.
    window = max(steps // REPORTS, 1)
    growth = np.median(resident[-window:]) - np.median(resident[: steps // 2][-window:])
    print(f"{sw.metrics()['compiles']:,} compiles; the second half grew {growth / 2**20:.1f} MiB")
    print(f"device memory in use after a step: {min(live):,} to {max(live):,} bytes")
    return 1 if growth > ALLOWED_GROWTH or len(live) > 1 else 0


if __name__ == "__main__":
    sys.exit(main())
