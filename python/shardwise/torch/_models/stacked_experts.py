"""Finds the weights of a mixture that hold one expert in each entry of dimension 0."""

import torch

from shardwise import _core


def _own_stacks(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    """A router has `num_experts` too, but no stack of matrices."""
    weights = dict(module.named_parameters(recurse=False))
    counts = {len(weight) for weight in weights.values() if weight.ndim == 3}
    is_mixture = hasattr(module, "num_experts") or hasattr(module, "is_concatenated")
    if not is_mixture or len(counts) != 1:
        return {}
    return {name: w for name, w in weights.items() if w.ndim > 1 and len(w) in counts}


def _described(module: torch.nn.Module, name: str) -> _core.StackedExperts:
    """transformers stores (experts, outputs, inputs), unless the module `is_transposed`."""
    if not hasattr(module, "is_transposed"):
        return _core.StackedExperts(None, 1)
    outputs, inputs = (2, 1) if module.is_transposed else (1, 2)
    hidden = {"up_proj": outputs, "up_proj_bias": 1, "down_proj": inputs}
    entries = 2 if name.startswith("gate_up_") else 1
    return _core.StackedExperts(hidden.get(name.removeprefix("gate_")), entries)


def stacked_experts(model: torch.nn.Module) -> dict[torch.Tensor, _core.StackedExperts]:
    return {
        weight: _described(module, name)
        for module in model.modules()
        for name, weight in _own_stacks(module).items()
    }
