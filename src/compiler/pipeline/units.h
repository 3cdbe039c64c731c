#pragma once

#include <map>
#include <vector>

#include "compiler/pipeline/flat_graph.h"

namespace shardwise::compiler {

// The least that can go to a stage: a weight, and the products or lookups that read it. A table
// that is also multiplied by, like a tied head, is two units, of which the second reads a copy.
struct Unit {
  ir::ValueId weight = ir::kNoValue;
  bool is_copy = false;
  std::vector<ir::NodeId> uses;
};

// The model in a step, as far as a graph shows it.
struct Units {
  std::vector<Unit> units;  // in the order of their first use

  std::map<ir::ValueId, size_t> owners;  // by weight: the unit on whose stage it lives

  // By value: the large value that it is or is made from by Local nodes, and which must therefore
  // be on the stage of its readers. There is none for scalars, and for what follows from indices
  // and the batch alone: any stage computes those for itself.
  ir::Values sources;

  // By value: the weight that it is a view, cast, gathered copy or concatenation of, if any.
  ir::Values weights;

  // By output: the input that it is a later value of, if any.
  ir::Values updated;

  // By node: whether it comes no later than the first use of the last unit in its loop.
  std::vector<bool> is_forward;
  bool has_backward = false;

  int weights_in_loops = 0;  // that only a loop or a branch reads, beside that of its unit
};

// Also marks the graph's Local nodes.
Units find_units(FlatGraph& flat);

}  // namespace shardwise::compiler
