#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "base/hash.h"
#include "compiler/pipeline/task_graphs.h"

namespace shardwise::compiler {

// Gives the Program of a task. Tasks with the same `key` have the same one, so `make` need not be
// called for each.
using CompileTask = std::function<std::shared_ptr<const Program>(
    int task, const Digest& key, const std::function<Unscheduled()>& make)>;

// A Pipeline that lacks only its steps.
//
// It gives every value that passes between tasks a buffer on each stage that reads it, and a
// transfer straight from its producer, however many stages that skips. A task overwrites a donor,
// or any other buffer that it updates, if nothing on its stage reads that afterwards.
Pipeline assemble(const FlatGraph& flat, const Assignment& assignment,
                  const std::vector<TaskOutline>& tasks, const std::vector<TaskGraph>& graphs,
                  const Mesh& mesh, const CompileTask& compile);

}  // namespace shardwise::compiler
