#pragma once

#include <cstdint>

#include "base/source.h"
#include "program/pipeline/pipeline.h"

namespace shardwise {

// Records a step in the row of its stage, which for a send is the one that receives:
// "forward 3", "send 3 from stage 0" or "waiting for stage 0".
void log_stage_span(const Pipeline& pipeline, const Pipeline::Step& step, const Source& source,
                    int64_t begin, int64_t end);

}  // namespace shardwise
