"""transformers' attention masks, which reach attention as what they were made from.

transformers composes a function of (row, head, query, key) from a few of its own, and evaluates it
on a square. Here that function is taken apart again. One with any other part keeps its square.
"""

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

import torch

from shardwise import _core
from shardwise.torch._device.masks import Structure, with_structure
from shardwise.torch._device.tensor import DEVICE_TYPE, MeshTensor, peek, read
from shardwise.torch._handlers.attention import attention_with_sinks
from shardwise.torch._integrations.patching import around, has_foreign_hooks, when_imported
from shardwise.torch._integrations.run_ahead import is_causal_batch
from shardwise.torch._internals import (
    has_saved_tensor_hooks,
    is_in_torch_func,
    untraced,
    whole_in_graphs,
)

Terms = dict[str, Any]  # what the parts of a function close over, by transformers' names

WITH_SINKS = ("gpt_oss",)  # the models whose eager attention is replaced

# The makers of the parts, with what each part closes over.
MAKERS = {
    "and_masks": ("mask_functions",),
    "remap_positions_for_packed_sequence": ("mask_function", "position_ids"),
    "sliding_window_overlay": ("sliding_window",),
    "sliding_window_bidirectional_overlay": ("sliding_window",),
    "chunked_overlay": ("chunk_size", "left_padding"),
    "packed_sequence_mask_function": ("packed_sequence_mask",),
}
PLAIN_PARTS = ("causal_mask_function", "bidirectional_mask_function")


# ---- From a function to its terms


def _known_codes(module: Any) -> tuple[tuple[types.CodeType, str], ...]:
    """The code of each part, with its maker's name. A part that has other variables is left out."""
    known = [(getattr(module, n).__code__, n) for n in PLAIN_PARTS if hasattr(module, n)]
    for name, variables in MAKERS.items():
        inner = getattr(module, name).__code__.co_consts if hasattr(module, name) else ()
        known += [(c, name) for c in inner if getattr(c, "co_freevars", None) == variables]
    return tuple(known)


def _collect(function: Any, codes: Any, terms: Terms, on_positions: bool = False) -> bool:
    """Adds the terms of a function, and returns whether all its parts are known."""
    code = function.__code__ if isinstance(function, types.FunctionType) else None
    names = [name for known, name in codes if known is code]
    if not names:
        return False
    name, values = names[0], [cell.cell_contents for cell in function.__closure__ or ()]
    if name == "and_masks":
        return all([_collect(part, codes, terms, on_positions) for part in values[0]])  # noqa: C419
    if name in terms or (on_positions and name == "packed_sequence_mask_function"):
        return False
    if name == "remap_positions_for_packed_sequence":
        terms[name] = values[1:]
        return "chunked_overlay" not in terms and _collect(values[0], codes, terms, True)
    terms[name] = values
    is_after_remap = "remap_positions_for_packed_sequence" in terms and not on_positions
    return not (is_after_remap and name == "chunked_overlay")


def _arguments_of(function: Any, codes: Any) -> Terms | None:
    """The keyword arguments of `_structured` that this mask function stands for."""
    terms: Terms = {}
    if not _collect(function, codes, terms):
        return None
    chunk, left_padding = terms.get("chunked_overlay", (None, None))
    return {
        "causal": "causal_mask_function" in terms,
        "window": terms.get("sliding_window_overlay", [None])[0],
        "radius": terms.get("sliding_window_bidirectional_overlay", [None])[0],
        "chunk": chunk,
        "left_padding": left_padding,
        "documents": terms.get("packed_sequence_mask_function", [None])[0],
        "positions": terms.get("remap_positions_for_packed_sequence", [None])[0],
    }


# ---- From terms to a structure


def _is_count(value: object, least: int) -> bool:
    return value is None or (isinstance(value, int) and value >= least)


def _has_shape(value: Any, *shape: int) -> bool:
    return value is None or (isinstance(value, MeshTensor) and value.shape == shape)


def _is_regular(shape: Any, padding: Any, q_offset: Any, kv_offset: Any, terms: Any) -> bool:
    """Whether the terms are such as transformers' own `create_*` functions give."""
    rows, _, queries, keys = shape
    is_whole = isinstance(q_offset, int) and (q_offset, kv_offset, queries) == (0, 0, keys)
    return bool(
        (isinstance(q_offset, int) or (isinstance(q_offset, MeshTensor) and q_offset.numel() == 1))
        and _is_count(kv_offset, 0)
        and (
            _is_count(terms.window, 1) and _is_count(terms.chunk, 1) and _is_count(terms.radius, 0)
        )
        and (terms.radius is None if terms.causal else terms.window is None)
        and (terms.radius is None or isinstance(q_offset, int))
        and (padding is None or padding.dtype == torch.bool)
        and (padding is None or _has_shape(padding, rows, padding.shape[-1]))
        and _has_shape(terms.left_padding, rows)
        and (terms.positions is None if terms.documents is None else is_whole)
        and (_has_shape(terms.documents, rows, keys) and _has_shape(terms.positions, rows, keys))
    )


