"""Running tensors, and looking at where they are."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

from shardwise import _core
from shardwise._core import Tensor
from shardwise._errors import DTypeError
from shardwise._leaves import encodable
from shardwise._trees import flatten, paths_of


def sync(*trees: Any, wait: bool = True) -> None:
    """Computes or uploads the tensors in these trees, and raises the failure of any.

    With no arguments it does so for every live pending tensor. A failure is then raised only when
    its tensor is read, and a host array that has no layout yet stays on the host.
    """
    if not trees:
        _core.sync_all(wait)
        return
    if _core.sync_tensors(trees, wait):
        return
    leaves, structure = flatten(trees)
    tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
    if _core.is_in_job():  # the processes check that their keys are in the same order
        _core.sync_named(tensors, [encodable(path) for path in paths_of(structure, "")], wait)
    else:
        _core.sync(tensors, wait)


@contextlib.contextmanager
def profile(path: str | os.PathLike[str]) -> Iterator[None]:
    """Writes what the devices do inside the block to `path`, as a trace that Perfetto opens.

    Work that was launched is waited for. Pending tensors are not computed: sync them in the block.
    """
    if not isinstance(path, (str, bytes, os.PathLike)):
        raise DTypeError(f"profile: the path has the type {type(path).__name__}. Give a path.")
    recording = _core.Profile(os.fsencode(path))
    try:
        yield
        recording.finish(wait=True)
    finally:
        recording.finish(wait=False)  # after an error or Ctrl-C, writes what was recorded


def visualize(x: Tensor) -> None:
    """Prints the layout of `x` as a grid, launching it if only that can tell."""
    print(_core.visualize(x))
