#pragma once

#include <cstdint>
#include <vector>

#include "program/memory_use.h"
#include "program/pipeline/memory.h"

namespace shardwise {

// What the fullest device of a pipeline holds. A buffer that passes between tasks is a temporary,
// and counts in `arena_bytes`. If several microbatches have it at the peak, it is listed once, with
// their number as a first dimension.
struct StageUse {
  int stage = 0;
  std::vector<int64_t> runs;  // the steps in which that stage runs a task

  // Its `temporary_bytes` are those before the first of the runs, in it, before the second, and so
  // on, and at last those after all.
  MemoryUse memory;
};

// `names` must name every port.
StageUse stage_use(const Pipeline& pipeline, const PipelineMemory& memory, const PortNames& names,
                   const HeldTensors& held);

}  // namespace shardwise
