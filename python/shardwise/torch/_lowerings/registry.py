"""How an ATen op that writes nothing, and is no view, becomes Shardwise ops."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np


class Result(NamedTuple):
    """What PyTorch says that a result must be."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]


# A lowering is called as `lowering(result, *args, **kwargs)`, once PyTorch has accepted the call.
# `result` is a Result or, for an op with several, a tuple of them (None where there is no tensor).
# The arguments are the op's own, with every tensor as an `sw.Tensor`, and without `device`,
# `layout`, `pin_memory`, `memory_format` or `out`. It returns tensors of those shapes, which the
# caller casts to those dtypes; or NotImplemented, to have the op decomposed instead.
Lowering = Callable[..., Any]
L = TypeVar("L", bound=Lowering)

# By OpOverload. The in-place and `out=` forms of an op are derived from the one that is here.
LOWERINGS: dict[Any, Lowering] = {}


def lowers(*ops: Any) -> Callable[[L], L]:
    """Registers a lowering for these overloads."""

    def register(lowering: L) -> L:
        LOWERINGS.update(dict.fromkeys(ops, lowering))
        return lowering

    return register