def _band(shape: Any, offset: Any, terms: Any) -> tuple[Any, int | None]:
    """The lead and the window. Query i is at the place of key i + offset."""
    if terms.causal:  # a chunk is no longer than its size
        return offset, min(filter(None, (terms.window, terms.chunk)), default=None)
    queries, keys = shape[2:]
    if terms.radius is None or terms.radius >= max(offset + queries, keys - offset) - 1:
        return None, None
    return offset + terms.radius, 2 * terms.radius + 1


def _segments(shape: Any, q_offset: Any, kv_offset: int, terms: Any) -> tuple[Any, Any]:
    """Those of the queries and of the keys. Positions count up by one inside each document, so a
    rule on their differences holds for indices too."""
    documents, positions = terms.documents, terms.positions
    if terms.chunk is None:
        if documents is None or (positions is not None and _core.counts_up(read(positions))):
            return None, None
        return (documents.to(torch.int64, copy=True),) * 2

    def chunks(places: torch.Tensor) -> torch.Tensor:
        chunk: int = terms.chunk
        left_padding: torch.Tensor = terms.left_padding
        return (places.long() - left_padding[:, None]) // chunk

    queries, keys = (torch.arange(n, device=DEVICE_TYPE)[None] for n in shape[2:])
    if documents is None:
        return chunks(queries + q_offset), chunks(keys + kv_offset)
    # Documents are numbered from 0, so there are fewer of them than keys.
    return (chunks(keys if positions is None else positions) * shape[3] + documents,) * 2


@untraced
def _structure(shape: Any, padding: Any, q_offset: Any, kv_offset: Any, **given: Any) -> Any:
    terms, (queries, keys) = types.SimpleNamespace(**given), shape[2:]
    if not _is_regular(shape, padding, q_offset, kv_offset, terms):
        return None
    q_offset = q_offset if isinstance(q_offset, int) else q_offset.reshape(()).long()
    lead, window = _band(shape, q_offset - kv_offset, terms)
    if isinstance(lead, int) and not 0 < queries + lead <= queries + keys:
        return None
    if padding is not None:
        lacking = max(kv_offset + keys - padding.shape[1], 0)
        padding = torch.nn.functional.pad(padding, (0, lacking)) if lacking else padding
        padding = padding[:, kv_offset : kv_offset + keys].clone()
    return Structure(lead, window, padding, *_segments(shape, q_offset, kv_offset, terms))


@whole_in_graphs
def _structured(mask: torch.Tensor, *args: Any, **terms: Any) -> torch.Tensor:
    if not isinstance(mask, MeshTensor):
        return mask.view_as(mask)  # one of Dynamo's fakes
    structure = _structure(mask.shape, *args, **terms)
    return mask if structure is None else with_structure(mask, structure)


def _make_mask(original: Callable[..., Any], codes: Any, *args: Any, **kwargs: Any) -> Any:
    """`sdpa_mask` or `eager_mask`, as the `create_*` functions call them."""
    device, config = kwargs.get("device"), kwargs.get("config")
    if args or config is None or getattr(device, "type", None) != DEVICE_TYPE:
        return original(*args, **kwargs)
    terms = None if kwargs.get("use_vmap") else _arguments_of(kwargs.get("mask_function"), codes)
    is_used = config._attn_implementation == "sdpa" or config.model_type in WITH_SINKS
    is_causal = terms is not None and terms["causal"] and kwargs.get("allow_is_causal_skip")
    if is_used and is_causal and is_causal_batch():
        kwargs["attention_mask"] = None
    padding, q_offset = kwargs.get("attention_mask"), kwargs.get("q_offset", 0)
    if padding is not None or isinstance(q_offset, torch.Tensor):  # either would be read
        kwargs.update(allow_is_causal_skip=False, allow_is_bidirectional_skip=False)
    mask = original(**kwargs)
    if mask is None or terms is None or not is_used or mask.shape[2] == 1:
        return mask
    return _structured(mask, padding, q_offset, kwargs.get("kv_offset", 0), **terms)


