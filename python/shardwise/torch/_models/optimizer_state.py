"""Splits the optimizer's state over the replicas of a weight (ZeRO 1), for any optimizer.

While an optimizer steps, each such weight is only the part that its device updates. State that is
made like it is then split too, and the weight is gathered again afterwards. The gradient is summed
straight into that part and stays there, so this moves no more than the all-reduce of plain data
parallelism.
"""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

import shardwise as sw
from shardwise.torch._device.tensor import MeshTensor, lay_out, read
from shardwise.torch._internals import untraced


def split(weight: torch.Tensor, own: sw.Sharding, state: sw.Sharding) -> None:
    assert isinstance(weight, MeshTensor)
    weight._update_layouts = None if own == state else (own, state)
    _register_hooks()


def _split_weights(optimizer: torch.optim.Optimizer) -> Iterator[tuple[MeshTensor, Any, Any]]:
    for group in optimizer.param_groups:
        for weight in group["params"]:
            if isinstance(weight, MeshTensor) and weight._update_layouts is not None:
                yield weight, *weight._update_layouts


def _move(weight: MeshTensor, old: sw.Sharding, new: sw.Sharding) -> None:
    if read(weight).annotation == old:  # and not another that the user has given it since
        lay_out(weight, lambda value: sw.shard(value, new))


def _before_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    for weight, own, state in _split_weights(optimizer):
        if weight.grad is not None:
            _move(weight, own, state)
            if isinstance(weight.grad, MeshTensor):
                _move(weight.grad, own, state)


def _after_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    for weight, own, state in _split_weights(optimizer):
        _move(weight, state, own)


@functools.cache
def _register_hooks() -> None:
    register_optimizer_step_pre_hook(untraced(_before_step))
    register_optimizer_step_post_hook(untraced(_after_step))
