#pragma once

#include <cstdint>

namespace shardwise::solver {

// The same numbers on every machine, which the standard distributions do not promise.
class Random {
 public:
  explicit Random(uint64_t seed) : state_(2 * seed + 1) { next(); }

  int below(int bound) { return (uint64_t{next()} * bound) >> 32; }
  bool one_in(int count) { return below(count) == 0; }
  double fraction() { return next() * 0x1p-32; }

  // From 1 to 2^doublings, each doubling being as likely as the next.
  double scale(int doublings) {
    const double power = uint64_t{1} << below(doublings);
    return power * (1 + fraction());
  }

 private:
  uint32_t next() {
    state_ = state_ * 6364136223846793005ULL + 1442695040888963407ULL;
    return state_ >> 32;
  }

  uint64_t state_;
};

}  // namespace shardwise::solver
