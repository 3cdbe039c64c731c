#include "tensor/trace.h"

#include <algorithm>
#include <unordered_map>

#include "base/error.h"
#include "tensor/evaluate.h"
#include "tensor/extraction.h"
#include "tensor/impl.h"
#include "tensor/transform_scope.h"

namespace shardwise {

Digest signature_of(const std::vector<Tensor>& arguments) {
  Hasher hasher;
  const auto lock = lazy::lock_graph();
  for (const Tensor& argument : arguments) {
    const lazy::Binding& binding = argument.impl()->binding;
    const std::optional<Mesh>& mesh = binding.value->lineage.mesh;
    hasher.add(static_cast<uint64_t>(argument.dtype())).add(argument.shape());
    hasher.add(binding.annotation ? binding.annotation->hash() : 0).add(mesh ? mesh->hash() : 0);
  }
  return hasher.digest();
}

bool must_inline(const std::vector<Tensor>& arguments) {
  if (lazy::TransformScope::is_active()) return true;
  const auto lock = lazy::lock_graph();
  return std::any_of(arguments.begin(), arguments.end(), [](const Tensor& argument) {
    const lazy::Value& value = *argument.impl()->binding.value;
    lazy::check_not_escaped("jit", value);
    return value.lineage.is_transformed();
  });
}

Trace::Trace(const TensorFunction& f, const std::vector<Tensor>& arguments) {
  const lazy::TransformScope scope(lazy::TransformScope::Kind::Jit);
  std::unordered_map<const lazy::Value*, Origin> origins;
  lazy::Values tracers;
  std::vector<Tensor> stand_ins;
  for (size_t i = 0; i < arguments.size(); ++i) {
    const lazy::Binding binding = lazy::binding_of(arguments[i]);
    tracers.push_back(lazy::tracer_for(*binding.value, scope.region()));
    origins[tracers.back().get()] = {Origin::Kind::Argument, i};
    stand_ins.push_back(lazy::make_tensor({tracers.back(), binding.annotation}));
  }
  const std::vector<Tensor> results = f(stand_ins);

  // What was recorded before the trace, or has been computed during it, is captured.
  const auto is_inner = [&](const lazy::Value& value) {
    return value.original ||
           (value.serial > scope.region()->serial && value.contents.is_uncomputed());
  };
  const auto origin_of = [&](const lazy::ValuePtr& value) {
    if (const auto known = origins.find(value.get()); known != origins.end()) return known->second;
    if (value->lineage.trace) {
      lazy::check_not_escaped("jit", *value);
      fail<StateError>(
          "jit: the function uses a tensor of shape {} that another call of jit is tracing. Pass "
          "it as an argument.",
          to_string(value->type->shape));
    }
    return Origin{.captured = value};
  };

  auto lock = lazy::lock_graph();
  lazy::Values outputs;
  std::optional<Mesh> mesh;
  for (const Tensor& result : results) {
    const lazy::Binding& binding = result.impl()->binding;
    const lazy::ValuePtr& value = lazy::resolve(binding.value);
    if (is_inner(*value) && !origins.contains(value.get())) {
      lazy::join_meshes("jit", mesh, value->lineage.mesh);
      origins[value.get()] = {Origin::Kind::Output, outputs.size()};
      outputs.push_back(value);
      output_meshes_.push_back(value->lineage.mesh);
    }
    results_.push_back({origin_of(value), binding.annotation});
  }
  if (outputs.empty()) return;
  lazy::Extraction extraction(outputs, is_inner);
  lock.unlock();

  for (const lazy::ValuePtr& input : extraction.inputs) inputs_.push_back(origin_of(input));
  ir::Values ids;
  for (const lazy::ValuePtr& output : outputs) ids.push_back(extraction.id_of(output));
  extraction.graph.set_outputs(std::move(ids));
  computation_.emplace(std::move(extraction.graph), std::move(mesh));
}

std::vector<Tensor> Trace::run(const std::vector<Tensor>& arguments) const {
  const lazy::Values given = lazy::values_of(arguments);
  lazy::Values outputs;
  const auto value_from = [&](const Origin& origin) -> const lazy::ValuePtr& {
    if (origin.kind == Origin::Kind::Captured) return origin.captured;
    return (origin.kind == Origin::Kind::Argument ? given : outputs).at(origin.index);
  };

  if (computation_) {
    lazy::Values inputs;
    inputs.reserve(inputs_.size());
    for (const Origin& origin : inputs_) inputs.push_back(lazy::resolve(value_from(origin)));
    lazy::compute("jit", inputs);
    std::vector<lazy::ResidentPtr> launched = computation_->launch(inputs);
    outputs.reserve(launched.size());
    for (size_t i = 0; i < launched.size(); ++i) {
      outputs.push_back(lazy::resident_value(std::move(launched[i]), output_meshes_[i]));
    }
  }

  std::vector<Tensor> results;
  results.reserve(results_.size());
  for (const Result& result : results_) {
    results.push_back(lazy::make_tensor({value_from(result.origin), result.annotation}));
  }
  return results;
}

}  // namespace shardwise
