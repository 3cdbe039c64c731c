#include "runtime/loaded_pipeline.h"

#include <algorithm>
#include <cstring>
#include <map>
#include <numeric>
#include <utility>

#include "base/error.h"
#include "mesh/residence.h"
#include "mesh/stages.h"
#include "program/pipeline/follow_buffers.h"

namespace shardwise {
namespace {

using Step = Pipeline::Step;

}  // namespace

LoadedPipeline::LoadedPipeline(std::shared_ptr<const Pipeline> pipeline,
                               std::vector<std::shared_ptr<Executable>> tasks)
    : pipeline_(std::move(pipeline)),
      tasks_(std::move(tasks)),
      uses_(*pipeline_),
      partners_(partners_on(pipeline_->mesh)) {
  for (int stage = 0; stage < stage_count(pipeline_->mesh); ++stage) {
    stages_.push_back(plain_mesh(stage_of(pipeline_->mesh, stage)));
    is_local_.push_back(!local_positions(stages_.back()).empty());
  }
  for (const Pipeline::Buffer& buffer : pipeline_->buffers) {
    const Mesh& stage = stages_[buffer.stage];
    const bool has_its_axes = buffer.layout.mesh.shape() == stage.shape();
    layouts_.push_back(has_its_axes ? on_mesh(buffer.layout, stage) : on_stage(*pipeline_, buffer));
  }
  find_local_steps();
  follow_donors();
  count_needed_bytes();
}

void LoadedPipeline::find_local_steps() {
  const auto takes_part = [&](const Step& step) -> bool {
    if (step.kind == Step::Kind::Run) return is_local_[pipeline_->tasks[step.index].stage];
    const Pipeline::Transfer& transfer = pipeline_->transfers[step.index];
    return (step.kind != Step::Kind::Arrival && is_local_[transfer.from_stage]) ||
           (step.kind != Step::Kind::Departure && is_local_[transfer.to_stage]);
  };
  for (const Step& step : pipeline_->steps) {
    if (takes_part(step)) local_steps_.push_back(&step);
  }
}

void LoadedPipeline::follow_donors() {
  const Pipeline& pipeline = *pipeline_;
  std::vector<int64_t> first(uses_.instance_count());  // by instance: the first in its memory
  std::iota(first.begin(), first.end(), 0);
  std::map<int64_t, int> inputs;  // by instance
  spends_a_donor_.resize(first.size());
  for (int i = 0; i < std::ssize(pipeline.inputs); ++i) {
    if (pipeline.input_buffers[i] == Pipeline::kPacked) continue;
    const int64_t instance = uses_.instance(pipeline.input_buffers[i], 0);
    inputs[instance] = i;
    spends_a_donor_[instance] = true;
  }
  for (const Step& step : pipeline.steps) {
    if (step.kind != Step::Kind::Run) continue;
    const Pipeline::Task& task = pipeline.tasks[step.index];
    for (size_t i = 0; i < task.writes.size(); ++i) {
      const std::optional<int>& donor = task.program->outputs[i].donor;
      if (!donor || task.reads[*donor] == task.writes[i]) continue;
      const int64_t giver = uses_.instance(task.reads[*donor], step.microbatch);
      const int64_t heir = uses_.instance(task.writes[i], step.microbatch);
      first[heir] = first[giver];
      spends_a_donor_[heir] = spends_a_donor_[giver];
      spends_a_donor_[giver] = false;
    }
  }
  for (const int buffer : pipeline.output_buffers) {
    const int64_t instance = first[uses_.instance(buffer, 0)];
    const auto input = inputs.find(instance);
    origins_.push_back({instance, input == inputs.end() ? -1 : input->second});
  }
}

// The stages of a process take turns, so that only one of them has an arena at a time.
void LoadedPipeline::count_needed_bytes() {
  const Pipeline& pipeline = *pipeline_;
  std::vector<std::vector<int>> positions;
  positions.reserve(stages_.size());
  for (const Mesh& stage : stages_) positions.push_back(local_positions(stage));
  std::vector<__int128> bytes;
  for (const Pipeline::Buffer& buffer : pipeline.buffers) {
    __int128& total = bytes.emplace_back();
    for (const int position : positions[buffer.stage]) total += bytes_at(buffer, position);
  }
  __int128 live = 0;
  __int128 inputs = 0;
  __int128 most = 0;
  follow_buffers(
      pipeline, [&](int buffer, int sign) { live += sign * bytes[buffer]; },
      [&](int64_t step, int stage, const Pipeline::Task* task) {
        if (step < 0) inputs = live;
        __int128 total = live;
        for (const int position : positions[stage]) total += arena_bytes_at(task, position);
        most = std::max(most, total);
      });
  needed_bytes_ = clamped(most - inputs);
}

void LoadedPipeline::take_steps(StageDevices& devices, const std::vector<ArrayPtr>& inputs,
                                const std::vector<ArrayPtr>& outputs,
                                std::vector<std::byte>& packed) const {
  const Pipeline& pipeline = *pipeline_;
  BufferUses uses = uses_;
  std::vector<ArrayPtr> arrays(uses.instance_count());
  for (size_t i = 0; i < inputs.size(); ++i) {
    const int buffer = pipeline.input_buffers[i];
    if (buffer != Pipeline::kPacked) arrays[uses.instance(buffer, 0)] = inputs[i];
  }
  for (size_t i = 0; i < outputs.size(); ++i) arrays[origins_[i].instance] = outputs[i];
  ensure(packed.size() >= pipeline.trip_offset + sizeof(int64_t), "a launch lacks packed inputs");

  for (const Step* step : local_steps_) {
    const auto array_of = [&](int buffer) -> ArrayPtr& {
      return arrays[uses.instance(buffer, step->microbatch)];
    };
    const auto read = [&](const std::vector<int>& buffers) {
      std::vector<ArrayPtr> found;
      found.reserve(buffers.size());
      for (const int buffer : buffers) {
        found.push_back(buffer == Pipeline::kPacked ? nullptr : array_of(buffer));
        ensure(buffer == Pipeline::kPacked || found.back(), "a step reads a buffer that is gone");
      }
      return found;
    };
    const auto write = [&](const std::vector<int>& buffers) {
      for (const int buffer : buffers) {
        ArrayPtr& array = array_of(buffer);
        if (!array) array = devices.new_array(pipeline.buffers[buffer].type, layouts_[buffer]);
      }
      return read(buffers);
    };
    if (step->kind == Step::Kind::Run) {
      const Pipeline::Task& task = pipeline.tasks[step->index];
      const std::vector<ArrayPtr> given = read(task.reads);
      for (size_t i = 0; i < task.writes.size(); ++i) {
        const std::optional<int>& donor = task.program->outputs[i].donor;
        if (donor) array_of(task.writes[i]) = given[*donor];
      }
      const int64_t trip = step->trip;
      std::memcpy(packed.data() + pipeline.trip_offset, &trip, sizeof trip);
      devices.run_task(*step, given, write(task.writes), packed.data());
    } else if (step->kind == Step::Kind::Send) {
      const Pipeline::Transfer& transfer = pipeline.transfers[step->index];
      devices.send(*step,
                   is_local_[transfer.from_stage] ? read(transfer.reads) : std::vector<ArrayPtr>(),
                   is_local_[transfer.to_stage] ? write(transfer.writes) : std::vector<ArrayPtr>());
    } else if (step->kind == Step::Kind::Arrival) {
      devices.wait_for_arrival(*step);
    } else {
      devices.wait_for_departure(*step);
    }
    for (const int buffer : uses.freed_by(*step)) {
      const ArrayPtr freed = std::exchange(array_of(buffer), nullptr);
      if (spends_a_donor_[uses.instance(buffer, step->microbatch)]) devices.discard(freed);
    }
  }
}

std::vector<std::exception_ptr> LoadedPipeline::failures_of_outputs(
    const std::vector<FailedInput>& failed_inputs, std::vector<TaskFaults> faults) const {
  const Pipeline& pipeline = *pipeline_;
  std::vector<std::exception_ptr> of_outputs(pipeline.outputs.size());
  if (failed_inputs.empty() && faults.empty()) return of_outputs;

  std::vector<std::exception_ptr> failures(uses_.instance_count());
  std::map<int64_t, std::exception_ptr> of_packed;  // by offset
  for (const auto& [input, failure] : failed_inputs) {
    const std::optional<int64_t>& offset = pipeline.inputs[input].packed_offset;
    (offset ? of_packed[*offset] : failures[uses_.instance(pipeline.input_buffers[input], 0)]) =
        failure;
  }
  std::ranges::sort(faults, {}, &TaskFaults::step);
  auto next = faults.begin();
  for (const Step& step : pipeline.steps) {
    const auto failure_of = [&](int buffer) -> std::exception_ptr& {
      return failures[uses_.instance(buffer, step.microbatch)];
    };
    if (step.kind == Step::Kind::Send) {
      const Pipeline::Transfer& transfer = pipeline.transfers[step.index];
      for (size_t i = 0; i < transfer.reads.size(); ++i) {
        failure_of(transfer.writes[i]) = failure_of(transfer.reads[i]);
      }
    }
    if (step.kind != Step::Kind::Run) continue;
    const Pipeline::Task& task = pipeline.tasks[step.index];
    const Program& program = tasks_[step.index]->program();
    std::vector<FailedInput> failed;
    for (int i = 0; i < std::ssize(task.reads); ++i) {
      const std::optional<int64_t>& offset = program.inputs[i].packed_offset;
      const std::exception_ptr& failure = offset ? of_packed[*offset] : failure_of(task.reads[i]);
      if (failure) failed.push_back({i, failure});
    }
    std::vector<BadIndex> bad;
    if (next != faults.end() && next->step == &step) bad = std::move(next++->bad_indices);
    if (failed.empty() && bad.empty()) continue;
    const std::vector<std::exception_ptr> written =
        shardwise::failures_of_outputs(program, failed, std::move(bad));
    for (size_t i = 0; i < written.size(); ++i) failure_of(task.writes[i]) = written[i];
  }
  for (size_t i = 0; i < of_outputs.size(); ++i) {
    of_outputs[i] = failures[uses_.instance(pipeline.output_buffers[i], 0)];
  }
  return of_outputs;
}

void spread_packed_inputs(Backend& backend, const Pipeline& pipeline,
                          std::vector<ArrayPtr>& inputs) {
  for (size_t i = 0; i < inputs.size(); ++i) {
    const Program::Port& port = pipeline.inputs[i];
    if (!port.packed_offset || !inputs[i]) continue;
    if (is_whole_in_every_process(inputs[i]->layout(), port.type.shape)) continue;
    inputs[i] =
        backend.transfer(inputs[i], Layout::replicated(plain_mesh(pipeline.mesh), port.type.shape));
  }
}

}  // namespace shardwise
