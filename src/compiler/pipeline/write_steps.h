#pragma once

#include <vector>

#include "compiler/pipeline/schedules.h"
#include "program/pipeline/timeline.h"

namespace shardwise::compiler {

// The steps of a pipeline that has all else. The runs keep their order on each stage, and are
// merged by when they should begin. A transfer follows the task that writes it at once, so its
// receiver has made room by the time that it is ready. Its receiver waits as late as it can, and
// its sender only once it should be over.
std::vector<Pipeline::Step> write_steps(const Pipeline& pipeline, const std::vector<TaskRun>& runs,
                                        const PipelineCosts& costs);

}  // namespace shardwise::compiler
