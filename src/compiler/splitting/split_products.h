#pragma once

#include <cstdint>
#include <functional>
#include <optional>

#include "ir/graph.h"

// A *wide* product is one that is much larger than its operands, and that is only wanted for the
// small values that it is reduced to: logits, for their loss and its gradients.
namespace shardwise::compiler {

// The bytes of the largest wide product of a graph with layouts, on one device, or 0.
int64_t widest_product(const ir::Graph& graph);

// Has each wide product of more than `part_bytes`, and all that is as large and follows from it,
// computed in parts of at most that size. There is no result if none can be. `lay_out` gives a
// rewritten graph its layouts.
std::optional<ir::Graph> split_products(const ir::Graph& graph, int64_t part_bytes,
                                        const std::function<ir::Graph(ir::Graph)>& lay_out);

}  // namespace shardwise::compiler
