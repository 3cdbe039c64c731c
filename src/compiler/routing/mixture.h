#pragma once

#include <vector>

#include "compiler/routing/stacks.h"
#include "program/platform.h"

namespace shardwise::compiler {

// Writes an `experts` or `experts_grad` node, which has these operands, as a routing and grouped
// products. Each result gets its layout in `layouts`.
//
// The gradient writes the forward pass again, node for node. `simplify` merges the two, so that it
// reads what the first round has kept. It computes only later rounds again.
ir::Vals write_mixture(const ir::Node& node, const ir::Vals& operands, const Stacks& stacks,
                       const std::vector<Layout>& layouts, const Platform& platform);

}  // namespace shardwise::compiler
