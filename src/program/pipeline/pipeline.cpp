#include "program/pipeline/pipeline.h"

#include <fmt/format.h>

#include <array>
#include <unordered_map>
#include <utility>

#include "mesh/stages.h"
#include "program/work.h"

namespace shardwise {
namespace {

using StepKind = Pipeline::Step::Kind;

// Puts layouts on other devices. Their meshes keep their axes.
class Mover {
 public:
  explicit Mover(Mesh devices) : devices_(std::move(devices)) {}

  const Mesh& moved(const Mesh& mesh) {
    const auto [entry, is_new] = meshes_.try_emplace(mesh.hash());
    if (is_new) entry->second = devices_.reshape(mesh.shape());
    return entry->second;
  }

  Program moved(Program program) {
    program.mesh = moved(program.mesh);
    for (ir::ValueId value = 0; value < program.graph.value_count(); ++value) {
      if (!program.graph.has_layout(value)) continue;
      const Layout& layout = program.graph.layout(value);
      program.graph.set_layout(value, on_mesh(layout, moved(layout.mesh)));
    }
    for (auto* ports : {&program.inputs, &program.outputs}) {
      for (Program::Port& port : *ports) port.layout.mesh = moved(port.layout.mesh);
    }
    for (Instruction& instruction : program.instructions) {
      if (!instruction.body) continue;
      std::shared_ptr<const Program>& body = bodies_[instruction.body];
      if (!body) body = std::make_shared<const Program>(moved(*instruction.body));
      instruction.body = body;
    }
    return program;
  }

 private:
  Mesh devices_;
  std::unordered_map<uint64_t, Mesh> meshes_;
  std::unordered_map<std::shared_ptr<const Program>, std::shared_ptr<const Program>> bodies_;
};

std::vector<int64_t> runs_of(const Pipeline& pipeline, StepKind kind, size_t count) {
  std::vector<int64_t> runs(count);
  for (const Pipeline::Step& step : pipeline.steps) {
    if (step.kind == kind) ++runs[step.index];
  }
  return runs;
}

const std::vector<int>& reads_of(const Pipeline& pipeline, const Pipeline::Step& step) {
  static const std::vector<int> none;
  if (step.kind == StepKind::Run) return pipeline.tasks[step.index].reads;
  return step.kind == StepKind::Departure ? pipeline.transfers[step.index].reads : none;
}

}  // namespace

Program on_stage(const Pipeline& pipeline, const Pipeline::Task& task) {
  return Mover(stage_of(pipeline.mesh, task.stage)).moved(*task.program);
}

Layout on_stage(const Pipeline& pipeline, const Pipeline::Buffer& buffer) {
  return on_mesh(buffer.layout,
                 stage_of(pipeline.mesh, buffer.stage).reshape(buffer.layout.mesh.shape()));
}

std::string name_of(const Pipeline& pipeline, const Pipeline::Step& step) {
  constexpr std::array<const char*, 5> kTasks = {"forward", "backward", "forward and backward",
                                                 "weight gradient", "step"};
  const char* name = step.kind == StepKind::Run
                         ? kTasks[static_cast<size_t>(pipeline.tasks[step.index].kind)]
                         : "send";
  return step.microbatch < 0 ? name : fmt::format("{} {}", name, step.microbatch);
}

std::vector<int64_t> runs_of_tasks(const Pipeline& pipeline) {
  return runs_of(pipeline, StepKind::Run, pipeline.tasks.size());
}

std::vector<int64_t> runs_of_transfers(const Pipeline& pipeline) {
  return runs_of(pipeline, StepKind::Send, pipeline.transfers.size());
}

double total_flops(const Pipeline& pipeline) {
  const std::vector<int64_t> runs = runs_of_tasks(pipeline);
  std::unordered_map<const Program*, double> known;
  double flops = 0;
  for (size_t task = 0; task < runs.size(); ++task) {
    const Program& program = *pipeline.tasks[task].program;
    const auto [entry, is_new] = known.try_emplace(&program);
    if (is_new) entry->second = total_flops(program);
    flops += static_cast<double>(runs[task]) * entry->second;
  }
  return flops;
}

BufferUses::BufferUses(const Pipeline& pipeline) : pipeline_(pipeline) {
  std::vector<int> reads(pipeline.buffers.size());
  const auto count = [&](const std::vector<int>& buffers, int64_t runs) {
    for (const int buffer : buffers) {
      if (buffer == Pipeline::kPacked) continue;
      reads[buffer] += pipeline.buffers[buffer].is_per_microbatch ? 1 : static_cast<int>(runs);
    }
  };
  const std::vector<int64_t> tasks = runs_of_tasks(pipeline);
  const std::vector<int64_t> transfers = runs_of_transfers(pipeline);
  for (size_t i = 0; i < tasks.size(); ++i) count(pipeline.tasks[i].reads, tasks[i]);
  for (size_t i = 0; i < transfers.size(); ++i) count(pipeline.transfers[i].reads, transfers[i]);

  std::vector<int> held = pipeline.input_buffers;
  std::vector<bool> is_taken(reads.size());
  for (const Pipeline::Task& task : pipeline.tasks) {
    for (const Program::Port& port : task.program->outputs) {
      if (port.donor) is_taken[task.reads[*port.donor]] = true;
    }
  }
  std::erase_if(held, [&](int buffer) { return buffer == Pipeline::kPacked || is_taken[buffer]; });
  count(held, 1);
  count(pipeline.output_buffers, 1);

  for (size_t buffer = 0; buffer < reads.size(); ++buffer) {
    first_.push_back(std::ssize(left_));
    const bool is_many = pipeline.buffers[buffer].is_per_microbatch;
    left_.insert(left_.end(), is_many ? pipeline.microbatches : 1, reads[buffer]);
  }
}

const std::vector<int>& BufferUses::freed_by(const Pipeline::Step& step) {
  freed_.clear();
  for (const int buffer : reads_of(pipeline_, step)) {
    if (buffer != Pipeline::kPacked && --left_[instance(buffer, step.microbatch)] == 0) {
      freed_.push_back(buffer);
    }
  }
  return freed_;
}

std::string to_string(const Pipeline& pipeline) {
  std::string text;
  for (size_t i = 0; i < pipeline.tasks.size(); ++i) {
    const Pipeline::Task& task = pipeline.tasks[i];
    text += fmt::format("task {} on stage {}, [{}] -> [{}]:\n{}", i, task.stage,
                        fmt::join(task.reads, " "), fmt::join(task.writes, " "),
                        to_string(*task.program));
  }
  for (const Pipeline::Step& step : pipeline.steps) {
    if (step.kind == StepKind::Run) {
      text += fmt::format("stage {}: {}, task {}\n", pipeline.tasks[step.index].stage,
                          name_of(pipeline, step), step.index);
    } else if (step.kind == StepKind::Send) {
      const Pipeline::Transfer& transfer = pipeline.transfers[step.index];
      text += fmt::format("stage {}: {} to stage {}, [{}] -> [{}]\n", transfer.from_stage,
                          name_of(pipeline, step), transfer.to_stage,
                          fmt::join(transfer.reads, " "), fmt::join(transfer.writes, " "));
    }
  }
  return text;
}

}  // namespace shardwise
