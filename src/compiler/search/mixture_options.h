#pragma once

#include "compiler/search/options.h"

namespace shardwise::compiler {

// The strategies of an `experts` or `experts_grad` node. Each bundle of mesh axes does nothing,
// cuts the tokens, cuts the experts' hidden units, or cuts both the tokens and the experts, so that
// rows travel along it. They are timed for an even routing.
Options mixture_options(const ir::Graph& graph, const ir::Node& node, const Strategies& strategies,
                        LayoutTables& tables, CostModel& costs);

}  // namespace shardwise::compiler
