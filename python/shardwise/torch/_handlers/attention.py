"""`scaled_dot_product_attention` as one node of the IR, with a mask's structure in its place."""

import math
from typing import Any, NamedTuple

import torch

import shardwise as sw
from shardwise import _core
from shardwise.torch._device.generator import next_seed
from shardwise.torch._device.masks import Structure, structure_of
from shardwise.torch._device.registration import define_above_autograd
from shardwise.torch._device.tensor import MeshTensor, read, tensor_of
from shardwise.torch._handlers.composites import Composite, are_floats_here, shaped_like, whole
from shardwise.torch._internals import plain_kernel, whole_in_graphs
from shardwise.torch._lowerings.operands import aten, cast, constant, masked, wide, widened
from shardwise.torch._lowerings.refusals import checked

SEQUENCE = 2  # the dimension of queries, keys and values that counts tokens


class _Dropout(NamedTuple):
    rate: float
    seed: Any  # None under a tracer


class _Call(NamedTuple):
    """The composite's arguments. `causal` aligns the last query with the last key."""

    q: Any
    k: Any
    v: Any
    sinks: Any  # a score for each head, whose weight goes to no value
    mask: Any
    scale: float
    dropout: _Dropout | None
    causal: bool = False
    window: int | None = None
    query_segments: Any = None
    key_segments: Any = None


# ---- The composite


def _record(name: str, call: _Call, between: list[sw.Tensor], **attrs: Any) -> list[sw.Tensor]:
    q, k, v = map(read, call[:3])
    operands, scores = [q, k, v, *between], (*q.shape[:3], k.shape[SEQUENCE])
    if call.mask is not None:
        mask = read(call.mask)
        if mask.dtype == sw.bool:
            mask = sw.where(mask, constant(0, q), constant(-math.inf, q))
            attrs["boolean_mask"] = True
        mask = mask if mask.dtype == q.dtype else cast(mask, wide(q.dtype))
        operands.append(sw.broadcast_to(mask, scores))
    if call.key_segments is not None:
        for segments in read(call.query_segments), read(call.key_segments):
            operands.append(sw.broadcast_to(segments, (q.shape[0], segments.shape[1])))
    if call.dropout is not None:
        operands.append(_core.uniform_key(call.dropout.seed))
        attrs["dropout"] = call.dropout.rate
    if call.window is not None:
        attrs["window"] = call.window
    return _core.record(name, operands, scale=call.scale, causal=call.causal, **attrs)


def _odds_of_keys(logsumexp: sw.Tensor, sinks: torch.Tensor) -> sw.Tensor:
    """The logit of the share of a row's weight that its keys get, and not the sink."""
    return logsumexp - cast(read(sinks), logsumexp.dtype)[:, None]


def _scaled_rows(x: sw.Tensor, factors: sw.Tensor) -> sw.Tensor:
    return cast(widened(x) * factors[..., None], x.dtype)


def _forward(*args: Any) -> tuple[torch.Tensor, ...]:
    call = _Call(*args)
    out, logsumexp = _record("attention", call, [])
    if call.sinks is not None:
        out = _scaled_rows(out, sw.nn.sigmoid(_odds_of_keys(logsumexp, call.sinks)))
    return tensor_of(out), tensor_of(out.__copy__()), tensor_of(logsumexp)


def _backward(grad: Any, out: Any, logsumexp: Any, *args: Any) -> tuple[Any, ...]:
    """A sink scales the weights of a row, and so `dout`. `out` has been scaled already."""
    call, of_sinks = _Call(*args), None
    out, logsumexp, dout = read(out), read(logsumexp), read(grad)
    if call.sinks is not None:
        odds = _odds_of_keys(logsumexp, call.sinks)
        terms = sw.sum(widened(dout) * widened(out), -1) * sw.nn.sigmoid(-odds)
        of_sinks = shaped_like(-sw.sum(terms, (0, SEQUENCE)), call.sinks)
        dout = _scaled_rows(dout, sw.nn.sigmoid(odds))
    grads = _record("attention_grad", call, [out, logsumexp, dout], per_query_head=False)
    return *(shaped_like(value, x) for value, x in zip(grads, call[:3], strict=True)), of_sinks


_ATTENTION = Composite(_forward, _backward)
_plain_attention = plain_kernel(aten.scaled_dot_product_attention.default)


def _square_mask(call: _Call) -> Any:
    """One mask for all that hides keys. Only a boolean one comes with a structure."""
    if not call.causal and call.key_segments is None:
        return call.mask
    queries, keys = call.q.shape[SEQUENCE], call.k.shape[SEQUENCE]
    lead = keys - queries if call.causal else None
    structure = Structure(lead, call.window, None, call.query_segments, call.key_segments)
    seen = tensor_of(structure.square(queries, keys))
    return seen if call.mask is None else seen & call.mask


def _in_parts(*args: Any) -> Any:
    call = _Call(*args)
    (q, k, v), mask = call[:3], _square_mask(call)
    if call.dropout is None and call.sinks is None:
        return _plain_attention(q, k, v, mask, scale=call.scale, enable_gqa=True)
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    exact = torch.promote_types(q.dtype, torch.float32)
    scores = q.to(exact) @ k.to(exact).mT * call.scale
    if mask is not None:
        scores = scores.masked_fill(~mask, -math.inf) if mask.dtype == torch.bool else scores + mask
    if call.sinks is not None:
        scores = torch.cat([scores, call.sinks[:, None, None].expand(*scores.shape[:3], 1)], -1)
    weights = aten._safe_softmax(scores, -1)[..., : k.shape[SEQUENCE]].to(q.dtype)
    if (dropout := call.dropout) is not None and dropout.seed is None:
        weights = torch.nn.functional.dropout(weights, dropout.rate)
    elif dropout is not None:  # PyTorch's own dropout would draw again
        kept = tensor_of(sw.random.uniform(dropout.seed, tuple(weights.shape)) >= dropout.rate)
        weights = weights * kept / (1 - dropout.rate)
    return weights @ v


