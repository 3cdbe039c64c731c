"""The tensors of the "mesh" device."""

import copy
import functools
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
import torch

import shardwise as sw
from shardwise.torch import _internals
from shardwise.torch._geometry import DTYPES, TORCH_DTYPES, Geometry, Shape
from shardwise.torch._storage import MarkedView, Storage

DEVICE_TYPE = "mesh"


class MeshTensor(torch.Tensor):
    """A view of a Storage. It reports the strides that it would have on the CPU."""

    _mesh_storage: Storage | MarkedView
    _geometry: Geometry

    # Set once the device is registered.
    DEVICE: ClassVar[torch.device]
    DISPATCH: ClassVar[Callable[..., Any]]

    __torch_function__ = _internals.no_torch_function

    @classmethod
    @_internals.untraced
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return cls.DISPATCH(op, args, kwargs or {})

    # With these two, `Module.to` keeps each Parameter's identity, and Dynamo traces the tensor.
    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return ["_token"], self.dtype

    @functools.cached_property
    def _token(self) -> torch.Tensor:
        """The value is no PyTorch tensor. Dynamo makes a fake of this instead."""
        with torch.inference_mode(False):
            return torch.empty((), device="meta")

    @staticmethod
    def __tensor_unflatten__(inner: Any, dtype: Any, shape: Any, strides: Any) -> torch.Tensor:
        """Gives Dynamo a plain fake tensor on this device to trace with."""
        with _internals.mode_of_fake(inner["_token"]):
            fake = torch.empty_strided(shape, strides, dtype=dtype, device=MeshTensor.DEVICE)
        fake.__dict__["__tensor_flatten__"] = lambda: ([], dtype)  # asked of a view's fake
        return fake

    # Assigning to `data` does not reach dispatch.
    @property
    def data(self) -> torch.Tensor:
        return _internals.get_data(self)  # type: ignore[no-any-return]

    @data.setter
    def data(self, other: torch.Tensor) -> None:
        if not isinstance(other, MeshTensor):
            _leave_device(self, other)
            return
        annotation = read(self).annotation if other.shape == self.shape else None
        if annotation is not None and read(other).annotation is None:
            marked = sw.shard(read(other), annotation)
            if other._mesh_storage.root.geometry == other._geometry:
                other._mesh_storage.root.replace(marked, other._geometry)
        become(self, other._mesh_storage, other._geometry)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        value = read(self)
        notes = [f"device='{self.device}'"]
        if value.annotation is not None:
            notes.append(f"spec={value.annotation.spec}")
        if self.grad_fn is not None:
            notes.append(f"grad_fn=<{type(self.grad_fn).__name__}>")
        elif self.requires_grad:
            notes.append("requires_grad=True")
        try:
            start = repr(download(self))[:-1]
        except sw.StateError:  # a placeholder, or traced
            start = f"tensor(..., size={tuple(self.shape)}, dtype={self.dtype}"
        return ", ".join([start, *notes]) + ")"

    def __format__(self, format_spec: str) -> str:
        if self.ndim == 0:
            return format(read(self).item(), format_spec)
        return object.__format__(self, format_spec)

    # Libraries find tied tensors by their addresses, as transformers' save_pretrained does.
    def data_ptr(self) -> int:
        return _address_of(self) + self._geometry.offset * self.element_size()

    def untyped_storage(self) -> torch.UntypedStorage:
        storage, address = super().untyped_storage(), _address_of(self)
        storage.__dict__["data_ptr"] = lambda: address
        return storage

    def tolist(self) -> Any:
        return read(self).tolist()

    def numpy(self, *, force: bool = False) -> np.ndarray[Any, Any]:
        if not force:
            raise TypeError("can't convert a mesh tensor to numpy. Call .cpu() first.")
        return download(self).numpy()

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        if not self.is_leaf:
            raise RuntimeError("deepcopy: the tensor is not a leaf of the graph. Detach it first.")
        result = memo[id(self)] = self.detach().clone().requires_grad_(self.requires_grad)
        if self.grad is not None and not isinstance(self, torch.nn.Parameter):
            result.grad = copy.deepcopy(self.grad, memo)
        for name in self.__dict__.keys() - result.__dict__.keys():
            result.__dict__[name] = copy.deepcopy(self.__dict__[name], memo)
        return result

    def __copy__(self) -> torch.Tensor:
        result = self.detach().requires_grad_(self.requires_grad)
        result.__dict__.update(self.__dict__)
        return result

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Is pickled as a CPU tensor, so that the file opens without Shardwise."""
        host = download(self)
        if isinstance(self, torch.nn.Parameter):
            return torch.nn.Parameter(host, self.requires_grad).__reduce_ex__(protocol)
        return host.requires_grad_(self.requires_grad).__reduce_ex__(protocol)


def _address_of(tensor: MeshTensor) -> int:
    """Tells storages apart. Like a GPU's, it points at no memory of the process."""
    return (1 << 62) + (id(tensor._mesh_storage.root) << 12)


