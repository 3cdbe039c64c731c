"""Lowerings of ATen ops, a module per family. Importing a module registers its ops."""

from shardwise.torch._lowerings import (  # noqa: F401
    activations,
    arithmetic,
    composites,
    convolution,
    distances,
    embedding,
    fills,
    indexing,
    losses,
    manipulation,
    normalization,
    ordering,
    pooling,
    products,
    random,
    ranges,
    reductions,
    resampling,
    special,
)
from shardwise.torch._lowerings.registry import LOWERINGS

__all__ = ["LOWERINGS"]