# ---- The patches


@untraced
def _hides_nothing(padding: Any, length: Any) -> bool:
    """Whether the mask is known, with no launch, to be all ones and to cover that many keys."""
    if has_saved_tensor_hooks():  # a checkpoint must record the same again, when more may be known
        return False
    if not isinstance(length, int) or padding.ndim != 2 or padding.shape[1] < length:
        return False
    known = peek(padding) if isinstance(padding, MeshTensor) else padding
    return known is not None and known.is_cpu and bool(known.all())


@untraced
def _find_documents(original: Callable[..., Any], positions: MeshTensor) -> Any:
    if _core.counts_up(read(positions)):
        return None
    known = peek(positions)
    documents = original(positions if known is None else known)
    return None if documents is None else documents.to(DEVICE_TYPE)


@when_imported("transformers.masking_utils")
def _patch_masks(module: Any) -> None:
    @around(module, "is_tracing")
    def is_tracing(original: Any, tensor: Any = None) -> bool:
        """transformers reads a tensor to see if it can do without, unless a trace hides it."""
        return bool(original(tensor)) or (
            isinstance(tensor, MeshTensor)
            and _core.current_trace() is not None
            and not _core.has_value(read(tensor))
        )

    @around(module, "find_packed_sequence_indices")
    def find_documents(original: Any, position_ids: Any) -> Any:
        if torch.compiler.is_compiling() or not isinstance(position_ids, MeshTensor):
            return original(position_ids)
        return None if is_causal_batch() else _find_documents(original, position_ids)

    @around(module, "_preprocess_mask_arguments")
    def preprocess(original: Any, *args: Any, **kwargs: Any) -> Any:
        """Drops a padding mask of ones. A cache with a capacity keeps it, and so one Program."""
        found = original(*args, **kwargs)
        if torch.compiler.is_compiling() or found[0] or not isinstance(found[1], MeshTensor):
            return found
        named = inspect.signature(original).bind(*args, **kwargs).arguments
        given, cache = list(named.values())[2:4]
        is_fixed = getattr(cache, "is_compileable", False)
        if is_fixed or not _hides_nothing(given, found[4] + found[6]):
            return found
        return found[0], None, *found[2:]

    codes, makers = _known_codes(module), module.ALL_MASK_ATTENTION_FUNCTIONS
    for name in "sdpa", "eager":
        makers.register(name, functools.partial(_make_mask, makers[name], codes))


@when_imported("transformers.integrations.sdpa_attention")
def _patch_grouped_heads(module: Any) -> None:
    @around(module, "use_gqa_in_sdpa")
    def use_gqa(original: Any, mask: Any, key: Any, *args: Any, **kwargs: Any) -> Any:
        """Keys are never repeated. For one query, transformers has a way without that too."""
        if key.device.type == DEVICE_TYPE and (mask is None or mask.shape[-2:-1] != (1,)):
            return True
        return original(mask, key, *args, **kwargs)


@when_imported(*(f"transformers.models.{name}.modeling_{name}" for name in WITH_SINKS))
def _patch_sinks(module: Any) -> None:
    @around(module, "eager_attention_forward")
    def attend(original: Any, layer: Any, *args: Any, **kwargs: Any) -> Any:
        """Gives no attention weights, and so is for calls in which nothing can see them."""
        if len(args) != 4 or args[0].device.type != DEVICE_TYPE or "scaling" not in kwargs:
            return original(layer, *args, **kwargs)
        *inputs, mask = args
        if torch.is_autocast_enabled(DEVICE_TYPE) and inputs[0].dtype != torch.float64:
            inputs = [x.to(torch.get_autocast_dtype(DEVICE_TYPE)) for x in inputs]
        (q, k, v), rate = inputs, kwargs.get("dropout", 0.0) if layer.training else 0.0
        is_plain = (
            (torch.compiler.is_compiling() or isinstance(q, MeshTensor))  # not a tracer's
            and not is_in_torch_func()
            and not kwargs.get("output_attentions", layer.config.output_attentions)
            and not has_foreign_hooks([layer])
            and q.dtype == k.dtype == v.dtype
            and 0 <= rate < 1
            and (mask is None or (mask.dtype in (q.dtype, torch.float32) and mask.ndim == 4))
            and (mask is None or (mask.device == q.device and not mask.requires_grad))
        )
        if not is_plain:
            return original(layer, *args, **kwargs)
        out = attention_with_sinks(q, k, v, layer.sinks, mask, float(kwargs["scaling"]), rate)
        return out.transpose(1, 2).contiguous(), None
