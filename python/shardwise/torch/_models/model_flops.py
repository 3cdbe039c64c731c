"""Counts the flops of a transformers model's step as MFU does, while the step is traced."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch

import shardwise as sw
from shardwise import _core
from shardwise.torch._api import unwrap


class FlopCounter:
    """Counts a forward pass and the gradient that it needs, with only the chosen experts.

    Experts that do not reach `sw.nn.experts` become products with more work than is routed to them.
    So what is recorded inside them is taken off again, and the routed work is added.
    """

    def __init__(self, model: torch.nn.Module) -> None:
        self._model = model
        self._correction = 0.0

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """To be held around the forward pass."""
        with contextlib.ExitStack() as hooks:
            for module in self._model.modules():
                if hasattr(module, "num_experts") and _stacked_matrices(module):
                    hooks.enter_context(module.register_forward_hook(self._correct))
            yield

    def flops_of(self, results: Iterable[torch.Tensor]) -> float:
        return _recorded_flops(results, self._model.parameters(), []) + self._correction

    def _correct(self, experts: torch.nn.Module, args: tuple[Any, ...], result: Any) -> None:
        """transformers calls experts with the rows, their chosen experts, and those's weights."""
        if len(args) != 3 or not all(isinstance(x, torch.Tensor) for x in (*args, result)):
            return
        rows, chosen, _ = args
        self._correction -= _recorded_flops([result], [*args, *experts.parameters()], args)
        for matrices in _stacked_matrices(experts):
            products = 1 + _has_gradient(rows) + _has_gradient(matrices)
            self._correction += 2 * products * chosen.numel() * matrices.shape[1:].numel()


def _stacked_matrices(module: torch.nn.Module) -> list[torch.Tensor]:
    return [weight for weight in module.parameters(recurse=False) if weight.ndim == 3]


def _has_gradient(tensor: torch.Tensor) -> bool:
    return torch.is_grad_enabled() and tensor.requires_grad


def _stored(tensor: Any) -> sw.Tensor:
    """The value that every read of the tensor starts from. `unwrap` would record a view anew."""
    value: sw.Tensor = tensor._mesh_storage.root.value
    return value


def _recorded_flops(
    results: Iterable[torch.Tensor], leaves: Iterable[torch.Tensor], start: Iterable[torch.Tensor]
) -> float:
    trained = [_stored(leaf) for leaf in leaves if _has_gradient(leaf)]
    return _core.model_flops([unwrap(x) for x in results], trained, [_stored(x) for x in start])
