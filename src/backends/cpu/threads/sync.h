#pragma once

#include <atomic>
#include <cstdint>

#include "runtime/notifier.h"

// How workers wait for each other while they run one work item.
namespace shardwise::cpu {

// A count that one thread raises and others wait for. What was written before it was raised is
// visible to those that have waited.
class alignas(kFalseSharingBytes) Progress {
 public:
  int64_t value() const { return value_; }

  void set(int64_t value) {
    value_ = value;
    changed_.notify();
  }

  void wait_for(int64_t value) {
    changed_.wait(kPeerPatience, [&] { return value_ >= value; });
  }

  // Spins for `patience` and sleeps for `limit` at most, and also returns once `has_other_work`.
  template <class Condition>
  void wait_briefly(int64_t value, std::chrono::microseconds patience,
                    std::chrono::microseconds limit, const Condition& has_other_work) {
    changed_.wait_at_most(patience, limit, [&] { return value_ >= value || has_other_work(); });
  }

 private:
  std::atomic<int64_t> value_ = 0;
  Notifier changed_;
};

class Barrier {
 public:
  // Returns once `threads` threads have called it. The last to come first calls `on_last`, and the
  // others call `wait(progress, value)`.
  template <class Action, class Wait>
  void arrive_and_wait(int threads, Action on_last, Wait wait) {
    const int64_t next = rounds_.value() + 1;
    if (++arrived_ < threads) return wait(rounds_, next);
    arrived_.store(0, std::memory_order_relaxed);
    on_last();
    rounds_.set(next);
  }

 private:
  std::atomic<int> arrived_ = 0;
  Progress rounds_;
};

}  // namespace shardwise::cpu
