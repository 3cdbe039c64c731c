"""The tensors of the "mesh" device."""

import copy
import functools
import weakref
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
import torch
from torch.utils import _pytree

import shardwise as sw
from shardwise import _core
from shardwise.torch import _internals
from shardwise.torch._device import steps
from shardwise.torch._device.geometry import (
    TORCH_DTYPES,
    ComplexValueError,
    Geometry,
    Shape,
    numpy_dtype,
)
from shardwise.torch._device.storage import MarkedView, Storage

DEVICE_TYPE = "mesh"

# The attributes that a tensor has only while it is on the device. Its others are the user's.
OWN_ATTRIBUTES = frozenset(
    ("_mesh_storage", "_geometry", "_token", "_is_param", "_has_old_mark", "_update_layouts")
)


class MeshTensor(torch.Tensor):
    """A view of a Storage. It reports the strides that it would have on the CPU."""

    _mesh_storage: Storage | MarkedView
    _geometry: Geometry
    _has_old_mark = False  # its annotation predates a move off the device, so may be replaced
    # For a weight whose optimizer state is split further: its own layout, and that of the state.
    _update_layouts: tuple[sw.Sharding, sw.Sharding] | None = None

    HOST_CLASS: ClassVar[type[torch.Tensor]] = torch.Tensor

    # Set once the device is registered.
    DEVICE: ClassVar[torch.device]

    __torch_function__ = _internals.no_torch_function
    __torch_dispatch__: Any = classmethod(_core.torch_dispatch)

    # Dynamo traces a subclass through __tensor_flatten__ and __tensor_unflatten__.
    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return ["_token"], self.dtype

    @functools.cached_property
    def _token(self) -> torch.Tensor:
        """An inner tensor for Dynamo to make a fake of, as the value is no PyTorch tensor."""
        with torch.inference_mode(False):
            return torch.empty((), device="meta")

    @staticmethod
    def __tensor_unflatten__(inner: Any, dtype: Any, shape: Any, strides: Any) -> torch.Tensor:
        """Gives Dynamo a plain fake tensor on this device to trace with."""
        with _internals.mode_of_fake(inner["_token"]):
            fake = torch.empty_strided(shape, strides, dtype=dtype, device=MeshTensor.DEVICE)
        fake.__dict__["__tensor_flatten__"] = lambda: ([], dtype)  # Dynamo calls it for a view
        return fake

    def as_subclass(self, cls: Any) -> Any:
        with _internals.no_subclass_functions():
            alias = torch.ops.aten.alias.default(self)
        set_host_class(alias, cls)
        return alias

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        value = read(pairs_of(self) if self.is_complex() else self)
        notes = [f"device='{self.device}'"]
        if value.annotation is not None:
            notes.append(f"spec={value.annotation.spec}")
        if self.grad_fn is not None:
            notes.append(f"grad_fn=<{type(self.grad_fn).__name__}>")
        elif self.requires_grad:
            notes.append("requires_grad=True")
        try:
            start = _text_of(self)[:-1]
        except sw.StateError:  # a placeholder, or traced
            start = f"tensor(..., size={tuple(self.shape)}, dtype={self.dtype}"
        return ", ".join([start, *notes]) + ")"

    def __format__(self, format_spec: str) -> str:
        if self.ndim == 0:
            return format(self.tolist(), format_spec)
        return object.__format__(self, format_spec)

    # Libraries find tied tensors by their addresses, as transformers' save_pretrained does.
    def data_ptr(self) -> int:
        return _address_of(self._mesh_storage.root) + self._geometry.offset * self.element_size()

    def untyped_storage(self) -> torch.UntypedStorage:
        root = self._mesh_storage.root
        return untyped_storage_of(root, root.geometry.end * root.geometry.dtype.itemsize)

    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any:
        raise sw.DTypeError(
            'a tensor on "mesh" has no memory to export. Give Shardwise swt.unwrap(tensor), and '
            "other libraries tensor.cpu()."
        )

    def tolist(self) -> Any:
        if self.is_complex():
            return download(self).tolist()
        return steps.before_read(read(self)).tolist()

    def numpy(self, *, force: bool = False) -> np.ndarray[Any, Any]:
        if not force:
            raise TypeError("can't convert a mesh tensor to numpy. Call .cpu() first.")
        return download(self).numpy()

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        if not self.is_leaf:
            raise RuntimeError("deepcopy: the tensor is not a leaf of the graph. Detach it first.")
        is_parameter = isinstance(self, torch.nn.Parameter)
        if is_parameter:  # PyTorch gives each memory of its own, and no gradient
            result: Any = self.data.clone()
        else:
            result = view_of(copy.deepcopy(self._mesh_storage, memo), self._geometry)
            _internals.set_negative_bit(result, self.is_neg())
            _internals.set_conjugate_bit(result, self.is_conj())
        memo[id(self)] = result.requires_grad_(self.requires_grad)
        if self.grad is not None and not is_parameter:
            result.grad = copy.deepcopy(self.grad, memo)
        set_host_class(result, host_class(self))
        if host_class(self) is not torch.nn.Parameter:
            vars(result).update(copy.deepcopy(_attributes_of(self), memo))
        return result  # type: ignore[no-any-return]

    def __copy__(self) -> torch.Tensor:
        result = self.data.requires_grad_(self.requires_grad)
        set_host_class(result, host_class(self))
        vars(result).update(_attributes_of(self))
        return result

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickles as a CPU tensor, so that the file opens without Shardwise."""
        shape, strides, offset, dtype = self._geometry
        data = torch.empty(0, dtype=dtype, device="cpu")
        data.set_(_on_host(self._mesh_storage.root), offset, shape, strides)
        _internals.set_negative_bit(data, self.is_neg())
        _internals.set_conjugate_bit(data, self.is_conj())
        host = _internals.make_subclass(host_class(self), data, self.requires_grad)
        vars(host).update(_attributes_of(self))
        base = torch.nn.Parameter if isinstance(self, torch.nn.Parameter) else torch.Tensor
        return base.__reduce_ex__(host, protocol)  # type: ignore[no-untyped-call]


def _text_of(tensor: MeshTensor) -> str:
    """PyTorch's text for a tensor. Only the edges of a large one are shown, and so downloaded."""
    options = _internals.print_options
    edge = options.edgeitems
    if tensor.numel() <= options.threshold or edge == 0 or tensor.is_complex():
        return repr(download(tensor))
    value = read(tensor)
    for dim, length in enumerate(value.shape):
        if length > 2 * edge + 1:  # one more stays, in the place of all that are left out
            before = (slice(None),) * dim
            ends = value[(*before, slice(edge + 1))], value[(*before, slice(-edge, None))]
            value = sw.concat(ends, axis=dim)
    with _internals.printing_with(threshold=0):
        return repr(_to_host(value))


