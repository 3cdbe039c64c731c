#pragma once

#include <functional>

#include "compiler/request.h"
#include "program/target.h"

namespace shardwise::compiler {

// Rewrites the graph of a request, which has its layouts, into another that has.
using LaidOutRewrite = std::function<ir::Graph(const Request&, const ir::Graph&)>;

// Lays out and partitions the body of each loop in a partitioned graph, at any depth. A body that
// the search has partitioned stays as it is. Any other goes through `then` in between.
ir::Graph partition_bodies(const ir::Graph& graph, const Mesh& mesh, const Target& target,
                           const LaidOutRewrite& then = nullptr);

}  // namespace shardwise::compiler
