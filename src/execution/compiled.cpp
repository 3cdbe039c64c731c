#include "execution/compiled.h"

#include <algorithm>
#include <map>
#include <set>

#include "backends/cpu/cpu_backend.h"
#include "backends/pjrt/deviceless.h"
#include "backends/pjrt/module/module.h"
#include "backends/pjrt/module/target.h"
#include "backends/pjrt/pjrt_backend.h"
#include "base/error.h"
#include "base/job.h"
#include "base/saturating.h"
#include "compiler/compile.h"
#include "execution/consensus.h"
#include "execution/program_cache.h"
#include "lazy/layouts.h"
#include "mesh/gpu_model.h"
#include "mesh/stages.h"
#include "program/plan.h"
#include "program/rates.h"
#include "runtime/counters.h"
#include "runtime/loaded_pipeline.h"
#include "runtime/processes/stage_names.h"
#include "runtime/spans.h"

namespace shardwise::execution {
namespace {

std::shared_ptr<Executable> load(std::shared_ptr<const Program> program,
                                 std::optional<int64_t> memory_limit) {
  const std::optional<PjrtBackend> plugin = program->mesh.plugin();
  return plugin ? pjrt::load_within(*plugin, std::move(program), memory_limit)
                : cpu::backend().load(std::move(program));
}

// What `slot` holds, once `make` has filled it outside the lock.
template <class T, class Make>
std::shared_ptr<T> once(std::shared_ptr<T>& slot, const Make& make) {
  {
    const auto lock = lazy::lock_graph();
    if (slot) return slot;
  }
  const std::shared_ptr<T> fresh = make();
  const auto lock = lazy::lock_graph();
  if (!slot) slot = fresh;
  return slot;
}

std::optional<int64_t> limit_of_task(const Compiled& compiled, size_t task) {
  if (!compiled.memory_limit) return std::nullopt;
  return std::max<int64_t>(
      *compiled.memory_limit - bytes_beside(*compiled.pipeline, compiled.pipeline_memory, task), 1);
}

// The peak of a pipeline, with a plugin's figure in place of the plan's for each task that has one.
template <class PeakOf>
std::optional<int64_t> vendor_peak_of_tasks(const Compiled& compiled, const PeakOf& peak_of) {
  std::optional<int64_t> most;
  for (size_t task = 0; task < compiled.pipeline->tasks.size(); ++task) {
    const std::optional<int64_t> own = peak_of(task);
    if (!own) continue;
    const int64_t beside = bytes_beside(*compiled.pipeline, compiled.pipeline_memory, task);
    most = std::max(most.value_or(0), saturating_add(*own, beside));
  }
  return most;
}

}  // namespace

Backend& backend_of(const Mesh& mesh) {
  return mesh.plugin() ? pjrt::backend_of(*mesh.plugin()) : cpu::backend();
}

Target target_of(const Mesh& mesh) {
  const std::optional<Hardware>& hardware = mesh.backend();
  if (!hardware) return backend_of(mesh).target();
  Rates rates = rates_of(*hardware);
  const GpuModel* gpu = gpu_named(hardware->name);
  const Platform platform = gpu != nullptr ? Platform{Platform::Kind::Cuda, gpu->compute_capability}
                                           : Platform{Platform::Kind::Portable};
  return pjrt::target_for(hardware->to_string(), platform, std::move(rates));
}

CompiledPtr compile(const compiler::Request& request) {
  const HostSpan span("compile");
  Compiled compiled{.asked = request.inputs,
                    .sources = sources_of(request.graph),
                    .memory_limit = request.memory_limit};
  const Target target = target_of(request.mesh);
  if (is_pipeline(request.mesh)) {
    name_stages_of(request.mesh);
    compiled.pipeline =
        std::make_shared<const Pipeline>(compiler::compile_pipeline(request, target));
    compiled.pipeline_memory = memory_of(*compiled.pipeline);
    compiled.planned_peak = peak_bytes(*compiled.pipeline, compiled.pipeline_memory, {});
    if (is_in_job()) compiled.hash = hash_of(*compiled.pipeline);
  } else {
    compiled.program = std::make_shared<const Program>(compiler::compile(request, target));
    compiled.planned_peak = peak_bytes(*compiled.program);
    if (is_in_job()) compiled.hash = hash_of(*compiled.program);
  }
  ++counters().compiles;
  for (const Program::Port& port : compiled.input_ports())
    compiled.inputs.emplace_back(port.layout);
  compiled.is_donor.resize(compiled.inputs.size());
  for (const Program::Port& port : compiled.output_ports()) {
    if (port.donor) compiled.is_donor[*port.donor] = true;
    const bool is_heir = port.donor && request.inputs[*port.donor].donated_to;
    compiled.outputs.push_back(is_heir ? compiled.inputs[*port.donor] : Sharding(port.layout));
  }
  return std::make_shared<const Compiled>(std::move(compiled));
}

const std::vector<Program::Port>& Compiled::input_ports() const {
  return program ? program->inputs : pipeline->inputs;
}

const std::vector<Program::Port>& Compiled::output_ports() const {
  return program ? program->outputs : pipeline->outputs;
}

int64_t Compiled::packed_bytes() const {
  return program ? program->packed_bytes : pipeline->packed_bytes;
}

int64_t Compiled::node_count() const {
  if (program) return program->graph.node_count();
  std::set<const Program*> seen;
  int64_t count = 0;
  for (const Pipeline::Task& task : pipeline->tasks) {
    if (seen.insert(task.program.get()).second) count += task.program->graph.node_count();
  }
  return count;
}

bool Compiled::serves(const Mesh& devices, const std::vector<compiler::Input>& given) const {
  if (mesh() != devices) return false;
  for (size_t i = 0; i < given.size(); ++i) {
    if (given[i].packed != asked[i].packed) return false;
    const std::optional<Sharding>& wish = asked[i].sharding;
    if (given[i].sharding == wish) continue;
    const bool was_fixed = wish && lazy::is_exact(*wish) && !is_pipeline(wish->mesh());
    if (was_fixed || given[i].sharding != inputs[i] || is_provisional_input(i)) return false;
  }
  return true;
}

int64_t Compiled::peak_with(const HeldTensors& held, std::optional<int64_t> vendor_peak) const {
  if (held.empty()) return vendor_peak.value_or(planned_peak);
  if (vendor_peak) return saturating_add(*vendor_peak, DeviceBytes(mesh(), held).most());
  return program ? peak_bytes(*program, held) : peak_bytes(*pipeline, pipeline_memory, held);
}

std::shared_ptr<Executable> Compiled::executable() const {
  return once(loaded, [&] { return load(program, memory_limit); });
}

std::shared_ptr<const LoadedPipeline> Compiled::loaded_pipeline() const {
  return once(loaded_tasks, [&] {
    std::vector<std::shared_ptr<Executable>> tasks;
    for (const Pipeline::Task& task : pipeline->tasks) {
      tasks.push_back(load(std::make_shared<const Program>(on_stage(*pipeline, task)),
                           limit_of_task(*this, tasks.size())));
    }
    return std::make_shared<const LoadedPipeline>(pipeline, std::move(tasks));
  });
}

Plan Compiled::plan(PortNames names, HeldTensors held) const {
  const Target target = target_of(mesh());
  return program ? make_plan(program, target, std::move(names), std::move(held))
                 : make_plan(pipeline, target, std::move(names), std::move(held));
}

std::string Compiled::largest_tensors(const PortNames& names, const HeldTensors& held) const {
  return program ? describe_largest_tensors(*program, names, held)
                 : describe_largest_tensors(*pipeline, names, held);
}

std::string Compiled::to_stablehlo() const {
  if (program) return pjrt::module_of(*program).text;
  std::string text;
  for (int index = 0; index < std::ssize(pipeline->tasks); ++index) {
    const Pipeline::Task& task = pipeline->tasks[index];
    text += fmt::format("{}// Stage {}: {}\n{}", index > 0 ? "// -----\n" : "", task.stage,
                        name_of(*pipeline, {.index = index}),
                        pjrt::module_of(on_stage(*pipeline, task)).text);
  }
  return text;
}

std::optional<int64_t> Compiled::compile_on_plugin() const {
  if (!mesh().plugin()) return std::nullopt;
  const auto peak_of = [&](Executable& own) {
    backend_of(mesh()).compile(own);
    return own.vendor_peak_bytes();
  };
  if (program) return peak_of(*executable());
  const std::shared_ptr<const LoadedPipeline> tasks = loaded_pipeline();
  return vendor_peak_of_tasks(*this,
                              [&](size_t task) { return peak_of(*tasks->executables()[task]); });
}

int64_t Compiled::vendor_peak_bytes(std::vector<std::string> folders) const {
  if (!mesh().plugin() && program) {
    return pjrt::deviceless_peak_bytes(*program, memory_limit, std::move(folders));
  }
  std::map<const Program*, int64_t> known;
  const auto deviceless = [&](size_t task) {
    const Program& own = *pipeline->tasks[task].program;
    const auto [entry, is_new] = known.try_emplace(&own);
    if (is_new)
      entry->second = pjrt::deviceless_peak_bytes(own, limit_of_task(*this, task), folders);
    return entry->second;
  };
  if (const std::optional<int64_t> peak =
          mesh().plugin() ? compile_on_plugin() : vendor_peak_of_tasks(*this, deviceless)) {
    return *peak;
  }
  fail<StateError>(
      "vendor_peak_bytes: the plugin gives no figure for its memory, or this process holds no "
      "device of {}. Use the plan's peak_bytes.",
      mesh().to_string());
}

}  // namespace shardwise::execution
