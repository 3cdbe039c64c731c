// Arithmetic, comparisons and bit operations on every dtype. A bool is a uint8 here.

#include <bit>
#include <cmath>
#include <cstring>
#include <utility>

#include "backends/cpu/kernels/fused/scalar_ops.h"
#include "backends/cpu/kernels/fused/step.h"
#include "backends/cpu/kernels/simd/targets.h"
#include "backends/cpu/kernels/simd/threefry.h"
#include "ir/ops.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/kernels/fused/plain_steps.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/kernels/fused/map-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shardwise::cpu::fused::HWY_NAMESPACE {
namespace {

namespace ops = ir::ops;

constexpr auto kSame = [](auto x) { return x; };
constexpr auto kSubtract = []<class T>(T a, T b) { return static_cast<T>(a - b); };
constexpr auto kNegate = []<class T>(T x) { return static_cast<T>(-x); };
constexpr auto kEqual = [](auto a, auto b) -> uint8_t { return a == b; };
constexpr auto kNotEqual = [](auto a, auto b) -> uint8_t { return a != b; };
constexpr auto kLess = [](auto a, auto b) -> uint8_t { return a < b; };
constexpr auto kLessEqual = [](auto a, auto b) -> uint8_t { return a <= b; };
constexpr auto kLogicalNot = [](uint8_t x) -> uint8_t { return x ^ 1U; };
constexpr auto kNot = []<class T>(T x) { return static_cast<T>(~x); };
constexpr auto kAnd = []<class T>(T a, T b) { return static_cast<T>(a & b); };
constexpr auto kOr = []<class T>(T a, T b) { return static_cast<T>(a | b); };
constexpr auto kXor = []<class T>(T a, T b) { return static_cast<T>(a ^ b); };
constexpr auto kSelect = [](uint8_t condition, auto a, auto b) { return condition != 0 ? a : b; };

constexpr auto kAbs = []<class T>(T x) {
  if constexpr (std::is_floating_point_v<T>) {
    return std::abs(x);
  } else {
    const auto bits = static_cast<std::make_unsigned_t<T>>(x);
    return static_cast<T>(x > 0 ? bits : -bits);
  }
};

constexpr auto kSign = []<class T>(T x) {
  if constexpr (std::is_unsigned_v<T>) {
    return static_cast<T>(x != 0);
  } else {
    const T sign = (x > 0 ? T{1} : T{0}) - (x < 0 ? T{1} : T{0});
    return scalar::is_nan(x) ? x : sign;
  }
};

constexpr auto kShiftLeft = []<class T>(T x, T count) {
  return static_cast<T>(count < 8 * sizeof(T) ? std::common_type_t<T, unsigned>{x} << count : 0);
};

constexpr auto kShiftRight = []<class T>(T x, T count) {
  using Count = std::make_unsigned_t<T>;
  constexpr Count kLast = 8 * sizeof(T) - 1;
  const bool inside = static_cast<Count>(count) <= kLast;
  const auto shifted = static_cast<T>(x >> (inside ? static_cast<Count>(count) : kLast));
  return inside || std::is_signed_v<T> ? shifted : T{0};
};

template <class T, class F>
StepFn unary(F /*function*/) {
  return map_elements<F, T>;
}

template <class T, class F>
StepFn binary(F /*function*/) {
  return map_elements<F, T, T>;
}

template <class T>
StepFn find_bitwise(const ir::Op* op) {
  if (op == &ops::bit_not) return unary<T>(kNot);
  if (op == &ops::bit_and) return binary<T>(kAnd);
  if (op == &ops::bit_or) return binary<T>(kOr);
  if (op == &ops::bit_xor) return binary<T>(kXor);
  if (op == &ops::shift_left) return binary<T>(kShiftLeft);
  if (op == &ops::select) return map_elements<decltype(kSelect), uint8_t, T, T>;
  return nullptr;
}

template <class T>
StepFn find_wrapping(const ir::Op* op) {
  if (op == &ops::add) return binary<T>(Plus());
  if (op == &ops::multiply) return binary<T>(Times());
  if (op == &ops::subtract) return binary<T>(kSubtract);
  if (op == &ops::negate) return unary<T>(kNegate);
  if (op == &ops::equal) return binary<T>(kEqual);
  if (op == &ops::not_equal) return binary<T>(kNotEqual);
  return nullptr;
}

template <class T>
StepFn find_ordered(const ir::Op* op) {
  if (op == &ops::maximum) return binary<T>(scalar::Maximum());
  if (op == &ops::minimum) return binary<T>(scalar::Minimum());
  if (op == &ops::less) return binary<T>(kLess);
  if (op == &ops::less_equal) return binary<T>(kLessEqual);
  if (op == &ops::sign) return unary<T>(kSign);
  if (op == &ops::abs) {
    if constexpr (std::is_unsigned_v<T>) {
      return unary<T>(kSame);
    } else {
      return unary<T>(kAbs);
    }
  }
  if constexpr (std::is_integral_v<T>) {
    if (op == &ops::shift_right) return binary<T>(kShiftRight);
  }
  return nullptr;
}

template <class T>
void splat(const StepArgs& args) {
  T element;
  std::memcpy(&element, args.in[0], sizeof element);
  auto* out = reinterpret_cast<T*>(args.out);
  for (int64_t i = 0; i < kChunk; ++i) out[i] = element;
}

}  // namespace

StepFn FindPlain(const ir::Op* op, DType dtype) {
  if (op == &ops::threefry) return binary<uint64_t>(Threefry());
  if (dtype == DType::Bool) {
    if (op == &ops::bit_not) return unary<uint8_t>(kLogicalNot);
    if (op == &ops::add) op = &ops::bit_or;
    if (op == &ops::multiply) op = &ops::bit_and;
  }
  StepFn step = dispatch_bits(dtype, [&]<class T>(T) { return find_bitwise<T>(op); });
  if (step != nullptr || is_half(dtype)) return step;
  step = scalar::dispatch_wrapping(dtype, [&]<class T>(T) { return find_wrapping<T>(op); });
  if (step != nullptr) return step;
  return scalar::dispatch_number(dtype, [&]<class T>(T) { return find_ordered<T>(op); });
}

StepFn FindCopy(DType dtype) {
  return dispatch_bits(dtype, []<class T>(T) { return unary<T>(kSame); });
}

StepFn FindSplat(DType dtype) {
  return dispatch_bits(dtype, []<class T>(T) -> StepFn { return splat<T>; });
}

}  // namespace shardwise::cpu::fused::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shardwise::cpu::fused {

HWY_EXPORT(FindPlain);
HWY_EXPORT(FindCopy);
HWY_EXPORT(FindSplat);

StepFn find_plain_step(const ir::Op& op, DType dtype) {
  return HWY_DYNAMIC_DISPATCH(FindPlain)(&op, dtype);
}

StepFn copy_step(DType dtype) { return HWY_DYNAMIC_DISPATCH(FindCopy)(dtype); }
StepFn splat_step(DType dtype) { return HWY_DYNAMIC_DISPATCH(FindSplat)(dtype); }

}  // namespace shardwise::cpu::fused
#endif
