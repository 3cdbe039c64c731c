#pragma once

#include "compiler/routing/stacks.h"
#include "program/cost.h"

namespace shardwise::compiler {

// Whether the mixture `node` is faster if its stacks gather their tokens. A token that is sent
// crosses the network once for each of its experts, and a gathered one once for each host.
//
//   8 choices among 4 hosts of 8 devices: 6 rows leave the host for each token, or else 3.
bool is_faster_gathered(const ir::Graph& graph, const ir::Node& node, const Stacks& stacks,
                        CostModel& costs);

}  // namespace shardwise::compiler
