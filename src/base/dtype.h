#pragma once

#include <cstddef>
#include <optional>
#include <string_view>

#include "base/half.h"
#include "shardwise/dtype.h"

namespace shardwise {

constexpr bool is_float(DType dtype) { return dtype >= DType::Float16; }
constexpr bool is_half(DType dtype) { return dtype == DType::Float16 || dtype == DType::BFloat16; }
constexpr bool is_signed(DType dtype) { return dtype >= DType::Int8 && dtype <= DType::Int64; }
constexpr bool is_unsigned(DType dtype) { return dtype >= DType::UInt8 && dtype <= DType::UInt64; }
constexpr bool is_integer(DType dtype) { return is_signed(dtype) || is_unsigned(dtype); }

// The dtype in which sums of `dtype` are kept.
constexpr DType accumulator_of(DType dtype) { return is_half(dtype) ? DType::Float32 : dtype; }

// The inverse of name_of.
std::optional<DType> dtype_named(std::string_view name);

// Calls `f` with a zero of the C++ type that stores `dtype`.
//
//   dispatch(dtype, [&]<class T>(T) { *static_cast<T*>(out) = T(1); });
template <class F>
decltype(auto) dispatch(DType dtype, F&& f) {
  switch (dtype) {
    case DType::Bool:
      return f(bool{});
    case DType::Int8:
      return f(int8_t{});
    case DType::Int16:
      return f(int16_t{});
    case DType::Int32:
      return f(int32_t{});
    case DType::Int64:
      return f(int64_t{});
    case DType::UInt8:
      return f(uint8_t{});
    case DType::UInt16:
      return f(uint16_t{});
    case DType::UInt32:
      return f(uint32_t{});
    case DType::UInt64:
      return f(uint64_t{});
    case DType::Float16:
      return f(Float16{});
    case DType::BFloat16:
      return f(BFloat16{});
    case DType::Float32:
      return f(float{});
    case DType::Float64:
      break;
  }
  return f(double{});
}

// `value` as one element of `dtype`, in the low bytes of the result. Number is bool, int64_t,
// uint64_t or double, and the value is in the dtype's range if that is an integer.
template <class Number>
uint64_t element_bits(DType dtype, Number value) {
  return dispatch(dtype, [&]<class T>(T) {
    const auto element = static_cast<T>(value);
    uint64_t bits = 0;
    __builtin_memcpy(&bits, &element, sizeof element);
    return bits;
  });
}

// The inverse, rounded to a double.
double element_value(DType dtype, uint64_t bits);

}  // namespace shardwise
