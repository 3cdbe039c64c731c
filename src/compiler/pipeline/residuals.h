#pragma once

#include <cstdint>
#include <vector>

#include "compiler/pipeline/task_graphs.h"

namespace shardwise::compiler {

// Ever leaner ways for a forward task to keep what its backward task needs: way n takes the first n
// rungs. A pipeline holds a copy of the residuals for each microbatch in flight, so this is where
// recomputation saves most.
struct ResidualLadder {
  struct Rung {
    ir::Values dropped;  // a residual, and the values that it is computed again from
    int64_t saved = 0;   // on the stage, with this rung and those before it
  };

  int64_t bytes = 0;  // of all residuals in flight
  std::vector<Rung> rungs;
};

// Drops first the residuals that free the most bytes for each second. It ends where the backward
// task would have to hold more at once than is saved, which for a transformer leaves each layer's
// input. `graphs` have dropped nothing.
ResidualLadder residual_ladder(const FlatGraph& flat, const std::vector<TaskOutline>& tasks,
                               const std::vector<TaskGraph>& graphs, int forward,
                               int64_t in_flight);

}  // namespace shardwise::compiler
