#pragma once

#include <optional>
#include <vector>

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
// The operands that may follow the required ones are, in this order: the mask; the int64 segments
// of the queries and of the keys, (batch, queries) and (batch, keys), which hide a key from the
// queries of other segments; and those of dropout. Two attributes may be left out. `window`, which
// needs `causal`, keeps only that many of the last keys that a query would see. `boolean_mask`
// promises that the mask holds only 0 and -inf.
//
// With a key, a uint64 scalar, a weight is dropped where the uniform float32 number that this key
// draws for its position is below `dropout`, and the rest are scaled up. The key may be followed by
// an int64 vector that gives each row of the batch its number, where the batch is part of a larger
// one.
//
// dk and dv sum over the device's own queries. They are shaped like k and v or, with
// `per_query_head`, have one head for each query head, so that a cut may part a group of heads.
//
// In a partitioned graph, a device attends to the keys in its box, and three more attributes may
// be there. `query_order` and `key_order` say that the rows are some of the original ones, in
// another order: each holds the original length, and then the begin and end of each run of rows.
// The mask's rows go with the queries, but its columns stay the original keys. `partial` says that
// the queries see other keys too, which a gradient's logsumexp includes. A forward node may then
// have a third result, shaped like the logsumexp: the sum of e^(score - logsumexp). That is 1,
// unless rounding has lost the sum from the logsumexp, or the row sees no key.
namespace shardwise::ir {

// Where the optional operands are.
struct AttentionOperands {
  AttentionOperands(const Op& op, const Types& operands);
  AttentionOperands(const Graph& graph, const Node& node)
      : AttentionOperands(*node.op, graph.types(node.operands)) {}

  size_t required = 0;  // how many come before them
  std::optional<size_t> mask;
  std::optional<size_t> segments;  // of the queries; those of the keys are next
  std::optional<size_t> key;
  std::optional<size_t> row_numbers;
};

// The factors of both ops.
namespace attention_factor {
enum : int64_t { kBatch, kHead, kQuery, kKey, kWidth, kValueWidth };
}  // namespace attention_factor

bool is_attention(const Node& node);

// Consecutive rows of a device's box, counted from its start, and their original indices.
struct Run {
  Range rows;
  Range indices;
};

// The original indices of the rows of q, or of k and v.
class RowOrder {
 public:
  // `runs` is the attribute, or empty for rows that are in their original order.
  RowOrder(int64_t length, Ints runs);

  // The attribute for these runs of a sequence of that length.
  static Ints attribute(int64_t length, const std::vector<Range>& runs);

  bool is_original() const { return runs_.empty(); }
  int64_t original_length() const { return length_; }
  std::vector<Run> runs_in(const Range& box) const;

 private:
  int64_t length_;
  Ints runs_;
};

// Which keys a query sees, as far as their indices decide it.
struct Visibility {
  Visibility(const Attrs& attrs, const Shape& q, const Shape& k);
  Visibility(const Graph& graph, const Node& node)
      : Visibility(node.attrs, graph.shape(node.operands[0]), graph.shape(node.operands[1])) {}

  // A causal query i sees the keys up to i + lead().
  int64_t lead() const { return keys.original_length() - queries.original_length(); }

  // The keys that any of these queries sees, and how many pairs see each other. All are original
  // indices.
  Range seen_by(const Range& some_queries) const;
  double pairs(const Range& some_queries, const Range& some_keys) const;

  RowOrder queries;
  RowOrder keys;
  bool is_causal = false;
  int64_t window = 0;  // or 0, if there is none that hides anything
  bool is_partial = false;
};

// Whether the node has a mask that may hold other numbers than 0 and -inf. A huge one rounds the
// sum out of a logsumexp, so that partial attentions could not be merged.
bool has_additive_mask(const Graph& graph, const Node& node);

// A uniform float32 number is this many of the top bits that Threefry gives, as a fraction.
constexpr int kUniformBits = 24;

// What dropout multiplies the weights that it keeps by.
inline double dropout_scale(double rate) { return rate < 1 ? 1 / (1 - rate) : 0; }

// Whether it is an attention_grad that sums dk and dv over groups of several query heads.
bool sums_head_groups(const Graph& graph, const Node& node);

}  // namespace shardwise::ir
