#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "compiler/request.h"
#include "program/held.h"
#include "program/names.h"
#include "program/pipeline/memory.h"
#include "runtime/backend.h"
#include "shardwise/plan.h"

namespace shardwise::execution {

// The backend that holds and runs what lies on this mesh.
Backend& backend_of(const Mesh& mesh);

// That backend's Target. For a mesh on named Hardware, a Target with that hardware's rates.
Target target_of(const Mesh& mesh);

// A Program or, for a mesh with stages, a Pipeline, and the request that it answers.
struct Compiled {
  std::shared_ptr<const Program> program;
  std::shared_ptr<const Pipeline> pipeline;
  PipelineMemory pipeline_memory;
  std::vector<compiler::Input> asked;
  uint64_t sources = 0;
  std::vector<Sharding> inputs;  // of the Program's ports
  std::vector<Sharding> outputs;
  std::vector<bool> is_donor;  // by input
  std::optional<int64_t> memory_limit;
  int64_t planned_peak = 0;
  uint64_t hash = 0;  // the Program's, in a job

  mutable std::shared_ptr<Executable> loaded;  // under the lock
  mutable std::shared_ptr<const LoadedPipeline> loaded_tasks;

  const Mesh& mesh() const { return program ? program->mesh : pipeline->mesh; }
  const std::vector<Program::Port>& input_ports() const;
  const std::vector<Program::Port>& output_ports() const;
  int64_t packed_bytes() const;
  int64_t node_count() const;

  // Whether the stage that it has chosen may yet change; see lazy::Resident.
  bool is_provisional_input(size_t i) const { return pipeline && pipeline->provisional_inputs[i]; }
  bool is_provisional_output(size_t i) const {
    return pipeline && pipeline->provisional_outputs[i];
  }

  // Either is loaded by the first call, so that a dry run never meets the backend.
  std::shared_ptr<Executable> executable() const;
  std::shared_ptr<const LoadedPipeline> loaded_pipeline() const;

  Plan plan(PortNames names, HeldTensors held) const;

  // As describe_largest_tensors gives them.
  std::string largest_tensors(const PortNames& names, const HeldTensors& held) const;

  // The module for a PJRT plugin, as text. A pipeline has one for each task.
  std::string to_stablehlo() const;

  // Has a PJRT plugin compile the Program now, and returns the plugin's peak bytes for one device
  // if it reports them. On any other backend this does nothing.
  std::optional<int64_t> compile_on_plugin() const;

  // That peak or, on named Hardware, the CUDA plugin's, which is looked for in `folders` too.
  // StateError if there is none.
  int64_t vendor_peak_bytes(std::vector<std::string> folders = {}) const;

  // What the fullest device holds, by a plugin's figure if there is one and otherwise by the
  // plan's.
  int64_t peak_with(const HeldTensors& held, std::optional<int64_t> vendor_peak = {}) const;

  // Whether this Program suits these inputs: each is in the layout that was asked for, or was left
  // to the compiler and lies where the compiler put it.
  bool serves(const Mesh& devices, const std::vector<compiler::Input>& given) const;
};
using CompiledPtr = std::shared_ptr<const Compiled>;

// Compiles a request, whatever its mesh.
CompiledPtr compile(const compiler::Request& request);

}  // namespace shardwise::execution
