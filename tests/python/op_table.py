"""One row for each public op: its NumPy reference, and how to draw its arguments."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

import op_arguments as args
import references as ref
import shardwise as sw
from harness import DTYPES, FLOATS, INTEGERS, NUMBERS, Case
from op_arguments import binary, call, on_array, unary

BITS = (sw.bool, *INTEGERS)


@dataclass
class Row:
    name: str
    reference: Callable
    draw: Callable
    dtypes: tuple = DTYPES
    real: bool = False  # integers give float32
    exact: bool = False  # nothing is rounded
    gradient: bool = True
    elementwise: bool = False

    @property
    def function(self):
        return functools.reduce(getattr, self.name.split("."), sw)

    def case(self, draw):
        arguments = self.draw(draw)
        arrays = []
        sw.tree_map(lambda x: isinstance(x, np.ndarray) and arrays.append(x), arguments)

        def apply(function, values):
            values = iter(values)
            positional, named = sw.tree_map(
                lambda x: next(values) if isinstance(x, np.ndarray) else x, arguments
            )
            return function(*positional, **named)

        def reference(*values):
            if self.real:
                values = [x.astype(np.float64) if x.dtype == draw.dtype else x for x in values]
            return apply(self.reference, values)

        def describe(x):
            return f"{x.dtype}{list(x.shape)}" if isinstance(x, np.ndarray) else x

        return Case(
            ours=lambda *tensors: apply(self.function, tensors),
            reference=reference,
            arrays=arrays,
            description=f"{self.name}{sw.tree_map(describe, arguments)}",
            float_dtype=arguments[1].get(
                "dtype", draw.dtype if draw.dtype in FLOATS else sw.float32
            ),
            exact=self.exact,
        )


Elementwise = functools.partial(Row, elementwise=True)
Real = functools.partial(Elementwise, real=True)
Test = functools.partial(Elementwise, gradient=False)
Moves = functools.partial(Row, exact=True)
Counts = functools.partial(Row, gradient=False)
Creates = functools.partial(Row, gradient=False, exact=True)


def keeping_integers(function):
    return lambda x: function(x) if x.dtype in FLOATS else x


def shape_and_dtype(d):
    return call(d.shape(), dtype=d.dtype)


def diagonal(d, shape):
    return {"k": d.integer(-4, 4)}


def nextafter(d):
    """Between equal values, since the float64 reference has finer steps. See test_ops."""
    x = d.array(d.shape())
    return call(x, x.copy())


def nothing(d, shape):
    return {}


ROWS = [
    # Elementwise, of one operand
    Real("acos", np.arccos, unary(-0.9, 0.9)),
    Real("acosh", np.arccosh, unary(1.2, 9)),
    Real("asin", np.arcsin, unary(-0.9, 0.9)),
    Real("asinh", np.arcsinh, unary()),
    Real("atan", np.arctan, unary()),
    Real("atanh", np.arctanh, unary(-0.9, 0.9)),
    Real("cos", np.cos, unary(-9, 9)),
    Real("cosh", np.cosh, unary()),
    Real("erf", ref.erf, unary()),
    Real("exp", np.exp, unary()),
    Real("expm1", np.expm1, unary()),
    Real("log", np.log, unary(0.1, 9)),
    Real("log10", np.log10, unary(0.1, 9)),
    Real("log1p", np.log1p, unary(-0.9, 9)),
    Real("log2", np.log2, unary(0.1, 9)),
    Real("reciprocal", np.reciprocal, unary(0.1, 9)),
    Real("rsqrt", lambda x: 1 / np.sqrt(x), unary(0.1, 9)),
    Real("sin", np.sin, unary(-9, 9)),
    Real("sinh", np.sinh, unary()),
    Real("sqrt", np.sqrt, unary(0.1, 9)),
    Real("tan", np.tan, unary(-1.3, 1.3)),
    Real("tanh", np.tanh, unary()),
    Elementwise("abs", np.abs, unary()),
    Elementwise("ceil", keeping_integers(np.ceil), unary()),
    Elementwise("conj", np.copy, unary()),
    Elementwise("floor", keeping_integers(np.floor), unary()),
    Elementwise("negative", np.negative, unary(), NUMBERS),
    Elementwise("positive", np.copy, unary()),
    Elementwise("real", np.real, unary()),
    Elementwise("round", keeping_integers(np.round), unary()),
    Elementwise("sign", np.sign, unary(), NUMBERS),
    Elementwise("square", lambda x: x * x, unary()),
    Elementwise("trunc", keeping_integers(np.trunc), unary()),
    Row("imag", np.imag, unary()),
    Test("bitwise_invert", np.invert, unary(), BITS),
    Test("isfinite", np.isfinite, unary()),
    Test("isinf", np.isinf, unary()),
    Test("isnan", np.isnan, unary()),
    Test("logical_not", np.logical_not, unary()),
    Test("signbit", np.signbit, unary()),
    Test("stop_gradient", np.copy, unary()),
    # Elementwise, of several
    Real("atan2", np.arctan2, binary()),
    Real("copysign", np.copysign, binary()),
    Real("divide", np.divide, binary(second=(0.5, 3))),
    Real("hypot", np.hypot, binary()),
    Real("logaddexp", np.logaddexp, binary()),
    Elementwise("add", np.add, binary()),
    Elementwise("floor_divide", np.floor_divide, binary((-9, 9), (0.5, 3)), NUMBERS),
    Elementwise("maximum", np.maximum, binary()),
    Elementwise("minimum", np.minimum, binary()),
    Elementwise("multiply", np.multiply, binary()),
    Elementwise("pow", np.power, binary((0.5, 3), (0, 4)), NUMBERS),
    Elementwise("remainder", np.remainder, binary((-9, 9), (0.5, 3)), NUMBERS),
    Elementwise("subtract", np.subtract, binary(), NUMBERS),
    Test("bitwise_and", np.bitwise_and, binary((-99, 99), (-99, 99)), BITS),
    Test("bitwise_left_shift", np.left_shift, binary((-99, 99), (0, 7)), INTEGERS),
    Test("bitwise_or", np.bitwise_or, binary((-99, 99), (-99, 99)), BITS),
    Test("bitwise_right_shift", np.right_shift, binary((-99, 99), (0, 7)), INTEGERS),
    Test("bitwise_xor", np.bitwise_xor, binary((-99, 99), (-99, 99)), BITS),
    Test("equal", np.equal, binary()),
    Test("greater", np.greater, binary()),
    Test("greater_equal", np.greater_equal, binary()),
    Test("less", np.less, binary()),
    Test("less_equal", np.less_equal, binary()),
    Test("logical_and", np.logical_and, binary()),
    Test("logical_or", np.logical_or, binary()),
    Test("logical_xor", np.logical_xor, binary()),
    Test("nextafter", np.nextafter, nextafter, FLOATS),
    Test("not_equal", np.not_equal, binary()),
    Moves("clip", np.clip, args.clip, NUMBERS),
    Moves("where", np.where, args.where),
    # Creation
    Creates("arange", np.arange, args.arange, NUMBERS),
    Creates(
        "astype",
        lambda x, dtype: x.astype(dtype),
        on_array(lambda d, _: {"dtype": d.pick(*DTYPES)}, limits=(0, 99)),
    ),
    Creates("empty", np.zeros, shape_and_dtype),
    Creates("empty_like", np.zeros_like, unary()),
    Creates("eye", np.eye, lambda d: call(d.length(), d.length(), d.integer(-5, 5), dtype=d.dtype)),
    Creates("full", np.full, lambda d: call(d.shape(), args.number(d), dtype=d.dtype)),
    Creates("full_like", np.full_like, on_array(lambda d, _: {"fill_value": args.number(d)})),
    Counts("linspace", np.linspace, args.linspace, FLOATS),
    Creates("ones", np.ones, shape_and_dtype),
    Creates("ones_like", np.ones_like, unary()),
    Creates("zeros", np.zeros, shape_and_dtype),
    Creates("zeros_like", np.zeros_like, unary()),
    Moves("meshgrid", np.meshgrid, args.meshgrid),
    Moves("tril", np.tril, on_array(diagonal, 2)),
    Moves("triu", np.triu, on_array(diagonal, 2)),
    # Manipulation
    Moves("broadcast_arrays", np.broadcast_arrays, args.several),
    Moves("broadcast_to", np.broadcast_to, args.broadcast_to),
    Moves("concat", np.concatenate, args.concat),
    Moves("expand_dims", np.expand_dims, on_array(lambda d, s: {"axis": d.axis(len(s) + 1)})),
    Moves("flip", np.flip, on_array(lambda d, s: {"axis": d.axes(len(s))})),
    Moves("matrix_transpose", lambda x: x.swapaxes(-1, -2), on_array(nothing, 2)),
    Moves("moveaxis", np.moveaxis, on_array(args.moveaxis)),
    Moves(
        "pad",
        lambda x, pad_width, value: np.pad(x, pad_width, constant_values=value),
        on_array(args.pad, 1),
    ),
    Moves("permute_dims", np.transpose, on_array(lambda d, s: {"axes": d.permutation(len(s))})),
    Moves("repeat", np.repeat, on_array(args.repeat, 1)),
    Moves("reshape", np.reshape, args.reshape),
    Moves("roll", np.roll, on_array(args.roll, 1)),
    Moves("squeeze", np.squeeze, args.squeeze),
    Moves("stack", np.stack, args.stack),
    Moves("tile", np.tile, args.tile),
    Moves("unstack", lambda x, axis: list(np.moveaxis(x, axis, 0)), on_array(args.one_axis, 1, 1)),
    # Lookups
    Moves("dynamic_slice", ref.dynamic_slice, on_array(args.dynamic_slice, 1)),
    Moves("dynamic_update_slice", ref.dynamic_update_slice, on_array(args.dynamic_update_slice, 1)),
    Row("index_add", ref.index_add, args.index_add),
    Moves("take", lambda x, indices, axis: x.take(indices.astype(int), axis), args.take),
    Moves("take_along_axis", np.take_along_axis, args.take_along_axis),
    # Contractions
    Row("einsum", np.einsum, args.einsum),
    Row("matmul", np.matmul, args.matmul),
    Row("tensordot", np.tensordot, args.tensordot),
    Row("vecdot", ref.vecdot, args.vecdot),
    # Statistics
    Counts("all", np.all, on_array(args.reduction)),
    Counts("any", np.any, on_array(args.reduction)),
    Counts("count_nonzero", np.count_nonzero, on_array(args.reduction)),
    Row("cumulative_prod", ref.running(np.cumprod, 1), on_array(args.scan, 1, limits=(-1.5, 1.5))),
    Row("cumulative_sum", ref.running(np.cumsum, 0), on_array(args.scan, 1)),
    Row("diff", np.diff, args.diff),
    Row("logsumexp", ref.logsumexp, on_array(args.reduction, least=1), real=True),
    Moves("max", np.max, on_array(args.reduction, least=1)),
    Row("mean", np.mean, on_array(args.reduction, least=1)),
    Moves("min", np.min, on_array(args.reduction, least=1)),
    Row("prod", np.prod, on_array(args.reduction, limits=(0.5, 1.5))),
    Row("std", ref.spread(np.std), on_array(args.spread, least=1)),
    Row("sum", np.sum, on_array(args.reduction)),
    Row("var", ref.spread(np.var), on_array(args.spread, least=1)),
    # Searching and sorting
    Counts("argmax", np.argmax, on_array(args.arg_reduction, 1, 1)),
    Counts("argmin", np.argmin, on_array(args.arg_reduction, 1, 1)),
    Counts("argsort", ref.argsort, on_array(args.ordering, 1)),
    Counts("searchsorted", np.searchsorted, args.searchsorted),
    Moves("sort", ref.sort, on_array(args.ordering, 1)),
    Moves("top_k", ref.top_k, on_array(args.top_k, 1)),
    # Layers
    Row("nn.attention", ref.attention, args.attention, FLOATS),
    Row("nn.conv2d", ref.conv2d, args.conv2d, FLOATS),
    Row("nn.experts", ref.experts, args.experts, FLOATS),
    Row("nn.cross_entropy", ref.cross_entropy, args.cross_entropy, FLOATS),
    Real("nn.gelu", ref.gelu, on_array(lambda d, _: {"approximate": d.chance()})),
    Row("nn.layer_norm", ref.layer_norm, args.norm("weight", "bias"), real=True),
    Row("nn.log_softmax", ref.log_softmax, on_array(args.one_axis, 1), real=True),
    Moves("nn.max_pool2d", ref.max_pool2d, args.max_pool2d, NUMBERS),
    Elementwise("nn.relu", lambda x: np.maximum(x, np.zeros_like(x)), unary()),
    Row("nn.rms_norm", ref.rms_norm, args.norm("weight"), real=True),
    Real("nn.sigmoid", ref.sigmoid, unary()),
    Real("nn.silu", lambda x: x * ref.sigmoid(x), unary()),
    Row("nn.softmax", ref.softmax, on_array(args.one_axis, 1), real=True),
]
BY_NAME = {row.name: row for row in ROWS}
