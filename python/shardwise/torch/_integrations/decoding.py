"""The forward passes of one `generate` call, with shapes that stay the same from token to token.

Keys and values live in buffers with a *capacity*, and their length is data. A prompt is padded on
the right, where no real token can see it. So a few Programs serve all prompts and lengths.
"""

from typing import Any

import torch
from transformers import cache_utils

import shardwise as sw
from shardwise.torch._api import unwrap, wrap
from shardwise.torch._device.tensor import DEVICE_TYPE, moved
from shardwise.torch._integrations.bucketing import bucket, within_positions
from shardwise.torch._integrations.patching import has_foreign_hooks

SHORTEST_PROMPT = 16
LEAST_CAPACITY = 128
FINE_FROM = 512
SEQUENCE = 2  # the dimension of keys and values that counts tokens

Buffers = list[tuple[sw.Tensor, sw.Tensor] | None]  # the keys and values of each layer
Inputs = dict[str, sw.Tensor]  # by the name that a decoder with no encoder has for each

PLAIN_LAYERS = cache_utils.DynamicLayer, cache_utils.DynamicSlidingWindowLayer
OPTIONS = {"cache", "logits_to_keep", "return_dict", "use_cache"}
PER_TOKEN = ("input_ids", "position_ids", "attention_mask")
FROM_ENCODER = ("encoder_outputs", "attention_mask")


def prompt_bucket(config: Any, count: int, before: int = 0) -> int:
    """The padded length of `count` tokens, whose positions start at `before`."""
    padded = bucket(count, SHORTEST_PROMPT, FINE_FROM)
    return within_positions(config, before + padded, before + count) - before


def given_names(kwargs: dict[str, Any]) -> set[str]:
    return {name for name, value in kwargs.items() if value is not None and value is not False}


def _prefix_of(model: Any) -> str:
    return "decoder_" if model.config.is_encoder_decoder else ""


def is_plain_call(model: Any, kwargs: dict[str, Any]) -> bool:
    """Whether it asks for nothing but the next logits, from tokens that follow the cache's."""
    prefix, given = _prefix_of(model), given_names(kwargs)
    known = OPTIONS.union((prefix + name for name in PER_TOKEN), FROM_ENCODER if prefix else ())
    needed = {prefix + "input_ids", "cache", *(["encoder_outputs"] if prefix else [])}
    kept = kwargs.get("logits_to_keep", 1)
    if not needed <= given <= known or not isinstance(kept, int) or kept != 1:
        return False
    if (mask := kwargs.get(prefix + "attention_mask")) is None:
        return True
    return getattr(mask, "ndim", 0) == 2 and bool(
        mask.shape[1] == kwargs["cache"].get_seq_length() + kwargs[prefix + "input_ids"].shape[1]
    )


def _own_part(cache: Any) -> Any:
    """The keys and values of the decoder's tokens, without those of the encoder's."""
    return cache.self_attention_cache if type(cache) is cache_utils.EncoderDecoderCache else cache


def _layers_for(model: Any, cache: Any) -> list[Any]:
    """A cache that was made without a configuration has no layers until its first use."""
    layers: list[Any] = cache.layers or cache_utils.DynamicCache(config=model.config).layers
    return layers


def can_replace(model: Any, cache: Any) -> bool:
    """Whether the cache holds only keys and values, and the model can do with a capacity."""
    own = _own_part(cache)
    if type(own) is not cache_utils.DynamicCache or own.offloading:
        return False
    layers = _layers_for(model, own)
    return (
        bool(layers and model._can_compile_fullgraph)
        and (own is not cache) == bool(model.config.is_encoder_decoder)
        and all(type(x) in PLAIN_LAYERS and not getattr(x, "record_past", False) for x in layers)
    )


def _grown(x: sw.Tensor, capacity: int, before: int = 0) -> sw.Tensor:
    widths = [(0, 0)] * x.ndim
    widths[SEQUENCE] = before, capacity - before - x.shape[SEQUENCE]
    return sw.pad(x, widths)


