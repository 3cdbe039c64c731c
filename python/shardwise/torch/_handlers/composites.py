"""Linear layers, the norms and cross-entropy, caught before autograd takes them apart.

Each is one node of the IR, and so is each gradient. A call that a composite does not cover takes
PyTorch's own definition, and so do forward-mode and second derivatives.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

import shardwise as sw
from shardwise import _core
from shardwise.torch import _internals
from shardwise.torch._device.backward import note_line
from shardwise.torch._device.geometry import DTYPES, Geometry, Shape
from shardwise.torch._device.registration import define_above_autograd
from shardwise.torch._device.replay import replayed
from shardwise.torch._device.tensor import MeshTensor, read, splits_of, tensor_of, view_of
from shardwise.torch._internals import plain_kernel
from shardwise.torch._lowerings.operands import aten, cast, constant, masked, wide


def _wide(x: torch.Tensor, shape: Any = None) -> sw.Tensor:
    value = read(x, shape)
    return cast(value, wide(value.dtype))


def shaped_like(value: sw.Tensor, model: torch.Tensor) -> MeshTensor:
    geometry = Geometry.contiguous(tuple(model.shape), model.dtype)
    return tensor_of(cast(value, DTYPES[model.dtype]), geometry)


def unmerged(x: MeshTensor) -> Shape:
    """The shape of `x`. If a view merged dimensions into a matrix's rows, they are apart again."""
    shape = x._geometry.shape
    return (*splits_of(x)[0], shape[1]) if len(shape) == 2 else shape


class Composite(NamedTuple):
    """`forward(*args)` gives the result, and tensors that `backward(grad, *those, *args)` needs.

    `backward` gives a gradient for each of the first arguments. `unread(needed)` lists those on
    which the needed gradients do not depend, and which may so be written before the backward pass.
    """

    forward: Callable[..., tuple[torch.Tensor, ...]]
    backward: Callable[..., tuple[torch.Tensor | None, ...]]
    unread: Callable[[tuple[bool, ...]], list[int]] = lambda needed: []


def _use_of(x: torch.Tensor) -> torch.Tensor:
    """A new autograd node for `x`. What was saved as unread has no history, and becomes a leaf."""
    return x.view_as(x) if x.requires_grad else _internals.as_leaf(x)


class _Whole(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, composite: Composite, plain: Callable[..., Any], *args: Any) -> Any:
        note_line()
        result, *kept = replayed(composite.forward, args, {})
        ctx.composite, ctx.plain = composite, plain
        ctx.others = [None if isinstance(a, torch.Tensor) else a for a in args]
        saved: list[Any] = [a if isinstance(a, torch.Tensor) else None for a in args]
        for i in composite.unread(ctx.needs_input_grad[2:]):
            if saved[i] is not None:  # an alias has a version of its own
                saved[i] = view_of(saved[i]._mesh_storage, saved[i]._geometry)
        ctx.save_for_backward(*kept, *saved)
        return result

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        saved, count = ctx.saved_tensors, len(ctx.others)
        args = [o if t is None else t for t, o in zip(saved[-count:], ctx.others, strict=True)]
        needed = ctx.needs_input_grad[2:]
        is_differentiated = torch.is_grad_enabled()
        if not is_differentiated and isinstance(grad, MeshTensor):  # and so not a batch of them
            grads = replayed(ctx.composite.backward, (grad, *saved[:-count], *args), {})
            return None, None, *grads, *[None] * (count - len(grads))
        with torch.enable_grad():
            # One tensor may be given twice, and each use has a gradient of its own.
            args = [_use_of(a) if need else a for a, need in zip(args, needed, strict=True)]
            result = ctx.plain(*args)
        inputs = [a for a, need in zip(args, needed, strict=True) if need]
        found = iter(torch.autograd.grad(result, inputs, grad, create_graph=is_differentiated))
        return None, None, *(next(found) if need else None for need in needed)


def whole(composite: Composite, plain: Callable[..., Any], *args: Any) -> torch.Tensor:
    if _internals.is_in_forward_mode():
        return plain(*args)  # type: ignore[no-any-return]
    if not torch.is_grad_enabled():
        return replayed(composite.forward, args, {})[0]  # type: ignore[no-any-return]
    result: torch.Tensor = _Whole.apply(composite, plain, *args)
    return result


