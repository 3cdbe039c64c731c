"""Attention over a split sequence, held against a dense mask in NumPy."""

import dataclasses
import re

import numpy as np

import shardwise as sw
from harness import TOLERANCES, assert_matches
from limited_programs import leanest_plan

ROWS = (None, None, "x", None)

# Past this many in a head, NumPy is slow, and the reference is one CPU device.
MOST_DENSE_SCORES = 10**6

# A word from the reason that a plan gives for the exchanges of each way.
WAYS = "heads|balance|gathers|ring|halo|merge"


def dense_attention(q, k, v, cotangent, bias):
    """The result and the three gradients, in float64."""
    q, k, v, cotangent = (x.astype(np.float64) for x in (q, k, v, cotangent))
    batch, kv_heads = k.shape[:2]
    k, v = (np.repeat(x, q.shape[1] // kv_heads, 1) for x in (k, v))
    scale = q.shape[3] ** -0.5
    scores = q @ k.mT * scale + bias
    weights = np.exp(scores - np.nan_to_num(scores.max(-1, keepdims=True), neginf=0))
    weights /= np.maximum(weights.sum(-1, keepdims=True), 1e-300)
    out = weights @ v
    dscores = weights * (cotangent @ v.mT - np.sum(cotangent * out, -1, keepdims=True)) * scale
    dk, dv = (
        x.reshape(batch, kv_heads, -1, *x.shape[2:]).sum(2)
        for x in (dscores.mT @ q, weights.mT @ cotangent)
    )
    return out, dscores @ k, dk, dv


@dataclasses.dataclass(frozen=True)
class Case:
    axes: dict
    keys: int
    queries: int | None = None  # if not as many
    batch: int = 1
    heads: int = 2
    kv_heads: int = 1
    width: int = 8
    causal: bool = True
    window: int | None = None
    segments: str | None = None  # "packed" or "scattered"
    mask: str | None = None  # "padding", "boolean", or the additive "by key" and "by pair"
    spec: tuple = ROWS
    key_spec: tuple | None = None  # if not the same
    is_leanest: bool = False
    memory_limit: str | None = None

    def hiders(self, rng):
        """The mask and the segments."""
        queries, keys, segments, mask = self.queries or self.keys, self.keys, None, None
        if self.segments:
            segments = rng.integers(-2, 3, (self.batch, keys))
            segments = np.sort(segments) if self.segments == "packed" else segments
        if self.mask in ("by key", "by pair"):
            shape = (keys,) if self.mask == "by key" else (self.heads, queries, keys)
            mask = rng.integers(-8, 8, shape).astype(np.float32) / 4
        if self.mask == "padding":
            first, last = rng.integers(keys // 3 + 1, size=(2, self.batch, 1, 1, 1))
            mask = (first <= np.arange(keys)) & (np.arange(keys) < keys - last)
        if self.mask == "boolean":
            mask = rng.random((self.batch, 1, queries, keys)) < 0.7
        return mask, segments

    def bias(self, mask, segments):
        """All that hides keys, as one dense array to add to the scores."""
        queries, keys = self.queries or self.keys, self.keys
        behind = np.subtract.outer(np.arange(keys - queries, keys), np.arange(keys))
        is_seen = (behind >= 0) | (not self.causal and not self.window)
        is_seen = is_seen & (behind < (self.window or keys))
        if segments is not None:
            is_seen = is_seen & (segments[:, None, -queries:, None] == segments[:, None, None, :])
        if mask is not None and mask.dtype == bool:
            is_seen, mask = is_seen & mask, None
        return np.where(is_seen, 0 if mask is None else mask, -np.inf)

    def check(self, backend=None, dtype=sw.float32):
        """Returns the ways in which queries and keys met."""
        rng, mesh = np.random.default_rng(self.keys), sw.Mesh(self.axes, backend=backend)
        of_queries = self.batch, self.heads, self.queries or self.keys, self.width
        of_keys = self.batch, self.kv_heads, self.keys, self.width
        shapes = of_queries, of_keys, of_keys, of_queries
        arrays = [rng.standard_normal(shape).astype(dtype) for shape in shapes]
        hiders = self.hiders(rng)

        def outcome(tensors, mask, segments):
            def attend(*qkv):
                return sw.nn.attention(
                    *qkv, causal=self.causal, window=self.window, segments=segments, mask=mask
                )

            out, pullback = sw.vjp(attend, *tensors[:3])
            return out, *pullback(tensors[3])

        specs = self.spec, *[self.key_spec or self.spec] * 2, self.spec
        tensors = [sw.shard(x, mesh, spec) for x, spec in zip(arrays, specs, strict=True)]
        arguments = tensors, *hiders
        limit = (
            leanest_plan(outcome, *arguments).peak_bytes if self.is_leanest else self.memory_limit
        )
        step = sw.jit(outcome, memory_limit=limit)
        if of_queries[2] * self.keys <= MOST_DENSE_SCORES:
            reference = dense_attention(*arrays, self.bias(*hiders))
        else:
            whole = [sw.asarray(x.astype(np.float32)) for x in arrays]
            reference = [x.numpy() for x in outcome(whole, *hiders)]
        for ours, expected in zip(step(*arguments), reference, strict=True):
            assert_matches(ours.numpy(), expected, tolerance=2 * TOLERANCES[dtype])
        return ways_of(step.compile(*arguments).plan)


def ways_of(plan):
    reasons = " ".join(c.reason for c in plan.collectives if "attention" in c.reason)
    return set(re.findall(WAYS, reasons))


def random_case(draw):
    axes = {"y": draw.pick(1, 1, 2), "x": draw.integer(2, 8)}
    axes["x"] //= axes["y"]
    keys = draw.pick(draw.integer(1, 20), draw.integer(20, 300))
    queries = draw.pick(keys, keys, keys, draw.integer(1, keys), draw.integer(1, keys + 20))
    kv_heads = draw.pick(1, 1, 2, 3, 4)

    def rows(length):
        cuts = np.sort(draw.rng.integers(length + 1, size=axes["x"] - 1))
        sizes = np.diff(cuts, prepend=0, append=length).tolist()
        return draw.pick("x", "x", sw.Split("x", sizes=sizes))

    def spec(length):
        return draw.pick(
            ("y", None, rows(length), None),
            (None, "y", rows(length), None),
            (None, None, draw.pick(("y", "x"), ("x", "y")), None),
        )

    key_spec = spec(keys)
    return Case(
        axes,
        keys,
        queries,
        batch=draw.integer(1, 2),
        heads=kv_heads * draw.pick(1, 2, 3),
        kv_heads=kv_heads,
        causal=draw.chance(0.7),
        window=draw.pick(None, draw.integer(1, keys)),
        segments=draw.pick(None, "packed", "scattered") if queries <= keys else None,
        mask=draw.pick(None, None, "padding", "boolean", "by key", "by pair"),
        spec=draw.pick(*[key_spec if queries == keys else spec(queries)] * 4, spec(queries), ()),
        key_spec=key_spec,
        is_leanest=draw.chance(0.3),
    )
