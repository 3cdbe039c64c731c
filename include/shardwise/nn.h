#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <variant>

#include "shardwise/ops.h"
#include "shardwise/random.h"

namespace shardwise::nn {

Tensor relu(const Tensor& x);
Tensor sigmoid(const Tensor& x);
Tensor silu(const Tensor& x);
Tensor gelu(const Tensor& x, bool approximate = false);
Tensor softmax(const Tensor& x, int64_t axis = -1);
Tensor log_softmax(const Tensor& x, int64_t axis = -1);

// Over the last axis. `weight` and `bias` are vectors of its length.
Tensor layer_norm(const Tensor& x, const std::optional<Tensor>& weight = {},
                  const std::optional<Tensor>& bias = {}, double eps = 1e-5);
Tensor rms_norm(const Tensor& x, const std::optional<Tensor>& weight = {}, double eps = 1e-6);

// Zeroes each element with probability `rate`, and scales the others by 1 / (1 - rate).
Tensor dropout(const Tensor& x, const Operand& rate, const random::Seed& seed);

// On (batch, heads, sequence, width); keys and values may have fewer heads. `mask` broadcasts, and
// is additive or boolean (true attends). `causal` aligns the last query with the last key. A row
// that sees no key gives zeros. The scale is 1 / sqrt(width) by default.
//
// With `window`, a query sees its own key and the `window - 1` before it, so that implies `causal`.
// `segments` is (batch, keys), of integers in any order: a query sees only the keys of its own
// segment. If there are fewer queries than keys, they are the last ones. All of these combine.
Tensor attention(const Tensor& q, const Tensor& k, const Tensor& v, bool causal = false,
                 const std::optional<Tensor>& mask = {}, const std::optional<Operand>& scale = {},
                 std::optional<int64_t> window = {}, const std::optional<Tensor>& segments = {});

// Classes are on the last axis. The mean over the labels that are not ignored, weighted by class.
Tensor cross_entropy(const Tensor& logits, const Tensor& labels,
                     const std::optional<Tensor>& weight = {}, int64_t ignore_index = -100);

// One number for both spatial dimensions, or one each.
struct Pair {
  Pair(int64_t both) : height(both), width(both) {}
  Pair(int64_t height, int64_t width) : height(height), width(width) {}

  int64_t height;
  int64_t width;
};

// Zeros on each side, or "same" or "valid".
using Padding = std::variant<Pair, std::string>;

// `input` is ([batch,] channels, height, width); `weight` is (out, channels / groups, height,
// width).
Tensor conv2d(const Tensor& input, const Tensor& weight, const std::optional<Tensor>& bias = {},
              Pair stride = 1, const Padding& padding = Pair(0), Pair dilation = 1,
              int64_t groups = 1);

// The stride is the kernel's size by default.
Tensor max_pool2d(const Tensor& input, Pair kernel_size, std::optional<Pair> stride = {},
                  Pair padding = 0, Pair dilation = 1, bool ceil_mode = false);

}  // namespace shardwise::nn
