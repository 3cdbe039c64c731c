#pragma once

#include "ir/builder.h"

// Mixtures of experts, as they are recorded. Once layouts are known, the compiler writes them with
// the ops of grouped.h, so no backend sees them.
namespace shardwise::ir {

namespace ops {

// (x, chosen, weights, params..., shared...) {body, params, entries} -> for each token, the sum
// over j of weights[j] * body(x, the params of expert chosen[j], shared), in the dtype of
// `weights`.
//
// x is (tokens..., width), and the next two are (tokens..., k). `chosen` is int64, and in range.
// There are `params` params, with the experts on dimension 0. `body` takes one row, of shape
// (1, width), and returns one.
//
// `entries` is 0, or the length of x's dimension 0 if each index of that has experts of its own, as
// under vmap. Those are equal blocks of the params, and `chosen` counts from its block's start.
extern const Op experts;

// (the same..., dy) {the same, wanted} -> the gradients by the operands that `wanted` lists.
// It runs the experts again, but the compiler merges that with a forward pass of the same operands.
extern const Op experts_grad;

}  // namespace ops

// The operands of both ops.
enum ExpertsOperand : int64_t { kTokens, kChosen, kWeights, kFirstParam };

inline bool is_mixture(const Op& op) { return &op == &ops::experts || &op == &ops::experts_grad; }

// Whether the graph has either op, at any depth.
bool has_mixture(const Graph& graph);

// Whether that operand has the tokens' dimensions, and whether it has the experts'.
bool has_tokens(const Op& op, const Attrs& attrs, int64_t operand);
bool has_experts(const Attrs& attrs, int64_t operand);

// The operand whose shape a result has, but for the width of `experts`' own.
int64_t operand_like(const Op& op, const Attrs& attrs, size_t result);

// `body` without its layouts, for one row, given that it was traced for `rows` of them. It takes
// every length that `rows` divides to count rows, so that must be a prime which no other length has
// as a factor. The result is null if it numbers its rows, as random numbers do.
Region for_one_row(const Graph& body, int64_t rows);

}  // namespace shardwise::ir
