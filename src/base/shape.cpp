#include "base/shape.h"

#include <fmt/format.h>

#include <array>
#include <numeric>

#include "base/error.h"

namespace shardwise {

int64_t TensorType::bytes() const { return element_count(shape) * size_of(dtype); }

int64_t element_count(const Shape& shape) {
  int64_t count = 1;
  for (int64_t length : shape) count *= length;
  return count;
}

void check_shape(std::string_view op, const Shape& shape) {
  if (shape.size() > kMaxRank) {
    fail<ShapeError>("{}: shape {} has {} dimensions. Use at most {}.", op, to_string(shape),
                     shape.size(), kMaxRank);
  }
  int64_t count = 1;
  for (int64_t length : shape) {
    if (length < 0) {
      fail<ShapeError>("{}: shape {} has a negative length. Give lengths of 0 or more.", op,
                       to_string(shape));
    }
    if (length > kMaxElements / count) {
      fail<ShapeError>("{}: shape {} has more than 2**58 elements. Use a smaller shape.", op,
                       to_string(shape));
    }
    count *= std::max<int64_t>(length, 1);
  }
}

Ints dense_strides(const Shape& shape, int64_t element_size) {
  Ints strides(shape.size());
  for (size_t dim = shape.size(); dim-- > 0;) {
    strides[dim] = element_size;
    element_size *= shape[dim];
  }
  return strides;
}

Ints sequence(int64_t count) {
  Ints values(count);
  std::iota(values.begin(), values.end(), 0);
  return values;
}

std::string to_string(const Shape& shape) {
  return fmt::format("({}{})", fmt::join(shape, ", "), shape.size() == 1 ? "," : "");
}

std::string to_string(const TensorType& type) {
  return fmt::format("{}[{}]", name_of(type.dtype), fmt::join(type.shape, ","));
}

std::string bytes_to_string(int64_t bytes) {
  if (bytes < 1024) return fmt::format("{} B", bytes);
  constexpr std::array kUnits = {"KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
  double amount = static_cast<double>(bytes) / 1024;
  size_t unit = 0;
  for (; amount >= 1024; ++unit) amount /= 1024;
  return fmt::format("{:.1f} {}", amount, kUnits.at(unit));
}

}  // namespace shardwise
