#include "backends/cpu/threads/work_stealing.h"

#include <algorithm>
#include <chrono>
#include <utility>

namespace shardwise::cpu {
namespace {

// An offer wakes nobody, so a thread that has spun long enough naps between looks. After so many
// naps it is waiting for something else than a slow core.
constexpr std::chrono::microseconds kNap{100};
constexpr int kMostNaps = 100;

}  // namespace

int Offer::take() {
  for (int left = left_; left > 0;) {
    if (left_.compare_exchange_weak(left, left - 1)) return count_ - left;
  }
  return -1;
}

void Offer::run_piece(int index, std::byte* scratch) {
  try {
    function_(context_, index, scratch);
  } catch (...) {
    if (!has_failed_.exchange(true)) failure_ = std::current_exception();
  }
  if (--unfinished_ == 0) finished_.notify();
}

bool Offer::steal(std::byte* scratch) {
  const int index = take();
  if (index >= 0) run_piece(index, scratch);
  return index >= 0;
}

void Offer::run_pieces(int count, std::byte* scratch) {
  count_ = count;
  unfinished_ = count;
  left_ = count;
  while (steal(scratch)) {
  }
  finished_.wait(4 * kPeerPatience, [&] { return unfinished_ == 0; });
  if (has_failed_.exchange(false)) std::rethrow_exception(std::exchange(failure_, nullptr));
}

void steal_until(Progress& progress, int64_t value, std::span<Offer* const> offers,
                 std::byte* scratch) {
  const auto has_any = [&] { return std::ranges::any_of(offers, &Offer::has_pieces); };
  for (int naps = 0; naps < kMostNaps && progress.value() < value; ++naps) {
    if (std::ranges::any_of(offers, [&](Offer* offer) { return offer->steal(scratch); })) {
      naps = -1;
    } else {
      progress.wait_briefly(value, naps == 0 ? kPeerPatience : std::chrono::microseconds(0), kNap,
                            has_any);
    }
  }
  progress.wait_for(value);
}

}  // namespace shardwise::cpu
