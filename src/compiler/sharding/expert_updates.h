#pragma once

#include <vector>

#include "compiler/sharding/precedence.h"

namespace shardwise::compiler {

// By value, whether it is a product that is added to a mixture's stored params, as a LoRA's is.
// Tokens go where the sum lies, so it takes its cuts from the params, and not from its factors.
std::vector<bool> updates_of_experts(const ir::Graph& graph, const Precedence& precedence);

}  // namespace shardwise::compiler
