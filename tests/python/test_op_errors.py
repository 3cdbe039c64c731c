"""A wrong call raises at once, and names the op, then the shapes, then the way out."""

import re

import numpy as np
import pytest

import shardwise as sw
from shardwise import nn

X = np.zeros((4, 6), np.float32)
INTS = np.zeros(4, np.int8)
IMAGE = np.zeros((2, 4, 5, 5), np.float32)
HUGE = 2**62

SHAPE_ERRORS = [
    (sw.add, (X, X.T), "(4, 6) and (6, 4) do not broadcast"),
    (sw.greater, (X, X.T), "(4, 6) and (6, 4)"),
    (sw.pow, (INTS, -1), "power -1"),
    (sw.zeros, ((2, -1),), "(2, -1)"),
    (sw.zeros, ((HUGE, HUGE),), "more than 2**58"),
    (sw.ones, ((1,) * 33,), "33 dimensions"),
    (sw.arange, (0, 5, 0), "steps of 0"),
    (sw.arange, (0, np.inf), "to inf"),
    (sw.arange, (0, np.nan), "to nan"),
    (sw.arange, (0, 300, 1, sw.uint8), "do not fit in uint8"),
    (sw.linspace, (0, 1, -1), "num is -1"),
    (sw.eye, (-1,), "(-1, -1)"),
    (sw.full, ((2,), np.nan, sw.int32), "nan does not fit"),
    (sw.tril, (INTS,), "(4,)"),
    (sw.reshape, (X, (5, -1)), "(4, 6) cannot become (5, -1)"),
    (sw.reshape, (X, (-1, -1)), "(-1, -1)"),
    (sw.reshape, (X[:0], (0, -1)), "(0, -1)"),
    (sw.broadcast_to, (X, (6,)), "(4, 6), which does not broadcast to (6,)"),
    (sw.permute_dims, (X, (0,)), "do not cover shape (4, 6)"),
    (sw.permute_dims, (X, (0, -2)), "twice"),
    (sw.moveaxis, (X, (0, 1), 0), "(0, 1)"),
    (sw.squeeze, (X, 0), "(4, 6) has length 4"),
    (sw.expand_dims, (X, 3), "from -3 to 2"),
    (sw.concat, ([X, X.T],), "(4, 6) and (6, 4)"),
    (sw.concat, ([],), "no tensors"),
    (sw.stack, ([X, X[1:]],), "(4, 6) and (3, 6)"),
    (sw.roll, (X, (1, 2, 3), (0, 1)), "(1, 2, 3)"),
    (sw.repeat, (X, [1, 2, 3, 4], 0), "depend on values"),
    (sw.repeat, (X, 2**57), "more than 2**58"),
    (sw.tile, (X, (-1,)), "is -1"),
    (sw.pad, (X, [(1, 1)] * 3), "3 pairs for shape (4, 6)"),
    (sw.pad, (X, (-1, 0)), "is -1"),
    (sw.pad, (X, HUGE), "2**58"),
    (sw.roll, (X, 10**30), "beyond 64 bits"),
    (sw.sum, (X, 2), "axis 2 is out of range for shape (4, 6)"),
    (sw.max, (X[:0], 0), "(0, 6) has no elements"),
    (sw.argmin, (X[:0],), "(0, 6) has no elements"),
    (sw.cumulative_sum, (X,), "no axis for shape (4, 6)"),
    (sw.sort, (1.0,), "shape ()"),
    (sw.top_k, (X, 7), "k is 7, for axis 1 of shape (4, 6)"),
    (sw.searchsorted, (X, 1), "(4, 6)"),
    (sw.take_along_axis, (X, INTS), "(4, 6) and indices (4,)"),
    (sw.index_add, (X, INTS, X.T), "(6, 4), which does not broadcast to (4, 6)"),
    (sw.dynamic_slice, (X, 0, 5), "size is 5"),
    (sw.dynamic_slice, (X, INTS, 1), "start has shape (4,)"),
    (sw.dynamic_update_slice, (X, X.T, 0), "(4, 6) and update (6, 4)"),
    (sw.matmul, (X, X), "(4, 6) and (4, 6)"),
    (sw.matmul, (X[:, :1], X), "(4, 1) and (4, 6)"),
    (sw.matmul, (IMAGE, IMAGE[:, :3]), "(2, 4, 5, 5) and (2, 3, 5, 5)"),
    (sw.matmul, (X, 2.0), "scalar"),
    (sw.tensordot, (X, X, 1), "(4, 6) and (4, 6)"),
    (sw.vecdot, (X, X.T), "(4, 6) and (6, 4)"),
    (sw.einsum, ("ij,jk", X, X), "(4, 6) and (4, 6)"),
    (sw.einsum, ("ii", X), "(4, 6)"),
    (sw.einsum, ("ijk", X), "(4, 6)"),
    (sw.einsum, ("ij,jk", X), "for 2 operands"),
    (sw.einsum, ("ij->k", X), "no operand has"),
    (sw.einsum, ("ij->ii", X), "twice"),
    (sw.einsum, ("i.j", X), "cannot read"),
    (sw.nonzero, (X,), "(4, 6)"),
    (sw.unique_values, (X,), "depend on values"),
    (nn.softmax, (X, 2), "(4, 6)"),
    (nn.layer_norm, (X, X[0], X[0, 1:]), "(4, 6) and bias has (5,)"),
    (nn.rms_norm, (X, X[0], -1.0), "eps is -1"),
    (nn.dropout, (X, 1.5, 0), "rate is 1.5"),
    (nn.attention, (X, X, X), "(batch, heads, sequence, width)"),
    (nn.attention, (IMAGE, IMAGE[:, :3], IMAGE[:, :3]), "heads that divides"),
    (nn.attention, (IMAGE, IMAGE, IMAGE, False, X), "(4, 6), which does not broadcast"),
    (nn.attention, (IMAGE, IMAGE, IMAGE, True, None, None, 0), "window is 0"),
    (nn.attention, (IMAGE, IMAGE, IMAGE, True, None, None, None, INTS), "in shape (2, 5)"),
    (nn.cross_entropy, (X.T, INTS), "(6, 4) and labels (4,)"),
    (nn.conv2d, (IMAGE, IMAGE[:, :3]), "(2, 4, 5, 5) and weight (2, 3, 5, 5)"),
    (nn.conv2d, (IMAGE, IMAGE, None, 0), "stride is 0"),
    (nn.conv2d, (IMAGE, IMAGE, None, 2, "same"), "stride of 1"),
    (nn.conv2d, (IMAGE, IMAGE, None, 1, 0, 2), "spans (9, 9)"),
    (nn.max_pool2d, (IMAGE, 2, 2, 2), "half the kernel"),
    (nn.max_pool2d, (IMAGE, 2**40, 1, 2**39), "at most 4096"),
    (nn.max_pool2d, (IMAGE[..., :0], 2, 1, 1), "(2, 4, 5, 0)"),
    (nn.max_pool2d, (X, 2), "(4, 6)"),
    (sw.random.normal, ((), 3), "seed is empty"),
    (sw.random.uniform, (INTS, 3), "(4,)"),
    (sw.random.integers, (0, 3, 5, 5), "[5, 5)"),
    (sw.random.integers, (0, 3, 0, 257, sw.uint8), "does not fit in uint8"),
]

