// Compiling a Trace ahead of its calls.
#include <algorithm>

#include "base/error.h"
#include "execution/memory_limit.h"
#include "lazy/placeholder.h"
#include "mesh/hardware.h"
#include "mesh/stages.h"
#include "tensor/annotation.h"
#include "transforms/jit/trace.h"

namespace shardwise {
namespace {

constexpr size_t kMaxPrecompiled = 256;  // for one function; the oldest is then evicted

}  // namespace

std::string Trace::input_name(size_t input) const {
  return inputs_[input].captured ? "a captured tensor" : arguments_[inputs_[input].index].name;
}

PortNames Trace::port_names() const {
  PortNames names{.outputs = std::vector<std::string>(output_meshes_.size())};
  for (size_t i = 0; i < inputs_.size(); ++i) names.inputs.push_back(input_name(i));
  for (size_t i = 0; i < result_names_.size(); ++i) {
    const Origin& origin = results_.at(i).origin;
    if (origin.kind == Origin::Kind::Output) names.outputs[origin.index] = result_names_[i];
  }
  return names;
}

Staged Trace::stage(const std::vector<Tensor>& arguments) const {
  const Call call = gather(arguments);
  const std::vector<lazy::Contents> contents = foresee(call);
  execution::CompiledPtr compiled = computation_->own_program_for(call.inputs, contents);
  const HeldTensors held = planned_beside(*compiled, call, contents);
  const execution::LimitedLaunch launch{*computation_, call.inputs, contents, held};
  return staged_with(launch.with_headroom(std::move(compiled)), call, held);
}

Staged Trace::staged_with(const execution::CompiledPtr& compiled, const Call& call,
                          const HeldTensors& held) const {
  Staged staged{compiled, compiled->plan(port_names(), held), held};
  for (size_t i = 0; i < arguments_.size(); ++i) {
    const std::optional<size_t>& input = arguments_[i].input;
    staged.arguments.push_back(input ? compiled->inputs[*input]
                                     : layout_beside(compiled->mesh(), call.arguments[i]));
  }
  for (const Result& result : results_) {
    const Origin& origin = result.origin;
    if (origin.captured) {
      const auto input = std::find_if(inputs_.begin(), inputs_.end(), [&](const Origin& other) {
        return other.captured == origin.captured;
      });
      staged.results.push_back(
          input != inputs_.end()
              ? compiled->inputs[input - inputs_.begin()]
              : layout_beside(compiled->mesh(), {origin.captured, result.annotation}));
    } else {
      const bool is_output = origin.kind == Origin::Kind::Output;
      staged.results.push_back((is_output ? compiled->outputs : staged.arguments)[origin.index]);
    }
  }
  return staged;
}

Staged Trace::compile(const std::vector<Tensor>& arguments) const {
  const Call call = gather(arguments);
  const std::vector<lazy::Contents> contents = foresee(call);
  execution::CompiledPtr compiled = computation_->own_program_for(call.inputs, contents);
  const HeldTensors held = planned_beside(*compiled, call, contents);
  if (memory_limit()) compiled = within_limit(std::move(compiled), call, contents, true);
  compiled->compile_on_plugin();
  Staged staged = staged_with(compiled, call, held);

  execution::CompiledPtr evicted;  // freed once the lock is released
  const auto lock = lazy::lock_graph();
  auto& entries = context_->precompiled;
  std::erase_if(entries, [&](const auto& entry) { return entry.compiled == staged.compiled; });
  entries.push_front({computation_->key(), computation_->mesh().has_value(), staged.compiled});
  if (entries.size() > kMaxPrecompiled) {
    evicted = std::move(entries.back().compiled);
    entries.pop_back();
  }
  return staged;
}

void Trace::check_argument(const Staged& staged, size_t index, const lazy::Binding& given) const {
  const Argument& expected = arguments_[index];
  const lazy::Value& value = *given.value;
  if (value.lineage.is_placeholder) {
    lazy::refuse_placeholder(fmt::format("Program: argument `{}`", expected.name), *value.type);
  }
  if (value.type->shape != expected.type.shape) {
    fail<ShapeError>(
        "Program: argument `{}` has shape {}, but the Program was compiled for {}. Give that "
        "shape, or compile again.",
        expected.name, to_string(value.type->shape), to_string(expected.type.shape));
  }
  if (value.type->dtype != expected.type.dtype) {
    fail<DTypeError>(
        "Program: argument `{}`, of shape {}, has dtype {}, but the Program was compiled for {}. "
        "Cast it, or compile again.",
        expected.name, to_string(value.type->shape), name_of(value.type->dtype),
        name_of(expected.type.dtype));
  }
  if (!expected.input && !expected.annotation) return;

  const Sharding& port = staged.arguments[index];
  const std::optional<Mesh>& mesh = value.lineage.mesh;
  if (mesh && !can_meet(*mesh, port.mesh())) {
    fail<ShardingError>(
        "Program: argument `{}`, of shape {}, is on {}, but the Program was compiled for {}. Move "
        "it with shard, or compile again.",
        expected.name, to_string(value.type->shape), mesh->to_string(), port.mesh().to_string());
  }
  if (given.annotation && !lazy::satisfies(port, *given.annotation)) {
    fail<ShardingError>(
        "Program: argument `{}`, of shape {}, is marked {}, but the Program was compiled for {}. "
        "Change its layout with shard, or compile again.",
        expected.name, to_string(value.type->shape), given.annotation->to_string(),
        port.to_string());
  }
}

std::vector<Tensor> Trace::run_staged(const Staged& staged,
                                      const std::vector<Tensor>& arguments) const {
  check_not_inlined("Program", arguments);
  if (arguments.size() != arguments_.size()) {
    fail<ShapeError>("Program: there are {} tensors, but it was compiled for {}. Give as many.",
                     arguments.size(), arguments_.size());
  }
  Call call = gather(arguments);
  for (size_t i = 0; i < arguments.size(); ++i) check_argument(staged, i, call.arguments[i]);
  if (output_meshes_.empty()) return pass_through(arguments, call);
  check_can_run("Program", staged.compiled->mesh());
  return bring_and_launch("Program", staged.compiled, arguments, std::move(call));
}

}  // namespace shardwise
