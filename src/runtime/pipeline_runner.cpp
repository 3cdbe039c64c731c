#include "runtime/pipeline_runner.h"

#include <cstring>
#include <map>
#include <utility>

namespace shardwise {

PipelineRunner::PipelineRunner(Backend& backend, std::shared_ptr<const Pipeline> pipeline,
                               std::vector<std::shared_ptr<Executable>> tasks)
    : backend_(backend), pipeline_(std::move(pipeline)), tasks_(std::move(tasks)) {
  for (const Pipeline::Transfer& transfer : pipeline_->transfers) {
    std::vector<Layout>& layouts = destinations_.emplace_back();
    for (const int buffer : transfer.writes) {
      layouts.push_back(on_stage(*pipeline_, pipeline_->buffers[buffer]));
    }
  }
}

void PipelineRunner::wait_for_turn() const {
  if (!tasks_.empty()) backend_.wait_for_turn(*tasks_.front());
}

std::vector<ArrayPtr> PipelineRunner::launch(std::vector<ArrayPtr> inputs,
                                             std::vector<std::byte> packed) const {
  using Kind = Pipeline::Step::Kind;
  const Pipeline& pipeline = *pipeline_;
  BufferUses uses(pipeline);
  std::vector<ArrayPtr> arrays(uses.instance_count());
  for (size_t i = 0; i < inputs.size(); ++i) {
    const Program::Port& port = pipeline.inputs[i];
    if (!port.packed_offset) {
      arrays[uses.instance(pipeline.input_buffers[i], 0)] = std::move(inputs[i]);
    } else if (inputs[i]) {
      backend_.gather(inputs[i], packed.data() + *port.packed_offset,
                      dense_strides(port.type.shape, size_of(port.type.dtype)));
    }
  }

  std::map<std::pair<int, int>, std::shared_ptr<Send>> arriving;
  std::map<std::pair<int, int>, std::shared_ptr<Send>> departing;
  for (const Pipeline::Step& step : pipeline.steps) {
    const auto read = [&](const std::vector<int>& buffers) {
      std::vector<ArrayPtr> found;
      for (const int buffer : buffers) {
        found.push_back(
            buffer == Pipeline::kPacked ? nullptr : arrays[uses.instance(buffer, step.microbatch)]);
      }
      return found;
    };
    const auto write = [&](const std::vector<int>& buffers, std::vector<ArrayPtr> results) {
      for (size_t i = 0; i < buffers.size(); ++i) {
        arrays[uses.instance(buffers[i], step.microbatch)] = std::move(results[i]);
      }
    };
    const std::pair key(step.index, step.microbatch);
    if (step.kind == Kind::Run) {
      const Pipeline::Task& task = pipeline.tasks[step.index];
      const int64_t trip = step.trip;
      std::memcpy(packed.data() + pipeline.trip_offset, &trip, sizeof(trip));
      write(task.writes,
            backend_.launch_task(tasks_[step.index], read(task.reads),
                                 {packed.begin(), packed.begin() + task.program->packed_bytes},
                                 {name_of(pipeline, step), task.stage}));
    } else if (step.kind == Kind::Send) {
      const Pipeline::Transfer& transfer = pipeline.transfers[step.index];
      const std::shared_ptr<Send> send =
          backend_.send(read(transfer.reads), destinations_[step.index],
                        {name_of(pipeline, step), transfer.from_stage, transfer.to_stage});
      write(transfer.writes, send->results());
      arriving[key] = departing[key] = send;
    } else if (step.kind == Kind::Arrival) {
      arriving.extract(key).mapped()->wait_for_arrival();
    } else {
      departing.extract(key).mapped()->wait_for_departure();
    }
    for (const int buffer : uses.freed_by(step)) {
      arrays[uses.instance(buffer, step.microbatch)] = nullptr;
    }
  }

  std::vector<ArrayPtr> outputs;
  for (const int buffer : pipeline.output_buffers) {
    outputs.push_back(arrays[uses.instance(buffer, 0)]);
  }
  return outputs;
}

}  // namespace shardwise
