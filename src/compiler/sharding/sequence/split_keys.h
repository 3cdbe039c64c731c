#pragma once

#include "compiler/sharding/placement.h"

// The queries and the keys of attention are two factors, so no Placement would give both the same
// mesh axes. These make that exception, and leave to `spread_attention` how the two then meet. They
// do nothing to other nodes.
namespace shardwise::compiler {

// If the placement splits the queries over axes that also split the keys, cuts the keys likewise.
void follow_split_keys(const ir::Graph& graph, const ir::Node& node, Placement& placement);

// The same for the partitioner, whose placement has this rule. The mask then keeps all its columns,
// and the gradients of keys and values count as finished.
void keep_keys_split(const ir::Graph& graph, const ir::Node& node, ir::FactorRule& rule,
                     Placement& placement);

}  // namespace shardwise::compiler
