"""Random valid arguments for the rows of op_table. Every ndarray among them becomes a tensor."""

import math

import numpy as np

from harness import FLOATS


def call(*args, **kwargs):
    return args, kwargs


def unary(low=-3, high=3):
    return lambda d: call(d.array(d.shape(), low, high))


def binary(first=(-3, 3), second=(-3, 3)):
    def draw(d):
        shape = d.shape()
        operands = [d.array(d.broadcastable(shape), *limits) for limits in (first, second)]
        if d.chance(0.2):
            side = d.integer(0, 1)
            operands[side] = number(d, *(first, second)[side])
        return call(*operands)

    return draw


def number(d, low=-3, high=3):
    """A Python number that the dtype holds exactly."""
    value = d.array((), low, high)
    return float(value) if d.dtype in FLOATS else value.item()


def on_array(extras, min_rank=0, least=0, limits=(-3, 3)):
    """One array, then what `extras(d, shape)` gives as keyword arguments."""

    def draw(d):
        shape = d.shape(min_rank, least=least)
        return call(d.array(shape, *limits), **extras(d, shape))

    return draw


def reduction(d, shape):
    return {"axis": d.axes(len(shape)), "keepdims": d.chance()}


def spread(d, shape):
    axes = reduction(d, shape)
    count = math.prod(shape) // np.zeros(shape).sum(axes["axis"]).size
    return axes | {"correction": d.pick(0, 1) if count > 1 else 0}


def one_axis(d, shape):
    return {"axis": d.axis(len(shape))}


def arg_reduction(d, shape):
    return {"axis": d.pick(None, d.axis(len(shape))), "keepdims": d.chance()}


def scan(d, shape):
    return one_axis(d, shape) | {"include_initial": d.chance()}


def ordering(d, shape):
    return one_axis(d, shape) | {"descending": d.chance()}


def top_k(d, shape):
    axis = d.axis(len(shape))
    return {"k": d.integer(0, shape[axis]), "axis": axis}


def with_length(shape, axis, length):
    return tuple(length if dim == axis % len(shape) else n for dim, n in enumerate(shape))


