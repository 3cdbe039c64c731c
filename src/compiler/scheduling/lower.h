#pragma once

#include "ir/graph.h"

namespace shardwise::compiler {

// Leaves a partitioned graph with only what a backend that works on strided memory can run:
//
//   - a reduction in which each device has one term becomes a view;
//   - scatter_sum becomes scatter, straight into the tensor that it was to be added to, if any;
//   - a reshape that strides cannot express gets a copy of its operand;
//   - a loop's operands are dense, and its carries are copies that it may overwrite;
//   - every output is dense, in memory that the Program writes and no other output shares.
ir::Graph lower(const ir::Graph& graph);

}  // namespace shardwise::compiler
