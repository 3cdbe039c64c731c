#pragma once

#include <memory>
#include <vector>

#include "backends/cpu/run/engine.h"
#include "runtime/loaded_pipeline.h"

namespace shardwise::cpu {

// Queues one launch of a pipeline. The stages of this process take turns, each with all its cores.
// A send between them is a copy. One between processes goes on beside the tasks, until a step waits
// for it.
void submit_pipeline(Engine& engine, std::shared_ptr<const LoadedPipeline> pipeline,
                     std::vector<ArrayPtr> inputs, std::vector<std::byte> packed,
                     std::vector<ArrayPtr> outputs);

}  // namespace shardwise::cpu