def are_floats_here(*tensors: torch.Tensor | None) -> bool:
    """Whether these are non-empty floats on the device. Dynamo's fake tensors are not."""
    given = [tensor for tensor in tensors if tensor is not None]
    return all(isinstance(t, MeshTensor) and t.is_floating_point() and t.numel() for t in given)


# ---- Linear layers


def _linear_forward(x: Any, weight: Any, bias: Any) -> tuple[torch.Tensor, ...]:
    product = sw.tensordot(read(x, unmerged(x)), read(weight), ([-1], [1]))
    if bias is not None:
        product = product + read(bias)
    shape = (*x._geometry.shape[:-1], product.shape[-1])
    return (tensor_of(product, Geometry.contiguous(shape, x.dtype)),)


def _linear_backward(grad: Any, x: Any, weight: Any, bias: Any) -> tuple[Any, ...]:
    inputs = read(x, unmerged(x))
    terms, rows = read(grad, (*inputs.shape[:-1], grad.shape[-1])), list(range(inputs.ndim - 1))
    return (
        shaped_like(sw.tensordot(terms, read(weight), 1), x),
        shaped_like(sw.tensordot(terms, inputs, (rows, rows)), weight),
        None if bias is None else shaped_like(sw.sum(terms, rows), bias),
    )


def _linear_unread(needed: tuple[bool, ...]) -> list[int]:
    """The gradient of x reads the weight, and that of the weight reads x."""
    return [i for i, is_read in enumerate((needed[1], needed[0], False)) if not is_read]


_LINEAR = Composite(_linear_forward, _linear_backward, _linear_unread)
_plain_linear = plain_kernel(aten.linear.default)


def linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> Any:
    is_covered = (
        are_floats_here(x, weight, bias)
        and weight.ndim == 2
        and x.shape[-1:] == weight.shape[1:]
        and x.dtype == weight.dtype
        and (bias is None or (bias.shape == weight.shape[:1] and bias.dtype == x.dtype))
    )
    if not is_covered:
        return _plain_linear(x, weight, bias)
    if x.requires_grad and torch.is_grad_enabled():
        # PyTorch saves a view of the weight, which assigning to its `data` leaves as it was.
        weight = aten.alias.default(weight)
    return whole(_LINEAR, _plain_linear, x, weight, bias)


# ---- Norms over the last dimension


def _row(vector: torch.Tensor | None, neutral: Any, rows: sw.Tensor) -> sw.Tensor:
    if vector is None:
        return neutral(rows.shape[-1:], rows.dtype)  # type: ignore[no-any-return]
    return cast(read(vector), rows.dtype)


def _rows(x: torch.Tensor, *rest: Any) -> sw.Tensor:
    """The input of a norm, which is widened only if the weight or bias is float32."""
    return read(x) if all(v is None or v.dtype == x.dtype for v in rest[:-1]) else _wide(x)


def _norm(name: str) -> Composite:
    """The composite's arguments are x, the weight, for layer_norm the bias, and eps."""

    def forward(x: torch.Tensor, *rest: Any) -> tuple[torch.Tensor, ...]:
        rows = _rows(x, *rest)
        pairs = zip(rest[:-1], (sw.ones, sw.zeros), strict=False)
        vectors = [_row(vector, neutral, rows) for vector, neutral in pairs]
        return (shaped_like(_core.record(name, [rows, *vectors], eps=rest[-1])[0], x),)

    def backward(grad: torch.Tensor, x: torch.Tensor, *rest: Any) -> tuple[Any, ...]:
        rows = _rows(x, *rest)
        operands = [rows, _row(rest[0], sw.ones, rows), cast(read(grad), rows.dtype)]
        grads = zip(_core.record(f"{name}_grad", operands, eps=rest[-1]), (x, *rest), strict=False)
        return tuple(None if like is None else shaped_like(value, like) for value, like in grads)

    return Composite(forward, backward)


def _normalized(op: _internals.Op, norm: Composite, x: Any, shape: Any, *rest: Any) -> Any:
    plain = _plain_norms[op]
    vectors = rest[:-1]
    is_covered = (
        are_floats_here(x, *vectors)
        and list(x.shape[-1:]) == list(shape) != []
        and all(v is None or list(v.shape) == list(shape) for v in vectors)
        and all(v is None or v.dtype in (x.dtype, torch.float32) for v in vectors)
    )
    if not is_covered:
        return plain(x, shape, *rest)
    return whole(norm, lambda x, *rest: plain(x, shape, *rest), x, *vectors, float(rest[-1]))


