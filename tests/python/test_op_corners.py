"""What random values never hit: ties, kinks, NaN, infinities and long 16-bit sums."""

import numpy as np
import pytest

import shardwise as sw
from harness import assert_matches, boxes
from shardwise import nn

INF, NAN = np.inf, np.nan
LINE = sw.Mesh({"x": 3})


def split(values, dtype=np.float32):
    array = np.asarray(values, dtype)
    return sw.shard(array, LINE, (None,) * (array.ndim - 1) + ("x",))


# PyTorch's choices, where the derivative is not defined.
GRADIENTS = {
    "max shares ties": (sw.max, [3, 1, 3, 3, 3], [0.25, 0, 0.25, 0.25, 0.25]),
    "maximum shares ties": (lambda x: sw.maximum(x, 1), [0, 1, 2], [0, 0.5, 1]),
    "relu": (nn.relu, [-1, 0, 1], [0, 0, 1]),
    "abs": (sw.abs, [-1, 0, 1], [-1, 0, 1]),
    "clip": (lambda x: sw.clip(x, 0, 1), [-1, 0, 1, 2], [0, 1, 1, 0]),
    "square": (lambda x: x**2, [-1, 0, 2], [-2, 0, 4]),
    "power of zero": (lambda x: x**0, [-1, 0, 2], [0, 0, 0]),
    "product with a zero": (sw.prod, [2, 0, 3], [0, 6, 0]),
    "running product with a zero": (sw.cumulative_prod, [2, 0, 3], [1, 8, 0]),
    "std of equal values": (sw.std, [2, 2, 2], [0, 0, 0]),
    "logsumexp": (sw.logsumexp, [-INF, 1000, 1000], [0, 0.5, 0.5]),
    "logaddexp": (lambda x: sw.logaddexp(x, 0), [-INF, 0, 1000], [0, 0.5, 1]),
    "stop_gradient": (lambda x: x * sw.stop_gradient(x), [1, 2, 3], [1, 2, 3]),
    "pooling takes the first": (
        lambda x: nn.max_pool2d(x, 2),
        [[[0, 1], [1, 1]]],
        [[[0, 1], [0, 0]]],
    ),
    "ignored rows": (
        lambda x: nn.cross_entropy(x, [-100, 0]),
        [[-INF, 1e30], [0, 0]],
        [[0, 0], [-0.5, 0.5]],
    ),
    "only ignored rows": (lambda x: nn.cross_entropy(x, [-100], [1, 2]), [[1, 2]], [[0, 0]]),
}


@pytest.mark.parametrize("name", GRADIENTS)
def test_gradient(name):
    function, x, expected = GRADIENTS[name]
    assert_matches(sw.grad(lambda x: sw.sum(function(x)))(split(x)), expected)


VALUES = {
    "argmax finds the first NaN": (sw.argmax, [1, INF, NAN, NAN], 2),
    "argmin finds the first NaN": (sw.argmin, [1, -INF, NAN, NAN], 2),
    "argmax of -inf": (sw.argmax, [-INF, -INF], 0),
    "NaN sorts last": (sw.argsort, [NAN, INF, 0, -INF], [3, 2, 1, 0]),
    "searching NaN": (lambda x: sw.searchsorted(x, [NAN, INF, 0]), [0, INF, NAN, NAN], [2, 1, 0]),
    "clip keeps NaN": (lambda x: sw.clip(x, 0, [1, NAN, 1]), [NAN, 0, 5], [NAN, NAN, 1]),
    "crossed clip": (lambda x: sw.clip(x, 2, 1), [0, 3], [1, 1]),
    "clip beyond the dtype": (lambda x: sw.clip(x.astype(sw.uint8), -5, 300), [0, 255], [0, 255]),
    "logsumexp": (lambda x: sw.logsumexp(x, 1), [[-INF, -INF], [INF, 0]], [-INF, INF]),
    "logsumexp of nothing": (sw.logsumexp, [], -INF),
    "mean of nothing": (sw.mean, [], NAN),
    "variance of one": (lambda x: sw.var(x, correction=1), [1], NAN),
    "variance far from zero": (sw.var, [1e6, 1e6 + 1, 1e6 + 2], 2 / 3),
    "softmax": (nn.softmax, [-INF, 1000, 1000], [0, 0.5, 0.5]),
    "gelu and silu": (lambda x: nn.gelu(x) + nn.silu(x), [-1e4, 1e4, NAN], [0, 2e4, NAN]),
    "pooling keeps NaN": (lambda x: nn.max_pool2d(x, 2), [[[0, NAN], [5, 1]]], [[[NAN]]]),
}


