"""transformers' mixtures of experts, which reach `sw.nn.experts` through its ExpertsInterface."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch

from shardwise.torch._device.tensor import DEVICE_TYPE
from shardwise.torch._handlers.experts import Experts, mix
from shardwise.torch._integrations.patching import around, has_foreign_hooks, when_imported
from shardwise.torch._internals import constant_in_graphs, is_in_torch_func, whole_in_graphs

# These all compute the same. A name that the user has registered may stand for anything.
_STANDARD = (None, "eager", "auto", "batched_mm", "grouped_mm", "deepgemm", "sonicmoe")

# By identity, which is all of a module that a compiled graph can hold.
_modules: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def _is_plain(function: Any) -> bool:
    """Whether it is a library's own formula, with no weights, hooks or gradient rule of its own."""
    if isinstance(function, torch.nn.Module) and (
        next(function.parameters(), None) is not None
        or has_foreign_hooks([function])
        or not all(map(_is_plain, function.children()))
    ):
        return False
    return str(getattr(function, "__module__", "")).startswith(("transformers.", "torch."))


@constant_in_graphs
def _is_standard(module: Any, identity: int) -> bool:
    _modules[identity] = module
    functions = [module._apply_gate, *([module.act_fn] if hasattr(module, "act_fn") else [])]
    return (
        all(map(_is_plain, functions))
        and not module.has_post_expert_norm
        and not module._is_expert_parallel
    )


@whole_in_graphs
def _mixed(identity: int, x: torch.Tensor, chosen: Any, weights: Any, *params: Any) -> torch.Tensor:
    module = _modules[identity]
    activation = module._apply_gate if module.has_gate else module.act_fn
    return mix(Experts(activation, module.is_transposed), x, chosen, weights, list(params))


def _forward(own: Callable[..., Any], module: Any, *args: Any, **kwargs: Any) -> Any:
    """transformers calls experts with the rows, their chosen experts, and the weights of those."""
    given = (*args, *kwargs.values())
    is_here = len(given) == 3 and all(
        isinstance(t, torch.Tensor) and t.device.type == DEVICE_TYPE for t in given
    )
    if not is_here or is_in_torch_func() or not _is_standard(module, id(module)):
        return own(module, *args, **kwargs)
    x, chosen, weights = given
    is_in_order = x.ndim == 2 and not chosen.is_floating_point() and len(args) > 0
    params = [
        getattr(module, name + suffix) if module.has_bias or not suffix else None
        for name in ("gate_up_proj" if module.has_gate else "up_proj", "down_proj")
        for suffix in ("", "_bias")
    ]
    if not is_in_order or not all(p is None or p.is_floating_point() for p in params):
        return own(module, *args, **kwargs)
    return _mixed(id(module), x, chosen, weights, *params)


@when_imported("transformers.integrations.moe")
def _patch_experts(moe: Any) -> None:
    @around(moe.ExpertsInterface, "get_interface")
    def get_interface(original: Any, interface: Any, name: str | None, default: Any) -> Any:
        """Quantized experts have an interface of their own."""
        own = original(interface, name, default)
        is_standard = interface is moe.ALL_EXPERTS_FUNCTIONS and name in _STANDARD
        return functools.partial(_forward, own) if is_standard else own
