#pragma once

#include <memory>
#include <vector>

#include "backends/pjrt/sends.h"
#include "runtime/work_queue.h"

namespace shardwise::pjrt {

// One launch of a pipeline, whose tasks have been compiled. The queue's thread hands the steps to
// the plugin, a little ahead of each stage's devices, so the outputs have no buffers until then.
std::unique_ptr<WorkItem> pipeline_work(const Client& client, WorkQueue& queue, Sender& sender,
                                        std::shared_ptr<const LoadedPipeline> pipeline,
                                        std::vector<ArrayPtr> inputs, std::vector<std::byte> packed,
                                        std::vector<ArrayPtr> outputs);

}  // namespace shardwise::pjrt