DTYPE_ERRORS = [
    (sw.bitwise_and, (X, X), "not float32"),
    (sw.bitwise_left_shift, (X > 0, X > 0), "not bool"),
    (sw.subtract, (X > 0, X > 0), "bool"),
    (sw.take, (X, X), "not float32"),
    (sw.dynamic_slice, (X, 0.5, 1), "float 0.5"),
    (sw.sum, (X, 0.5), "float"),
    (sw.zeros, ("ab",), "str"),
    (sw.finfo, (sw.int8,), "iinfo"),
    (nn.cross_entropy, (X, X[:, 0]), "labels must hold integers"),
    (nn.attention, (IMAGE, IMAGE, IMAGE, False, 1), "mask is int64"),
    (nn.attention, (IMAGE, IMAGE, IMAGE, True, None, None, None, X), "segments"),
    (sw.random.normal, (0.5, 3), "float 0.5"),
    (sw.random.normal, (0, 3, sw.int32), "int32"),
]

CASES = [(sw.ShapeError, *case) for case in SHAPE_ERRORS]
CASES += [(sw.DTypeError, *case) for case in DTYPE_ERRORS]


@pytest.mark.parametrize(
    "error, function, arguments, text", CASES, ids=[case[1].__name__ for case in CASES]
)
def test_a_wrong_call(error, function, arguments, text):
    with pytest.raises(error, match=rf"^{function.__name__}: .*{re.escape(text)}") as caught:
        function(*arguments)
    assert ". " in str(caught.value), "no way out follows the cause"
