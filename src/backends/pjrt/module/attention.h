#pragma once

#include <optional>

#include "backends/pjrt/module/ops.h"

// Attention and its gradient: as cuDNN's fused call where that can take them, and otherwise as
// loops over blocks of scores.
namespace shardwise::pjrt {

// Dimensions of the operands, and of the scores.
enum AttentionDim : int64_t { kBatch, kHeads, kRows, kColumns };

// One device's share, in which each key head serves a whole group of query heads.
struct Attention {
  explicit Attention(const Step& step);

  int64_t queries() const { return q.shape()[kRows]; }
  int64_t keys() const { return k.shape()[kRows]; }
  Shape scores() const { return {q.shape()[kBatch], q.shape()[kHeads], queries(), keys()}; }

  const Step& step;
  Val q, k, v;
  double scale = 1;

  // It has length 1 in the dimensions along which it is broadcast.
  std::optional<Val> mask;

  // If attention is causal, the device's query i sees the keys up to i + lead.
  std::optional<PerReplica> lead;

  std::optional<Val> dropout_key;
  std::optional<Val> row_numbers;

  // Of a gradient. They hold zeros for the padding among the queries, as q and the mask do.
  Val out, logsumexp, dout;
};

// The shape of one device's mask, as Attention has it.
Shape mask_shape(const ir::Graph& graph, ir::ValueId mask);

// Whether the causal rule hides any key from any query.
bool is_causal(const ir::Graph& graph, const ir::Node& node);

// cudnn_attention.cpp
bool fits_cudnn(const Platform& platform, const ir::Graph& graph, const ir::Node& node);
Vals write_cudnn_attention(const Attention& attention);
int64_t cudnn_scratch_bytes(const ir::Graph& graph, const ir::Node& node);

// blockwise_attention.cpp
Vals write_blockwise_attention(const Attention& attention);
int64_t blockwise_scratch_bytes(const Platform& platform, const ir::Graph& graph,
                                const ir::Node& node);

}  // namespace shardwise::pjrt
