"""Neural network layers, as functions."""

from shardwise._core import (
    attention,
    conv2d,
    cross_entropy,
    dropout,
    gelu,
    layer_norm,
    log_softmax,
    max_pool2d,
    relu,
    rms_norm,
    sigmoid,
    silu,
    softmax,
)
from shardwise._experts import experts

__all__ = [
    "attention",
    "conv2d",
    "cross_entropy",
    "dropout",
    "experts",
    "gelu",
    "layer_norm",
    "log_softmax",
    "max_pool2d",
    "relu",
    "rms_norm",
    "sigmoid",
    "silu",
    "softmax",
]
