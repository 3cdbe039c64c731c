#pragma once

#include <vector>

#include "ir/graph.h"
#include "program/program.h"

namespace shardwise::compiler {

// Orders fused instructions so that they can run, and puts a wait after each start of an exchange.
//
// The order is the program's own, except that an instruction which frees more memory than it takes
// runs as soon as it can. So a weight is updated, and its gradient freed, while that is in the
// cache.
std::vector<Instruction> schedule(const ir::Graph& graph, std::vector<Instruction> instructions);

}  // namespace shardwise::compiler
