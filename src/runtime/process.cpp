#include "runtime/process.h"

#include <pthread.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cstdlib>

#include "base/error.h"

namespace shardwise {
namespace {

std::atomic<bool> lost_in_fork = false;
std::array<std::atomic<void (*)()>, 2> exit_actions;
std::atomic<void (*)()> last_action = nullptr;

void run_exit_action() {
  for (const auto action : {exit_actions[0].load(), exit_actions[1].load(), last_action.load()}) {
    if (action != nullptr && !lost_in_fork) action();
  }
}

// atexit alone is too late: statics that kernels make on first use are destroyed before a handler
// that was registered earlier. The exiting thread's thread_locals go before any of them.
bool watch_main_thread() {
  struct Watch {
    ~Watch() { run_exit_action(); }
  };
  if (gettid() != getpid()) return false;
  thread_local const Watch watch;
  return true;
}

[[maybe_unused]] const bool kWatchedFromLoad = watch_main_thread();

}  // namespace

void check_not_forked() {
  if (lost_in_fork) {
    fail<StateError>(
        "devices cannot be used in a forked child of a process that had used them. Start the "
        "child with \"spawn\", or fork before the first computation.");
  }
}

void begin_device_use() {
  check_not_forked();
  [[maybe_unused]] static const int registered =
      pthread_atfork(nullptr, nullptr, [] { lost_in_fork = true; });
}

bool devices_lost_in_fork() { return lost_in_fork; }

void stop_at_exit(void (*stop)()) {
  void (*first)() = nullptr;
  if (!exit_actions[0].compare_exchange_strong(first, stop) && first != stop)
    exit_actions[1] = stop;
  watch_main_thread();
  std::atexit(run_exit_action);
}

void leave_at_exit(void (*leave)()) {
  last_action = leave;
  watch_main_thread();
  std::atexit(run_exit_action);
}

}  // namespace shardwise