@pytest.mark.parametrize("name", VALUES)
def test_value(name):
    function, x, expected = VALUES[name]
    assert_matches(function(split(x)), expected)


@pytest.mark.parametrize("exponent", [0, 1, 2, 3, 4, 5, 0.5, -0.5, -1, -2, 1.5])
def test_fixed_exponents(exponent):
    array = np.array([-2, 0, 0.5, 3, INF, NAN])
    with np.errstate(all="ignore"):
        assert_matches(split(array) ** exponent, array**exponent)


@pytest.mark.parametrize("dtype", [sw.float16, sw.bfloat16], ids=str)
def test_long_sums_of_16_bit_floats(dtype):
    x = split(np.tile([30, 34], 4096), dtype)
    assert (sw.mean(x).item(), sw.var(x).item()) == (32, 4)
    assert sw.vecdot(x / 32, sw.ones_like(x)).item() == 8192
    assert_matches(sw.logsumexp(x), np.log(4096) + np.logaddexp(30, 34))
    assert_matches(nn.cross_entropy(sw.zeros((70_000, 4), dtype), sw.zeros(70_000, "int8")), 1.3863)


@pytest.mark.parametrize("sizes", [[0, 1, 2], [3, 0, 0], [2, 0, 1]])
def test_a_scan_with_as_many_elements_as_parts(sizes):
    x = sw.shard(np.array([2, 3, 4]), LINE, (sw.Split("x", sizes=sizes),))
    assert sw.cumulative_prod(x).tolist() == [2, 6, 24]


def test_a_fully_masked_row_gives_zeros_and_a_finite_gradient():
    x, mask = split(np.ones((1, 1, 2, 3))), np.array([[False, False], [True, False]])
    assert nn.attention(x, x, x, mask=mask).tolist() == [[[[0, 0, 0], [1, 1, 1]]]]
    gradient = sw.grad(lambda x: sw.sum(nn.attention(x, x, x, mask=mask)))(x)
    assert_matches(gradient, [[[[1, 1, 1], [0, 0, 0]]]])


@pytest.mark.parametrize("spec", [(None, None, None, None), (None, None, "x", None)])
@pytest.mark.parametrize("hidden", [-1e9, np.finfo(np.float32).min])
def test_a_row_under_a_huge_finite_mask_has_the_gradient_of_a_softmax(normal, trio, hidden, spec):
    q, k, v, weights = (normal(1, 2, 70, 8) for _ in range(4))
    mask = np.zeros((70, 70), np.float32)
    mask[[3, 66]] = mask[10, :50] = hidden

    def gradients(attend):
        operands = [sw.asarray(q), sw.shard(k, trio, spec), sw.shard(v, trio, spec)]
        return sw.grad(lambda operands: sw.sum(attend(*operands) * weights))(operands)

    fused = gradients(lambda q, k, v: nn.attention(q, k, v, mask=mask, scale=0.5))
    plain = gradients(lambda q, k, v: nn.softmax(q @ k.mT * 0.5 + mask) @ v)
    for got, expected in zip(fused, plain, strict=True):
        np.testing.assert_allclose(got.numpy(), expected.numpy(), atol=1e-4)


def test_a_label_out_of_range_fails_the_loss():
    with pytest.raises(IndexError):
        nn.cross_entropy(split(np.ones((2, 5))), [1, 5]).item()


def test_einsum_contracts_in_a_sensible_order():
    tall = sw.ones((200_000, 2))
    assert_matches(sw.einsum("ij,kj,k->i", tall, tall, tall[:, 0]), np.full(200_000, 400_000))


def test_ranges_of_large_integers():
    assert sw.arange(2**63 - 2, 2**63 + 1, dtype=sw.uint64).tolist()[-1] == 2**63
    assert sw.arange(-(2**63), 2**63 - 1, 2**62).tolist() == [-(2**63), -(2**62), 0, 2**62]
    assert sw.linspace(0, 0.3, 4, dtype=sw.float64).tolist()[-1] == 0.3


