#pragma once

#include "compiler/splitting/loop_plan.h"

namespace shardwise::compiler {

struct TimeSplitOptions {
  Mesh mesh;
  Cuts cuts;  // of the rows
  int64_t parts = 1;

  // Whether weights that the rows' axes split are gathered before the loops, and their gradients
  // reduced afterwards. Otherwise each part does both.
  bool gathers_once = false;

  // Whether sums get the layouts that they have in the graph. A search would rather choose.
  bool lays_out_sums = true;

  bool has_stages = false;  // see LoopLayouts

  // Whether `gathers_once` also holds for the axes that cut the rows' sequence.
  bool gathers_over_sequence = false;
};

// Rewrites a graph that has layouts, so that the plan's loops work through the rows in parts. The
// result has no layouts, but constraints that lead to the same ones.
//
//   y = dot(x, w); s = sum(exp(y))   ->   for each part: s += sum(exp(dot(x[part], w)))
ir::Graph split_over_time(const ir::Graph& graph, const LoopPlan& plan,
                          const TimeSplitOptions& options);

// The bytes that `gathers_over_sequence` adds on a device, in weights and sums.
int64_t bytes_of_gathering_once(const ir::Graph& graph, const LoopPlan& plan, const Cuts& cuts);

// The further bytes of the weights that the plan casts ahead of its loops, as they are split.
int64_t bytes_of_casting_once(const ir::Graph& graph, const LoopPlan& plan);

}  // namespace shardwise::compiler
