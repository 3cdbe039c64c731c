"""Attention masks that remember the structure which they were made from.

Such a mask is an ordinary tensor, whose value is recorded when something first reads it. Attention
asks for the structure instead, and gets it unless the mask has been written to or is seen through
another view. So the square of queries and keys exists only for other uses, which all stay right.
"""

from typing import Any, NamedTuple

import torch

import shardwise as sw
from shardwise.torch._device.geometry import DTYPES, Geometry, Shape
from shardwise.torch._device.storage import Storage
from shardwise.torch._device.tensor import MeshTensor, read, view_of


class Structure(NamedTuple):
    """A query sees the keys that all of these allow. Nothing else may hold the tensors.

    With a `lead`, query i sees no key after i + lead. A `window` keeps that many of those, from the
    last one back. A tensor has one row, or one for each row of the batch.
    """

    lead: int | torch.Tensor | None = None
    window: int | None = None
    real_keys: torch.Tensor | None = None  # (rows, keys), and False for padding
    query_segments: torch.Tensor | None = None  # (rows, queries)
    key_segments: torch.Tensor | None = None  # (rows, keys)

    def square(self, queries: int, keys: int) -> sw.Tensor:
        """The booleans, of shape (rows, 1, queries, keys)."""
        seen = sw.ones((1, 1, queries, keys), sw.bool)
        if self.lead is not None:
            lead = self.lead if isinstance(self.lead, int) else read(self.lead)
            last, index = sw.arange(queries)[:, None] + lead, sw.arange(keys)
            seen = seen & (index <= last)
            if self.window is not None:
                seen = seen & (index > last - self.window)
        if self.real_keys is not None:
            seen = seen & read(self.real_keys)[:, None, None, :]
        if self.query_segments is not None and self.key_segments is not None:
            of_queries, of_keys = read(self.query_segments), read(self.key_segments)
            seen = seen & (of_queries[:, None, :, None] == of_keys[:, None, None, :])
        return seen


class _MaskStorage(Storage):
    """Its `value` is unset until it is first used. A pending one would be stored by any `sync`."""

    __slots__ = ("structure", "view")

    def __init__(self, structure: Structure, geometry: Geometry, view: Geometry) -> None:
        self.structure, self.geometry, self.view = structure, geometry, view
        self.recomputation, self.version, self.host_copy = None, 0, (-1, None)

    def __getattr__(self, name: str) -> Any:
        if name != "value":
            raise AttributeError(name)
        shape, dtype = self.geometry.shape, self.geometry.dtype
        seen = sw.broadcast_to(self.structure.square(*self.view.shape[2:]), self.view.shape)
        seen = seen[tuple(slice(length) for length in shape)]  # the view repeats the rest
        if dtype != torch.bool:
            numbers = (sw.full((), x, DTYPES[dtype]) for x in (0, torch.finfo(dtype).min))
            seen = sw.where(seen, *numbers)
        self.value = seen
        return seen


def _is_repeated(view: Geometry, stored: Shape) -> bool:
    """Whether the view is the stored shape, with some of its dimensions of length 1 expanded."""
    strides = Geometry.contiguous(stored, view.dtype).strides
    return len(stored) == len(view.shape) and all(
        (n == length and (n == 1 or stride == own)) or (length == 1 and stride == 0)
        for (n, stride), length, own in zip(view.dims, stored, strides, strict=True)
    )


def with_structure(mask: MeshTensor, structure: Structure) -> MeshTensor:
    """A mask to use in place of this new one, whose elements `structure` must describe.

    Booleans are True where a key is seen. Floats are 0 there, and else the lowest finite number.
    """
    view, stored = mask._geometry, mask._mesh_storage.root.geometry.shape
    if view.offset != 0 or not _is_repeated(view, stored):
        return mask
    return view_of(_MaskStorage(structure, Geometry.contiguous(stored, view.dtype), view), view)


def structure_of(mask: torch.Tensor | None) -> Structure | None:
    storage = mask._mesh_storage if isinstance(mask, MeshTensor) else None
    if not isinstance(mask, MeshTensor) or not isinstance(storage, _MaskStorage):
        return None
    is_same = storage.version == 0 and mask._geometry == storage.view and not mask.is_neg()
    return storage.structure if is_same else None
