"""Complex tensors, as far as rotary embeddings and the results of FFTs need them.

A complex tensor is a view of a real storage, in which each real part is followed by its imaginary
part. So views need nothing here, and every other op is computed on the two parts.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from shardwise.torch import _internals
from shardwise.torch._device import dispatch
from shardwise.torch._device.forms import pure_form, written_arguments
from shardwise.torch._device.geometry import Geometry
from shardwise.torch._device.inference import check_devices, on_meta, takes
from shardwise.torch._device.overlap import check_no_repeats
from shardwise.torch._device.tensor import DEVICE_TYPE, MeshTensor, download, pairs_of, view_of
from shardwise.torch._lowerings.operands import aten

Parts = tuple[Any, Any]  # the real and the imaginary one; each is a tensor or a number


def _parts(z: Any) -> Parts:
    if not isinstance(z, torch.Tensor):
        return z.real, z.imag
    if not z.is_complex():
        return z, torch.zeros_like(z)
    if not isinstance(z, MeshTensor):
        return z.real, z.imag
    real, imaginary = pairs_of(z).unbind(-1)
    return real, -imaginary if z.is_conj() else imaginary


def _blank(model: torch.Tensor) -> MeshTensor:
    geometry = Geometry.of(model)
    pairs = geometry.as_pairs()
    real: Any = torch.empty_strided(
        pairs.shape, pairs.strides, dtype=pairs.dtype, device=DEVICE_TYPE
    )
    return view_of(real._mesh_storage, geometry)


def _write(target: MeshTensor, parts: Parts) -> MeshTensor:
    pairs = pairs_of(target)
    real, imaginary = (
        torch.as_tensor(part, dtype=pairs.dtype, device=DEVICE_TYPE).expand(target.shape)
        for part in parts
    )
    pairs.copy_(torch.stack([real, -imaginary if target.is_conj() else imaginary], -1))
    return target


# ---- Views and copies


@dispatch.handles(aten.view_as_real.default)
def _view_as_real(z: MeshTensor) -> MeshTensor:
    if z.is_conj():
        raise RuntimeError("view_as_real: the tensor is conjugated. Call resolve_conj() first.")
    aten.view_as_real(on_meta(z))  # raises PyTorch's errors
    return pairs_of(z)


@dispatch.handles(aten._conj.default)
def _conjugated_view(z: MeshTensor) -> MeshTensor:
    view = view_of(z._mesh_storage, z._geometry)
    _internals.set_conjugate_bit(view, not z.is_conj())
    _internals.set_negative_bit(view, z.is_neg())
    return view


def _copy(target: Any, source: Any) -> Any:
    if not isinstance(target, MeshTensor):
        return target.copy_(download(source))
    if not target.is_complex():
        return target.copy_(source != 0 if target.dtype == torch.bool else _parts(source)[0])
    check_no_repeats(aten.copy_.default, target)
    return _write(target, _parts(source))


# ---- Arithmetic


def _multiply(a: Any, b: Any) -> Parts:
    (p, q), (r, s) = _parts(a), _parts(b)
    return p * r - q * s, p * s + q * r


def _divide(a: Any, b: Any) -> Parts:
    (p, q), (r, s) = _parts(a), _parts(b)
    length = torch.hypot(r, s) if _is_complex_tensor(b) else abs(b)  # its square may overflow
    r, s = r / length, s / length
    return (p * r + q * s) / length, (q * r - p * s) / length


def _is_complex_tensor(z: Any) -> bool:
    return isinstance(z, torch.Tensor) and z.is_complex()


def _add(a: Any, b: Any, alpha: complex = 1) -> Parts:
    (p, q), (r, s) = _parts(a), _parts(b if alpha == 1 else b * alpha)
    return p + r, q + s


def _product(product: Callable[..., Any], a: Any, b: Any) -> Parts:
    (p, q), (r, s) = _parts(a), _parts(b)
    return product(p, r) - product(q, s), product(p, s) + product(q, r)


def _polar(length: Any, angle: Any) -> Parts:
    return length * angle.cos(), length * angle.sin()


@dispatch.handles(aten.angle.default)
def _angle(z: MeshTensor) -> torch.Tensor:
    real, imaginary = _parts(z)
    return torch.atan2(imaginary, real if z.is_complex() else real + 0)  # -0.0 has the angle 0


def _sign(z: Any) -> Parts:
    length = z.abs()
    return _divide(z, length.masked_fill(length == 0, 1))


def _equal(a: Any, b: Any) -> Any:
    (p, q), (r, s) = _parts(a), _parts(b)
    return (p == r) & (q == s)


def _where(mask: Any, a: Any, b: Any) -> Parts:
    (p, q), (r, s) = _parts(a), _parts(b)
    return torch.where(mask, p, r), torch.where(mask, q, s)


def _index_put(z: Any, key: Any, values: Any, *options: bool) -> Parts:
    (p, q), (r, s) = _parts(z), _parts(values)
    return aten.index_put(p, key, r, *options), aten.index_put(q, key, s, *options)


def _linear(op: Any, z: Any, *args: Any, dtype: Any = None, **kwargs: Any) -> Parts:
    """An op that is linear in its first argument, a tensor or a list, acts on each part alone."""
    if dtype is not None:
        kwargs["dtype"] = dtype.to_real()
    parts = map(list, zip(*map(_parts, z), strict=True)) if isinstance(z, list) else _parts(z)
    real, imaginary = (op(part, *args, **kwargs) for part in parts)
    return real, imaginary


_LINEAR = """
    cat cumsum diagonal_backward flip gather index index_select mean neg repeat roll select_backward
    slice_backward stack sum
