"""Pads a causal language model's batches to a few lengths, so that few Programs are compiled.

The padding goes on the right, is masked, and has no labels, so no loss or gradient changes.
"""

from collections.abc import Mapping
from typing import Any

import torch

SAMPLED_ROWS = 200
PADDING = {"input_ids": 0, "attention_mask": 0, "labels": -100}


def bucket(length: int, least: int, fine_from: int) -> int:
    """The next power of two. Beyond `fine_from`, the lengths halfway between those count too."""
    power = max(1 << (length - 1).bit_length(), least)
    return power * 3 // 4 if power > fine_from and length <= power * 3 // 4 else power


def within_positions(config: Any, length: int, needed: int) -> int:
    """Some models have tables that are only as long as their longest sequence."""
    names = "max_position_embeddings", "max_target_positions"
    most = next(filter(None, (getattr(config, name, None) for name in names)), length)
    return min(length, most) if needed <= most else length


def ignores_padding(model: Any) -> bool:
    """Whether more tokens on the right leave the model's loss as it is."""
    if not hasattr(model, "generate") or not model.can_generate():
        return False
    config = model.config
    rope = str(getattr(config, "rope_parameters", None))
    return (
        not config.is_encoder_decoder
        and config.get_text_config() is config
        and getattr(config, "is_causal", True)
        and getattr(config, "is_decoder", True)
        and bool(getattr(model, "_can_compile_fullgraph", False))
        and not getattr(config, "output_router_logits", False)
        and "dynamic" not in rope  # these two scale with the longest position
        and "longrope" not in rope
    )


def is_labelled_tokens(batch: Any) -> bool:
    """Whether the batch has tokens and labels, and nothing else but a mask."""
    return isinstance(batch, Mapping) and {"input_ids", "labels"} <= set(batch) <= set(PADDING)


def has_one_length(dataset: Any) -> bool:
    """Only data that is stored is sampled, since reading any other may draw random numbers."""
    is_stored = isinstance(dataset, (list, tuple)) or (
        isinstance(getattr(dataset, "format", None), dict) and dataset.format["type"] != "custom"
    )
    if not is_stored:
        return False
    rows = [dataset[i] for i in range(0, len(dataset), len(dataset) // SAMPLED_ROWS + 1)]
    if not all(isinstance(row, Mapping) and "input_ids" in row for row in rows):
        return False
    return len({len(row["input_ids"]) for row in rows}) <= 1


class BucketingCollator:
    """A batch's length depends on that batch alone, so a resumed run draws the same dropout."""

    def __init__(self, collator: Any, config: Any) -> None:
        self.collator, self.config = collator, config

    def __call__(self, examples: Any) -> Any:
        batch = self.collator(examples)
        if not is_labelled_tokens(batch):
            return batch
        shape, *others = {getattr(tensor, "shape", None) for tensor in batch.values()}
        if others or shape is None or len(shape) != 2:
            return batch
        length = within_positions(self.config, bucket(shape[1], 16, 32), shape[1])
        return {
            name: torch.nn.functional.pad(tensor, (0, length - shape[1]), value=PADDING[name])
            for name, tensor in batch.items()
        }
