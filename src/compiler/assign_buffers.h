#pragma once

#include "program/program.h"
#include "program/target.h"

namespace shardwise::compiler {

// Fills in the storage, constants and device classes of a Program whose graph, ports and ordered
// instructions are there. Temporaries whose lives do not overlap share memory, and a result
// overwrites an operand that dies with it wherever Instruction allows; inputs are never written.
void assign_buffers(Program& program, const Target& target);

}  // namespace shardwise::compiler
