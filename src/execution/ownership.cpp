#include "execution/ownership.h"

#include <algorithm>
#include <unordered_set>

#include "ir/batch.h"
#include "ir/ops.h"

namespace shardwise::execution {
namespace {

// How many references to `object` there are besides `known`. At least one of those must be to it.
template <class T>
std::optional<int64_t> other_references(const void* object,
                                        std::initializer_list<const std::shared_ptr<T>*> known) {
  std::optional<int64_t> others;
  for (auto entry = known.begin(); entry != known.end(); ++entry) {
    const std::shared_ptr<T>* reference = *entry;
    if (reference == nullptr || reference->get() != object) continue;
    if (std::find(known.begin(), entry, reference) != entry) continue;
    others = others.value_or(reference->use_count()) - 1;
  }
  return others;
}

// The marker of a batch stays pending, so that the launches after an early read still find it.
bool may_stay_pending(const ir::Op& op, const Value& result) {
  const bool is_cheap = op.has(ir::kView) || &op == &ir::ops::constant || &op == &ir::ops::iota;
  return (is_cheap && result.handles == 0) || &op == &ir::ops::batch;
}

Values needed_outside(Extraction& extraction, const Values& roots) {
  // A step that stays behind no longer counts as a use from inside. Users come first, so that this
  // is settled before an operand is looked at.
  const auto leave_behind = [&](const ValuePtr& operand) { --extraction.visit_of(*operand)->uses; };
  std::unordered_set<const Value*> asked;
  for (const ValuePtr& root : roots) asked.insert(root.get());

  Values needed;
  for (auto step = extraction.steps().rbegin(); step != extraction.steps().rend(); ++step) {
    if (!step->node) {
      const ValuePtr& alias = *step->alias;
      if (alias.use_count() > extraction.visit_of(*alias)->uses) leave_behind(alias->original);
      continue;
    }
    const Node& node = *step->node;
    for (auto entry = node.results.rbegin(); entry != node.results.rend(); ++entry) {
      ValuePtr result = entry->lock();
      const Extraction::Visit* visit = result ? extraction.visit_of(*result) : nullptr;
      if (visit == nullptr || !visit->is_inner) continue;
      if (other_references<Value>(result.get(), {&result}) <= visit->uses) continue;
      if (may_stay_pending(*node.op, *result) && !asked.contains(result.get())) {
        for (const ValuePtr& operand : node.operands) leave_behind(operand);
      } else {
        needed.push_back(std::move(result));
      }
    }
  }
  std::reverse(needed.begin(), needed.end());
  return needed;
}

}  // namespace

bool is_spent(const Value& value, std::initializer_list<const ValuePtr*> references) {
  return !value.original && other_references(&value, references) == 0;
}

bool owns_memory(const Value& value, const Contents* copy) {
  const ResidentPtr& memory = value.contents.resident;
  if (!memory || (copy != nullptr && copy->resident != memory)) return false;
  return other_references<const Resident>(
             memory.get(), {&memory, copy != nullptr ? &copy->resident : nullptr}) == 0;
}

bool owns_value(const Tensor& tensor) {
  const ValuePtr& value = tensor.impl()->binding.value;
  return is_spent(*value, {&value});
}

ResidentPtr exclusive_memory(const Tensor& tensor) {
  const Value& value = *tensor.impl()->binding.value;
  if (value.lineage.is_placeholder || !owns_value(tensor) || !owns_memory(value)) return nullptr;
  return value.contents.resident;
}

Liveness liveness_of(Extraction& extraction, const Values& roots) {
  Liveness liveness{needed_outside(extraction, roots), std::vector<bool>(extraction.inputs.size())};
  // Under an open grad, outputs keep the nodes that made them, and so their inputs.
  const auto is_taped = [](const ValuePtr& value) { return value->lineage.is_taped(); };
  if (std::ranges::any_of(liveness.outputs, is_taped)) return liveness;

  for (size_t i = 0; i < extraction.inputs.size(); ++i) {
    const ValuePtr& input = extraction.inputs[i];
    liveness.is_spent[i] =
        other_references(input.get(), {&input}) == extraction.visit_of(*input)->uses &&
        (!input->contents.resident || owns_memory(*input));
  }
  return liveness;
}

}  // namespace shardwise::execution
