#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>

#include "mesh/stages.h"
#include "program/pipeline/pipeline.h"

namespace shardwise {

// Sums of bytes are kept in 128 bits, since a plan's tensors may be of any size.
inline __int128 bytes_at(const Pipeline::Buffer& buffer, int position) {
  return __int128{buffer.layout.element_count(position)} * size_of(buffer.type.dtype);
}

inline int64_t clamped(__int128 bytes) {
  return static_cast<int64_t>(std::min<__int128>(bytes, INT64_MAX));
}

// Zero for no task.
inline int64_t arena_bytes_at(const Pipeline::Task* task, int position) {
  return task != nullptr ? task->program->classes[task->program->class_of[position]].arena_bytes
                         : 0;
}

// Follows what the stages hold, from their inputs on. `change(buffer, +1 or -1)` is called when an
// instance of a buffer takes or frees its memory. `look(step, stage, task)` is called wherever a
// stage may hold the most: at the start, with the step -1; while a task runs, and only then with
// that task; after it; and once a transfer's results have their memory. An heir counts from the
// moment at which its donor is freed.
template <class Change, class Look>
void follow_buffers(const Pipeline& pipeline, const Change& change, const Look& look) {
  const auto add_writes = [&](const Pipeline::Task& task, bool heirs) {
    for (size_t i = 0; i < task.writes.size(); ++i) {
      const std::optional<int>& donor = task.program->outputs[i].donor;
      const bool accumulates = donor && task.reads[*donor] == task.writes[i];
      if (!accumulates && donor.has_value() == heirs) change(task.writes[i], 1);
    }
  };
  for (const int buffer : pipeline.input_buffers) {
    if (buffer != Pipeline::kPacked) change(buffer, 1);
  }
  for (int stage = 0; stage < stage_count(pipeline.mesh); ++stage) look(-1, stage, nullptr);
  BufferUses uses(pipeline);
  for (int64_t index = 0; index < std::ssize(pipeline.steps); ++index) {
    const Pipeline::Step& step = pipeline.steps[index];
    const bool runs = step.kind == Pipeline::Step::Kind::Run;
    if (runs) {
      const Pipeline::Task& task = pipeline.tasks[step.index];
      add_writes(task, false);
      look(index, task.stage, &task);
      add_writes(task, true);
    } else if (step.kind == Pipeline::Step::Kind::Send) {
      const Pipeline::Transfer& transfer = pipeline.transfers[step.index];
      for (const int buffer : transfer.writes) change(buffer, 1);
      look(index, transfer.to_stage, nullptr);
    }
    for (const int buffer : uses.freed_by(step)) change(buffer, -1);
    if (runs) look(index, pipeline.tasks[step.index].stage, nullptr);
  }
}

}  // namespace shardwise
