"""What a tensor and its views share: one Shardwise value, which a write replaces."""

import copy
from typing import Any, NamedTuple

import torch

import shardwise as sw
from shardwise import _core
from shardwise.torch._device.geometry import (
    DTYPES,
    ComplexValueError,
    Geometry,
    Shape,
    slices_for,
    window_for,
)
from shardwise.torch._lowerings.operands import shaped


def _reinterpreted(x: sw.Tensor, dtype: torch.dtype) -> sw.Tensor:
    wanted = DTYPES[dtype]
    if x.dtype == wanted:
        return x
    if sw.bool in (x.dtype, wanted):
        return sw.astype(x, wanted)
    return _core.record("bitcast", [x], dtype=wanted)[0]


class Storage:
    """The memory behind a tensor and its views. `value` fills it as `geometry` says.

    The handle `value` may be shared, so it is never changed in place. If the storage was made while
    backward was recomputing a checkpoint, `recomputation` identifies that work.
    """

    __slots__ = ("__weakref__", "geometry", "host_copy", "recomputation", "value", "version")

    def __init__(
        self, value: sw.Tensor, geometry: Geometry, recomputation: int | None = None
    ) -> None:
        self.value = value
        self.geometry = geometry
        self.recomputation = recomputation
        self.version = 0
        self.host_copy: tuple[int, Any] = (-1, None)  # its version, and a weak reference

    def __deepcopy__(self, memo: dict[int, Any]) -> "Storage":
        return Storage(self.value, self.geometry)

    @property
    def root(self) -> "Storage":
        return self

    def read(self, view: Geometry, shape: Shape, recomputation: int | None = None) -> sw.Tensor:
        """The elements of `view`, in `shape`."""
        value = self.value
        if recomputation is not None and recomputation != self.recomputation:
            # The barrier stops the compiler from reusing the forward pass's results instead.
            value = _core.record("barrier", [value])[0]
        if view == self.geometry:
            return value if shape is view.shape else shaped(value, shape)
        if view.dtype.is_complex:
            raise ComplexValueError
        return _reinterpreted(window_for(self.geometry, view).read(value, shape), view.dtype)

    def splits(self, view: Geometry) -> tuple[Shape, ...]:
        """For each dimension of `view`, the lengths of the value's dimensions that it merges."""
        return window_for(self.geometry, view).splits

    def write(self, view: Geometry, update: sw.Tensor) -> None:
        if view != self.geometry:
            update = _reinterpreted(update, self.geometry.dtype)
            update = window_for(self.geometry, view).written(self.value, update)
        # The old handle goes first, so that memory which only it had can be written in place.
        self.value = self.value.__copy__()
        self.value.copy_(update)
        self.version += 1

    def is_all_of(self, view: Geometry) -> bool:
        """Whether `view` has each element of the storage exactly once."""
        if view == self.geometry:
            return True
        return view.dtype == self.geometry.dtype and window_for(self.geometry, view).is_whole

    def replace(self, value: sw.Tensor, geometry: Geometry) -> None:
        """Stores the elements in another shape or layout. Views use strides, so they stay valid."""
        self.value, self.geometry = value, geometry
        self.version += 1


class Fitting(NamedTuple):
    """What `jit` would be told about a step."""

    memory_limit: int | None = None
    microbatches: int | None = None  # 0 is "auto"
    schedule: str | None = None


class MarkedView:
    """A part of a storage with an annotation of its own, which the views of that part see too.

    With `fitting`, it is also marked as a tensor of the batch.
    """

    def __init__(
        self,
        root: Storage,
        geometry: Geometry,
        sharding: sw.Sharding | None,
        fitting: Fitting | None = None,
    ) -> None:
        self.root = root
        self.geometry = geometry
        self.sharding = sharding
        self.fitting = fitting
        self._refresh(None)

    def __deepcopy__(self, memo: dict[int, Any]) -> "MarkedView":
        return MarkedView(
            copy.deepcopy(self.root, memo), self.geometry, self.sharding, self.fitting
        )

    def _refresh(self, recomputation: int | None) -> None:
        part = self.root.read(self.geometry, self.geometry.shape, recomputation)
        if self.sharding is not None:
            part = sw.shard(part, self.sharding)
        self._value = part if self.fitting is None else _core.mark_batch(part, *self.fitting)
        self._made_for = self.root.version, recomputation

    def read(self, view: Geometry, shape: Shape, recomputation: int | None = None) -> sw.Tensor:
        window = slices_for(self.geometry, view) if view.dtype == self.geometry.dtype else None
        if window is None and view != self.geometry:
            return self.root.read(view, shape, recomputation)
        has_lost_mark = self.fitting is not None and self._value.state == "ready"
        if has_lost_mark or self._made_for != (self.root.version, recomputation):
            self._refresh(recomputation)
        if window is None or view == self.geometry:
            return shaped(self._value, shape)
        return window.read(self._value, shape)

    def splits(self, view: Geometry) -> tuple[Shape, ...]:
        window = slices_for(self.geometry, view)
        return self.root.splits(view) if window is None else window.splits
