#pragma once

#include <vector>

#include "compiler/pipeline/task_graphs.h"

namespace shardwise::compiler {

// A Pipeline that has yet to get its Programs and its steps.
struct Assembly {
  Pipeline pipeline;
  std::vector<Unscheduled> programs;  // by task
};

// Gives every value that passes between tasks a buffer on each stage that reads it, and a transfer
// straight from its producer, however many stages that skips. A task overwrites a donor, or any
// other buffer that it updates, if nothing on its stage reads that afterwards.
Assembly assemble(const FlatGraph& flat, const Assignment& assignment,
                  const std::vector<TaskOutline>& tasks, const std::vector<TaskGraph>& graphs,
                  const Mesh& mesh);

}  // namespace shardwise::compiler
