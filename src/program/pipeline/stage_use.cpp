#include "program/pipeline/stage_use.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "base/saturating.h"
#include "mesh/stages.h"
#include "program/pipeline/buffer_names.h"
#include "program/pipeline/follow_buffers.h"

namespace shardwise {
namespace {

using StepKind = Pipeline::Step::Kind;

// The input or else the output whose memory a buffer has, by way of donors, if there is one.
struct Owner {
  int input = -1;
  int output = -1;

  bool is_port() const { return input >= 0 || output >= 0; }
};

std::vector<Owner> owners_of(const Pipeline& pipeline) {
  std::vector<int> first(pipeline.buffers.size());  // by buffer: the first in its memory
  std::iota(first.begin(), first.end(), 0);
  for (const Pipeline::Step* step : first_steps(pipeline)) {
    if (step->kind != StepKind::Run) continue;
    const Pipeline::Task& task = pipeline.tasks[step->index];
    for (size_t i = 0; i < task.writes.size(); ++i) {
      const std::optional<int>& donor = task.program->outputs[i].donor;
      if (donor) first[task.writes[i]] = first[task.reads[*donor]];
    }
  }
  std::vector<Owner> owners(first.size());
  for (int i = 0; i < std::ssize(pipeline.inputs); ++i) {
    if (pipeline.input_buffers[i] != Pipeline::kPacked) owners[pipeline.input_buffers[i]].input = i;
  }
  for (int i = 0; i < std::ssize(pipeline.outputs); ++i) {
    owners[first[pipeline.output_buffers[i]]].output = i;
  }
  for (size_t buffer = 0; buffer < first.size(); ++buffer) owners[buffer] = owners[first[buffer]];
  return owners;
}

// What one device holds at some moment.
struct Level {
  std::vector<int64_t> counts;  // by buffer
  __int128 ports = 0;
  __int128 temporaries = 0;
  const Pipeline::Task* task = nullptr;  // that is running
};

// Calls `visit` with the number of a step and the device's Level, wherever follow_buffers looks.
template <class Visit>
void follow(const Pipeline& pipeline, const std::vector<Owner>& owners, int stage, int position,
            const Visit& visit) {
  Level level{std::vector<int64_t>(pipeline.buffers.size())};
  follow_buffers(
      pipeline,
      [&](int index, int sign) {
        const Pipeline::Buffer& buffer = pipeline.buffers[index];
        if (buffer.stage != stage) return;
        level.counts[index] += sign;
        (owners[index].is_port() ? level.ports : level.temporaries) +=
            sign * bytes_at(buffer, position);
      },
      [&](int64_t step, int where, const Pipeline::Task* task) {
        level.task = task;
        if (where == stage) visit(step, level);
      });
}

LiveTensor describe(const Pipeline& pipeline, int index, int64_t count, int position) {
  const Pipeline::Buffer& buffer = pipeline.buffers[index];
  LiveTensor tensor{.role = "temporary",
                    .source = buffer.source.to_string(),
                    .type = buffer.type,
                    .layout = buffer.layout,
                    .bytes = saturating_multiply(
                        buffer.layout.element_count(position) * size_of(buffer.type.dtype), count)};
  if (count > 1) {
    tensor.type.shape.insert(tensor.type.shape.begin(), count);
    tensor.layout.dims.insert(tensor.layout.dims.begin(), Cuts::whole(count));
  }
  return tensor;
}

void list_tensors(const Pipeline& pipeline, const std::vector<Owner>& owners,
                  const PortNames& names, const Level& level, int position, MemoryUse& use) {
  const BufferNames buffer_names(pipeline, names);
  use.gap_bytes = arena_bytes_at(level.task, position);
  use.arena_bytes = clamped(level.temporaries + use.gap_bytes);
  if (level.task != nullptr) {
    use.at_peak =
        temporaries_at_peak(*level.task->program, buffer_names.inputs_of(*level.task), position);
  }
  for (const LiveTensor& tensor : use.at_peak)
    use.gap_bytes -= std::min(use.gap_bytes, tensor.bytes);

  std::vector<bool> is_donated(pipeline.inputs.size());
  for (const Program::Port& port : pipeline.outputs) {
    if (port.donor) is_donated[*port.donor] = true;
  }
  for (int buffer = 0; buffer < std::ssize(level.counts); ++buffer) {
    if (level.counts[buffer] == 0) continue;
    LiveTensor tensor = describe(pipeline, buffer, level.counts[buffer], position);
    if (const int input = owners[buffer].input; input >= 0) {
      tensor.role = is_donated[input] ? "donated" : "input";
      tensor.name = names.inputs[input];
      tensor.source = Source().to_string();
      use.input_bytes = saturating_add(use.input_bytes, tensor.bytes);
    } else if (const int output = owners[buffer].output; output >= 0) {
      tensor.role = "output";
      tensor.name = names.outputs[output];
      use.output_bytes = saturating_add(use.output_bytes, tensor.bytes);
    } else {
      tensor.name = buffer_names.origin_of(buffer);
    }
    use.at_peak.push_back(std::move(tensor));
  }
}

}  // namespace

StageUse stage_use(const Pipeline& pipeline, const PipelineMemory& memory, const PortNames& names,
                   const HeldTensors& held) {
  StageUse use{.memory = {.peak_bytes = -1}};
  int position = 0;
  const DeviceBytes beside(pipeline.mesh, held);
  for (int stage = 0; stage < stage_count(pipeline.mesh); ++stage) {
    const Mesh mesh = stage_of(pipeline.mesh, stage);
    for (int each = 0; each < mesh.size(); ++each) {
      const int device = mesh.devices()[each];
      const int64_t bytes = saturating_add(memory.device_peaks[stage][each], beside.on(device));
      if (bytes <= use.memory.peak_bytes) continue;
      use = {.stage = stage, .memory = {.device = device, .peak_bytes = bytes}};
      position = each;
    }
  }

  const std::vector<Owner> owners = owners_of(pipeline);
  std::vector<int64_t>& over_time = use.memory.temporary_bytes = {0};
  __int128 most = -1;
  int64_t peak_step = -1;
  follow(pipeline, owners, use.stage, position, [&](int64_t step, const Level& level) {
    const __int128 temporaries = level.temporaries + arena_bytes_at(level.task, position);
    if (level.task == nullptr) {
      over_time.back() = std::max(over_time.back(), clamped(temporaries));
    } else {
      use.runs.push_back(step);
      over_time.insert(over_time.end(), {clamped(temporaries), 0});
    }
    if (level.ports + temporaries > most) {
      most = level.ports + temporaries;
      peak_step = step;
    }
  });
  bool is_listed = false;
  follow(pipeline, owners, use.stage, position, [&](int64_t step, const Level& level) {
    if (step != peak_step || std::exchange(is_listed, true)) return;
    list_tensors(pipeline, owners, names, level, position, use.memory);
  });
  finish_with_held(pipeline.mesh, held, use.memory);
  return use;
}

}  // namespace shardwise
