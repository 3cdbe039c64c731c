"""Changes another library once it is imported, whether that is before or after this package."""

import contextlib
import functools
import importlib.metadata
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import wrapt

from shardwise.torch._device.tensor import MeshTensor

Hook = Callable[[Any], None]

# The releases that the tests run with, by the name that pip knows.
TESTED = {
    "accelerate": "1.16",
    "lightning": "2.6",
    "peft": "0.22",
    "pytorch_lightning": "2.6",
    "transformers": "5.27",
    "trl": "1.21",
}


def when_imported(*modules: str) -> Callable[[Hook], Hook]:
    """Has the function called with each of these modules, once it has been imported."""

    def register(hook: Hook) -> Hook:
        for module in modules:
            wrapt.register_post_import_hook(hook, module)
        return hook

    return register


def around(owner: Any, name: str) -> Callable[[Callable[..., Any]], None]:
    """Replaces a function or a method by the decorated one, whose first argument is the original.

    A name that the library lacks is passed over, so that an untested release can still be imported.
    """

    def replace(wrapper: Callable[..., Any]) -> None:
        original = getattr(owner, name, None)
        if original is None:
            return

        @functools.wraps(original)
        def replacement(*args: Any, **kwargs: Any) -> Any:
            return wrapper(original, *args, **kwargs)

        setattr(owner, name, replacement)

    return replace


@contextlib.contextmanager
def overriding(instance: Any, name: str, function: Callable[..., Any]) -> Iterator[None]:
    """Has one object call `function` in place of its method."""
    own = vars(instance).get(name)
    setattr(instance, name, function)
    try:
        yield
    finally:
        if own is None:
            delattr(instance, name)
        else:
            setattr(instance, name, own)


def check_version(library: str) -> None:
    version, tested = importlib.metadata.version(library), TESTED[library]
    if version.split(".")[:2] != tested.split("."):
        warnings.warn(
            f"shardwise.torch is tested with {library} {tested}, and this is {version}. If a model "
            f"on the mesh fails or leaves it, run `pip install '{library}=={tested}.*'`.",
            stacklevel=1,
        )


def has_foreign_hooks(modules: Iterable[torch.nn.Module]) -> bool:
    """Whether the user's code expects to run at each forward pass of one of these."""
    shared: Any = torch.nn.modules.module
    tables = [shared._global_forward_hooks, shared._global_forward_pre_hooks]
    tables += [t for m in modules for t in (m._forward_hooks, m._forward_pre_hooks)]
    owners = (getattr(hook, "__module__", None) or "" for t in tables for hook in t.values())
    return any(owner.partition(".")[0] not in ("shardwise", "transformers") for owner in owners)


def has_mesh_parameters(model: Any) -> bool:
    return isinstance(model, torch.nn.Module) and any(
        isinstance(parameter, MeshTensor) for parameter in model.parameters()
    )
