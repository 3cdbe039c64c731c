#pragma once

#include <vector>

#include "compiler/value_kinds.h"

namespace shardwise::compiler {

// The mesh axes over which the weights are laid out for tensor parallelism, and not only to be
// stored. Such an axis splits the outputs of the first matmul whose weight it cuts, and the inputs
// of a later one of similar size. Only the first use of each weight counts, since the backward pass
// uses it the other way round. The graph's weights must have their layouts.
//
//   relu(x @ up<data, model>) @ down<model, data>   gives {model}.
AxisSet tensor_parallel_axes(const ir::Graph& graph, const std::vector<ValueKind>& kinds);

}  // namespace shardwise::compiler
