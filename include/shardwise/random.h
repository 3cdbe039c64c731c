#pragma once

#include <initializer_list>
#include <optional>
#include <type_traits>
#include <utility>
#include <vector>

#include "shardwise/ops.h"

// Values depend on the seed and on each element's row-major index alone, so every layout draws the
// same ones and each device makes only its own.
namespace shardwise::random {

// Integers and integer scalar tensors: 7, or {step, layer}.
class Seed {
 public:
  template <class T, class = std::enable_if_t<std::is_convertible_v<T, Operand>>>
  Seed(T part) : parts_{Operand(std::move(part))} {}
  Seed(std::initializer_list<Operand> parts) : parts_(parts) {}
  Seed(std::vector<Operand> parts) : parts_(std::move(parts)) {}

  const std::vector<Operand>& parts() const { return parts_; }

 private:
  std::vector<Operand> parts_;
};

// In [0, 1); float32 by default.
Tensor uniform(const Seed& seed, const Shape& shape, std::optional<DType> dtype = {});

// With mean 0 and variance 1; float32 by default.
Tensor normal(const Seed& seed, const Shape& shape, std::optional<DType> dtype = {});

// In [low, high); int64 by default.
Tensor integers(const Seed& seed, const Shape& shape, Scalar low, Scalar high,
                std::optional<DType> dtype = {});

}  // namespace shardwise::random
