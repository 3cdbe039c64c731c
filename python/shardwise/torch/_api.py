"""Layouts of PyTorch tensors, and the way to and from Shardwise's own."""

import copy
import functools
from collections.abc import Sequence
from typing import Any

import torch

import shardwise as sw
from shardwise import _core
from shardwise.torch._device import steps
from shardwise.torch._device.geometry import numpy_dtype
from shardwise.torch._device.masks import structure_of
from shardwise.torch._device.storage import Fitting, MarkedView
from shardwise.torch._device.tensor import DEVICE_TYPE, MeshTensor, lay_out, read, tensor_of
from shardwise.torch._internals import constant_in_graphs, outside_graphs, untraced, whole_in_graphs


def _on_device(name: str, tensor: object) -> MeshTensor:
    if isinstance(tensor, MeshTensor):
        return tensor
    if isinstance(tensor, torch.Tensor):
        raise sw.ShardingError(
            f"{name}: the tensor of shape {tuple(tensor.shape)} is on {tensor.device}. Move it "
            'with .to("mesh") first.'
        )
    raise sw.DTypeError(f"{name}: got a {type(tensor).__name__}. Give a torch.Tensor.")


@outside_graphs
def wrap(tensor: sw.Tensor) -> torch.Tensor:
    """A PyTorch tensor with this value and annotation. Nothing is computed, copied or moved."""
    if not isinstance(tensor, sw.Tensor):
        raise sw.DTypeError(f"wrap: got a {type(tensor).__name__}. Give a shardwise.Tensor.")
    if _core.gradient_order([tensor]) > 0:
        reason = (
            "wrap: sw.grad cannot follow PyTorch's code, since it would not see detach, no_grad or "
            "an autograd.Function. Call backward() in PyTorch, or wrap sw.stop_gradient(x)."
        )
        (tensor,) = _core.without_gradient([tensor], [tensor], reason)
    return tensor_of(copy.copy(tensor))


@outside_graphs
def unwrap(tensor: torch.Tensor) -> sw.Tensor:
    """The value and annotation that `tensor` has now. A write to one does not change the other."""
    return copy.copy(read(_on_device("unwrap", tensor)))


@outside_graphs
def placeholder(
    shape: Sequence[int],
    dtype: torch.dtype,
    mesh: sw.Mesh | sw.Sharding | None = None,
    spec: Any = None,
) -> torch.Tensor:
    """A tensor with no memory, to compile with. What is computed from one is a placeholder too."""
    return tensor_of(sw.placeholder(shape, numpy_dtype(dtype), mesh, spec))


@outside_graphs
def sharding(tensor: torch.Tensor) -> sw.Sharding | None:
    """The layout once it is known, else the annotation, else None."""
    return read(_on_device("sharding", tensor)).sharding


def mark_sharding(
    tensor: torch.Tensor, mesh: sw.Mesh | sw.Sharding, spec: Any = None
) -> torch.Tensor:
    """Annotates `tensor` in place, and returns it. Its gradient gets the same layout.

    Marking it again with an equal sharding does nothing, and with another raises ShardingError.
    """
    if torch.compiler.is_dynamo_compiling():
        # Asking for the identities makes Dynamo trace again for other objects.
        entries = [entry for entry in spec or () if not isinstance(entry, (str, tuple))]
        identities = [id(each) for each in (mesh, *entries) if each is not None]
        _mark_in_graph(tensor, _captured_layout(mesh, spec, identities))
    else:
        _mark(tensor, mesh, spec)
    return tensor


# The meshes and specs that compiled graphs mark with. A graph can hold only their positions.
_captured: list[tuple[Any, Any]] = []


@constant_in_graphs
def _captured_layout(mesh: Any, spec: Any, identities: list[int]) -> int:
    _captured.append((mesh, spec))
    return len(_captured) - 1


@whole_in_graphs
@torch.fx.node.has_side_effect
def _mark_in_graph(tensor: torch.Tensor, layout: int) -> None:
    if isinstance(tensor, MeshTensor) or tensor.device.type != DEVICE_TYPE:  # not a fake
        _mark(tensor, *_captured[layout])


def _is_marked_on(tensor: torch.Tensor, mesh: sw.Mesh) -> bool:
    """Whether it is marked on the devices of `mesh`. A stage counts as its whole pipeline."""
    mark = read(tensor).annotation if isinstance(tensor, MeshTensor) else None
    if mark is None:
        return False
    own, other = mark.mesh.all_stages, mesh.all_stages
    return (own.devices, own.backend) == (other.devices, other.backend)


