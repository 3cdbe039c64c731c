#pragma once

#include <optional>

#include "backends/pjrt/module/ops.h"
#include "ir/attention.h"

// Attention and its gradient: as cuDNN's fused call where that can take them, and otherwise as
// loops over blocks of scores.
namespace shardwise::pjrt {

// Dimensions of the operands, and of the scores.
enum AttentionDim : int64_t { kBatch, kHeads, kRows, kColumns };

// What hides keys from queries, besides the mask. Indices are the original ones, as int32.
struct Sight {
  // `scores` with -inf for what is hidden. Its first dimension is the batch, and its last two are
  // the queries and the keys.
  Val applied_to(Val scores) const;

  // For each query, the last key that it sees, unless all see all. Padding comes after any key.
  std::optional<Val> last;
  Val keys;
  int64_t window = 0;

  // (batch, queries) and (batch, keys), or neither.
  std::optional<Val> query_segments, key_segments;
};

// One device's share, in which each key head serves a whole group of query heads.
struct Attention {
  explicit Attention(const Step& step);

  int64_t queries() const { return q.shape()[kRows]; }
  int64_t keys() const { return k.shape()[kRows]; }
  Shape scores() const { return {q.shape()[kBatch], q.shape()[kHeads], queries(), keys()}; }

  const Step& step;
  ir::Visibility visibility;
  Val q, k, v;  // k and v hold zeros for their padding
  double scale = 1;

  // It has length 1 in the dimensions along which it is broadcast, and goes with the keys.
  std::optional<Val> mask;

  Sight sight;
  Val query_indices;

  std::optional<Val> dropout_key;
  std::optional<Val> row_numbers;

  // Of a gradient. They hold zeros for the padding among the queries, as q and the mask do.
  Val out, logsumexp, dout;
};

// The shape of one device's mask, as Attention has it.
std::optional<Shape> mask_shape(const ir::Graph& graph, const ir::Node& node);

// Whether the causal rule or a window hides any key from any query.
bool is_causal(const ir::Graph& graph, const ir::Node& node);

// Whether some device has fewer keys than another.
bool has_padded_keys(const ir::Graph& graph, const ir::Node& node);

// cudnn_attention.cpp, for what `cudnn_takes`
Vals write_cudnn_attention(const Attention& attention);
int64_t cudnn_scratch_bytes(const ir::Graph& graph, const ir::Node& node);

// blockwise_attention.cpp
Vals write_blockwise_attention(const Attention& attention);
int64_t blockwise_scratch_bytes(const Platform& platform, const ir::Graph& graph,
                                const ir::Node& node);

}  // namespace shardwise::pjrt
