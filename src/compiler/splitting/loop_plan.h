#pragma once

#include <map>
#include <optional>
#include <vector>

#include "compiler/splitting/part_loop.h"

// Decides which nodes of a graph run in loops over the parts of some rows, and in which loop.
//
// Sums that need no heavy work, such as a count of labels, are taken first. A node that needs any
// other finished sum goes into a later loop, which computes the rows' large values again.
namespace shardwise::compiler {

// What a split over time may and must do with a node.
enum class Role : uint8_t {
  Outside,   // it runs as it is
  Optional,  // it runs in a loop if the split reaches it and can pass through it
  Required,  // it must run in a loop
};

struct LoopRequest {
  int64_t rows = 1;
  std::map<ir::ValueId, Share> starts;  // from which the split spreads
  std::vector<Role> roles;              // by node

  // Whether the loops read weights as they are stored, and cast or rescale them at each use.
  bool reads_stored_weights = true;
};

constexpr int kOutside = -1;

struct LoopPlan {
  std::vector<PartLoop> loops;  // in the order in which they run; some may have no results
  std::vector<int> loop_of;     // by value: the loop that gives it whole, or kOutside
  std::vector<bool> is_wanted;  // by value: whether something needs it whole
  Shares shares;                // by value

  // A `repeat` that runs in parts may also have results that do not depend on the rows. For those
  // it runs outside too, on these operands. The rest are kNoValue, and may be anything.
  std::map<ir::NodeId, ir::Values> whole_operands;

  // If the split is of no use, a node that needs all rows at once: one that is required, one after
  // which heavy work would run more than twice, or one behind which all of that work lies.
  std::optional<ir::NodeId> obstacle;
};

// What a node needs if it runs outside the loops.
const ir::Values& operands_outside(const ir::Graph& graph, const LoopPlan& plan, ir::NodeId id);

LoopPlan plan_loops(const ir::Graph& graph, LoopRequest request);

}  // namespace shardwise::compiler
