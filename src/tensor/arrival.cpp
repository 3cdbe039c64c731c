#include "tensor/arrival.h"

#include <unordered_set>

#include "ir/ops.h"
#include "tensor/evaluate.h"
#include "tensor/placement.h"
#include "tensor/record.h"

namespace shardwise::lazy {
namespace {

// Whether a launch would do no better than one of its own: it uploads a virtual value, and moves
// one that is bound to nothing from other devices, once.
bool can_wait(const Value& value, const Contents& contents, const Sharding& sharding) {
  if (contents.source) return !value.placement || satisfies(sharding, *value.placement);
  if (!contents.resident) return false;
  const Sharding& held = contents.resident->sharding;
  return held == sharding || !held.mesh().has_same_devices(sharding.mesh());
}

// `value` without the layouts that it was going to be given.
ValuePtr unmarked(ValuePtr value) {
  const auto lock = lock_graph();
  while (value->contents.is_uncomputed() && !value->is_launching) {
    const Node& node = *value->contents.producer;
    if (node.op != &ir::ops::constrain && node.op != &ir::ops::shard_like) break;
    value = ValuePtr(node.operands.front());
  }
  return value;
}

}  // namespace

void bring_to_layouts(const std::vector<std::pair<Tensor, Sharding>>& tensors) {
  const OpScope scope("jit");
  std::unordered_set<const Tensor::Impl*> seen;
  std::vector<Tensor> unbound;
  Values values;
  for (const auto& [tensor, sharding] : tensors) {
    Binding binding = binding_of(tensor);
    if (!seen.insert(&*tensor.impl()).second || binding.exact) continue;
    if (can_wait(*binding.value, contents_of(binding.value), sharding)) continue;
    if (!binding.value->lineage.mesh) unbound.push_back(tensor);
    values.push_back(binding.value = place(unmarked(binding.value), sharding));
    rebind(tensor, std::move(binding));
  }
  make_resident("jit", values);
  for (const Tensor& tensor : unbound) {
    rebind(tensor, {resident_value(contents_of(value_of(tensor)).resident, std::nullopt)});
  }
}

}  // namespace shardwise::lazy
