"""Training on random windows of one long text, with the batch split over the "data" axis."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import numpy.typing as npt

import shardwise as sw
from shardwise._demo.gpt import GPT, Params

BATCH_SPEC = ("data", None)


def train(
    model: GPT,
    params: Params,
    mesh: sw.Mesh,
    text: npt.NDArray[np.integer[Any]],
    *,
    steps: int,
    batch: int,
    context: int,
    peak_rate: float,
    seed: int,
    show_plan: Callable[[sw.Plan], object] = lambda plan: None,
) -> Iterator[float]:
    """Updates `params` with AdamW, in their own memory, and yields the loss of each step."""
    optimizer = sw.optim.AdamW(peak_rate, betas=(0.9, 0.99))

    def update(
        params: Params, state: Any, tokens: sw.Tensor, rate: float
    ) -> tuple[Params, Any, sw.Tensor]:
        loss, grads = sw.value_and_grad(model.loss)(params, tokens)
        params, state = optimizer.update(params, grads, state, lr=rate)
        return params, state, loss

    state = optimizer.init(params)
    tokens = sw.placeholder((batch, context + 1), sw.int64, mesh, BATCH_SPEC)
    step = sw.jit(update, donate=(0, 1)).compile(params, state, tokens, peak_rate)
    show_plan(step.plan)

    windows = np.lib.stride_tricks.sliding_window_view(text, context + 1)
    rng = np.random.default_rng(seed)
    for number in range(steps):
        rows = windows[rng.integers(len(windows), size=batch)].astype(np.int64)
        rate = peak_rate * _rate_factor(number, steps)
        updated, state, loss = step(params, state, sw.shard(rows, mesh, BATCH_SPEC), rate)
        params.update(updated)
        yield float(loss.item())


def _rate_factor(number: int, steps: int) -> float:
    """Rises over the first tenth of the steps, holds, and falls over the last half."""
    return min(1.0, (number + 1) / (0.1 * steps), (steps - number) / (0.5 * steps))
