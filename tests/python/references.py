"""Plain NumPy versions of the ops that NumPy lacks, or spells differently."""

import math

import numpy as np

erf = np.vectorize(math.erf, otypes=[np.float64])


def _pair(value):
    return (value, value) if isinstance(value, int) else value


def _along(axis, rank, index):
    return (slice(None),) * (axis % rank) + (index,)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def gelu(x, approximate=False):
    if approximate:
        return x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
    return x / 2 * (1 + erf(x / math.sqrt(2)))


def logsumexp(x, axis=None, keepdims=False):
    return np.log(np.sum(np.exp(x), axis=axis, keepdims=keepdims))


def log_softmax(x, axis=-1):
    return x - logsumexp(x, axis, keepdims=True)


def softmax(x, axis=-1):
    return np.exp(log_softmax(x, axis))


def rms_norm(x, weight, eps):
    normal = x / np.sqrt(np.sum(x * x, -1, keepdims=True) / x.shape[-1] + eps)
    return normal if weight is None else normal * weight


def layer_norm(x, weight, bias, eps):
    scaled = rms_norm(x - np.sum(x, -1, keepdims=True) / x.shape[-1], weight, eps)
    return scaled if bias is None else scaled + bias


def attention(q, k, v, causal, mask, scale, window=None, segments=None):
    k, v = (np.repeat(x, q.shape[1] // k.shape[1], axis=1) for x in (k, v))
    scores = q @ k.swapaxes(-1, -2) * (q.shape[-1] ** -0.5 if scale is None else scale)
    if mask is not None:
        scores = scores + (np.where(mask, 0, -np.inf) if mask.dtype == bool else mask)
    queries, keys = scores.shape[-2:]
    if causal or window:
        scores = np.where(np.tri(queries, keys, keys - queries, dtype=bool), scores, -np.inf)
    if window:
        is_behind = np.tri(queries, keys, keys - queries - window, dtype=bool)
        scores = np.where(is_behind, -np.inf, scores)
    if segments is not None:
        is_shared = segments[:, None, keys - queries :, None] == segments[:, None, None, :]
        scores = np.where(is_shared, scores, -np.inf)
    return np.nan_to_num(softmax(scores)) @ v


def experts(f, params, x, chosen, weights):
    rows = x.reshape(np.prod(x.shape[:-1], dtype=int), x.shape[-1])
    total = 0
    for expert in range(len(params[0])):
        y = f([param[expert] for param in params], rows)
        share = np.sum(weights * (chosen == expert), -1, keepdims=True)
        total = total + share * y.reshape(*x.shape[:-1], y.shape[-1])
    return total


def cross_entropy(logits, labels, weight, ignore_index):
    kept = labels != ignore_index
    losses = -np.take_along_axis(log_softmax(logits)[kept], labels[kept][:, None], -1)[:, 0]
    shares = np.ones(len(losses)) if weight is None else weight[labels[kept]]
    return np.sum(losses * shares) / np.sum(shares)


def _windows(x, kernel, stride, dilation, widths, fill):
    """Shaped (..., rows, columns, kernel rows, kernel columns)."""
    padded = np.pad(x, [(0, 0)] * (x.ndim - 2) + widths, constant_values=fill)
    spans = [(k - 1) * d + 1 for k, d in zip(kernel, dilation, strict=True)]
    windows = np.lib.stride_tricks.sliding_window_view(padded, spans, (-2, -1))
    return windows[..., :: stride[0], :: stride[1], :: dilation[0], :: dilation[1]]


def conv2d(x, weight, bias, stride, padding, dilation, groups):
    kernel, dilation = weight.shape[2:], _pair(dilation)
    if padding == "same":
        totals = [(k - 1) * d for k, d in zip(kernel, dilation, strict=True)]
        widths = [(total // 2, total - total // 2) for total in totals]
    else:
        widths = [(p, p) for p in _pair(0 if padding == "valid" else padding)]
    windows = _windows(x, kernel, _pair(stride), dilation, widths, 0)
    parts = zip(np.split(windows, groups, axis=-5), np.split(weight, groups), strict=True)
    y = np.concatenate([np.einsum("...chwij,ocij->...ohw", *part) for part in parts], axis=-3)
    return y if bias is None else y + bias[:, None, None]


def max_pool2d(x, kernel_size, stride, padding, dilation, ceil_mode):
    settings = [_pair(s) for s in (kernel_size, stride or kernel_size, padding, dilation)]
    counts, widths = [], []
    for n, k, s, p, d in zip(x.shape[-2:], *settings, strict=True):
        count = (n + 2 * p - d * (k - 1) - 1 + (s - 1 if ceil_mode else 0)) // s + 1
        counts.append(count - (ceil_mode and (count - 1) * s >= n + p))
        widths.append((p, p + s))
    lowest = -np.inf if x.dtype.kind == "f" else np.iinfo(x.dtype).min
    windows = _windows(x, settings[0], settings[1], settings[3], widths, lowest)
    return windows.max((-2, -1))[..., : counts[0], : counts[1]]


def running(function, identity):
    def cumulative(x, axis, include_initial=False):
        widths = [(int(include_initial and dim == axis % x.ndim), 0) for dim in range(x.ndim)]
        return np.pad(function(x, axis), widths, constant_values=identity)

    return cumulative


def spread(function):
    return lambda x, axis, keepdims=False, correction=0: function(
        x, axis, ddof=correction, keepdims=keepdims
    )


def argsort(x, axis=-1, descending=False):
    if not descending:
        return np.argsort(x, axis, kind="stable")
    return x.shape[axis] - 1 - np.flip(argsort(np.flip(x, axis), axis), axis)


def sort(x, axis=-1, descending=False):
    return np.take_along_axis(x, argsort(x, axis, descending), axis)


def top_k(x, k, axis):
    indices = argsort(x, axis, descending=True)[_along(axis, x.ndim, slice(k))]
    return np.take_along_axis(x, indices, axis), indices


def index_add(x, indices, updates, axis):
    result, key = x.copy(), _along(axis, x.ndim, indices.astype(np.int64))
    # Left to broadcast the updates of a vector by itself, np.add.at gives garbage (NumPy 2.4).
    np.add.at(result, key, np.broadcast_to(updates, x[key].shape))
    return result


def _window(x, start, size, axis):
    start = min(max(int(start), 0), x.shape[axis] - size)
    return _along(axis, x.ndim, slice(start, start + size))


def dynamic_slice(x, start, size, axis):
    return x[_window(x, start, size, axis)]


def dynamic_update_slice(x, update, start, axis):
    result = x.copy()
    result[_window(x, start, update.shape[axis], axis)] = update
    return result


def vecdot(x1, x2, axis):
    return np.einsum("...i,...i", np.moveaxis(x1, axis, -1), np.moveaxis(x2, axis, -1))