class _Layer(cache_utils.CacheLayerMixin):
    """One layer's buffers during one forward pass. They keep what a sliding window has left too."""

    is_compileable = True  # so transformers takes the length for a tensor

    def __init__(self, buffers: Any, length: sw.Tensor | int, capacity: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.buffers: Any = buffers
        self.length, self.capacity = length, capacity

    def lazy_initialization(self, key_states: torch.Tensor, value_states: torch.Tensor) -> None:
        self.buffers = tuple(_grown(unwrap(x), self.capacity) for x in (key_states, value_states))

    def update(self, key_states: Any, value_states: Any, *_: Any, **__: Any) -> tuple[Any, Any]:
        is_first = self.buffers is None
        if is_first:
            self.lazy_initialization(key_states, value_states)
        else:
            self.buffers = tuple(
                sw.dynamic_update_slice(old, unwrap(new), self.length, SEQUENCE)
                for old, new in zip(self.buffers, (key_states, value_states), strict=True)
            )
        self.length = self.length + key_states.shape[SEQUENCE]
        self.keys, self.values = wrap(self.buffers[0]), wrap(self.buffers[1])
        self.is_initialized = True
        return self.keys, self.values

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.capacity, 0

    def get_seq_length(self) -> Any:
        return self.length if isinstance(self.length, int) else wrap(self.length)

    def get_max_length(self) -> int:
        return self.capacity


def _state_of(model: torch.nn.Module) -> list[tuple[int, int]]:
    return [(id(b), 0 if b.is_inference() else b._version) for b in model.buffers()]


class Decoder(cache_utils.Cache):
    """Stands for the cache in `generate`, and runs the model.

    The pass for one token is traced anew in each `generate` call, so no change to the model can
    leave a stale trace. The Program is found in the cache of Programs.
    """

    def __init__(self, model: Any, kwargs: dict[str, Any], source_length: int | None) -> None:
        """Replaces the cache of this plain call. `source_length` is without the padding."""
        super().__init__(layers=[])
        self._model, self._cache, self._source_length = model, kwargs["cache"], source_length
        self._prefix, self._keeps = _prefix_of(model), "logits_to_keep" in kwargs
        names = FROM_ENCODER if self._prefix else ()
        self._from_encoder = moved({name: kwargs.get(name) for name in names}, DEVICE_TYPE)
        self._buffers: Buffers = []
        self._length, self._capacity = int(self._cache.get_seq_length()), 0
        self._may_trace = not has_foreign_hooks(model.modules())
        self._traced: Any = None

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self._length

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        """The beams of one prompt share the encoder's keys and values, so those stay."""
        rows = sw.asarray(beam_idx)
        self._buffers = sw.tree_map(
            lambda x: sw.shard_like(sw.take(x, rows, axis=0), x), self._buffers
        )

    def filled_cache(self) -> Any:
        """The cache that this replaced, as if the model had used it all along."""
        own = _own_part(self._cache)
        for layer in own.layers:
            layer.reset()
        for index, buffers in enumerate(self._buffers):
            if buffers is not None:
                own.update(*(wrap(x[:, :, : self._length]) for x in buffers), index)
        for layer in self._encoders_layers():
            layer.keys = layer.keys[:, :, : self._source_length]
            layer.values = layer.values[:, :, : self._source_length]
        if self._prefix:
            self._cache.is_updated |= dict.fromkeys(range(len(self._encoders_layers())), True)
        return self._cache

    def next_logits(self, kwargs: dict[str, Any]) -> torch.Tensor:
        """Takes a plain call's tokens, and returns the logits of each row's last, on the CPU."""
        tokens, positions, mask = (kwargs.get(self._prefix + name) for name in PER_TOKEN)
        assert tokens is not None
        rows, count = tokens.shape
        is_first = self._capacity == 0
        before = self._length if positions is None else 0  # given positions are padded by repeats
        padded = 1 if count == 1 else prompt_bucket(self._model.config, count, before)
        self._reserve(self._length + padded)
        known = torch.zeros(rows, self._capacity, dtype=torch.bool, device="cpu")
        known[:, : self._length + count] = True if mask is None else mask.bool()
        repeated = torch.arange(padded, device="cpu").clamp(max=count - 1)
        inputs = {"input_ids": sw.asarray(tokens[:, repeated]), "attention_mask": sw.asarray(known)}
        if positions is not None:
            inputs["position_ids"] = sw.asarray(positions[..., repeated])
        numbers = sw.asarray(torch.tensor([self._length, count - 1], device="cpu"))

        run = self._run_traced if padded == 1 and not is_first and self._may_trace else self._run
        logits, self._buffers = run(self._buffers, inputs, numbers)
        layers = self._encoders_layers() if is_first else []
        encoders = [unwrap(x) for layer in layers for x in (layer.keys, layer.values)]
        sw.sync(logits, self._buffers, encoders, wait=False)
        self._length += count
        return wrap(logits).cpu()

    def _encoders_layers(self) -> list[Any]:
        """The keys and values of the encoder's tokens, which the first pass computes."""
        layers = self._cache.cross_attention_cache.layers if self._prefix else []
        return [layer for layer in layers if layer.is_initialized]

    def _reserve(self, needed: int) -> None:
        if needed <= self._capacity:
            return
        wanted = bucket(needed, LEAST_CAPACITY, FINE_FROM)
        capacity = within_positions(self._model.config, wanted, needed)
        if self._capacity == 0:
            layers = _layers_for(self._model, _own_part(self._cache))
            self._buffers = [self._buffers_from(layer, capacity) for layer in layers]
        else:
            self._buffers = sw.tree_map(lambda x: _grown(x, capacity), self._buffers)
        sw.sync(self._buffers, wait=False)  # or the old length would be part of the next Program
        self._capacity, self._traced = capacity, None

    def _buffers_from(self, layer: Any, capacity: int) -> Any:
        if layer.get_seq_length() == 0:
            return None
        forgotten = self._length - layer.keys.shape[SEQUENCE]  # by a sliding window
        return tuple(_grown(unwrap(x), capacity, forgotten) for x in (layer.keys, layer.values))

    def _run_traced(self, buffers: Buffers, inputs: Inputs, numbers: sw.Tensor) -> Any:
        if self._traced is None:
            # One token is bound by reading the weights, which each microbatch would do again.
            self._traced = sw.jit(self._run, donate=(0,), microbatches=1)
            try:
                return self._traced(buffers, inputs, numbers)
            except sw.StateError:  # the model reads a value, so it is recorded for each token
                self._may_trace = False
                return self._run(buffers, inputs, numbers)
        return self._traced(buffers, inputs, numbers)

    def _run(self, buffers: Buffers, inputs: Inputs, numbers: sw.Tensor) -> Any:
        """`numbers` has the count of earlier tokens, and the index of the last real new one."""
        start = numbers[0] if any(buffers) else 0  # so a prompt attends to its own keys alone
        layers: list[Any] = [_Layer(pair, start, self._capacity) for pair in buffers]
        cache = cache_utils.Cache(layers=layers)
        if self._prefix:
            cache = cache_utils.EncoderDecoderCache(cache, self._cache.cross_attention_cache)
        last, before = wrap(numbers[1:]), _state_of(self._model)
        is_one = inputs["input_ids"].shape[1] == 1
        # A mixture's balance loss is of no use here, and would take the mask for the new tokens'.
        balances = getattr(self._model.config.get_text_config(), "output_router_logits", False)
        logits = self._model(
            **{self._prefix + name: wrap(value) for name, value in inputs.items()},
            **self._from_encoder,
            cache=cache,
            use_cache=True,
            return_dict=True,
            **({"logits_to_keep": last} if self._keeps and not is_one else {}),
            **({"output_router_logits": False} if balances else {}),
        ).logits
        if _state_of(self._model) != before:  # a trace would not change the model again
            self._may_trace = False
        kept = logits if self._keeps or is_one else logits[:, last]
        return unwrap(kept), [layer.buffers for layer in layers]

    def close(self) -> None:
        """Frees the buffers now. The trace refers back to this object, which would keep them."""
        self._buffers, self._traced = [], None
