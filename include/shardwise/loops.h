#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <vector>

#include "shardwise/transforms.h"

// Loops that are compiled once, and recomputation, over flat lists of tensors.
namespace shardwise {

struct Scanned {
  std::vector<Tensor> carry;
  std::vector<Tensor> ys;
};

using ScanBody =
    std::function<Scanned(const std::vector<Tensor>& carry, const std::vector<Tensor>& rows)>;

// Runs `body` on each row of `xs` along dimension 0, and returns the last carry and the stacked ys.
// `body` is traced once, and must keep the carry's shapes and dtypes. `length` is needed only if
// there are no `xs`.
//
//   auto layer = [](const auto& x, const auto& w) { return Scanned{{tanh(matmul(x[0], w[0]))}}; };
//   Tensor y = scan(layer, {x}, {stacked_weights}).carry[0];
Scanned scan(const ScanBody& body, const std::vector<Tensor>& carry, const std::vector<Tensor>& xs,
             std::optional<int64_t> length = std::nullopt);

// `f`, but its gradient keeps only what `f` was given, and computes the rest again.
TensorFunction remat(TensorFunction f);

}  // namespace shardwise
