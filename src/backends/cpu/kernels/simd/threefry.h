#pragma once

#include <bit>
#include <cstdint>

namespace shardwise::cpu {

// Threefry-2x32 with 20 rounds: Salmon et al., "Parallel random numbers: as easy as 1, 2, 3".
// It is always inlined, so that a loop over it is vectorized for the caller's instruction set.
struct Threefry {
  [[gnu::always_inline]] uint64_t operator()(uint64_t key, uint64_t counter) const {
    const auto key0 = static_cast<uint32_t>(key);
    const auto key1 = static_cast<uint32_t>(key >> 32);
    const uint32_t key2 = key0 ^ key1 ^ 0x1bd11bdaU;
    uint32_t x0 = static_cast<uint32_t>(counter) + key0;
    uint32_t x1 = static_cast<uint32_t>(counter >> 32) + key1;
    mix<13, 15, 26, 6>(x0, x1, key1, key2 + 1);
    mix<17, 29, 16, 24>(x0, x1, key2, key0 + 2);
    mix<13, 15, 26, 6>(x0, x1, key0, key1 + 3);
    mix<17, 29, 16, 24>(x0, x1, key1, key2 + 4);
    mix<13, 15, 26, 6>(x0, x1, key2, key0 + 5);
    return x0 | uint64_t{x1} << 32;
  }

  template <int... kRotations>
  [[gnu::always_inline]] static void mix(uint32_t& x0, uint32_t& x1, uint32_t add0, uint32_t add1) {
    ((x0 += x1, x1 = std::rotl(x1, kRotations) ^ x0), ...);
    x0 += add0;
    x1 += add1;
  }
};

}  // namespace shardwise::cpu
