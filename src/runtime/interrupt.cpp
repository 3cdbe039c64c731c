#include "runtime/interrupt.h"

#include <atomic>

namespace shardwise {
namespace {

std::atomic<void (*)()> installed_check = nullptr;
thread_local int pauses = 0;

}  // namespace

void set_interrupt_check(void (*check)()) { installed_check = check; }

void check_interrupt() {
  if (pauses > 0) return;
  if (const auto check = installed_check.load()) check();
}

InterruptPause::InterruptPause() { ++pauses; }
InterruptPause::~InterruptPause() { --pauses; }

}  // namespace shardwise
