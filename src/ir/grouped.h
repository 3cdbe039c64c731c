#pragma once

#include "ir/op.h"

// Ops on rows whose counts are data, within a static capacity. The compiler writes mixtures of
// experts and lookups in split tables with them.
//
// Their tensors lead with two dimensions, (copies, parts). A *part* is a range of experts, and
// `part_starts` lists where each begins, and then their number. Each of the `copies` of the parts
// serves other tokens. One index of both dimensions is a *stack* of rows, normally one device's.
//
// `expected_rows` is how many rows of a stack are in use under an even routing, on average, and
// `busiest_rows` the same for the fullest stack. Plans count those; results do not depend on them.
namespace shardwise::ir::ops {

// (rows, matrices, sizes) {part_starts, dtype, expected_rows, busiest_rows}: (C, P, R, K) rows,
// (experts, K, N) matrices and (C, P, J) int64 sizes give (C, P, R, N). In a stack of part p, the
// first sizes[0] rows meet matrix part_starts[p], the next sizes[1] the matrix after it, and so on.
// J is the length of the longest part. No size is negative, those beyond a part's length are zero,
// and a stack's sum is at most R. The rows after the last group are not read, and give zeros.
// `dtype` is as for dot.
extern const Op grouped_dot;

// (a, b, sizes) {the same}: (C, P, R, K) and (C, P, R, N) give (experts, K, N). For each expert, it
// is the sum of the outer products of its rows, over all copies: zeros if it has none.
extern const Op grouped_outer;

// (base, rows, sent, received) {sharding, expected_rows, busiest_rows} -> base, with segments of
// rows from the other stacks of its copy written over it. base is (C, P, M, W) and rows is
// (C, P, N, W), of any one dtype.
//
// sent[c, s, d, j] is the j-th segment that stack s sends to stack d, as three int64: its first row
// in `rows`, its first row in `base`, and its length. `received` is the same table with s and d
// swapped, so that both ends know a segment. Segments lie inside both stacks, and those that reach
// one stack do not overlap. An empty segment may start anywhere from 0 to M or N.
//
// `sharding` is base's. It gives each device one stack, and may cut W. All operands are fetched in
// those cuts, so rows travel along the axes that cut P, between devices that agree in all others.
extern const Op ragged_exchange;

}  // namespace shardwise::ir::ops
