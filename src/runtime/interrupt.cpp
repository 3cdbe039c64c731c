#include "runtime/interrupt.h"

#include <atomic>

namespace shardwise {
namespace {

std::atomic<void (*)()> installed_check = nullptr;

}  // namespace

void set_interrupt_check(void (*check)()) { installed_check = check; }

void check_interrupt() {
  if (const auto check = installed_check.load()) check();
}

}  // namespace shardwise
