"""Lets Trainer record a step while the devices run the one before.

A read waits for all that has been launched, and Trainer reads each loss, to keep NaN out of the
log. Here that is computed on the devices. And padding that no loss depends on is left out of the
mask, so that batches with and without it share a Program.
"""

import collections
import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import torch

import shardwise as sw
from shardwise.torch._api import unwrap
from shardwise.torch._device.tensor import MeshTensor
from shardwise.torch._integrations.bucketing import PADDING, is_labelled_tokens
from shardwise.torch._integrations.patching import overriding

STEPS_QUEUED = 2  # at most, so that the progress bar stays true


class _Batch(threading.local):
    is_causal = False


_batch = _Batch()


def is_causal_batch() -> bool:
    return not torch.compiler.is_compiling() and _batch.is_causal


def needs_no_mask(batch: Any) -> bool:
    """Whether all padding is on the right and has no labels, so that no loss depends on it."""
    if not is_labelled_tokens(batch):
        return False
    if (mask := batch.get("attention_mask")) is None:
        return True
    labels = batch["labels"]
    if not all(torch.is_tensor(x) and x.ndim == 2 for x in (mask, labels)):
        return False
    if mask.shape != labels.shape:
        return False
    is_real, has_label = mask.cpu().bool(), labels.cpu() != PADDING["labels"]
    return not ((is_real[:, 1:] & ~is_real[:, :-1]).any() or (has_label & ~is_real).any())


@contextlib.contextmanager
def causal_batch(is_causal: bool) -> Iterator[None]:
    """Has the model take this batch for one with no padding, and one sequence in each row."""
    before, _batch.is_causal = _batch.is_causal, is_causal
    try:
        yield
    finally:
        _batch.is_causal = before


@contextlib.contextmanager
def losses_unread(trainer: Any) -> Iterator[None]:
    """Does the work of `logging_nan_inf_filter`, which is off only where the loop looks at it."""
    arguments, step, log = trainer.args, trainer.training_step, trainer._maybe_log_save_evaluate
    filters = arguments.logging_nan_inf_filter
    queued: collections.deque[sw.Tensor] = collections.deque()

    def training_step(*args: Any, **kwargs: Any) -> Any:
        if len(queued) == STEPS_QUEUED:
            sw.sync(queued.popleft())
        loss = step(*args, **kwargs)
        if not isinstance(loss, MeshTensor):
            return loss
        queued.append(unwrap(loss))
        if not filters:
            return loss
        arguments.logging_nan_inf_filter = False
        count = 1 + trainer.state.global_step - trainer._globalstep_last_logged
        return torch.where(loss.isfinite(), loss, trainer._tr_loss / count)

    def log_save_evaluate(*args: Any, **kwargs: Any) -> Any:
        arguments.logging_nan_inf_filter = filters
        return log(*args, **kwargs)

    try:
        with (
            overriding(trainer, "training_step", training_step),
            overriding(trainer, "_maybe_log_save_evaluate", log_save_evaluate),
        ):
            yield
    finally:
        arguments.logging_nan_inf_filter = filters
