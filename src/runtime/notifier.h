#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>

#include "runtime/interrupt.h"

namespace shardwise {

// What threads write often is kept this far apart: two cache lines, which are fetched in pairs.
constexpr size_t kFalseSharingBytes = 128;

// Lets threads wait for a condition over sequentially consistent atomics. Whoever may have made it
// true calls notify(), which costs one load unless a thread is asleep.
class Notifier {
 public:
  void notify() {
    if (sleepers_ == 0) return;
    { const std::lock_guard lock(mutex_); }
    wake_.notify_all();
  }

  // Spins for about `patience`, then sleeps. It never yields: on a busy machine that gives away a
  // whole time slice, whereas a sleeper that is woken runs at once.
  template <class Condition>
  void wait(std::chrono::microseconds patience, Condition is_met) {
    if (spin(patience, is_met)) return;
    while (!sleep(is_met)) {
    }
  }

  // The same, but it sleeps for at most `limit`, and the condition may then be false.
  template <class Condition>
  void wait_at_most(std::chrono::microseconds patience, std::chrono::microseconds limit,
                    Condition is_met) {
    if (!spin(patience, is_met)) sleep(is_met, limit);
  }

  // Sleeps at once, for a caller's thread has no core of its own to spin on. Throws what
  // check_interrupt throws.
  template <class Condition>
  void wait_interruptibly(Condition is_met) {
    while (!is_met() && !sleep(is_met, kInterruptPeriod)) check_interrupt();
  }

 private:
  static constexpr int kSpinsPerClockRead = 32;

  static void relax() {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("isb");
#endif
  }

  template <class Condition>
  static bool spin(std::chrono::microseconds patience, Condition is_met) {
    if (is_met()) return true;
    const auto deadline = std::chrono::steady_clock::now() + patience;
    while (std::chrono::steady_clock::now() < deadline) {
      for (int i = 0; i < kSpinsPerClockRead; ++i) {
        if (is_met()) return true;
        relax();
      }
    }
    return false;
  }

  template <class Condition>
  bool sleep(Condition is_met, std::chrono::microseconds limit = std::chrono::hours(1)) {
    std::unique_lock lock(mutex_);
    ++sleepers_;
    const bool met = wake_.wait_for(lock, limit, is_met);
    --sleepers_;
    return met;
  }

  std::atomic<int> sleepers_ = 0;
  std::mutex mutex_;
  std::condition_variable wake_;
};

// How long a worker spins for another that runs the same work item, and for its next item. The
// second is short because the thread that submits that item may need the core.
constexpr std::chrono::microseconds kPeerPatience{200};
constexpr std::chrono::microseconds kIdlePatience{20};

}  // namespace shardwise
