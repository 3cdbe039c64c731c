#pragma once

#include <cstdint>
#include <vector>

#include "ir/graph.h"

namespace shardwise::compiler {

// Where a value comes from. When layouts conflict, an earlier kind keeps its own.
enum class ValueKind : uint8_t {
  Activation,  // computed from the batch
  Weight,      // an input, or a mere view, cast or rescaling of inputs
  Broadcast,   // made again in any layout that is wanted
};

// Whether the node is elementwise, a view or a marker.
bool is_light(const ir::Node& node);

// The kind of each value of the graph.
std::vector<ValueKind> value_kinds(const ir::Graph& graph);

}  // namespace shardwise::compiler
