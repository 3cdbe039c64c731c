// What a call of a Trace holds beside its Program, and the memory limit.
#include <algorithm>
#include <unordered_set>
#include <utility>

#include "base/error.h"
#include "base/job.h"
#include "base/lists.h"
#include "base/saturating.h"
#include "execution/consensus.h"
#include "execution/evaluate.h"
#include "execution/launch.h"
#include "execution/memory_limit.h"
#include "execution/save_pins.h"
#include "lazy/placeholder.h"
#include "mesh/stages.h"
#include "tensor/annotation.h"
#include "transforms/jit/trace.h"

namespace shardwise {
namespace {

using Contents = std::vector<lazy::Contents>;

// Tiny values are left out of a peak, as packed inputs are, so that a step count never changes it.
bool is_tiny(const lazy::Value& value) { return value.type->bytes() <= lazy::kMaxTinyBytes; }

int64_t largest_shard(const Program::Port& port) {
  return port.layout.largest_box() * size_of(port.type.dtype);
}

// An address that is equal for two values if they share memory.
const void* identity_of(const lazy::ValuePtr& value, const lazy::Contents& contents) {
  if (contents.resident && !lazy::is_absent(*contents.resident->array)) {
    return contents.resident.get();
  }
  return value.get();
}

const HeldTensor& largest_of(const HeldTensors& held) {
  return *std::max_element(held.begin(), held.end(), [](const auto& a, const auto& b) {
    return a.type.bytes() < b.type.bytes();
  });
}

}  // namespace

// The layout of a tensor that the Program does not touch.
Sharding Trace::layout_beside(const Mesh& mesh, const lazy::Binding& binding) {
  if (binding.annotation) return *binding.annotation;
  if (const std::optional<Sharding> layout = lazy::final_layout(binding.value)) return *layout;
  return Sharding(
      Layout::replicated(binding.value->lineage.mesh.value_or(mesh), binding.value->type->shape));
}

// The arguments that the Program does not read. One that is not on the devices yet is counted in
// the layout that it will have there, if its stage is known.
HeldTensors Trace::unread_arguments(const Mesh& mesh, const Call& call,
                                    const Contents& contents) const {
  std::vector<size_t> unread;
  lazy::Values values;
  for (size_t i = 0; i < arguments_.size(); ++i) {
    if (arguments_[i].input || is_tiny(*call.arguments[i].value)) continue;
    unread.push_back(i);
    values.push_back(lazy::resolve(call.arguments[i].value));
  }
  HeldTensors held;
  if (unread.empty()) return held;

  std::unordered_set<const void*> counted;
  for (size_t i = 0; i < inputs_.size(); ++i)
    counted.insert(identity_of(call.inputs[i], contents[i]));
  const Contents foreseen = execution::foresee(values);
  for (size_t i = 0; i < unread.size(); ++i) {
    if (!counted.insert(identity_of(values[i], foreseen[i])).second) continue;
    const Sharding sharding = foreseen[i].resident ? foreseen[i].resident->sharding
                                                   : layout_beside(mesh, call.arguments[unread[i]]);
    if (is_pipeline(sharding.mesh())) continue;
    held.push_back({arguments_[unread[i]].name, *values[i]->type, sharding.layout()});
  }
  return held;
}

// The inputs that must move, in the layouts that they keep while the Program has its copies. A
// pending value that is on no mesh is computed on one device first.
HeldTensors Trace::moved_inputs(const execution::Compiled& compiled, const Call& call,
                                const Contents& contents) const {
  HeldTensors held;
  std::unordered_set<const void*> counted;
  for (size_t i = 0; i < inputs_.size(); ++i) {
    const lazy::ResidentPtr& resident = contents[i].resident;
    if (contents[i].source || is_tiny(*call.inputs[i])) continue;
    if (resident && is_pipeline(lazy::settled_layout(*resident).mesh())) continue;
    if (resident ? resident->sharding == compiled.inputs[i] : compiled.mesh() == Mesh()) continue;
    if (!counted.insert(identity_of(call.inputs[i], contents[i])).second) continue;
    const TensorType& type = *call.inputs[i]->type;
    held.push_back(
        {input_name(i) + ", before it moves", type,
         resident ? resident->sharding.layout() : Layout::replicated(Mesh(), type.shape)});
  }
  return held;
}

// The donors that must be copied, because something else refers to them. A donor that is also
// passed as another argument is left out, since the plan already counts it twice.
HeldTensors Trace::copied_donors(const execution::Compiled& compiled, const Call& call,
                                 const Contents& contents) const {
  HeldTensors held;
  if (!has_donors_) return held;
  const std::vector<bool> is_spent = spent_inputs(call);
  std::vector<size_t> copied;
  for (size_t i = 0; i < inputs_.size(); ++i) {
    const lazy::ResidentPtr& resident = contents[i].resident;
    if (compiled.is_donor[i] && resident && resident->sharding == compiled.inputs[i] &&
        !is_tiny(*call.inputs[i]) &&
        !execution::is_overwritten(*call.inputs[i], contents[i], compiled.inputs[i], is_spent[i])) {
      copied.push_back(i);
    }
  }
  if (copied.empty()) return held;

  std::unordered_set<const lazy::Resident*> counted;
  for (size_t i = 0; i < inputs_.size(); ++i) {
    if (!compiled.is_donor[i]) counted.insert(contents[i].resident.get());
  }
  for (const size_t i : copied) {
    if (!counted.insert(contents[i].resident.get()).second) continue;
    held.push_back({input_name(i), *call.inputs[i]->type, compiled.inputs[i].layout()});
  }
  return held;
}

// What the plan counts beside the Program. After a search, arguments move ahead of the launch and
// their old memory is freed, so that does not count.
HeldTensors Trace::planned_beside(const execution::Compiled& compiled, const Call& call,
                                  const Contents& contents) const {
  HeldTensors held = unread_arguments(compiled.mesh(), call, contents);
  if (!context_->automatic) append(held, moved_inputs(compiled, call, contents));
  return held;
}

// `is_alone` is for a process that others do not wait for.
execution::CompiledPtr Trace::within_limit(execution::CompiledPtr compiled, const Call& call,
                                           const Contents& contents, bool is_alone) const {
  const execution::LimitedLaunch launch{*computation_, call.inputs, contents,
                                        planned_beside(*compiled, call, contents)};
  std::optional<execution::Turn> turn;
  if (!is_alone && compiled->mesh().plugin()) turn.emplace();
  const auto attempt = launch.within_limit(std::move(compiled), !is_alone);
  if (attempt.fits) return attempt.compiled;
  const bool has_searched = context_->automatic.has_value();
  throw launch.refusal(
      "jit", attempt,
      has_searched ? "smallest limit that the search can meet is" : "leanest schedule found needs",
      fmt::format(
          "{}, donate the arguments that results replace, use {}a smaller batch",
          has_searched ? "Use more devices or fewer annotations" : "Split those over more devices",
          context_->fitting.microbatches ? "" : "microbatches or "),
      port_names());
}

namespace {

// The bytes that computing these values will upload to one device. It needs the graph's lock.
int64_t uploads_behind(const lazy::Values& values) {
  std::vector<const lazy::Node*> work;
  std::unordered_set<const void*> seen;
  const auto follow = [&](const lazy::Value& value) {
    const lazy::Node* producer = value.contents.producer.get();
    if (value.contents.is_uncomputed() && seen.insert(producer).second) work.push_back(producer);
  };
  for (const lazy::ValuePtr& value : values) follow(*value);
  int64_t bytes = 0;
  while (!work.empty()) {
    const lazy::Node* node = work.back();
    work.pop_back();
    for (const lazy::ValuePtr& operand : node->operands) {
      follow(*operand);
      if (!operand->contents.source || is_tiny(*operand) || !seen.insert(operand.get()).second)
        continue;
      const TensorType& type = *operand->type;
      const std::optional<Sharding>& upload_layout = operand->upload_layout;
      bytes = saturating_add(
          bytes, upload_layout ? upload_layout->layout().largest_box() * size_of(type.dtype)
                               : type.bytes());
    }
  }
  return bytes;
}

}  // namespace

// The bytes that the call takes while it is queued. A plugin also allocates the results at once.
int64_t Trace::early_bytes(const execution::Compiled& compiled, const Call& call) const {
  int64_t bytes = 0;
  for (const Program::Port& port : compiled.output_ports()) {
    if (compiled.mesh().plugin() && !port.donor) bytes = saturating_add(bytes, largest_shard(port));
  }
  const auto lock = lazy::lock_graph();
  for (size_t i = 0; i < inputs_.size(); ++i) {
    const lazy::Value& value = *call.inputs[i];
    const lazy::ResidentPtr& resident = value.contents.resident;
    const bool is_there = value.is_in_use && resident && resident->sharding == compiled.inputs[i];
    if (is_there || compiled.input_ports()[i].packed_offset || is_tiny(value)) continue;
    bytes = saturating_add(bytes, largest_shard(compiled.input_ports()[i]));
  }
  return saturating_add(bytes, uploads_behind(call.inputs));
}

// The peak of a call whose inputs have been computed. If a running save pushes it over the limit,
// this waits for the save. Any other excess is a MemoryLimitError.
int64_t Trace::peak_of_call(std::string_view name, const execution::Compiled& compiled,
                            const Call& call) const {
  const int64_t limit = memory_limit().value();
  const std::optional<int64_t> vendor_peak = compiled.compile_on_plugin();
  const Contents contents = lazy::contents_of(call.inputs);
  const HeldTensors others = joined(unread_arguments(compiled.mesh(), call, contents),
                                    moved_inputs(compiled, call, contents));
  if (execution::has_save_pins()) {
    execution::wait_for_save_pins(compiled, call.inputs,
                                  limit - compiled.peak_with(others, vendor_peak));
  }
  HeldTensors donors = copied_donors(compiled, call, contents);
  const auto peak_now = [&] { return compiled.peak_with(joined(others, donors), vendor_peak); };
  if (peak_now() > limit && execution::has_save_pins()) {
    execution::wait_for_save_pins();
    donors = copied_donors(compiled, call, contents);
  }
  const int64_t peak = peak_now();
  const bool fits = peak <= limit || (others.empty() && donors.empty());

  // The processes may differ: one alone might keep a reference to a donor, to log it, say.
  const bool may_differ = is_in_job() && (has_donors_ || !others.empty());
  if (may_differ ? execution::all_agree("memory_limit", {}, fits) : fits) return peak;
  const std::string start =
      fmt::format("{}: this call needs {} on one device, but memory_limit is {}.", name,
                  bytes_to_string(peak), bytes_to_string(limit));
  if (fits) {
    fail<MemoryLimitError>(
        "{}: in another process this call does not fit in the memory_limit of {}. That process "
        "says why.",
        name, bytes_to_string(limit));
  }
  if (!donors.empty()) {
    fail<MemoryLimitError>(
        "{} The donated `{}`, of shape {}, would be copied, because another tensor or an op that "
        "is still pending holds its value. Sync what was computed from it, or drop that, before "
        "the call; or raise the limit.",
        start, largest_of(donors).name, to_string(largest_of(donors).type.shape));
  }
  fail<MemoryLimitError>(
      "{} Beside the Program it holds `{}`, of shape {}. Shard the arguments first as the plan's "
      "input_shardings say, leave out those that are not read, or raise the limit.",
      start, largest_of(others).name, to_string(largest_of(others).type.shape));
}

}  // namespace shardwise
