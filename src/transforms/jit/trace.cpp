#include "transforms/jit/trace.h"

#include <algorithm>
#include <set>
#include <unordered_map>
#include <unordered_set>

#include "base/error.h"
#include "execution/donation.h"
#include "lazy/extraction.h"
#include "lazy/scopes.h"

namespace shardwise {
namespace {

void check_can_capture(const lazy::Value& value) {
  lazy::check_not_escaped("jit", value);
  if (!value.lineage.trace) return;
  fail<StateError>(
      "jit: the function uses a tensor of shape {} that another call of jit is tracing. Pass it as "
      "an argument.",
      to_string(value.type->shape));
}

}  // namespace

bool must_inline(const std::vector<Tensor>& arguments) {
  if (lazy::TransformScope::is_active()) return true;
  const auto lock = lazy::lock_graph();
  return std::any_of(arguments.begin(), arguments.end(), [](const Tensor& argument) {
    const lazy::Value& value = *argument.impl()->binding.value;
    if (value.lineage.trace) lazy::check_not_escaped("jit", value);
    return value.lineage.is_transformed();
  });
}

void check_not_inlined(std::string_view name, const std::vector<Tensor>& arguments) {
  if (!must_inline(arguments)) return;
  fail<StateError>(
      "{}: this is inside jit, grad or scan, where a function is not compiled on its own. Call the "
      "jitted function itself, or do this outside.",
      name);
}

Trace::Trace(const TensorFunction& f, const std::vector<Tensor>& arguments,
             const std::vector<int>& donors, const std::vector<int>& batch,
             std::vector<std::string> names, std::shared_ptr<JitContext> context)
    : context_(std::move(context)) {
  const lazy::TransformScope scope(lazy::TransformScope::Kind::Jit);
  CallInputs call_inputs(scope.run());
  std::unordered_map<const lazy::Value*, size_t> positions;
  Bindings tracers;
  std::vector<Tensor> stand_ins;
  for (size_t i = 0; i < arguments.size(); ++i) {
    const lazy::Binding binding = lazy::binding_of(arguments[i]);
    arguments_.push_back({std::move(names.at(i)), *binding.value->type, binding.annotation});
    tracers.push_back({lazy::tracer_for(*binding.value, scope.run()), binding.annotation});
    positions[tracers.back().value.get()] = i;
    stand_ins.push_back(lazy::make_tensor(tracers.back()));
  }
  if (context_->fitting.microbatches) note_batch(batch);
  const Bindings returned = lazy::bindings_of(f(stand_ins));

  // What was recorded before the trace, or has been computed during it, is captured.
  const auto is_inner = [&](const lazy::Value& value) {
    return value.original || (value.serial > scope.run()->serial &&
                              value.contents.is_uncomputed() && !value.is_launching);
  };
  const auto origin_of = [&](const lazy::ValuePtr& value) -> Origin {
    const auto position = positions.find(value.get());
    if (position != positions.end()) return {Origin::Kind::Argument, position->second};
    check_can_capture(*value);
    return {.captured = value};
  };

  auto lock = lazy::lock_graph();
  std::optional<Mesh> mesh = context_->automatic;
  std::vector<bool> is_computed;
  for (const lazy::Binding& result : returned) {
    const lazy::Value& value = *lazy::resolve(result.value);
    is_taped_ |= result.value->lineage.is_taped();
    is_computed.push_back(is_inner(value));
    if (is_computed.back()) lazy::join_meshes("jit", mesh, value.lineage.mesh);
  }
  const std::vector<std::optional<int>> pairs =
      execution::pair_donors(tracers, donors, returned, is_computed, mesh);

  // A donor that is returned as its own result is not touched. Other donors are overwritten.
  lazy::Values roots;
  std::unordered_set<const lazy::Value*> overwritten;
  for (size_t i = 0; i < returned.size(); ++i) {
    if (!pairs[i] || tracers[*pairs[i]].value == lazy::resolve(returned[i].value)) continue;
    roots.push_back(tracers[*pairs[i]].value);
    overwritten.insert(roots.back().get());
  }

  lazy::Values outputs;
  std::unordered_map<const lazy::Value*, size_t> shared_outputs;  // of results without a donor
  for (size_t i = 0; i < returned.size(); ++i) {
    const lazy::ValuePtr& value = lazy::resolve(returned[i].value);
    const lazy::Value* donor = pairs[i] ? tracers[*pairs[i]].value.get() : nullptr;
    const bool is_heir = overwritten.contains(donor);
    has_donors_ |= donor != nullptr;
    Result& result = results_.emplace_back(Result{{}, returned[i].annotation, pairs[i]});
    if (!is_heir && !is_computed[i] && !overwritten.contains(value.get())) {
      result.origin = origin_of(value);
      continue;
    }
    result.origin = {Origin::Kind::Output, outputs.size()};
    if (!is_heir)
      result.origin.index = shared_outputs.emplace(value.get(), outputs.size()).first->second;
    if (result.origin.index < outputs.size()) continue;
    outputs.push_back(value);
    output_meshes_.push_back(is_heir && donor->lineage.mesh ? donor->lineage.mesh
                                                            : value->lineage.mesh);
    if (!output_meshes_.back()) output_meshes_.back() = context_->automatic;
  }
  roots.insert(roots.end(), outputs.begin(), outputs.end());
  lazy::Extraction extraction(roots, is_inner);
  lock.unlock();

  for (const lazy::ValuePtr& input : extraction.inputs) {
    if (CallInput* added = call_inputs.find(*input)) {
      added->position = inputs_.size();
      inputs_.push_back({.captured = added->sample});
      continue;
    }
    const Origin origin = origin_of(input);
    if (origin.kind == Origin::Kind::Argument) arguments_[origin.index].input = inputs_.size();
    inputs_.push_back(origin);
  }
  call_inputs_ = call_inputs.take();
  computation_.emplace(extraction.take_graph(outputs), mesh, wishes(), context_->fitting, search());
  warn_of_unpaired(donors);
}

// Scalars may travel with the batch, and stay whole.
void Trace::note_batch(const std::vector<int>& batch) {
  const Argument* first = nullptr;
  for (const int position : batch) {
    Argument& argument = arguments_.at(position);
    if (argument.type.shape.empty()) continue;
    argument.is_batch = true;
    if (first == nullptr) first = &argument;
    if (argument.type.shape[0] == first->type.shape[0]) continue;
    fail<ShapeError>(
        "jit: the batch's tensors differ in rows: `{}` has shape {}, and `{}` has {}. With "
        "microbatches the last argument is the batch, so pass other tensors in an earlier one.",
        first->name, to_string(first->type.shape), argument.name, to_string(argument.type.shape));
  }
  if (first != nullptr) return;
  fail<ShapeError>(
      "jit: with microbatches the last argument is the batch, but it holds no tensor with rows. "
      "Pass the batch last.");
}

std::optional<execution::Search> Trace::search() const {
  if (!context_->automatic) return std::nullopt;
  execution::Search search{.is_of_inputs_only = context_->searches_inputs_only};
  for (const Origin& origin : inputs_) search.is_movable.push_back(!origin.captured);
  return search;
}

// What the compiler is asked for each input. A donor that has no annotation takes its result's, so
// that no annotation is lost. The search goes by annotations, not by where arguments happen to lie.
std::vector<compiler::Input> Trace::wishes() const {
  std::vector<compiler::Input> wishes(inputs_.size());
  for (const Argument& argument : arguments_) {
    if (!argument.input) continue;
    wishes[*argument.input].is_batch = argument.is_batch;
    wishes[*argument.input].is_pinned = argument.annotation && argument.annotation->mesh().stage();
    if (context_->automatic) wishes[*argument.input].sharding = argument.annotation;
  }
  for (const Result& result : results_) {
    if (!result.donor || result.origin.kind != Origin::Kind::Output) continue;
    const Argument& donor = arguments_[*result.donor];
    compiler::Input& wish = wishes[donor.input.value()];
    wish.donated_to = static_cast<int>(result.origin.index);
    if (!donor.annotation) wish.sharding = result.annotation;
  }
  return wishes;
}

void Trace::warn_of_unpaired(const std::vector<int>& donors) {
  std::set<int> unpaired(donors.begin(), donors.end());
  for (const Result& result : results_) {
    if (result.donor) unpaired.erase(*result.donor);
  }
  if (unpaired.empty()) return;
  const Argument& first = arguments_[*unpaired.begin()];
  warning_ = fmt::format(
      "jit: no result can use the donated argument `{}`, of shape {} and dtype {}{}. What no "
      "result uses keeps its value. Return a result of that shape and dtype, or leave it out of "
      "`donate`.",
      first.name, to_string(first.type.shape), name_of(first.type.dtype),
      unpaired.size() > 1 ? fmt::format(", nor {} more", unpaired.size() - 1) : "");
}

}  // namespace shardwise
