"""Runs around each backward pass, so that gradients follow their parameters."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

import shardwise as sw
from shardwise.torch._storage import Storage
from shardwise.torch._tensor import MeshTensor, become, read, tensor_of


def _leaves(outputs: Sequence[Any]) -> list[MeshTensor]:
    """The tensors on the device into which a backward pass from `outputs` accumulates."""
    leaves = [out for out in outputs if isinstance(out, torch.Tensor) and out.grad_fn is None]
    work: list[Any] = [
        out.grad_fn if isinstance(out, torch.Tensor) else out.node for out in outputs
    ]
    seen: set[Any] = {None}
    while work:
        node = work.pop()
        if node in seen:
            continue
        seen.add(node)
        if hasattr(node, "variable"):
            leaves.append(node.variable)
        work.extend(following for following, _ in node.next_functions)
    return [leaf for leaf in leaves if isinstance(leaf, MeshTensor)]


def _laid_out_like(grad: MeshTensor, parameter: MeshTensor) -> sw.Tensor:
    model = read(parameter)
    if model.annotation is None:
        return sw.shard_like(read(grad), model)
    return sw.shard(read(grad), model.annotation)


def _follow(parameter: MeshTensor) -> None:
    grad = parameter.grad
    if not isinstance(grad, MeshTensor):
        return
    value, storage = _laid_out_like(grad, parameter), grad._mesh_storage
    if isinstance(storage, Storage) and storage.geometry == grad._geometry:
        storage.replace(value, grad._geometry)
    elif grad._geometry.is_dense:
        become(grad, Storage(value, grad._geometry), grad._geometry)
    else:
        own = tensor_of(value)
        become(grad, own._mesh_storage, own._geometry)


def run_backward(
    engine: Callable[[], Any], outputs: Sequence[Any], inputs: Sequence[Any], accumulates: bool
) -> Any:
    leaves = _leaves(outputs)
    if not leaves and not any(isinstance(output, MeshTensor) for output in outputs):
        return engine()
    # Recording gains nothing from a thread of its own, and `sw.jit` traces the thread that calls.
    with torch.autograd.set_multithreading_enabled(False):
        grads = engine()
    if accumulates:
        for leaf in leaves:
            _follow(leaf)
        return grads
    return tuple(
        tensor_of(_laid_out_like(grad, given))
        if isinstance(grad, MeshTensor) and isinstance(given, MeshTensor) and not grad.requires_grad
        else grad
        for grad, given in zip(grads, inputs, strict=True)
    )
