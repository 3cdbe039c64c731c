#include "program/pipeline/memory.h"

#include <algorithm>
#include <unordered_map>
#include <unordered_set>

#include "base/hash.h"
#include "base/saturating.h"
#include "mesh/stages.h"

namespace shardwise {
namespace {

using StepKind = Pipeline::Step::Kind;

int64_t clamped(__int128 bytes) {
  return static_cast<int64_t>(std::min<__int128>(bytes, INT64_MAX));
}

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

struct Bytes {
  __int128 of_step = 0;
  __int128 of_microbatches = 0;

  void operator+=(const Bytes& other) {
    of_step += other.of_step;
    of_microbatches += other.of_microbatches;
  }
};

// Follows the device at one position of every stage.
class Tally {
 public:
  Tally(const Pipeline& pipeline, int position)
      : pipeline_(pipeline),
        position_(position),
        live_(stage_count(pipeline.mesh)),
        peaks_(live_.size(), {.position = position}) {
    for (const Pipeline::Buffer& buffer : pipeline.buffers) {
      bytes_.push_back(__int128{buffer.layout.element_count(position)} *
                       size_of(buffer.type.dtype));
    }
    for (const int buffer : pipeline.input_buffers) {
      if (buffer != Pipeline::kPacked) add(live_[pipeline.buffers[buffer].stage], buffer, 1);
    }
    for (int stage = 0; stage < std::ssize(live_); ++stage) note(stage, -1, 0);
    for (const Pipeline::Task& task : pipeline.tasks) add_task(task);
  }

  // Returns the bytes on the stage of a task that runs.
  int64_t take(int64_t index, const std::vector<int>& freed) {
    const Pipeline::Step& step = pipeline_.steps[index];
    int64_t total = 0;
    if (step.kind == StepKind::Run) {
      const Pipeline::Task& task = pipeline_.tasks[step.index];
      const Program& program = *task.program;
      live_[task.stage] += written_[step.index];
      total = note(task.stage, index, program.classes[program.class_of[position_]].arena_bytes);
      live_[task.stage] += inherited_[step.index];
    } else if (step.kind == StepKind::Send) {
      const Pipeline::Transfer& transfer = pipeline_.transfers[step.index];
      for (const int buffer : transfer.writes) add(live_[transfer.to_stage], buffer, 1);
      note(transfer.to_stage, index, 0);
    }
    for (const int buffer : freed) add(live_[pipeline_.buffers[buffer].stage], buffer, -1);
    return total;
  }

  const PipelineMemory::Stage& peak(int stage) const { return peaks_[stage]; }

 private:
  void add(Bytes& to, int buffer, int sign) const {
    const bool is_many = pipeline_.buffers[buffer].is_per_microbatch;
    (is_many ? to.of_microbatches : to.of_step) += sign * bytes_[buffer];
  }

  // An heir counts from the moment at which its donor is freed.
  void add_task(const Pipeline::Task& task) {
    Bytes& written = written_.emplace_back();
    Bytes& inherited = inherited_.emplace_back();
    for (size_t i = 0; i < task.writes.size(); ++i) {
      const std::optional<int>& donor = task.program->outputs[i].donor;
      if (donor && task.reads[*donor] == task.writes[i]) continue;
      add(donor ? inherited : written, task.writes[i], 1);
    }
  }

  int64_t note(int stage, int64_t step, int64_t arena_bytes) {
    const Bytes& live = live_[stage];
    const int64_t total = clamped(live.of_step + live.of_microbatches + arena_bytes);
    if (total > peaks_[stage].peak_bytes) {
      peaks_[stage] = {
          position_,  total, step, clamped(live.of_step), clamped(live.of_microbatches),
          arena_bytes};
    }
    return total;
  }

  const Pipeline& pipeline_;
  const int position_;
  std::vector<__int128> bytes_;  // by buffer
  std::vector<Bytes> written_;   // by task
  std::vector<Bytes> inherited_;
  std::vector<Bytes> live_;  // by stage
  std::vector<PipelineMemory::Stage> peaks_;
};

}  // namespace

PipelineMemory memory_of(const Pipeline& pipeline) {
  const std::vector<int> firsts = first_alike(pipeline);
  std::vector<Tally> tallies;
  std::vector<size_t> tally_of;  // by position
  for (int position = 0; position < std::ssize(firsts); ++position) {
    const bool is_first = firsts[position] == position;
    tally_of.push_back(is_first ? tallies.size() : tally_of[firsts[position]]);
    if (is_first) tallies.emplace_back(pipeline, position);
  }

  PipelineMemory memory{.task_peaks = std::vector<int64_t>(pipeline.tasks.size())};
  BufferUses uses(pipeline);
  for (int64_t index = 0; index < std::ssize(pipeline.steps); ++index) {
    const Pipeline::Step& step = pipeline.steps[index];
    const std::vector<int>& freed = uses.freed_by(step);
    for (Tally& tally : tallies) {
      const int64_t bytes = tally.take(index, freed);
      if (step.kind != StepKind::Run) continue;
      memory.task_peaks[step.index] = std::max(memory.task_peaks[step.index], bytes);
    }
  }
  for (int stage = 0; stage < stage_count(pipeline.mesh); ++stage) {
    const auto peak_of = [&](const Tally& tally) { return tally.peak(stage).peak_bytes; };
    memory.stages.push_back(std::ranges::max_element(tallies, {}, peak_of)->peak(stage));
    std::vector<int64_t>& peaks = memory.device_peaks.emplace_back();
    for (const size_t tally : tally_of) peaks.push_back(peak_of(tallies[tally]));
  }
  return memory;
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