def with_default_layout(
    tensor: torch.Tensor, mesh: sw.Mesh, spec: Any, weight: torch.Tensor | None = None
) -> torch.Tensor:
    """A marked view of a mesh tensor with no annotation. Other tensors are returned unchanged.

    So is any tensor, if a `weight` is given and has left the devices of `mesh`.
    """
    if torch.compiler.is_dynamo_compiling():
        layout = _captured_layout(mesh, spec, [id(mesh)])
        result: torch.Tensor = _default_in_graph(tensor, layout, weight)
        return result
    if weight is not None and not _is_marked_on(weight, mesh):
        return tensor
    if not isinstance(tensor, MeshTensor) or tensor.is_complex():
        return tensor
    if structure_of(tensor) is not None or read(tensor).annotation is not None:
        return tensor
    view: Any = torch.ops.aten.alias.default(tensor)
    annotation = sw.Sharding(mesh, spec, tensor.shape)
    view._mesh_storage = MarkedView(tensor._mesh_storage.root, tensor._geometry, annotation)
    if view.grad_fn is not None:
        view.register_hook(functools.partial(_marked_gradient, annotation))
    return view  # type: ignore[no-any-return]


@whole_in_graphs
def _default_in_graph(tensor: torch.Tensor, layout: int, weight: Any) -> torch.Tensor:
    if isinstance(tensor, MeshTensor):
        return with_default_layout(tensor, *_captured[layout], weight)
    return tensor.view_as(tensor)  # a fake


@whole_in_graphs
def as_batch(
    tensor: torch.Tensor, memory_limit: int | None, microbatches: int | None, schedule: str | None
) -> torch.Tensor:
    """A view of `tensor` that gives launches which read it that limit, count and schedule."""
    if not isinstance(tensor, MeshTensor):
        return tensor.view_as(tensor) if tensor.device.type == DEVICE_TYPE else tensor  # a fake
    storage, fitting = tensor._mesh_storage, Fitting(memory_limit, microbatches, schedule)
    is_marked = isinstance(storage, MarkedView) and storage.fitting == fitting
    if is_marked or tensor.is_complex() or structure_of(tensor) is not None:
        return tensor
    view: Any = torch.ops.aten.alias.default(tensor)
    annotation = read(tensor).annotation
    view._mesh_storage = MarkedView(storage.root, tensor._geometry, annotation, fitting)
    return view  # type: ignore[no-any-return]


@untraced
def _mark(tensor: torch.Tensor, mesh: Any, spec: Any) -> None:
    target = _on_device("mark_sharding", tensor)
    drop_old_mark(target)
    value = copy.copy(read(target))
    if value.annotation is not None:
        sw.mark_sharding(value, mesh, spec)
        return
    annotation = sw.mark_sharding(value, mesh, spec).annotation
    assert annotation is not None
    lay_out(target, lambda stored: sw.mark_sharding(copy.copy(stored), annotation))
    if tensor.grad_fn is not None:
        tensor.register_hook(functools.partial(_marked_gradient, annotation))


def drop_old_mark(tensor: torch.Tensor) -> None:
    """Removes an annotation that the tensor has brought back from another device."""
    if vars(tensor).pop("_has_old_mark", False):
        clear_sharding(tensor)


def _marked_gradient(annotation: sw.Sharding, grad: torch.Tensor | None) -> torch.Tensor | None:
    # A batch of gradients has another shape, and a new tensor would cut a second backward's graph.
    if not isinstance(grad, MeshTensor) or grad.requires_grad:
        return None
    return tensor_of(sw.shard(read(grad), annotation))


@outside_graphs
def clear_sharding(tensor: torch.Tensor) -> torch.Tensor:
    """Removes the annotation of `tensor` in place, and returns it."""
    target = _on_device("clear_sharding", tensor)
    root = target._mesh_storage.root
    if read(target).annotation is None:
        return tensor
    if target._mesh_storage is root:
        root.replace(sw.clear_sharding(copy.copy(root.value)), root.geometry)
    target._mesh_storage = root
    return tensor


@outside_graphs
def sync(wait: bool = False) -> None:
    """Ends a step: launches all that has been recorded, as one program, and waits if asked."""
    steps.end(wait)