_LAYER_NORM, _RMS_NORM = _norm("layer_norm"), _norm("rms_norm")
_plain_norms = {op: plain_kernel(op) for op in (aten.layer_norm.default, aten.rms_norm.default)}


def layer_norm(
    x: Any, shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5, cudnn: bool = True
) -> Any:
    return _normalized(aten.layer_norm.default, _LAYER_NORM, x, shape, weight, bias, eps)


def rms_norm(x: Any, shape: Any, weight: Any = None, eps: float | None = None) -> Any:
    if eps is None:
        eps = torch.finfo(torch.float64 if x.dtype == torch.float64 else torch.float32).eps
    return _normalized(aten.rms_norm.default, _RMS_NORM, x, shape, weight, eps)


# ---- Cross-entropy

_NONE, _MEAN, _SUM = range(3)


class _Rows(NamedTuple):
    """Logits with their classes last, and with the rows that a view had merged apart again."""

    logits: sw.Tensor
    classes: sw.Tensor
    counts: sw.Tensor  # whether a row is not ignored
    shares: sw.Tensor

    @staticmethod
    def of(logits: Any, labels: Any, weight: Any, ignore_index: int) -> "_Rows":
        if logits.ndim == 2:
            values = read(logits, unmerged(logits))
        else:
            values = sw.moveaxis(read(logits), 1, -1)
        given = read(labels, values.shape[:-1])
        counts = given != constant(ignore_index, given)
        classes = masked(counts, given)
        shares = cast(counts, wide(values.dtype))
        if weight is not None:
            shares = masked(counts, sw.take(cast(read(weight), shares.dtype), classes))
        return _Rows(values, classes, counts, shares)


def _cross_entropy_forward(
    logits: Any, labels: Any, weight: Any, reduction: int, ignore_index: int
) -> tuple[torch.Tensor, ...]:
    rows = _Rows.of(logits, labels, weight, ignore_index)
    losses, top, log_sum = _core.record("cross_entropy", [rows.logits, rows.classes])
    losses = masked(rows.counts, losses * rows.shares)
    if reduction != _NONE:
        losses = sw.sum(losses) / sw.sum(rows.shares) if reduction == _MEAN else sw.sum(losses)
    shape = tuple(labels.shape) if reduction == _NONE else ()
    result = tensor_of(cast(losses, DTYPES[logits.dtype]), Geometry.contiguous(shape, logits.dtype))
    return result, tensor_of(top), tensor_of(log_sum)


def _cross_entropy_backward(
    grad: Any, top: Any, log_sum: Any, *args: Any
) -> tuple[torch.Tensor, ...]:
    logits, labels, weight, reduction, ignored = args
    rows = _Rows.of(logits, labels, weight, ignored)
    shape = rows.classes.shape
    factor = _wide(grad, shape if reduction == _NONE else ())
    if reduction == _MEAN:
        factor = factor / sw.sum(rows.shares)
    factors = masked(rows.counts, factor * rows.shares)
    operands = [rows.logits, rows.classes, read(top, shape), read(log_sum, shape), factors]
    value = _core.record("cross_entropy_grad", operands)[0]
    return (shaped_like(value if logits.ndim == 2 else sw.moveaxis(value, -1, 1), logits),)


_CROSS_ENTROPY = Composite(_cross_entropy_forward, _cross_entropy_backward)
_plain_cross_entropy = plain_kernel(aten.cross_entropy_loss.default)


def cross_entropy(
    logits: torch.Tensor,
    labels: torch.Tensor,
    weight: torch.Tensor | None = None,
    reduction: int = _MEAN,
    ignore_index: int = -100,
    smoothing: float = 0.0,
) -> Any:
    args = logits, labels, weight, reduction, ignore_index
    is_covered = (
        are_floats_here(logits, weight)
        and isinstance(labels, MeshTensor)
        and labels.dtype == torch.int64
        and smoothing == 0
        and logits.ndim >= 2
        and labels.shape == logits.shape[:1] + logits.shape[2:]
        and (weight is None or (weight.shape == logits.shape[1:2] and not weight.requires_grad))
    )
    if not is_covered:
        return _plain_cross_entropy(*args, smoothing)
    return whole(_CROSS_ENTROPY, _plain_cross_entropy, *args)


def register() -> None:
    define_above_autograd(aten.linear.default, linear)
    define_above_autograd(aten.layer_norm.default, layer_norm)
    define_above_autograd(aten.rms_norm.default, rms_norm)
    define_above_autograd(aten.cross_entropy_loss.default, cross_entropy)
