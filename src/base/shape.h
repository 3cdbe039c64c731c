#pragma once

#include <algorithm>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "shardwise/dtype.h"

namespace shardwise {

using Ints = std::vector<int64_t>;

constexpr int kMaxRank = 32;
constexpr int64_t kMaxElements = int64_t{1} << 58;  // so that sizes in bytes, and sums, fit

struct TensorType {
  DType dtype = DType::Float32;
  Shape shape;

  int rank() const { return static_cast<int>(shape.size()); }
  int64_t bytes() const;
  bool operator==(const TensorType&) const = default;
};

int64_t element_count(const Shape& shape);

// ShapeError, starting with `op`, for a negative length or one of the limits above.
void check_shape(std::string_view op, const Shape& shape);

// Row-major strides, in units of `element_size`.
Ints dense_strides(const Shape& shape, int64_t element_size = 1);

// 0, 1, ..., count - 1.
Ints sequence(int64_t count);

// Rounds up; `divisor` is positive and `value` has any sign.
constexpr int64_t ceil_div(int64_t value, int64_t divisor) {
  return value / divisor + (value % divisor > 0 ? 1 : 0);
}

template <class Container, class T>
bool contains(const Container& container, const T& value) {
  return std::find(container.begin(), container.end(), value) != container.end();
}

// As Python writes a tuple: "(4, 6)", "(5,)", "()".
std::string to_string(const Shape& shape);

// "float32[4,6]"
std::string to_string(const TensorType& type);

// "1.5 GiB"
std::string bytes_to_string(int64_t bytes);

}  // namespace shardwise
