#pragma once

#include <cstdint>
#include <vector>

#include "program/held.h"
#include "program/pipeline/pipeline.h"

namespace shardwise {

// What the devices of a pipeline hold. A buffer takes memory from the step that writes it to the
// last that reads it, and a task's arena while the task runs.
struct PipelineMemory {
  // The fullest device of a stage, at its peak.
  struct Stage {
    int64_t peak_bytes = 0;
    int64_t arena_bytes = 0;  // the part of that which a running task's temporaries take
  };

  std::vector<Stage> stages;
  std::vector<std::vector<int64_t>> device_peaks;  // by stage and position
  std::vector<int64_t> task_peaks;                 // by task: the most on its stage while it runs
};

PipelineMemory memory_of(const Pipeline& pipeline);

// The most that a task's stage holds apart from the task's Program, while that runs.
int64_t bytes_beside(const Pipeline& pipeline, const PipelineMemory& memory, size_t task);

// The most that any device holds while the pipeline runs.
int64_t peak_bytes(const Pipeline& pipeline, const PipelineMemory& memory, const HeldTensors& held);

// The same for each stage.
std::vector<int64_t> stage_peak_bytes(const Pipeline& pipeline, const PipelineMemory& memory,
                                      const HeldTensors& held);

}  // namespace shardwise
