// Calling a Trace.
#include <algorithm>

#include "base/error.h"
#include "base/job.h"
#include "execution/consensus.h"
#include "execution/donation.h"
#include "execution/evaluate.h"
#include "execution/launch.h"
#include "execution/ownership.h"
#include "execution/run_ahead.h"
#include "lazy/placeholder.h"
#include "lazy/scopes.h"
#include "mesh/hardware.h"
#include "mesh/stages.h"
#include "runtime/interrupt.h"
#include "tensor/annotation.h"
#include "transforms/jit/argument_layouts.h"
#include "transforms/jit/trace.h"

namespace shardwise {

Trace::Call Trace::gather(const std::vector<Tensor>& arguments) const {
  Call call{lazy::bindings_of(arguments), &arguments};
  for (size_t i = 0; i < arguments.size(); ++i) {
    const lazy::Value& value = *call.arguments[i].value;
    if (value.is_donated) {
      lazy::check_not_escaped(fmt::format("jit: argument `{}`", arguments_[i].name), value);
    }
    call.is_dry |= value.lineage.is_placeholder;
  }
  call.inputs.reserve(inputs_.size());
  for (const Origin& origin : inputs_) {
    call.inputs.push_back(origin.captured ? origin.captured
                                          : lazy::resolve(call.arguments[origin.index].value));
    call.is_dry |= call.inputs.back()->lineage.is_placeholder;
  }
  return call;
}

void Trace::renew_call_inputs(Call& call) const {
  for (const CallInput& input : call_inputs_) {
    const Tensor next = input.next();
    if (input.position) call.inputs[*input.position] = lazy::value_of(next);
  }
}

std::vector<lazy::Contents> Trace::foresee(const Call& call) const {
  if (!context_->automatic) return execution::foresee(call.inputs);
  // The search chooses the arguments' layouts, so only those of captured values are predicted.
  std::vector<lazy::Contents> contents = lazy::contents_of(call.inputs);
  lazy::Values captured;
  for (const Origin& origin : inputs_) {
    if (origin.captured) captured.push_back(origin.captured);
  }
  const std::vector<lazy::Contents> foreseen = execution::foresee(captured);
  for (size_t i = 0, next = 0; i < inputs_.size(); ++i) {
    if (inputs_[i].captured) contents[i] = foreseen[next++];
  }
  return contents;
}

Trace::Call Trace::gather_in_layouts(const execution::Compiled& compiled,
                                     const std::vector<Tensor>& arguments, Call call) const {
  if (!context_->automatic) return call;
  const auto start = call.start;
  call = {};  // drops the old values, which would otherwise be computed too
  std::vector<std::pair<Tensor, Sharding>> moves;
  for (size_t i = 0; i < arguments.size(); ++i) {
    const std::optional<size_t>& input = arguments_[i].input;
    if (input && !compiled.asked[*input].packed)
      moves.emplace_back(arguments[i], compiled.inputs[*input]);
  }
  if (memory_limit()) move_one_at_a_time(moves, *memory_limit());
  bring_to_layouts(moves);
  call = gather(arguments);
  call.start = start;
  return call;
}

execution::CompiledPtr Trace::find_precompiled(const Call& call) const {
  const std::optional<Mesh>& mesh = computation_->mesh();
  const auto will_do = [&](const JitContext::Precompiled& entry) {
    const execution::Compiled& compiled = *entry.compiled;
    if (entry.key != computation_->key()) return false;
    if (mesh ? !mesh->has_same_devices(compiled.mesh()) : entry.has_mesh) return false;
    for (size_t i = 0; i < arguments_.size(); ++i) {
      const std::optional<Sharding>& annotation = call.arguments[i].annotation;
      const std::optional<size_t>& input = arguments_[i].input;
      if (annotation && input && !lazy::satisfies(compiled.inputs[*input], *annotation))
        return false;
    }
    return true;
  };
  const auto lock = lazy::lock_graph();
  const auto& entries = context_->precompiled;
  const auto found = std::find_if(entries.begin(), entries.end(), will_do);
  return found != entries.end() ? found->compiled : nullptr;
}

execution::CompiledPtr Trace::program_for(const Call& call,
                                          const std::vector<lazy::Contents>& contents) const {
  execution::CompiledPtr compiled =
      computation_->program_for(call.inputs, contents, [&] { return find_precompiled(call); });
  if (!memory_limit()) return compiled;
  return within_limit(std::move(compiled), call, contents, call.is_dry);
}

std::vector<Tensor> Trace::run(const std::vector<Tensor>& arguments) const {
  Call call = gather(arguments);
  if (call.is_dry) {
    const execution::CompiledPtr compiled = program_for(call, foresee(call));
    std::vector<lazy::ResidentPtr> outputs;
    for (size_t i = 0; i < compiled->outputs.size(); ++i) {
      outputs.push_back(
          lazy::absent_memory(compiled->output_ports()[i].type, compiled->outputs[i]));
      outputs.back()->is_provisional = compiled->is_provisional_output(i);
    }
    return results_of(call, outputs);
  }
  if (output_meshes_.empty()) {
    if (memory_limit()) program_for(call, foresee(call));
    return pass_through(arguments, call);
  }
  if (computation_->mesh()) check_can_run("jit", *computation_->mesh());

  // A limit is enforced before even the arguments are computed, and their stages are chosen first.
  execution::CompiledPtr compiled;
  const bool has_stages = computation_->mesh() && is_pipeline(*computation_->mesh());
  if (memory_limit() || context_->automatic || has_stages)
    compiled = program_for(call, foresee(call));
  return bring_and_launch("jit", std::move(compiled), arguments, std::move(call));
}

// `compiled` may be null if there is no limit, no search and no pipeline.
std::vector<Tensor> Trace::bring_and_launch(std::string_view name, execution::CompiledPtr compiled,
                                            const std::vector<Tensor>& arguments, Call call) const {
  std::vector<std::string> names;
  for (size_t i = 0; is_in_job() && i < arguments_.size(); ++i) names.push_back(arguments_[i].name);
  const execution::LeafOrder order(names);
  if (!memory_limit()) {
    if (compiled) call = gather_in_layouts(*compiled, arguments, std::move(call));
    renew_call_inputs(call);
    if (compiled) {
      execution::compute_for(name, call.inputs, compiled->inputs);
    } else {
      execution::compute(name, call.inputs);
      compiled = program_for(call, lazy::contents_of(call.inputs));
    }
    return results_of(call, launch(*compiled, arguments, call));
  }
  Backend& backend = execution::backend_of(compiled->mesh());
  execution::QueuedCall queued{.limit = *memory_limit(), .early = early_bytes(*compiled, call)};
  execution::wait_for_earlier_calls(backend, queued.limit, queued.early);
  call = gather_in_layouts(*compiled, arguments, std::move(call));
  renew_call_inputs(call);
  execution::compute_for(name, call.inputs, compiled->inputs);
  queued.peak = peak_of_call(name, *compiled, call);
  std::vector<Tensor> results = results_of(call, launch(*compiled, arguments, call));
  execution::note_queued(backend, queued);

  const auto lock = lazy::lock_graph();
  for (const lazy::ValuePtr& input : call.inputs) input->is_in_use = true;
  for (size_t i = 0; i < results.size(); ++i) {
    if (results_[i].origin.kind == Origin::Kind::Output)
      results[i].impl()->binding.value->is_in_use = true;
  }
  return results;
}

// Whether only this call, and `holder`, refer to the value of the argument `donor`.
bool Trace::is_spent(const Call& call, int donor, const lazy::ValuePtr& holder) const {
  const lazy::ValuePtr& value = call.arguments[donor].value;
  const lazy::ValuePtr& input = call.inputs[arguments_[donor].input.value()];
  return holder == value && execution::is_spent(*value, {&holder, &value, &input});
}

// Predicts, for each input, whether take_donors will find that it may be overwritten.
std::vector<bool> Trace::spent_inputs(const Call& call) const {
  std::vector<bool> spent(inputs_.size());
  if (!has_donors_) return spent;
  const auto lock = lazy::lock_graph();
  for (const Result& result : results_) {
    if (!result.donor || result.origin.kind != Origin::Kind::Output) continue;
    const int donor = *result.donor;
    spent[arguments_[donor].input.value()] =
        is_spent(call, donor, call.tensors->at(donor).impl()->binding.value);
  }
  return spent;
}

// Once a donor is taken, nothing can get its value through its tensor, so the answer is final.
std::vector<bool> Trace::take_donors(const std::vector<Tensor>& arguments, const Call& call,
                                     execution::Handover& handover) const {
  // A signal that came during this call would otherwise be handled as it returns, with the donors
  // gone and the results not yet assigned. The check takes Python's lock, so quick calls skip it.
  constexpr std::chrono::microseconds kQuickCall{50};
  if (std::chrono::steady_clock::now() - call.start > kQuickCall) check_interrupt();

  std::vector<bool> spent(inputs_.size());
  for (const Result& result : results_) {
    if (!result.donor) continue;
    const int donor = *result.donor;
    const lazy::ValuePtr& taken = handover.take(arguments[donor], call.arguments[donor]);
    if (result.origin.kind != Origin::Kind::Output) continue;
    spent[arguments_[donor].input.value()] = is_spent(call, donor, taken);
  }
  return spent;
}

// Calls a function that computes nothing, and only returns arguments or captured tensors.
std::vector<Tensor> Trace::pass_through(const std::vector<Tensor>& arguments,
                                        const Call& call) const {
  execution::Handover handover;
  take_donors(arguments, call, handover);
  handover.confirm();
  return results_of(call, {});
}

std::vector<lazy::ResidentPtr> Trace::launch(const execution::Compiled& compiled,
                                             const std::vector<Tensor>& arguments,
                                             const Call& call) const {
  const std::vector<bool> spent = spent_inputs(call);
  const auto take_now = [&](execution::Handover& handover) {
    return take_donors(arguments, call, handover);
  };
  const execution::TakeDonors take =
      has_donors_ ? execution::TakeDonors(std::ref(take_now)) : nullptr;
  if (auto outputs = execution::launch_if_common(computation_->key().low, compiled, call.inputs,
                                                 spent, take)) {
    return std::move(*outputs);
  }
  // The processes differ, because only some compiled ahead (to print a plan, say). So all of them
  // ignore the precompiled Program.
  execution::CompiledPtr own;
  {
    const std::vector<lazy::Contents> contents = lazy::contents_of(call.inputs);
    own = computation_->own_program_for(call.inputs, contents);
    if (memory_limit()) own = within_limit(std::move(own), call, contents, false);
  }
  return execution::launch_on(*own, call.inputs, spent, take);
}

std::vector<Tensor> Trace::results_of(const Call& call,
                                      const std::vector<lazy::ResidentPtr>& outputs) const {
  lazy::Values values;
  values.reserve(outputs.size());
  for (size_t i = 0; i < outputs.size(); ++i) {
    values.push_back(lazy::resident_value(outputs[i], output_meshes_[i]));
  }

  std::vector<Tensor> tensors;
  tensors.reserve(results_.size());
  for (const Result& result : results_) {
    const Origin& origin = result.origin;
    lazy::Binding binding{origin.captured, result.annotation};
    if (origin.kind == Origin::Kind::Argument) {
      const lazy::Binding& given = call.arguments[origin.index];
      binding.value = given.value;
      if (result.annotation || result.donor) binding.annotation = given.annotation;
    } else if (origin.kind == Origin::Kind::Output) {
      binding.value = values[origin.index];
      if (result.donor) {
        const std::optional<Sharding>& given = call.arguments[*result.donor].annotation;
        const std::optional<Sharding>& traced = arguments_[*result.donor].annotation;
        if (given || traced) binding.annotation = given ? given : traced;
      }
    }
    tensors.push_back(lazy::make_tensor(std::move(binding)));
  }
  return tensors;
}

}  // namespace shardwise
