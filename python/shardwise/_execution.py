"""Running tensors, and looking at where they are."""

from typing import Any

from shardwise import _core
from shardwise._core import Tensor
from shardwise._trees import flatten


def sync(*trees: Any, wait: bool = True) -> None:
    """Computes or uploads the tensors in these trees, and raises the failure of any.

    With no arguments it does so for every live pending tensor, but leaves failures for whoever
    reads them, and host arrays that have no layout yet on the host.
    """
    if trees:
        _core.sync([leaf for leaf in flatten(trees)[0] if isinstance(leaf, Tensor)], wait)
    else:
        _core.sync_all(wait)


def visualize(x: Tensor) -> None:
    """Prints the layout of `x` as a grid, launching it if only that can tell."""
    print(_core.visualize(x))
