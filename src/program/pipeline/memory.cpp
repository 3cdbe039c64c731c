#include "program/pipeline/memory.h"

#include <algorithm>
#include <unordered_map>
#include <unordered_set>

#include "base/hash.h"
#include "base/saturating.h"
#include "mesh/stages.h"
#include "program/pipeline/follow_buffers.h"

namespace shardwise {
namespace {

// Positions are alike if they have equal arenas in all Programs, and equal shards of all buffers.
// Gives each position the first that is like it.
std::vector<int> first_alike(const Pipeline& pipeline) {
  std::vector<uint64_t> signatures(pipeline.stage_mesh.size());
  const auto refine = [&](const auto& number_at) {
    for (int position = 0; position < std::ssize(signatures); ++position) {
      signatures[position] = hash_combine(signatures[position], number_at(position));
    }
  };
  std::unordered_set<const Program*> programs;
  for (const Pipeline::Task& task : pipeline.tasks) {
    if (!programs.insert(task.program.get()).second) continue;
    refine([&](int position) { return task.program->class_of[position]; });
  }
  std::unordered_set<uint64_t> layouts;
  for (const Pipeline::Buffer& buffer : pipeline.buffers) {
    if (!layouts.insert(buffer.layout.hash()).second) continue;
    refine([&](int position) { return buffer.layout.element_count(position); });
  }
  std::unordered_map<uint64_t, int> firsts;
  std::vector<int> result;
  result.reserve(signatures.size());
  for (int position = 0; position < std::ssize(signatures); ++position) {
    result.push_back(firsts.try_emplace(signatures[position], position).first->second);
  }
  return result;
}

// The peak of the device at one position of each stage. It raises `task_peaks` to what those hold.
std::vector<PipelineMemory::Stage> peaks_at(const Pipeline& pipeline, int position,
                                            std::vector<int64_t>& task_peaks) {
  std::vector<__int128> bytes;
  bytes.reserve(pipeline.buffers.size());
  for (const Pipeline::Buffer& buffer : pipeline.buffers)
    bytes.push_back(bytes_at(buffer, position));
  std::vector<__int128> live(stage_count(pipeline.mesh));
  std::vector<PipelineMemory::Stage> peaks(live.size());
  follow_buffers(
      pipeline,
      [&](int buffer, int sign) { live[pipeline.buffers[buffer].stage] += sign * bytes[buffer]; },
      [&](int64_t step, int stage, const Pipeline::Task* task) {
        const int64_t arena = arena_bytes_at(task, position);
        const int64_t total = clamped(live[stage] + arena);
        if (total > peaks[stage].peak_bytes) peaks[stage] = {total, arena};
        if (task == nullptr) return;
        int64_t& most = task_peaks[pipeline.steps[step].index];
        most = std::max(most, total);
      });
  return peaks;
}

}  // namespace

PipelineMemory memory_of(const Pipeline& pipeline) {
  const size_t stages = stage_count(pipeline.mesh);
  PipelineMemory memory{std::vector<PipelineMemory::Stage>(stages),
                        std::vector<std::vector<int64_t>>(stages),
                        std::vector<int64_t>(pipeline.tasks.size())};
  const std::vector<int> firsts = first_alike(pipeline);
  for (int position = 0; position < std::ssize(firsts); ++position) {
    if (firsts[position] != position) {
      for (std::vector<int64_t>& peaks : memory.device_peaks)
        peaks.push_back(peaks[firsts[position]]);
      continue;
    }
    const std::vector<PipelineMemory::Stage> peaks =
        peaks_at(pipeline, position, memory.task_peaks);
    for (size_t stage = 0; stage < stages; ++stage) {
      memory.device_peaks[stage].push_back(peaks[stage].peak_bytes);
      if (peaks[stage].peak_bytes > memory.stages[stage].peak_bytes)
        memory.stages[stage] = peaks[stage];
    }
  }
  return memory;
}

int64_t bytes_beside(const Pipeline& pipeline, const PipelineMemory& memory, size_t task) {
  return memory.task_peaks[task] - peak_bytes(*pipeline.tasks[task].program);
}

std::vector<int64_t> stage_peak_bytes(const Pipeline& pipeline, const PipelineMemory& memory,
                                      const HeldTensors& held) {
  std::vector<int64_t> peaks;
  peaks.reserve(memory.stages.size());
  for (const PipelineMemory::Stage& stage : memory.stages) peaks.push_back(stage.peak_bytes);
  if (held.empty()) return peaks;
  const DeviceBytes beside(pipeline.mesh, held);
  for (int stage = 0; stage < std::ssize(peaks); ++stage) {
    const Mesh mesh = stage_of(pipeline.mesh, stage);
    for (int position = 0; position < mesh.size(); ++position) {
      peaks[stage] = std::max(peaks[stage], saturating_add(memory.device_peaks[stage][position],
                                                           beside.on(mesh.devices()[position])));
    }
  }
  return peaks;
}

int64_t peak_bytes(const Pipeline& pipeline, const PipelineMemory& memory,
                   const HeldTensors& held) {
  return std::ranges::max(stage_peak_bytes(pipeline, memory, held));
}

}  // namespace shardwise
