#pragma once

#include <vector>

#include "compiler/pipeline/form_tasks.h"

namespace shardwise::compiler {

// All that one task computes, and what it takes from memory.
struct TaskGraph {
  // A value in memory: as its own task made it or, with a `task`, as that one has.
  struct Stored {
    ir::ValueId value = ir::kNoValue;
    int task = kNoTask;
    auto operator<=>(const Stored&) const = default;
  };

  std::vector<ir::NodeId> nodes;  // in an order in which they can run
  std::vector<Stored> reads;
};

// Adds to each task the Local nodes that it needs, each just ahead of its first reader.
//
// A value that `is_dropped` is not kept for later tasks of its stage, which compute it again.
std::vector<TaskGraph> task_graphs(const FlatGraph& flat, const std::vector<TaskOutline>& tasks,
                                   const std::vector<bool>& is_dropped);

// Adds a task before each segment of loops, on each stage, for the Local values from outside that
// those loops read there, such as weights that are cast or gathered once. Its `nodes` make them.
std::vector<TaskOutline> with_hoisted_work(const FlatGraph& flat, std::vector<TaskOutline> tasks);

}  // namespace shardwise::compiler