def _leave_device(tensor: torch.Tensor, other: torch.Tensor) -> None:
    """Turns `tensor` into `other` under its own identity, as `Module.cpu` needs for tied ones."""
    grad, tensor.grad = tensor.grad, None
    moved = other.detach().requires_grad_(tensor.requires_grad)
    if isinstance(tensor, torch.nn.Parameter):
        moved = torch.nn.Parameter(moved, tensor.requires_grad)
    torch.utils.swap_tensors(tensor, moved)
    if grad is not None:
        _leave_device(grad, grad.to(other))
        tensor.grad = grad


def view_of(storage: Storage | MarkedView, geometry: Geometry) -> MeshTensor:
    shape, strides, offset, dtype = geometry
    tensor: MeshTensor = _internals.make_wrapper(
        MeshTensor, shape, strides, offset, dtype=dtype, device=MeshTensor.DEVICE
    )
    tensor._mesh_storage = storage
    tensor._geometry = geometry
    return tensor


def tensor_of(value: sw.Tensor, geometry: Geometry | None = None) -> MeshTensor:
    """A tensor with a storage of its own, which `geometry` fills; by default row by row.

    If that is contiguous, `value` may have any shape of its size.
    """
    own = geometry
    if own is None or own.shape != value.shape:
        own = Geometry.contiguous(value.shape, TORCH_DTYPES[value.dtype])
    return view_of(Storage(value, own, _internals.recomputation()), geometry or own)


def become(tensor: MeshTensor, storage: Storage | MarkedView, geometry: Geometry) -> None:
    """Points `tensor` at other elements, in place."""
    if geometry != tensor._geometry:
        with torch.inference_mode(tensor.is_inference()):
            _internals.set_data(tensor, view_of(storage, geometry))
    tensor._mesh_storage, tensor._geometry = storage, geometry


def read(tensor: torch.Tensor, shape: Shape | None = None) -> sw.Tensor:
    """The value of `tensor`, reshaped if asked. The handle must not be changed."""
    if not isinstance(tensor, MeshTensor):
        return upload(tensor)
    view = tensor._geometry
    return tensor._mesh_storage.read(
        view, view.shape if shape is None else shape, _internals.recomputation()
    )


def splits_of(tensor: MeshTensor) -> tuple[Shape, ...]:
    """For each dimension, the lengths of those that a view has merged into it."""
    return tensor._mesh_storage.splits(tensor._geometry)


def write(tensor: MeshTensor, value: sw.Tensor) -> None:
    """Gives `tensor`, and so its views, this value of its shape."""
    view = tensor._geometry
    if value.dtype != DTYPES[view.dtype]:
        value = sw.astype(value, DTYPES[view.dtype])
    tensor._mesh_storage.root.write(view, value)


def upload(tensor: torch.Tensor) -> sw.Tensor:
    """A snapshot of a tensor on another device."""
    if tensor.is_meta:
        raise sw.StateError(
            f"a meta tensor of shape {tuple(tensor.shape)} has no value to copy to the mesh. Fill "
            "the model with shardwise.torch.load, or use to_empty."
        )
    return sw.asarray(tensor.detach().resolve_neg().cpu())


def download(tensor: MeshTensor) -> torch.Tensor:
    value = read(tensor)
    array = value.numpy()
    if value.dtype == sw.bfloat16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)
