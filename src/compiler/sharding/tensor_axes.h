#pragma once

#include <vector>

#include "compiler/value_kinds.h"

namespace shardwise::compiler {

// The input of which a weight is a view, cast or rescaling.
ir::ValueId stored_weight(const ir::Graph& graph, const std::vector<ValueKind>& kinds,
                          ir::ValueId weight);

// The mesh axes over which a model is tensor parallel. Such an axis splits the outputs of the first
// matmul whose weight it cuts, and the inputs of a later one of similar size. Between the two is
// attention or the like, which would be costly with a split sequence; matmuls alone can each be
// placed by their own traffic. Only the first use of a weight counts, since the backward pass uses
// it the other way round. The graph's weights must have their layouts.
//
//   attention(x @ qkv<data, model>) @ out<model, data>   gives {model}.
AxisSet tensor_parallel_axes(const ir::Graph& graph, const std::vector<ValueKind>& kinds);

}  // namespace shardwise::compiler
