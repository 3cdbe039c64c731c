"""Writing text a token at a time, with a key-value cache that is split by heads."""

from collections.abc import Iterator, Sequence

import numpy as np

import shardwise as sw
from shardwise._demo.gpt import GPT, Cache, Params


def generate(
    model: GPT,
    params: Params,
    mesh: sw.Mesh,
    prompt: Sequence[int],
    count: int,
    temperature: float = 0.0,
    seed: int = 0,
) -> Iterator[int]:
    """Yields the `count` tokens that follow `prompt`; at temperature 0, always the likeliest.

    One Program reads the prompt, and one more makes all later tokens.
    """

    def choose(
        params: Params, cache: Cache, tokens: sw.Tensor, position: sw.Tensor
    ) -> tuple[sw.Tensor, Cache]:
        logits, updated = model.extend(params, cache, tokens, position)
        if temperature > 0:
            # The largest logit under Gumbel noise is a sample, so the logits can stay split.
            noise = -sw.log(-sw.log(sw.random.uniform((seed, position), logits.shape)))
            logits = logits + temperature * noise
        return sw.argmax(logits), {
            name: sw.shard_like(updated[name], cache[name]) for name in cache
        }

    step = sw.jit(choose, donate=(1,))
    cache = model.empty_cache(mesh, len(prompt) + count)
    unread, position = list(prompt), 0
    for _ in range(count):
        token, cache = step(params, cache, np.array([unread]), np.int64(position))
        position += len(unread)
        unread = [int(token.item())]
        yield unread[0]