def _attributes_of(tensor: MeshTensor) -> dict[str, Any]:
    return {name: value for name, value in vars(tensor).items() if name not in OWN_ATTRIBUTES}


# ---- The user's own classes of tensors and parameters


class _OfUserClass(MeshTensor):
    """Follows the user's class among the bases, so that the user's methods come first."""

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "__class__":  # as a lazy module does to its parameters
            set_host_class(self, value)
        else:
            super().__setattr__(name, value)


class _OfParameterClass(_OfUserClass, torch.nn.Parameter):
    pass


class _OfTensorClass(_OfUserClass):
    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Results get the user's class, on whichever device they are."""
        hosts = [getattr(kind, "HOST_CLASS", kind) for kind in types]
        default = vars(torch.Tensor)["__torch_function__"].__func__
        return default(cls.HOST_CLASS, func, hosts, args, kwargs)


@functools.cache
def _on_mesh(host: type[torch.Tensor]) -> type[MeshTensor]:
    if host in (torch.Tensor, torch.nn.Parameter):
        return MeshTensor
    if issubclass(host, MeshTensor):
        return host
    base = _OfParameterClass if issubclass(host, torch.nn.Parameter) else _OfTensorClass
    return type(host.__name__, (host, base), {"HOST_CLASS": host})


def host_class(tensor: MeshTensor) -> type[torch.Tensor]:
    """The class that `tensor` would have on the CPU."""
    is_plain_parameter = type(tensor) is MeshTensor and isinstance(tensor, torch.nn.Parameter)
    return torch.nn.Parameter if is_plain_parameter else tensor.HOST_CLASS


def set_host_class(tensor: Any, host: type[torch.Tensor]) -> None:
    object.__setattr__(tensor, "__class__", _on_mesh(host))
    if host is torch.nn.Parameter:
        tensor._is_param = True  # how PyTorch knows a parameter that is of another class


# ---- Storages


def _address_of(contents: object) -> int:
    """An address that tells storages apart. Like a GPU's, it points at no host memory."""
    return (1 << 62) + (id(contents) << 12)


def _refuse_bytes(*_: Any) -> None:
    raise sw.StateError('byteswap: a storage on the "mesh" device has no bytes. Use .cpu() first.')


def untyped_storage_of(contents: Any, size: int) -> torch.UntypedStorage:
    """What PyTorch takes for a storage on the device. It has no memory; `set_` finds `contents`."""
    holder = _internals.make_wrapper(
        MeshTensor, (size,), dtype=torch.uint8, device=MeshTensor.DEVICE
    )
    storage, address = torch.Tensor.untyped_storage(holder), _address_of(contents)
    vars(storage).update(contents=contents, data_ptr=lambda: address, _byteswap=_refuse_bytes)
    return storage


def _on_host(root: Storage) -> torch.UntypedStorage:
    """A host copy of a storage. Tensors that are pickled together still share one copy."""
    version, reference = root.host_copy
    storage = reference() if version == root.version else None
    if storage is None:
        shape, strides, _, dtype = root.geometry
        host = _to_host(root.value)
        if host.stride() != strides:
            host = torch.empty_strided(shape, strides, dtype=dtype, device="cpu").copy_(host)
        storage = host.untyped_storage()
        root.host_copy = root.version, weakref.ref(storage)
    return storage


