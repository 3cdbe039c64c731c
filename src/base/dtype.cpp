#include "base/dtype.h"

#include <array>
#include <bit>
#include <cstring>

namespace shardwise {
namespace {

static_assert(std::endian::native == std::endian::little, "element_bits and files assume this");

constexpr std::array<std::string_view, 13> kNames = {
    "bool",   "int8",   "int16",   "int32",    "int64",   "uint8",  "uint16",
    "uint32", "uint64", "float16", "bfloat16", "float32", "float64"};

}  // namespace

int64_t size_of(DType dtype) {
  return dispatch(dtype, [](auto zero) { return static_cast<int64_t>(sizeof zero); });
}

std::string_view name_of(DType dtype) { return kNames.at(static_cast<size_t>(dtype)); }

std::optional<DType> dtype_named(std::string_view name) {
  for (size_t i = 0; i < kNames.size(); ++i) {
    if (kNames[i] == name) return static_cast<DType>(i);
  }
  return std::nullopt;
}

double element_value(DType dtype, uint64_t bits) {
  return dispatch(dtype, [&](auto element) {
    std::memcpy(static_cast<void*>(&element), &bits, sizeof element);
    return static_cast<double>(element);
  });
}

}  // namespace shardwise
