"""Runs around each backward pass, so that gradients follow their parameters.

The ops of a gradient get the line of their forward op, which is what a plan should name.
"""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

import shardwise as sw
from shardwise import _core
from shardwise.torch import _internals
from shardwise.torch._device import steps
from shardwise.torch._device.storage import Storage
from shardwise.torch._device.tensor import MeshTensor, become, lay_out, read, tensor_of


def note_line() -> None:
    """Notes the user's line for the op being recorded, whose autograd node already exists."""
    _core.note_line(_internals.next_node_number())


def _key_of_line(node: Any) -> int:
    """The number under which `note_line` noted the op of this node, or else 0."""
    # Nodes of no op, such as those that accumulate, have the largest number.
    return 0 if node is None else (_internals.number_of(node) + 1) % 2**64


def _leaves(outputs: Sequence[Any]) -> list[tuple[MeshTensor, Any]]:
    """The mesh tensors into which backward from `outputs` accumulates, each with a user node."""
    leaves = [(o, None) for o in outputs if isinstance(o, torch.Tensor) and o.grad_fn is None]
    work: list[tuple[Any, Any]] = [
        (out.grad_fn if isinstance(out, torch.Tensor) else out.node, None) for out in outputs
    ]
    seen: set[Any] = {None}
    while work:
        node, user = work.pop()
        if node in seen:
            continue
        seen.add(node)
        if hasattr(node, "variable"):
            leaves.append((node.variable, user))
        work.extend((following, node) for following, _ in node.next_functions)
    return [(leaf, user) for leaf, user in leaves if isinstance(leaf, MeshTensor)]


def _laid_out_like(parameter: MeshTensor, grad: sw.Tensor) -> sw.Tensor:
    model = read(parameter)
    if model.annotation is None:
        return sw.shard_like(grad, model)
    own, state = parameter._update_layouts or (None, None)
    return sw.shard(
        grad, state if state is not None and own == model.annotation else model.annotation
    )


def _apart(value: sw.Tensor, grad: MeshTensor) -> MeshTensor:
    return tensor_of(value, grad._geometry if grad._geometry.is_dense else None)


def _follows_already(parameter: MeshTensor) -> bool:
    """A quick check that serves most gradients of a compiled graph, and may miss others."""
    grad = parameter.grad
    if type(grad) is not MeshTensor or parameter._update_layouts is not None:
        return False
    own, model = grad._mesh_storage, parameter._mesh_storage
    return (
        type(own) is Storage
        and type(model) is Storage
        and own.geometry == grad._geometry == model.geometry == parameter._geometry
        and _core.have_one_annotation(own.value, model.value)
    )


def _follow(parameter: MeshTensor) -> Callable[[], None] | None:
    """Gives the gradient its parameter's layout.

    Autograd may keep a view of a temporary as the gradient, and that temporary is better freed. So
    a view gets a storage of its own. The returned function undoes that if the old one is in use.
    """
    grad = parameter.grad
    if not isinstance(grad, MeshTensor) or grad.shape != parameter.shape:
        return None
    place = functools.partial(_laid_out_like, parameter)
    old, geometry = weakref.ref(grad._mesh_storage.root), grad._geometry
    if grad._mesh_storage.root.geometry == geometry or grad.is_neg():
        lay_out(grad, place)
        return None
    own = _apart(place(read(grad)), grad)
    become(grad, own._mesh_storage, own._geometry)

    def keep_aliases() -> None:
        if (root := old()) is not None:
            become(grad, root, geometry)
            lay_out(grad, place)

    return keep_aliases


def _on_other_device(engine: Callable[[], Any]) -> Any:
    try:
        return engine()
    except RuntimeError as error:
        if "opt_ready_stream" not in str(error):
            raise
        raise sw.StateError(
            "backward: PyTorch gives streams only to one accelerator, and importing "
            'shardwise.torch has made that "mesh", so no backward pass can run on "cuda". Put the '
            "model on a mesh of GPUs, or train it in a process without the import."
        ) from error


def run_backward(
    engine: Callable[[], Any], outputs: Sequence[Any], inputs: Sequence[Any], accumulates: bool
) -> Any:
    leaves = _leaves(outputs)
    if not leaves and not any(isinstance(output, MeshTensor) for output in outputs):
        return _on_other_device(engine)
    # Recording gains nothing from a thread of its own, and `sw.jit` traces the thread that calls.
    with torch.autograd.set_multithreading_enabled(False):
        grads: Any = _core.call_at_noted_lines(
            engine, lambda: _key_of_line(_internals.running_node())
        )
    if accumulates or not any(grad is not None and grad.requires_grad for grad in grads):
        steps.note_backward((leaf for leaf, _ in leaves), accumulates)
    if accumulates:
        checks: list[Any] = [
            _core.call_at_noted_lines(
                functools.partial(_follow, leaf), functools.partial(_key_of_line, user)
            )
            for leaf, user in leaves
            if not _follows_already(leaf)
        ]
        for keep_aliases in filter(None, checks):
            keep_aliases()
        return grads
    return tuple(
        _apart(_laid_out_like(given, read(grad)), grad)
        if isinstance(grad, MeshTensor) and isinstance(given, MeshTensor) and not grad.requires_grad
        else grad
        for grad, given in zip(grads, inputs, strict=True)
    )