# ---- Values


def view_of(storage: Storage | MarkedView, geometry: Geometry) -> MeshTensor:
    shape, strides, offset, dtype = geometry
    tensor: MeshTensor = _internals.make_wrapper(
        MeshTensor, shape, strides, offset, None, dtype, torch.strided, MeshTensor.DEVICE
    )
    tensor._mesh_storage = storage
    tensor._geometry = geometry
    return tensor


def pairs_of(tensor: MeshTensor) -> MeshTensor:
    """A real view of the parts of a complex tensor. It takes no notice of the conjugate bit."""
    pairs = view_of(tensor._mesh_storage, tensor._geometry.as_pairs())
    _internals.set_negative_bit(pairs, tensor.is_neg())
    return pairs


def tensor_of(value: sw.Tensor, geometry: Geometry | None = None) -> MeshTensor:
    """A tensor with a storage of its own, which `geometry` fills; by default row by row.

    If `geometry` is contiguous, `value` may have any shape of the same size.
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


def make_room(root: Storage, geometry: Geometry) -> None:
    """Makes the storage longer, if a view with this geometry would end beyond it."""
    held = root.geometry.end
    if geometry.end <= held:
        return
    flat = Geometry.contiguous((held,), root.geometry.dtype)
    longer = sw.pad(root.read(flat, flat.shape), [(0, geometry.end - held)])
    root.replace(longer, Geometry.contiguous(longer.shape, flat.dtype))


def lay_out(tensor: MeshTensor, place: Callable[[sw.Tensor], sw.Tensor]) -> None:
    """Gives `tensor` the layout that `place` gives a value. It keeps its storage, and its aliases.

    A part of a storage can have an annotation of its own, but no other layout.
    """
    root, view = tensor._mesh_storage.root, tensor._geometry
    value = place(root.read(view, view.shape))
    if root.geometry == view or (root.value.annotation is None and root.is_all_of(view)):
        root.replace(value, view)
        tensor._mesh_storage = root
    elif value.annotation is not None:
        tensor._mesh_storage = MarkedView(root, view, value.annotation)


def read(tensor: torch.Tensor, shape: Shape | None = None) -> sw.Tensor:
    """The value of `tensor`, reshaped if asked. The handle must not be changed."""
    if not isinstance(tensor, MeshTensor):
        return upload(tensor)
    view = tensor._geometry
    value = tensor._mesh_storage.read(
        view, view.shape if shape is None else shape, _internals.recomputation()
    )
    return -value if tensor.is_neg() else value


def splits_of(tensor: MeshTensor) -> tuple[Shape, ...]:
    """For each dimension, the lengths of the dimensions that a view has merged into it."""
    return tensor._mesh_storage.splits(tensor._geometry)


def write(tensor: MeshTensor, value: sw.Tensor) -> None:
    """Gives `tensor`, and so its views, this value of its shape."""
    view = tensor._geometry
    if value.dtype != (dtype := numpy_dtype(view.dtype)):
        value = sw.astype(value, dtype)
    tensor._mesh_storage.root.write(view, -value if tensor.is_neg() else value)


def upload(tensor: torch.Tensor) -> sw.Tensor:
    """A snapshot of a tensor on another device."""
    if tensor.is_meta:
        raise sw.StateError(
            f"a meta tensor of shape {tuple(tensor.shape)} has no value to copy to the mesh. Fill "
            "the model with shardwise.torch.load, or use to_empty."
        )
    if tensor.is_complex():
        raise ComplexValueError
    return sw.asarray(tensor.detach().cpu())


def moved(tree: Any, device: Any) -> Any:
    return _pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), tree)


def download(tensor: MeshTensor) -> torch.Tensor:
    if not tensor.is_complex():
        return _to_host(read(tensor))
    host = torch.complex(*download(pairs_of(tensor)).unbind(-1))
    return host.conj_physical() if tensor.is_conj() else host


def peek(tensor: MeshTensor) -> torch.Tensor | None:
    """A host copy, if that takes no launch and copies little else. It ends no step."""
    root, view = tensor._mesh_storage.root, tensor._geometry
    held = root.geometry
    is_plain = view.dtype == held.dtype and not tensor.is_neg() and held.end <= 2 * tensor.numel()
    if not is_plain or not _core.is_stored(root.value):
        return None
    host = torch.empty_strided(held.shape, held.strides, dtype=held.dtype, device="cpu")
    return host.copy_(_copy_of(_core.off_planning_mesh(root.value))).as_strided(*view[:3])


def _to_host(value: sw.Tensor) -> torch.Tensor:
    return _copy_of(steps.before_read(value))


def _copy_of(value: sw.Tensor) -> torch.Tensor:
    array = value.numpy()
    if value.dtype == sw.bfloat16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)
