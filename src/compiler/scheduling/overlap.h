#pragma once

#include <cstdint>

#include "program/program.h"
#include "program/target.h"

namespace shardwise::compiler {

// In its own instructions, or in those of its loops.
bool has_exchanges(const Program& program);

// Hides the exchanges of a scheduled Program behind compute. Each starts earlier, and later work
// that does not need it moves in front of its wait, until there is enough between the two to cover
// its estimated time. No move takes the temporaries more than `allowance` bytes past their peak.
//
//   dot; start w2; wait w2; dot   ->   start w2; dot; wait w2; dot
//
// Returns whether anything moved.
bool overlap(Program& program, const Target& target, int64_t allowance);

// Likewise, moves each wait that still stalls an accelerator, with the light work that reads it,
// past later exchanges and loops.
bool sink_waits(Program& program, const Target& target, int64_t allowance);

// Likewise, puts earlier work that nothing reads yet between a start and its wait.
//
//   dot dw; dot dx; start dx; wait dx   ->   dot dx; start dx; dot dw; wait dx
bool defer_work(Program& program, const Target& target, int64_t allowance);

// The allowance where there is no limit: twice the buffer of the largest exchange, leaving out the
// largest eighth of the exchanges.
int64_t default_allowance(const Program& program);

}  // namespace shardwise::compiler
