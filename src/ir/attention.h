#pragma once

#include <optional>

#include "ir/graph.h"

// What `attention` and `attention_grad` compute.
//
// q is (batch, heads, queries, width), k is (batch, kv_heads, keys, width), and v is the same with
// any width. Head h uses kv head h / (heads / kv_heads). The mask is added to the scaled scores; it
// is (batch, heads, queries, keys), of q's dtype or the logsumexp's. With `causal`, query i sees
// the keys up to i + keys - queries. logsumexp is (batch, heads, queries), of the scaled and masked
// scores; a row that sees no key gives zeros and -inf. For 16-bit floats, the weights are rounded
// to 16 bits before they meet v, and all else is computed in float32.
//
// With a key, a uint64 scalar, a weight is dropped where the uniform float32 number that this key
// draws for its position is below `dropout`, and the rest are scaled up. The key may be followed by
// an int64 vector that gives each row of the batch its number, where the batch is part of a larger
// one.
//
// dk and dv sum over the device's own queries. They are shaped like k and v or, with
// `per_query_head`, have one head for each query head, so that a cut may part a group of heads.
namespace shardwise::ir {

// Where the optional operands are.
struct AttentionOperands {
  AttentionOperands(const Op& op, const Types& operands);
  AttentionOperands(const Graph& graph, const Node& node)
      : AttentionOperands(*node.op, graph.types(node.operands)) {}

  size_t required = 0;  // how many come before them
  std::optional<size_t> mask;
  std::optional<size_t> key;
  std::optional<size_t> row_numbers;
};

// A uniform float32 number is this many of the top bits that Threefry gives, as a fraction.
constexpr int kUniformBits = 24;

// What dropout multiplies the weights that it keeps by.
inline double dropout_scale(double rate) { return rate < 1 ? 1 / (1 - rate) : 0; }

// Whether it is an attention_grad that sums dk and dv over groups of several query heads.
bool sums_head_groups(const Graph& graph, const Node& node);

}  // namespace shardwise::ir