# ---- From a structure to a call


def _resized(x: torch.Tensor, dim: int, length: int) -> torch.Tensor:
    """Cut short, or filled up with zeros."""
    if length <= x.shape[dim]:
        return x if length == x.shape[dim] else x.narrow(dim, 0, length)
    widths = [0, 0] * (x.ndim - 1 - dim) + [0, length - x.shape[dim]]
    return torch.nn.functional.pad(x, widths)


def _with_structure(call: _Call, structure: Structure) -> _Call:
    """The call with its keys cut, padded or shifted, so that they end at the last query's last.

    A lead that is a tensor counts the tokens in a cache, which has room for the queries' too.
    """
    lead, window, real, query_segments, key_segments = structure
    queries, keys = call.q.shape[SEQUENCE], call.k.shape[SEQUENCE]
    if isinstance(lead, torch.Tensor):
        count = keys if window is None else min(keys, queries + window - 1)
        end = read(lead) + queries
        end = checked(end, end <= keys, "attention: the cache is too short. Make a longer one")
        shifted = sw.arange(count) + (end - count)
        places = tensor_of(masked(shifted >= 0, shifted))

        def aligned(x: torch.Tensor, dim: int) -> torch.Tensor:
            return x.index_select(dim, places)

        exists = tensor_of(shifted[None] >= 0)
        real = exists if real is None else aligned(real, 1) & exists
    else:
        count = keys if lead is None else queries + lead

        def aligned(x: torch.Tensor, dim: int) -> torch.Tensor:
            return _resized(x, dim, count)

        if real is None and count > keys:
            real = tensor_of(sw.ones((1, keys), sw.bool))
        real = None if real is None else aligned(real, 1)
    return call._replace(
        k=aligned(call.k, SEQUENCE),
        v=aligned(call.v, SEQUENCE),
        mask=None if real is None else real[:, None, None],
        causal=lead is not None,
        window=window,
        query_segments=query_segments,
        key_segments=None if key_segments is None else aligned(key_segments, 1),
    )


def _attend(
    inputs: list[Any], sinks: Any, mask: Any, scale: float, rate: float, structure: Structure | None
) -> torch.Tensor:
    dropout = _Dropout(float(rate), next_seed(None)) if rate else None
    call = _Call(inputs[0], inputs[1], inputs[2], sinks, mask, scale, dropout)
    if structure is not None:
        call = _with_structure(call, structure)
    return whole(_ATTENTION, _in_parts, *call)


def _structure_for(mask: Any, q: torch.Tensor, k: torch.Tensor) -> Structure | None:
    """A mask of one query or key may be broadcast, and then says something else."""
    is_exact = mask is not None and mask.shape[2:] == (q.shape[-2], k.shape[-2])
    return structure_of(mask) if is_exact else None


def _is_covered(q: Any, k: Any, v: Any, mask: Any, dropout: float, enable_gqa: bool) -> bool:
    def fits_mask() -> bool:
        scores = (*q.shape[:-1], k.shape[-2])
        return (
            isinstance(mask, MeshTensor)
            and not (mask.requires_grad and torch.is_grad_enabled())
            and mask.dtype in (torch.bool, torch.float32, q.dtype)
            and mask.ndim <= q.ndim
            and all(n in (1, m) for n, m in zip(mask.shape[::-1], scores[::-1], strict=False))
        )

    return bool(
        are_floats_here(q, k, v)
        and 0 <= dropout < 1
        and 2 <= q.ndim == k.ndim == v.ndim <= 4
        and q.dtype == k.dtype == v.dtype
        and k.shape[:-1] == v.shape[:-1]
        and (q.shape[:-3], q.shape[-1]) == (k.shape[:-3], k.shape[-1])
        and (q.shape[:-2] == k.shape[:-2] or (enable_gqa and q.shape[-3] % k.shape[-3] == 0))
        and (mask is None or fits_mask())
    )


def attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    mask: torch.Tensor | None = None,
    dropout: float = 0.0,
    causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    if (causal and mask is not None) or not _is_covered(q, k, v, mask, dropout, enable_gqa):
        return _plain_attention(q, k, v, mask, dropout, causal, scale=scale, enable_gqa=enable_gqa)
    factor = 1 / math.sqrt(q.shape[-1]) if scale is None else float(scale)
    lacking = 4 - q.ndim
    inputs = [x[(None,) * lacking] if lacking else x for x in (q, k, v)]
    structure = Structure(lead=0) if causal else None  # the first query sees the first key
    if mask is not None and mask.dtype == torch.bool:  # floats let a hidden row see all keys
        structure = _structure_for(mask, q, k)
    out = _attend(inputs, None, mask, factor, dropout, structure)
    return out.view(out.shape[lacking:]) if lacking else out


@whole_in_graphs
def attention_with_sinks(
    q: Any, k: Any, v: Any, sinks: Any, mask: Any, scale: float, dropout: float
) -> Any:
    """Each head's softmax has one more score, its sink. The mask is additive, and has no gradient.

    A sink takes all the weight of a row whose keys are hidden by the lowest float.
    """
    if not isinstance(q, MeshTensor):  # a tracer's, which draws its own numbers
        unseeded = _Dropout(rate=dropout, seed=None) if dropout else None
        return _in_parts(q, k, v, sinks, mask, scale, unseeded).contiguous()
    return _attend([q, k, v], sinks, mask, scale, dropout, _structure_for(mask, q, k))


def register() -> None:
    define_above_autograd(aten.scaled_dot_product_attention.default, attention)
