#pragma once

#include <bit>
#include <cstdint>

namespace shardwise {

// The two 16-bit floats. They only store: arithmetic goes through float, and narrowing rounds to
// the nearest, ties to even.

struct BFloat16 {
  uint16_t bits = 0;

  BFloat16() = default;

  template <class Number>
  explicit BFloat16(Number number) {
    const auto wide = std::bit_cast<uint32_t>(static_cast<float>(number));
    const bool is_nan = (wide & 0x7fffffffU) > 0x7f800000U;
    bits = is_nan ? (wide >> 16) | 0x40U : (wide + 0x7fffU + ((wide >> 16) & 1U)) >> 16;
  }

  operator float() const { return std::bit_cast<float>(uint32_t{bits} << 16); }
};

struct Float16 {
  uint16_t bits = 0;

  Float16() = default;

  template <class Number>
  explicit Float16(Number number) {
    const auto wide = std::bit_cast<uint32_t>(static_cast<float>(number));
    const uint32_t size = wide & 0x7fffffffU;
    uint32_t narrow = 0;
    if (size > 0x7f800000U) {
      narrow = 0x7e00U;
    } else if (size >= 0x47800000U) {  // 2^16 and above
      narrow = 0x7c00U;
    } else if (size < 0x38800000U) {  // below 2^-14: adding 0.5 rounds to a multiple of 2^-24
      narrow = std::bit_cast<uint32_t>(std::bit_cast<float>(size) + 0.5F) - 0x3f000000U;
    } else {
      narrow = (size - kBiasGap + 0xfffU + ((size >> 13) & 1U)) >> 13;
    }
    bits = narrow | ((wide >> 16) & 0x8000U);
  }

  operator float() const {
    const uint32_t size = bits & 0x7fffU;
    uint32_t wide = (size << 13) + kBiasGap;
    if (size >= 0x7c00U) wide += kBiasGap;
    if (size < 0x400U) wide = std::bit_cast<uint32_t>(static_cast<float>(size) * 0x1p-24F);
    return std::bit_cast<float>(wide | (uint32_t{bits & 0x8000U} << 16));
  }

 private:
  static constexpr uint32_t kBiasGap = (127U - 15U) << 23;
};

}  // namespace shardwise
