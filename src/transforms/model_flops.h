#pragma once

#include <vector>

#include "shardwise/tensor.h"

namespace shardwise {

// The flops of the matmuls, convolutions and attention that lead to `results`, and of their
// gradients by `trained`, as MFU counts them: on whole tensors, and with nothing done twice. It
// reads the recorded graph, as far back as `from` if that is given, and computes nothing.
//
//   x @ w costs 2mkn. With w trained that is 4mkn, and 6mkn if x too depends on what is trained.
double model_flops(const std::vector<Tensor>& results, const std::vector<Tensor>& trained,
                   const std::vector<Tensor>& from = {});

}  // namespace shardwise
