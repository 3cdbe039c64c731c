#include "lazy/layouts.h"

#include <algorithm>

#include "ir/call.h"
#include "ir/ops.h"
#include "mesh/stages.h"

namespace shardwise::lazy {

std::optional<Sharding> promised_layout(const Value& value, const Contents& contents) {
  if (contents.source) return value.upload_layout;
  if (!contents.is_uncomputed()) return {};
  const Node& node = *contents.producer;
  if (node.op == &ir::ops::constrain) return node.attrs.get<Sharding>("sharding");
  if (node.op != &ir::ops::call) return {};
  const ir::Graph& body = *node.attrs.get<ir::Region>("body");
  const ir::Node& last = body.producer(body.outputs()[value.type.get() - node.types->data()]);
  if (!last.is(ir::ops::constrain)) return {};
  return last.attrs.get<Sharding>("sharding");
}

bool is_exact(const Sharding& sharding) {
  return std::none_of(sharding.spec().begin(), sharding.spec().end(),
                      [](const Split& split) { return split.any; });
}

Sharding settled_layout(const Resident& resident) {
  const Sharding& sharding = resident.sharding;
  if (!sharding.mesh().stage()) return sharding;
  const auto lock = lock_graph();
  return resident.is_provisional ? on_mesh(sharding, sharding.mesh().all_stages()) : sharding;
}

std::optional<Sharding> final_layout(const ValuePtr& value) {
  const Contents contents = contents_of(value);
  if (contents.resident && value->lineage.mesh) return settled_layout(*contents.resident);
  const std::optional<Sharding> promised = promised_layout(*resolve(value), contents);
  return promised && is_exact(*promised) ? promised : std::nullopt;
}

bool satisfies(const Sharding& actual, const Sharding& wanted) {
  if (!lies_on(actual.mesh(), wanted.mesh())) return false;
  for (size_t dim = 0; dim < wanted.spec().size(); ++dim) {
    if (wanted.spec()[dim].any) continue;
    if (actual.layout().dims[dim] != wanted.layout().dims[dim]) return false;
  }
  return true;
}

}  // namespace shardwise::lazy