def test_only_like_functions_carry_the_annotation():
    x = split(np.ones((2, 7)))
    for y in [sw.zeros_like(x), sw.full_like(x, 3, sw.int8), sw.empty_like(x)]:
        assert (y.annotation, boxes(y)) == (x.annotation, boxes(x))
    for y in [+x, x**1, x.reshape(2, 7), x.astype(x.dtype), sw.concat([x]), sw.sum(x, ())]:
        assert y.annotation is None
        y += 1
    assert_matches(x, np.ones((2, 7)))


def test_creation_on_a_device():
    assert sw.arange(5, device=LINE).device == LINE
    assert sw.zeros(3, device=split([1]).device).tolist() == [0, 0, 0]


def test_new_scalars_reuse_the_program():
    x, compiles = split(np.ones((4, 4))), []
    for n in range(3):
        sw.reset_metrics()
        y = sw.clip(x, n, n + 0.5) + sw.full(4, n) + sw.arange(n, n + 4) + sw.tril(x, n)
        y += nn.dropout(x, n / 2, n) + sw.random.integers(n, 4, n, 9) + sw.dynamic_slice(x, n, 1)
        sw.sync(sw.pad(y, 1, value=n))
        del y
        compiles.append(sw.metrics()["compiles"])
    assert compiles[2] == 0


METHODS = [
    lambda x: x.sum(1, keepdims=True),
    lambda x: x.mean((0, 2)),
    lambda x: x.max(0) - x.min() + x.prod(0),
    lambda x: x.var(1, ddof=1) + x.std(),
    lambda x: x.argmax(1) + x.argmin(),
    lambda x: (x > 0).all(0) | (x > 1).any(),
    lambda x: x.cumsum() + x.cumprod(1).ravel(),
    lambda x: x.reshape(6, -1) + x.reshape((6, 4)),
    lambda x: x.transpose(1, 0, 2) + x.transpose((1, 0, 2)) + x.swapaxes(0, 1),
    lambda x: x.transpose() + x.T,
    lambda x: x[:1].squeeze().flatten().astype(np.float64),
    lambda x: x.copy().clip(0, 1) + x.round() + abs(-x),
    lambda x: x.take([1, 0], 1).repeat(2, 0).argsort(),
    lambda x: np.sum(x) + np.mean(x, axis=0) + np.std(x) + np.max(x) + np.argmax(x) / 2,
]


@pytest.mark.parametrize("method", METHODS)
def test_methods_match_an_ndarray(method):
    array = np.random.default_rng(0).standard_normal((2, 3, 4), np.float32)
    result = method(split(array))
    assert isinstance(result, sw.Tensor)
    assert_matches(result, method(array))


# Each is a function, and the centre and spread of its argument.
SENSITIVE = {
    "cross-entropy": (lambda x: nn.cross_entropy(x, sw.arange(32)), -100, 4),
    "attention": (lambda x: nn.attention(*[x[None, None]] * 2, sw.sin(x)[None, None]), 3, 0.3),
    "rsqrt of little": (sw.rsqrt, 6e-4, 1e-5),
    "rsqrt of much": (lambda x: sw.rsqrt(x) * 1000, 2e4, 100),
    "atan": (lambda x: sw.atan(x) * 1000, 400, 10),
    "atan2": (lambda x: sw.atan2(x, 300.0), 400, 10),
}


@pytest.mark.parametrize("dtype", [sw.bfloat16, sw.float16], ids=str)
@pytest.mark.parametrize("name", SENSITIVE)
def test_16_bit_gradients_keep_their_intermediate_values_wide(name, dtype, normal):
    function, centre, spread = SENSITIVE[name]
    values = (normal(32, 64) * spread + centre).astype(dtype)
    gradient = sw.grad(lambda x: sw.sum(function(x), dtype=sw.float64))
    actual, expected = (
        gradient(sw.shard(values.astype(each), LINE, ("x", None))).numpy().astype(np.float64)
        for each in (dtype, np.float64)
    )
    assert np.linalg.norm(actual - expected) < 0.01 * np.linalg.norm(expected)


@pytest.mark.parametrize(
    "function, curvature",
    [(lambda x: sw.logaddexp(x, 0.0), 0.25), (nn.silu, 0.5), (lambda x: x**2, 2)],
)
def test_second_derivatives_at_zero(function, curvature):
    slope = sw.grad(lambda x: sw.sum(function(x)))
    assert_matches(sw.grad(lambda x: sw.sum(slope(x)))(split([0, 0])), [curvature] * 2)
