#pragma once

#include <chrono>

namespace shardwise {

// Every blocking wait on a caller's thread calls `check` about once per kInterruptPeriod, holding
// none of the runtime's locks. What it throws ends the wait; queued work carries on. Null, the
// default, checks nothing.
void set_interrupt_check(void (*check)());

constexpr std::chrono::milliseconds kInterruptPeriod{100};

// Calls the check, if there is one.
void check_interrupt();

}  // namespace shardwise
