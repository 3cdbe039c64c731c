#include "program/pipeline/buffer_names.h"

#include <utility>

namespace shardwise {

PortNames complete_names(const Pipeline& pipeline, PortNames names) {
  return complete_names(Program{.inputs = pipeline.inputs, .outputs = pipeline.outputs},
                        std::move(names));
}

std::vector<const Pipeline::Step*> first_steps(const Pipeline& pipeline) {
  std::vector<bool> has_run(pipeline.tasks.size());
  std::vector<bool> was_sent(pipeline.transfers.size());
  std::vector<const Pipeline::Step*> steps;
  for (const Pipeline::Step& step : pipeline.steps) {
    const bool runs = step.kind == Pipeline::Step::Kind::Run;
    if (!runs && step.kind != Pipeline::Step::Kind::Send) continue;
    std::vector<bool>& is_seen = runs ? has_run : was_sent;
    if (!is_seen[step.index]) steps.push_back(&step);
    is_seen[step.index] = true;
  }
  return steps;
}

BufferNames::BufferNames(const Pipeline& pipeline, const PortNames& names)
    : inputs_(pipeline.buffers.size()), origins_(pipeline.buffers.size()) {
  for (size_t i = 0; i < pipeline.inputs.size(); ++i) {
    const int buffer = pipeline.input_buffers[i];
    if (buffer != Pipeline::kPacked) inputs_[buffer] = origins_[buffer] = names.inputs[i];
  }
  for (const Pipeline::Step* step : first_steps(pipeline)) {
    if (step->kind == Pipeline::Step::Kind::Send) {
      const Pipeline::Transfer& transfer = pipeline.transfers[step->index];
      for (size_t i = 0; i < transfer.reads.size(); ++i) {
        inputs_[transfer.writes[i]] = inputs_[transfer.reads[i]];
        origins_[transfer.writes[i]] = origins_[transfer.reads[i]];
      }
      continue;
    }
    const Pipeline::Task& task = pipeline.tasks[step->index];
    const ir::Graph& graph = task.program->graph;
    const std::vector<std::string> given = inputs_of(task);
    for (size_t i = 0; i < task.writes.size(); ++i) {
      inputs_[task.writes[i]] = shardwise::input_behind(graph, graph.outputs()[i], given);
      origins_[task.writes[i]] = shardwise::origin_of(graph, graph.outputs()[i], given);
    }
  }
}

std::vector<std::string> BufferNames::inputs_of(const Pipeline::Task& task) const {
  std::vector<std::string> names;
  names.reserve(task.reads.size());
  for (const int buffer : task.reads) {
    names.push_back(buffer == Pipeline::kPacked ? "" : inputs_[buffer]);
  }
  return names;
}

}  // namespace shardwise
