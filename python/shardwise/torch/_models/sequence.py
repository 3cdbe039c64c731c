"""Sequence parallelism: between a model's layers, each device holds only a part of the sequence."""

from collections.abc import Iterator
from typing import Any

import torch

import shardwise as sw
from shardwise.torch._api import with_default_layout


def _layers_of(module: torch.nn.Module) -> Iterator[torch.nn.Module]:
    """The members of the outermost lists of like modules."""
    children = list(module.children())
    is_list = isinstance(module, (torch.nn.ModuleList, torch.nn.Sequential))
    if is_list and len({type(child) for child in children}) == 1:
        yield from children
        return
    for child in children:
        yield from _layers_of(child)


class _Splitter:
    """Marks a layer's hidden states, of shape (batch, sequence, width), as they come and go."""

    def __init__(self, mesh: sw.Mesh, spec: tuple[Any, ...]) -> None:
        self.mesh, self.spec = mesh, spec

    def before(self, layer: torch.nn.Module, args: tuple[Any, ...]) -> Any:
        return self._split(layer, args)

    def after(self, layer: torch.nn.Module, args: Any, output: Any) -> Any:
        return self._split(layer, output)

    def _split(self, layer: torch.nn.Module, states: Any) -> Any:
        if type(states) is tuple and states:
            return self._split(layer, states[0]), *states[1:]
        # One token, as in `generate`, is better kept on every device.
        if not isinstance(states, torch.Tensor) or states.ndim != 3 or states.shape[1] == 1:
            return states
        return with_default_layout(states, self.mesh, self.spec, next(layer.parameters(), None))


def split_between_layers(
    model: torch.nn.Module, mesh: sw.Mesh, rows: Any, axes: tuple[str, ...]
) -> None:
    for layer in _layers_of(model):
        owners = (getattr(hook, "__self__", None) for hook in layer._forward_hooks.values())
        splitter = next((owner for owner in owners if isinstance(owner, _Splitter)), None)
        if splitter is None:
            splitter = _Splitter(mesh, ())
            layer.register_forward_pre_hook(splitter.before)
            layer.register_forward_hook(splitter.after)
        splitter.mesh, splitter.spec = mesh, (rows, axes, None)
