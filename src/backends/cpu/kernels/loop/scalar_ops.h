#pragma once

#include <cstdint>
#include <type_traits>

#include "base/dtype.h"

// What both elementwise steps and reductions do to a pair of elements, written without branches so
// that loops over them vectorise.
namespace shardwise::cpu::scalar {

// The type in which arithmetic on T wraps round without overflowing an int.
template <class T>
using Wrapping = std::conditional_t<std::is_integral_v<T> && sizeof(T) < 4, uint32_t, T>;

// Add and Multiply take floats and unsigned integers.
struct Add {
  template <class T>
  T operator()(T a, T b) const {
    return static_cast<T>(Wrapping<T>{a} + b);
  }
};

struct Multiply {
  template <class T>
  T operator()(T a, T b) const {
    return static_cast<T>(Wrapping<T>{a} * b);
  }
};

template <class T>
bool is_nan(T x) {
  if constexpr (std::is_floating_point_v<T>) return __builtin_isnan(x);
  return false;
}

struct Maximum {
  template <class T>
  T operator()(T a, T b) const {
    const T larger = a > b ? a : b;
    return is_nan(a) ? a : larger;
  }
};

struct Minimum {
  template <class T>
  T operator()(T a, T b) const {
    const T smaller = a < b ? a : b;
    return is_nan(a) ? a : smaller;
  }
};

// The dispatchers below call `f` with a zero of a C++ type, like shardwise::dispatch, but merge
// the dtypes that an operation cannot tell apart, so that it is compiled fewer times.

// The unsigned integer of `size` bytes.
template <class F>
auto dispatch_bits(int64_t size, F f) {
  if (size == 1) return f(uint8_t{});
  if (size == 2) return f(uint16_t{});
  return size == 4 ? f(uint32_t{}) : f(uint64_t{});
}

// float, double, or the unsigned integer of the dtype's size.
template <class F>
auto dispatch_wrapping(DType dtype, F f) {
  if (dtype == DType::Float32) return f(float{});
  return dtype == DType::Float64 ? f(double{}) : dispatch_bits(size_of(dtype), f);
}

// An integer's own type; bool counts as uint8.
template <class F>
auto dispatch_integer(DType dtype, F f) {
  return dispatch_bits(size_of(dtype), [&]<class T>(T) {
    return is_signed(dtype) ? f(std::make_signed_t<T>{}) : f(T{});
  });
}

// float, double, or as dispatch_integer.
template <class F>
auto dispatch_number(DType dtype, F f) {
  if (dtype == DType::Float32) return f(float{});
  return dtype == DType::Float64 ? f(double{}) : dispatch_integer(dtype, f);
}

}  // namespace shardwise::cpu::scalar
