"""Tensors from files."""

import os
from collections.abc import Mapping

from shardwise import _core
from shardwise._core import Tensor


def load(
    path: str | os.PathLike[str], like: Mapping[str, Tensor] | None = None
) -> dict[str, Tensor]:
    """Opens a `.safetensors` file, or a Hugging Face model folder, as a flat dict by name.

    Only headers are read now. When a tensor is used, each device reads its own box of it.
    With `like`, the result has the names, dtypes and layouts of `like`.

    Raises `FormatError` for a damaged or unsupported file, or one that lacks what `like` asks for.
    """
    if like is None:
        return _core.load(os.fsencode(path), None)
    if not isinstance(like, Mapping):
        raise TypeError(f"load: `like` is a {type(like).__name__}. Give a dict of tensors by name.")
    for name, model in like.items():
        if not (isinstance(name, str) and isinstance(model, Tensor)):
            raise TypeError(
                f"load: like[{name!r}] is a {type(model).__name__}. "
                "Give a flat dict from names to tensors."
            )
    loaded = _core.load(os.fsencode(path), dict(like))
    return {name: loaded[name] for name in like}
