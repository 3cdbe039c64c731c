"""Runs PyTorch models on a mesh. Importing this registers the "mesh" device.

Give a model to `shard_module`, or move it with `model.to("mesh")` and mark a few tensors.
"""

try:
    import torch as _torch  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "shardwise.torch needs PyTorch. Run `pip install 'shardwise[torch]'`.", name="torch"
    ) from error

from shardwise.torch._api import (
    clear_sharding,
    mark_sharding,
    placeholder,
    sharding,
    sync,
    unwrap,
    wrap,
)
from shardwise.torch._device import moving as _moving
from shardwise.torch._device import pickling as _pickling
from shardwise.torch._device import registration as _registration
from shardwise.torch._handlers import attention as _attention
from shardwise.torch._handlers import autocast as _autocast
from shardwise.torch._handlers import checks as _checks
from shardwise.torch._handlers import complex_numbers as _complex_numbers  # noqa: F401
from shardwise.torch._handlers import composites as _composites
from shardwise.torch._handlers import foreach as _foreach  # noqa: F401
from shardwise.torch._handlers import memory as _memory  # noqa: F401
from shardwise.torch._handlers import on_host as _on_host  # noqa: F401
from shardwise.torch._handlers import optimizers as _optimizers  # noqa: F401
from shardwise.torch._handlers import products as _products  # noqa: F401
from shardwise.torch._handlers import reading as _reading  # noqa: F401
from shardwise.torch._handlers import recurrent as _recurrent
from shardwise.torch._integrations import accelerate as _accelerate  # noqa: F401
from shardwise.torch._integrations import dynamo as _dynamo
from shardwise.torch._integrations import experts as _experts  # noqa: F401
from shardwise.torch._integrations import generation as _generation  # noqa: F401
from shardwise.torch._integrations import lightning as _lightning  # noqa: F401
from shardwise.torch._integrations import masks as _masks  # noqa: F401
from shardwise.torch._integrations import peft as _peft  # noqa: F401
from shardwise.torch._integrations import safetensors as _safetensors  # noqa: F401
from shardwise.torch._integrations import trainer as _trainer  # noqa: F401
from shardwise.torch._integrations import transformers as _transformers  # noqa: F401
from shardwise.torch._models.layouts import patterns, shard_module
from shardwise.torch._models.weights import load, save

__all__ = [
    "clear_sharding",
    "load",
    "mark_sharding",
    "patterns",
    "placeholder",
    "save",
    "shard_module",
    "sharding",
    "sync",
    "unwrap",
    "wrap",
]

_registration.register()
_checks.register()
_composites.register()
_attention.register()
_recurrent.register()
_autocast.register()
_dynamo.register()
_moving.register()
_pickling.register()
