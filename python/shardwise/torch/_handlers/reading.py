"""Ops that must read a value before they return. Each computes only what that value needs.

Where the result's shape depends on values, only its length is read, and each length is a Program.
"""

from typing import Any

import torch

import shardwise as sw
from shardwise import _core
from shardwise.torch._device import steps
from shardwise.torch._device.dispatch import handles
from shardwise.torch._device.tensor import MeshTensor, read, tensor_of
from shardwise.torch._lowerings.indexing import INDEX_PUTS, require_covers
from shardwise.torch._lowerings.operands import aten
from shardwise.torch._lowerings.refusals import checked

Key = list[torch.Tensor | None]


def _count_of(value: sw.Tensor) -> int:
    """Reads a length. Unlike `item`, this does not end the step."""
    is_traced = _core.current_trace() is not None
    return int((_core.off_planning_mesh(value) if is_traced else value).item())


@handles(aten._local_scalar_dense.default)
def _item(x: MeshTensor) -> Any:
    return steps.before_read(read(x)).item()


@handles(aten.equal.default)
def _equal(a: torch.Tensor, b: torch.Tensor) -> bool:
    return a.shape == b.shape and bool((a == b).all())


@handles(aten.allclose.default)
def _allclose(*args: Any) -> bool:
    return bool(torch.isclose(*args).all())


@handles(aten._assert_async.default, aten._assert_async.msg)
def _assert(x: MeshTensor, message: str = "Expected a tensor with a nonzero value.") -> None:
    if not x:
        raise RuntimeError(message)


@handles(aten.nonzero.default)
def _nonzero(x: MeshTensor) -> MeshTensor:
    is_zero = read(x) == 0
    count = is_zero.size - _count_of(sw.count_nonzero(is_zero))
    places = sw.argsort(sw.astype(sw.reshape(is_zero, -1), sw.int8))[:count]
    strides = torch.empty(x.shape, device="meta").stride()
    columns = [places // stride % max(n, 1) for n, stride in zip(x.shape, strides, strict=True)]
    return tensor_of(sw.stack(columns, 1) if columns else sw.zeros((count, 0), sw.int64))


def _is_mask(entry: torch.Tensor | None) -> bool:
    return entry is not None and entry.dtype in (torch.bool, torch.uint8)


def _without_masks(x: torch.Tensor, key: Key) -> Key:
    plain: Key = []
    for entry in key:
        if entry is not None and _is_mask(entry):
            require_covers(entry.shape, x.shape, len(plain))
            plain.extend(entry.nonzero().unbind(1))
        else:
            plain.append(entry)
    return plain


@handles(aten.index.Tensor)
def _index_by_masks(x: torch.Tensor, key: Key) -> Any:
    if not any(map(_is_mask, key)):
        return NotImplemented
    return aten.index.Tensor(x, _without_masks(x, key))


@handles(*INDEX_PUTS)
def _put_by_masks(x: torch.Tensor, key: Key, values: Any, *options: bool) -> Any:
    """A mask that is the only index need not be read."""
    if not any(map(_is_mask, key)) or sum(entry is not None for entry in key) == 1:
        return NotImplemented
    return aten.index_put.default(x, _without_masks(x, key), values, *options[:1])


@handles(aten.masked_select.default)
def _masked_select(x: MeshTensor, mask: MeshTensor) -> Any:
    if mask.dtype != torch.bool:
        raise RuntimeError(f"masked_select: expected BoolTensor for mask, but got {mask.dtype}.")
    x_wide, mask_wide = torch.broadcast_tensors(torch.atleast_1d(x), mask)
    return x_wide[mask_wide]


@handles(aten.repeat_interleave.Tensor)
def _repeat_interleave(repeats: MeshTensor, *, output_size: int | None = None) -> MeshTensor:
    counts = read(repeats)
    if output_size is None:
        if (repeats < 0).any():
            raise RuntimeError("repeat_interleave: repeats can not be negative.")
        output_size = _count_of(sw.sum(counts))
    else:
        is_valid = sw.all(counts >= 0) & (sw.sum(counts) == output_size)
        refusal = "repeat_interleave: invalid repeats. Give some >= 0 that add up to output_size"
        counts = checked(counts, is_valid, refusal)
    places = sw.searchsorted(sw.cumulative_sum(counts), sw.arange(output_size), side="right")
    return tensor_of(sw.astype(places, counts.dtype))


@handles(aten.bincount.default)
def _bincount(x: MeshTensor, weights: MeshTensor | None = None, minlength: int = 0) -> Any:
    if x.ndim != 1 or x.is_floating_point() or (x < 0).any():
        raise RuntimeError("bincount only supports 1-d non-negative integral inputs.")
    length = max(int(x.max()) + 1 if len(x) else 0, minlength)
    if weights is None:
        terms = torch.ones_like(x, dtype=torch.int64)
    else:
        terms = weights if weights.dtype == torch.float32 else weights.double()
    return terms.new_zeros(length).index_add(0, x.long(), terms)


@handles(aten.unique_consecutive.default)
def _unique_consecutive(
    x: torch.Tensor, inverse: bool = False, counts: bool = False, dim: int | None = None
) -> Any:
    if dim is not None:
        return NotImplemented
    flat = x.reshape(-1)
    is_first = torch.cat([torch.ones_like(flat[:1], dtype=torch.bool), flat[1:] != flat[:-1]])
    starts = is_first.nonzero()[:, 0]
    lengths = torch.cat([starts[1:], torch.full_like(starts[:1], len(flat))]) - starts
    return flat[starts], (is_first.cumsum(0) - 1).reshape(x.shape), lengths


@handles(aten._unique2.default)
def _unique(x: MeshTensor, *_: bool) -> Any:
    values, order = x.reshape(-1).sort()
    distinct, ranks, counts = _unique_consecutive(values)
    return distinct, torch.empty_like(ranks).scatter(0, order, ranks).reshape(x.shape), counts


@handles(aten._unique.default)
def _unique_without_counts(x: MeshTensor, *_: bool) -> Any:
    return _unique(x)[:2]