def reshaped(d, shape):
    """Another shape with as many elements."""
    if 0 in shape:
        return (0, d.length())
    factors = []
    for n in shape:
        divisor = d.pick(*(k for k in range(1, n + 1) if n % k == 0))
        factors += [divisor, n // divisor]
    factors = d.rng.permutation(factors).tolist() if d.chance(0.3) else factors
    result = [1]
    for factor in factors:
        result[-1:] = [result[-1] * factor] if d.chance(0.6) else [result[-1], factor]
    return with_length(result, d.axis(len(result)), -1) if d.chance() else tuple(result)


def reshape(d):
    shape = d.shape()
    return call(d.array(shape), reshaped(d, shape))


def broadcast_to(d):
    shape = d.shape()
    return call(d.array(d.broadcastable(shape)), shape)


def several(d):
    shape = d.shape()
    return call(*(d.array(d.broadcastable(shape)) for _ in range(3)))


def where(d):
    shape = d.shape()
    condition = np.asarray(d.rng.random(d.broadcastable(shape)) < 0.5)
    return call(condition, d.array(d.broadcastable(shape)), d.pick(d.array(shape), number(d)))


def clip(d):
    shape = d.shape()
    low, high = (
        d.pick(number(d, *limits), d.array(d.broadcastable(shape), *limits))
        for limits in [(-2, 1), (1, 2)]
    )
    return call(d.array(shape), *d.pick((low, high), (low, None), (None, high)))


def squeeze(d):
    shape = d.shape(1)
    axis = d.axis(len(shape))
    return call(d.array(with_length(shape, axis, 1)), axis=d.pick(axis, None))


def moveaxis(d, shape):
    count = d.integer(0, len(shape))
    return {side: d.permutation(len(shape))[:count] for side in ("source", "destination")}


def roll(d, shape):
    axes = d.pick(None, d.axis(len(shape)), d.permutation(len(shape)))
    if isinstance(axes, tuple):
        return {"shift": tuple(d.integer(-9, 9) for _ in axes), "axis": axes}
    return {"shift": d.integer(-9, 9), "axis": axes}


def repeat(d, shape):
    return {"repeats": d.integer(0, 3), "axis": d.pick(None, d.axis(len(shape)))}


def tile(d):
    return call(d.array(d.shape(0, 3)), [d.pick(0, 1, 1, 2, 2, 3) for _ in range(d.integer(1, 4))])


def pad(d, shape):
    return {"pad_width": [(d.integer(0, 3), d.integer(0, 3)) for _ in shape], "value": number(d)}


def concat(d):
    shape = d.shape(1, 3)
    axis = d.axis(len(shape))
    arrays = [d.array(with_length(shape, axis, d.length())) for _ in range(d.integer(1, 4))]
    return call(arrays, axis=d.pick(axis, axis, axis, None))


def stack(d):
    shape = d.shape(0, 3)
    return call([d.array(shape) for _ in range(d.integer(1, 3))], axis=d.axis(len(shape) + 1))


def diff(d):
    shape = d.shape(1)
    axis = d.axis(len(shape))
    ends = {
        end: d.array(with_length(shape, axis, 2)) for end in ("prepend", "append") if d.chance()
    }
    return call(d.array(shape), axis=axis, n=d.integer(1, 2), **ends)


def take(d):
    shape = d.shape(1, 3, least=1)
    axis = d.pick(None, d.axis(len(shape)), d.axis(len(shape)))
    length = math.prod(shape) if axis is None else shape[axis]
    return call(
        d.array(shape), d.indices(d.pick(d.small_shape(), (d.integer(1, 20),)), length), axis=axis
    )


def take_along_axis(d):
    shape = d.shape(1, 3, least=1)
    axis = d.axis(len(shape))
    own, other = (tuple(d.pick(n, n, n, 1) for n in shape) for _ in range(2))
    indices = d.indices(with_length(other, axis, d.length()), own[axis])
    return call(d.array(own), indices, axis=axis)


def index_add(d):
    shape = d.shape(1, 3, least=1)
    axis = d.integer(0, len(shape) - 1)
    indices = d.indices(d.small_shape(), shape[axis])
    updates = d.array(d.broadcastable(shape[:axis] + indices.shape + shape[axis + 1 :]))
    return call(d.array(shape), indices, updates, axis=axis)


def dynamic_slice(d, shape):
    axis = d.axis(len(shape))
    start = d.integer(-2, shape[axis] + 2)
    start = d.pick(start, np.asarray(start, np.int32))
    return {"start": start, "size": d.integer(0, shape[axis]), "axis": axis}


def dynamic_update_slice(d, shape):
    window = dynamic_slice(d, shape)
    return {"update": d.array(with_length(shape, window["axis"], window.pop("size"))), **window}


def searchsorted(d):
    table, wanted, side = d.array((d.length(),)), d.array(d.shape()), d.pick("left", "right")
    order = np.argsort(table.astype(np.float64))
    return call(*d.pick((table[order], wanted, side), (table, wanted, side, order)))


def matmul(d):
    batch, (rows, inner, columns) = d.small_shape(), (d.length() for _ in range(3))
    left = (*d.broadcastable(batch), rows, inner) if d.chance(0.85) else (inner,)
    right = (*d.broadcastable(batch), inner, columns) if d.chance(0.85) else (inner,)
    return call(d.array(left, -1, 1), d.array(right, -1, 1))


def vecdot(d):
    shape = d.shape(1)
    axis = d.integer(-len(shape), -1)
    other = with_length(tuple(d.pick(n, n, 1) for n in shape), axis, shape[axis])
    return call(d.array(shape, -1, 1), d.array(other, -1, 1), axis=axis)


def tensordot(d):
    shared, left, right = ([d.integer(1, 6) for _ in range(d.integer(0, 2))] for _ in range(3))
    a, b = d.array(left + shared, -1, 1), d.array(shared + right, -1, 1)
    if d.chance():
        return call(a, b, axes=len(shared))
    p, q = d.permutation(a.ndim), d.permutation(b.ndim)
    count = range(len(shared))
    axes = [p.index(len(left) + i) for i in count], [q.index(i) for i in count]
    return call(a.transpose(p), b.transpose(q), axes=axes)


def einsum(d):
    lengths = {letter: d.integer(1, 5) for letter in "ijklA"}
    batch = tuple(d.integer(1, 3) for _ in range(d.integer(0, 2)))
    subscripts, arrays = [], []
    for _ in range(d.integer(1, 4)):
        letters = [d.pick(*lengths) for _ in range(d.integer(0, 3))]
        shape = [lengths[letter] for letter in letters]
        if d.chance(0.3):
            place = d.integer(0, len(letters))
            letters.insert(place, "...")
            shape[place:place] = d.broadcastable(batch)
        subscripts.append("".join(letters))
        arrays.append(d.array(shape, -1, 1))
    text = ",".join(subscripts)
    if d.chance(0.7):
        used = d.rng.permutation([letter for letter in lengths if letter in text]).tolist()
        text += "->..." + "".join(used[: d.integer(0, len(used))])
    return call(text, *arrays)


def norm(*rows):
    def extras(d, shape):
        given = {row: d.array(shape[-1:]) if d.chance(0.8) else None for row in rows}
        return given | {"eps": d.pick(0.1, 1.0)}

    return on_array(extras, min_rank=1)


def attention(d):
    batch, kv_heads, group = d.integer(1, 3), d.integer(1, 3), d.pick(1, 1, 2, 3)
    queries, width = d.length(), min(d.length(1), 96)
    keys = d.pick(queries, d.length())
    scores = d.broadcastable((batch, kv_heads * group, queries, keys))
    return call(
        d.array((batch, kv_heads * group, queries, width), -1, 1),
        d.array((batch, kv_heads, keys, width), -1, 1),
        d.array((batch, kv_heads, keys, d.pick(width, d.length(1)))),
        causal=d.chance(),
        mask=d.pick(None, d.array(scores), np.asarray(d.rng.random(scores) < 0.6)),
        scale=d.pick(None, 0.3),
        window=d.pick(None, None, d.integer(1, keys + 2)),
        segments=d.pick(None, d.rng.integers(3, size=(batch, keys)) if queries <= keys else None),
    )


def experts(d):
    shape, count, hidden = d.shape(1, 3, least=1), d.integer(1, 5), d.length(1)
    choices = (*shape[:-1], d.integer(1, 3))
    return call(
        lambda p, rows: (rows @ p[0] + p[1]) * p[1],
        [d.array((count, shape[-1], hidden), -1, 1), d.array((count, hidden), -1, 1)],
        d.array(shape, -1, 1),
        d.rng.integers(count, size=choices),
        d.array(choices, 0, 1),
    )


def cross_entropy(d):
    shape, ignored = d.shape(1, 3, least=1), d.pick(-100, -1)
    labels = np.asarray(d.rng.integers(0, shape[-1], shape[:-1]), d.pick(np.int64, np.int32))
    labels.reshape(-1)[1:][d.rng.random(labels.size - 1) < 0.3] = ignored
    weight = d.pick(None, d.array(shape[-1:], 1, 2))
    return call(d.array(shape), labels, weight=weight, ignore_index=ignored)


def _pair(d, low, high):
    return d.pick(d.integer(low, high), (d.integer(low, high), d.integer(low, high)))


def _image(d, channels):
    batch = d.pick((), (1,), (2,), (3,))
    sides = (d.integer(5, 60 if d.large else 12) for _ in range(2))
    return d.array((*batch, channels, *sides), -1, 1)


def conv2d(d):
    groups = d.pick(1, 1, 2, 3)
    inputs, outputs = (d.integer(1, 20 if d.large else 4) for _ in range(2))
    padding = d.pick("same", "valid", _pair(d, 0, 3), _pair(d, 0, 1))
    return call(
        _image(d, groups * inputs),
        d.array((groups * outputs, inputs, d.integer(1, 3), d.integer(1, 3)), -1, 1),
        bias=d.pick(None, d.array((groups * outputs,))),
        stride=1 if padding == "same" else _pair(d, 1, 3),
        padding=padding,
        dilation=_pair(d, 1, 2),
        groups=groups,
    )


def max_pool2d(d):
    kernel = _pair(d, 1, 3)
    return call(
        _image(d, d.integer(1, 3)),
        kernel,
        stride=d.pick(None, _pair(d, 1, 3)),
        padding=d.integer(0, np.min(kernel) // 2),
        dilation=_pair(d, 1, 2),
        ceil_mode=d.chance(),
    )


def arange(d):
    if d.dtype in FLOATS and d.chance():
        return call(d.integer(-9, 9) / 4, d.integer(-9, 30) / 2, d.pick(0.25, -0.75), dtype=d.dtype)
    return call(d.integer(0, 30), d.integer(0, 60), d.pick(1, 1, 3, -2), dtype=d.dtype)


def linspace(d):
    return call(number(d), number(d), d.length(), dtype=d.dtype, endpoint=d.chance())


def meshgrid(d):
    vectors = (d.array((d.length(),)) for _ in range(d.integer(1, 3)))
    return call(*vectors, indexing=d.pick("xy", "ij"))
