#pragma once

#include <string_view>

#include "ir/op.h"

// Every op, with its operands, {attributes} and results. Nothing broadcasts or promotes by itself.
// Axes count from 0. A flag is an integer, 0 or 1. All indices are global, also on one device.
namespace shardwise::ir::ops {

// The op of that name, or null.
const Op* find(std::string_view name);

// ---- Sources (ops/sources.cpp)

extern const Op parameter;  // {index, activation}: an input; made by Graph::add_input
extern const Op constant;   // {dtype, bits}: a scalar; `bits` is from element_bits
extern const Op iota;       // {length}: int64 0, 1, ..., length - 1

// ---- Elementwise (ops/elementwise.cpp)
//
// Results are NumPy's, special values included. Integers wrap round, and dividing one by zero gives
// zero. 16-bit floats are computed in float32 and rounded after every op.

// Floats, one operand. `round` takes ties to even.
extern const Op exp, expm1, log, log1p, log2, log10, sqrt, rsqrt, sin, cos, tan, asin, acos, atan,
    sinh, cosh, tanh, asinh, acosh, atanh, erf, sigmoid, floor, ceil, round, trunc;
// Floats, two operands.
extern const Op divide, atan2, hypot, copysign, nextafter;
// Floats and integers. `remainder` has the divisor's sign. An integer to a negative power is 0,
// unless the base is 1 or -1.
extern const Op negate, abs, sign, subtract, pow, floor_divide, remainder;
// Any dtype. On bool, add and maximum are "or", multiply and minimum "and". NaN wins an extreme.
extern const Op add, multiply, maximum, minimum;
// Any dtype, to bool.
extern const Op equal, not_equal, less, less_equal;
// Integers and bool.
extern const Op bit_not, bit_and, bit_or, bit_xor;
// Integers. shift_right is arithmetic if they are signed. A count that is negative, or the width or
// more, shifts everything out.
extern const Op shift_left, shift_right;

extern const Op select;    // (bool condition, if_true, if_false)
extern const Op convert;   // (x) {dtype}: float to integer truncates and saturates, NaN gives 0
extern const Op bitcast;   // (x) {dtype}: between dtypes of one size, other than bool
extern const Op threefry;  // (key, counter), all uint64: Threefry-2x32-20; word 0 is the low half

// ---- Views (ops/views.cpp)

// (x) {shape, dims}: x's dimension i is the result's dims[i], and has that length or 1. `dims`
// rises.
extern const Op broadcast;
extern const Op transpose;  // (x) {permutation}: result dimension i is x's permutation[i]
extern const Op reshape;    // (x) {shape}
extern const Op slice;      // (x) {starts, steps, shape}: steps are positive
extern const Op reverse;    // (x) {axes}

// ---- Indexing (ops/indexing.cpp)

// (base, pieces...) {starts, steps}: base with each piece written over it. The lists hold one entry
// per piece and dimension, piece after piece. Steps are positive; pieces lie inside the base and do
// not overlap. Padding and concatenating are this op on a broadcast scalar.
extern const Op update_slice;

// (table, indices...) {table_dims, index_dims, bounds}. The indices are int64 and have one shape;
// their dimension i is the result's index_dims[i]. The table's dimension i is the result's
// table_dims[i] or, where that is -1, is looked up by the next of the indices.
//
//   table[tokens]                    table_dims=[-1,2] index_dims=[0,1]
//   take_along_axis(x, i, axis=1)    table_dims=[0,-1] index_dims=[0,1]
//
// `bounds` says what an index outside [0, length) does: "fail" (reported when the result is read;
// otherwise as "drop"), "clamp", or "drop" (gives zero). So does an index outside a device's box.
// lookups.h has an optional attribute for tables in parts.
extern const Op gather;

// (table, updates, indices...) {table_dims, index_dims, bounds, combiner}: the inverse of gather,
// whose result `updates` is shaped like. `combiner` is "set", "sum", "product", "min" or "max".
// Updates apply in row-major order. One that falls outside the table, or the device's box, is
// skipped.
extern const Op scatter;

// (updates, indices...) {shape, table_dims, index_dims, bounds}: a "sum" scatter into zeros. Unlike
// scatter, its updates may be split. The compiler turns it into scatter before a backend sees it.
extern const Op scatter_sum;

// ---- Reductions and orderings (ops/reductions.cpp)
//
// A product of floats is recorded as `product` (products.h), which decomposes into these.

// (x) {axes, reducer}: drops the axes, which rise. No elements give the reducer's identity.
extern const Op reduce;
// (x) {axis, reducer, reverse}: inclusive running sum or product, within the device's box.
extern const Op cumulative;
// (x) {axis, descending} -> (values, int64 indices): stable; NaN counts as the largest.
extern const Op sort;
// (x) {axis, k} -> the first k of a descending sort. A device takes from its own box as many as its
// result's box holds.
extern const Op top_k;

// ---- Contractions (ops/contractions.cpp)

// (a, b) {lhs, rhs, result, dtype}: an einsum; the lists label each dimension with a small integer.
// A label is in two or three of the lists, once in each. `dtype` is the operands', or float32 for
// 16-bit floats; sums of those are kept in float32 either way. "ik,kj->ij" is [0,2] [2,1] [0,1].
extern const Op dot;

// Cross-correlation of floats, channels first, over 1 to 3 spatial dimensions. Groups have their
// own dimension: x is (batch, group, in, spatial...), w is (group, out, in, kernel...), and y is
// (batch, group, out, spatial...). All three take {strides, dilations, padding, shape}: `padding`
// is the zeros before each spatial dimension and `shape` the result's, so that in each such
// dimension y[o] sums w[k] * x[o * stride + k * dilation - padding], with x zero outside its box.
extern const Op conv;              // (x, w) -> y
extern const Op conv_input_grad;   // (dy, w) -> dx
extern const Op conv_weight_grad;  // (x, dy) -> dw

// ---- Composites (ops/activations.cpp, ops/norms.cpp, ops/attention.cpp)
//
// All on floats. A Target takes one as it is, widens it or decomposes it. 16-bit floats are
// computed in float32 and rounded once. Their logsumexp is float32, since 16 bits cannot hold it.

extern const Op gelu, gelu_tanh;            // (x), elementwise
extern const Op gelu_grad, gelu_tanh_grad;  // (x, dy) -> dx, elementwise

extern const Op softmax;       // (x) {axis, log}
extern const Op softmax_grad;  // (y, dy) {axis, log} -> dx

// Classes are on the last axis. Labels are int64; one outside [0, classes) fails as in gather. The
// logsumexp is kept in two parts, the largest logit and the rest, since adding them loses the rest
// at large logits. These, the loss and its gradient are shaped like labels, in a logsumexp's dtype.
extern const Op cross_entropy;       // (logits, labels) -> (loss, largest, rest)
extern const Op cross_entropy_grad;  // (logits, labels, largest, rest, dloss) -> dlogits

// Over the last axis; weight and bias are vectors.
extern const Op layer_norm;       // (x, weight, bias) {eps}
extern const Op layer_norm_grad;  // (x, weight, dy) {eps} -> (dx, dweight, dbias)
extern const Op rms_norm;         // (x, weight) {eps}
extern const Op rms_norm_grad;    // (x, weight, dy) {eps} -> (dx, dweight)

// (q, k, v, optional operands...) {scale, causal, ...} -> (out, logsumexp): see attention.h.
extern const Op attention;
// (q, k, v, out, logsumexp, dout, optional operands...) {the same, per_query_head} -> (dq, dk, dv).
extern const Op attention_grad;

// ---- Ops that hold regions (ops/repeat.cpp, ops/scan.cpp, ops/call.cpp)
//
// The others are in call.h, cond.h, while_loop.h, custom_gradient.h and experts.h.

// (carries..., invariants...) {body, trips} -> the carries after `trips` runs of `body`, a region
// whose inputs are the operands and whose outputs are the next carries.
extern const Op repeat;

// (carries..., xs..., invariants...) {body, carries, xs, length, reverse, models} -> (carries...,
// ys..., saved carries...). `carries` and `xs` are counts. `body` takes the operands, with one row
// along dimension 0 in place of each x, and returns the next carries and one row of each y. A saved
// carry has, in each row, the carry that went into that row's step. `reverse` starts from the last
// row. `models` names an operand for each of the first ys, which takes that operand's layout if
// their types are equal.
extern const Op scan;

// (operands...) {body} -> the outputs of `body`, which its gradient computes again.
extern const Op remat;

// ---- Only in the function of a shard_map, until it is lifted (ops/manual.cpp)
//
// Shapes are one device's, and the last operand stands for that device. A collective also has
// {axes, parts}: the mesh axes that it spans, and the product of their sizes.

extern const Op all_reduce;          // (x, device)
extern const Op all_gather;          // (x, device) {axis}
extern const Op reduce_scatter;      // (x, device) {axis}
extern const Op all_to_all;          // (x, device) {split, concat}
extern const Op collective_permute;  // (x, device) {sources}: one per destination, or -1
extern const Op axis_index;          // (device) -> an int32 scalar

// (operands..., device) {body, by} -> the gradients of the sum of the scalars that `body` gives, by
// the operands that `by` lists.
extern const Op shard_grad;

// ---- Markers (ops/markers.cpp): each returns the value of its first operand

extern const Op constrain;      // (x) {sharding}: in that layout, as is its gradient
extern const Op shard_like;     // (x, model): in the layout of `model`, which has x's shape
extern const Op stop_gradient;  // (x)
extern const Op barrier;        // (x): never merged with an equal node

// (x) {sharding}: x in that layout, as with constrain, but its gradient may have any layout.
extern const Op constrain_value;

// ---- Only in partitioned graphs (ops/markers.cpp)

// (x): a view of the part of x's box that the result's layout names.
extern const Op narrow;
// (x) {reduced, reducer}: the Exchange from x's layout to the result's. `reduced` lists mesh axes.
extern const Op exchange;
// (x): the same elements, dense. Elementwise.
extern const Op copy;

}  // namespace shardwise::ir::ops