"""

_RULES: dict[str, Callable[..., Any]] = {  # by the name that an op's overloads share
    "_conj_physical": lambda z: _parts(z.conj()),
    "abs": lambda z: torch.hypot(*_parts(z)),
    "add": _add,
    "bmm": functools.partial(_product, torch.bmm),
    "clone": lambda z, **_: _parts(z),
    "complex": lambda real, imaginary: (real, imaginary),
    "div": _divide,
    "eq": _equal,
    "exp": lambda z: _polar(_parts(z)[0].exp(), _parts(z)[1]),
    "fill": lambda z, value: _parts(value),
    "full": lambda size, value, **_: _parts(value),
    "full_like": lambda z, value, **_: _parts(value),
    "index_put": _index_put,
    "mm": functools.partial(_product, torch.mm),
    "mul": _multiply,
    "ne": lambda a, b: ~_equal(a, b),
    "polar": _polar,
    "reciprocal": lambda z: _divide(1, z),
    "scalar_tensor": lambda value, **_: _parts(value),
    "sgn": _sign,
    "sub": lambda a, b, alpha=1: _add(a, b, -alpha),
    "where": _where,
}
_RULES |= dict.fromkeys(["ones", "ones_like", "new_ones"], lambda *_, **__: (1, 0))
_ZEROS = "empty empty_like empty_strided new_empty new_zeros zero zeros zeros_like"
_RULES |= dict.fromkeys(_ZEROS.split(), lambda *_, **__: (0, 0))


def _compute(op: _internals.Op, args: Any, kwargs: dict[str, Any]) -> Any:
    """Records a call that has a complex operand or result."""
    name = op.overloadpacket.__name__
    if name in ("copy_", "_copy_from"):
        return _copy(*(args[:2] if name == "copy_" else args[1::-1]))
    if name == "_local_scalar_dense":
        return download(args[0]).item()
    if name == "_index_put_impl_":
        return _copy(args[0], aten.index_put(*args[:4]))
    if name.endswith("_") and written_arguments(op) and (pure := pure_form(op)) is not None:
        return _copy(args[0], pure(*args, **kwargs))
    rule = functools.partial(_linear, op) if name in _LINEAR.split() else _RULES.get(name)
    if written_arguments(op) or (rule is None and name != "_to_copy"):
        raise dispatch.unsupported(op, " for complex tensors")

    check_devices(op, args, kwargs)
    options = kwargs | ({"device": torch.device("meta")} if takes(op, "device") else {})
    if name == "index":  # the meta device cannot count a mask
        parts = _linear(op, *args)
        return torch.complex(*parts)
    model = op(*on_meta(args), **options)
    if rule is None:
        device = kwargs.get("device") or args[0].device
        return _copy(torch.empty_like(model, device=device), args[0])
    result = rule(*args, **kwargs)
    if not model.is_complex():
        real = result[0] if isinstance(result, tuple) else result
        return torch.empty_like(model, device=DEVICE_TYPE).copy_(torch.as_tensor(real))
    return _write(_blank(model), result)


dispatch.route_complex_calls(_compute)
