#pragma once

#include <optional>

#include "backends/pjrt/module/attention.h"

// One of the custom calls that XLA's CUDA plugin hands to cuDNN.
namespace shardwise::pjrt {

// Whether cuDNN takes this node's dtype, widths and attributes on that platform.
bool cudnn_takes(const Platform& platform, const ir::Graph& graph, const ir::Node& node);

struct CudnnCall {
  // Gives (out, logsumexp), or with `dout` (dq, dk, dv).
  Vals write() const;

  Val q, k, v;
  std::optional<Val> dout;
  Val out, logsumexp;
  double scale = 1;

  // Added to the scores, in float32. The batch and the heads may share it.
  std::optional<Val> mask;

  // Query i sees the keys up to i, and only the last `window` of them unless that is 0.
  bool is_causal = false;
  int64_t window = 0;
};

}  // namespace shardwise::pjrt
