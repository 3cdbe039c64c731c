#pragma once

#include <optional>
#include <vector>

#include "compiler/sharding/sequence/row_mover.h"
#include "program/platform.h"

// The ways to run attention, or its gradient, where no device has all the keys.
namespace shardwise::compiler {

// Such a node. Its mask has length 1 along the dimensions in which it was broadcast.
struct SplitAttention {
  const ir::Op* op = nullptr;
  ir::Attrs attrs;
  ir::Values operands;
  ir::Types types;  // of the results
  std::vector<Layout> layouts;
  bool has_additive_mask = false;
};

// How queries and keys meet, where the same mesh axes split both. The steps go in this order.
struct Meeting {
  // Each group of this many neighbours exchanges heads for rows: a device gets all their rows of
  // some key heads. What follows is between the groups.
  int64_t head_parts = 1;

  // Each device swaps the later half of its queries with the device that is as far from the other
  // end, so that all see equally many keys under the causal rule.
  bool is_zigzag = false;

  // A device fetches only the keys that its queries see: its own, and the halo of a window.
  bool fetches_halo = false;

  // Or else all keys go round in this many turns, in each a slice of every device's. One turn is a
  // plain gather. The turns' results are merged by their log-sums.
  int64_t turns = 1;
};

// All that make sense for the node, whose operands are in `graph`. If other axes split its keys
// than its queries, the keys stay where they are, and there is only the default.
std::vector<Meeting> meetings_for(const ir::Graph& graph, const SplitAttention& node);

// Writes what the devices do, and returns the node's results.
ir::Values write_split_attention(RowMover& mover, const SplitAttention& node,
                                 const Meeting& meeting, const Platform& platform);

}  // namespace shardwise::compiler
