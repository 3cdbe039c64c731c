#pragma once

#include "ir/heavy_work.h"
#include "mesh/exchange.h"

namespace shardwise {

// The all-to-all that a `ragged_exchange` node is planned as: each stack sends an equal share of
// its rows to every stack of its copy. It has as many rows as the average stack, or the busiest.
Exchange even_all_to_all(const ir::Graph& graph, const ir::Node& node,
                         ir::LocalSizes::Device device);

}  // namespace shardwise
