#pragma once

#include <vector>

#include "compiler/pipeline/assign_stages.h"
#include "program/pipeline/pipeline.h"

namespace shardwise::compiler {

constexpr int kNoTask = -1;

// The Placed nodes that one stage runs together.
struct TaskOutline {
  Pipeline::Task::Kind kind = Pipeline::Task::Kind::Other;
  int stage = 0;
  int chunk = 0;
  int loop = FlatGraph::kNoLoop;
  int segment = 0;
  int visit = 0;  // its place on a microbatch's way; a weight gradient has its backward task's
  std::vector<ir::NodeId> nodes;
};

// Groups the nodes into as few tasks as their stages allow, in an order in which they can run.
// Nothing says which nodes are a backward pass: a microbatch simply visits the chunks 0, 1, 2, 1,
// 0. A node joins the last visit that is in time for its readers, so a recomputation stays late.
//
// With `splits_backward`, the products that no other task waits for become a task of their own.
std::vector<TaskOutline> form_tasks(const FlatGraph& flat, const Units& units,
                                    const Assignment& assignment, bool splits_backward);

}  // namespace shardwise::compiler
