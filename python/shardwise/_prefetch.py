"""Loads and uploads batches ahead of their use."""

import os
import queue
import threading
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from shardwise import _core
from shardwise._core import Mesh, Sharding
from shardwise._errors import DTypeError, ShardingError, StateError
from shardwise._execution import sync
from shardwise._specs import is_array, specs_of_leaves
from shardwise._trees import flatten, unflatten

BATCHES_AHEAD = 2


@dataclass
class _End:
    error: BaseException | None = None


def _uploaded(batch: Any, mesh: Mesh, specs: Any) -> Any:
    leaves, structure = flatten(batch)
    for i, spec in enumerate(specs_of_leaves("prefetch", batch, specs, "the batch")):
        if not is_array(leaves[i]):
            continue
        where: Any = (spec,) if isinstance(spec, Sharding) else (mesh, spec)
        try:
            leaves[i] = _core.shard(leaves[i], *where)
        except (DTypeError, ShardingError) as error:
            raise type(error)("prefetch" + str(error).removeprefix("shard")) from None
    sync(leaves)
    return unflatten(structure, leaves)


class _Channel:
    """What the two threads share. Its queues may be used by a finalizer, on any thread."""

    def __init__(self) -> None:
        self.batches: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self.permits: queue.SimpleQueue[None] = queue.SimpleQueue()
        self.is_closed = False
        for _ in range(BATCHES_AHEAD):
            self.permits.put(None)

    def fill(self, source: Iterator[Any], mesh: Mesh, specs: Any) -> None:
        try:
            while self.permits.get() is None and not self.is_closed:
                batch = next(source, _End)
                if batch is _End or self.is_closed:
                    break
                self.batches.put(_uploaded(batch, mesh, specs))
                del batch
            self.batches.put(_End())
        except BaseException as error:
            self.batches.put(_End(error))

    def close(self) -> None:
        """Waits for nothing, as the loader may be stuck, and wakes whoever does."""
        self.is_closed = True
        self.permits.put(None)
        self.batches.put(_End())


class Prefetcher(Iterator[Any]):
    """Its thread does not refer to it, so dropping it ends the thread, as `close` does."""

    def __init__(self, source: Iterator[Any], mesh: Mesh, specs: Any) -> None:
        channel = _Channel()
        self._channel: _Channel | None = channel
        self._process = os.getpid()
        self._close_channel = weakref.finalize(self, channel.close)
        threading.Thread(
            target=channel.fill,
            args=(source, mesh, specs),
            name="shardwise-prefetch",
            daemon=True,
        ).start()

    def __next__(self) -> Any:
        if os.getpid() != self._process:
            raise StateError("prefetch: a forked child has no loader. Iterate in the parent.")
        channel = self._channel
        if channel is None:
            raise StopIteration
        item = channel.batches.get()
        if isinstance(item, _End):
            self.close()
            raise StopIteration if item.error is None else item.error
        channel.permits.put(None)
        return item

    def close(self) -> None:
        """Ends the stream, and lets go of the batches that wait."""
        self._channel = None
        self._close_channel()


def prefetch(batches: Iterable[Any], mesh: Mesh, specs: Any, local: bool = False) -> Prefetcher:
    """Yields the trees in `batches`, with their arrays annotated and already on the devices.

    A thread loads and uploads up to two batches ahead. `specs` is one spec or Sharding for all
    arrays, or a tree of them like a batch; other leaves pass through. What the loader raises is
    raised in its place in the stream. With `local`, each process brings only its own rows, and a
    single process has them all.
    """
    if not isinstance(mesh, Mesh):
        raise ShardingError(f"prefetch: the mesh is a {type(mesh).__name__}. Give a Mesh.")
    if not isinstance(batches, Iterable) and not hasattr(batches, "__getitem__"):
        raise DTypeError(
            f"prefetch: a {type(batches).__name__} is not iterable. Give a list or a generator."
        )
    return Prefetcher(iter(batches), mesh, specs)
