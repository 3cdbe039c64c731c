#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

namespace shardwise {

enum class DType : uint8_t {
  Bool,  // one byte, 0 or 1
  Int8,
  Int16,
  Int32,
  Int64,
  UInt8,
  UInt16,
  UInt32,
  UInt64,
  Float16,
  BFloat16,
  Float32,
  Float64,
};

using Shape = std::vector<int64_t>;

// Bytes per element.
int64_t size_of(DType dtype);

// NumPy's name: "float32", "bool".
std::string_view name_of(DType dtype);

}  // namespace shardwise
