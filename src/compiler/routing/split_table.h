#pragma once

#include "compiler/routing/stacks.h"

namespace shardwise::compiler {

// Writes a `gather` of whole rows from a table that is cut into the stacks' parts, or the
// `scatter_sum` that is its gradient, so that only the rows that are named travel. `layout` is the
// result's.
//
// A device asks for each row once, however often it names it. So even the part that holds the
// commonest words sends no device more than gathering the table would.
ir::Val write_routed_lookup(const ir::Node& node, const ir::Vals& operands, const Stacks& stacks,
                            const Layout& layout);

}  // namespace shardwise::compiler
