#include "backends/pjrt/module/target.h"

#include <unordered_map>

#include "backends/pjrt/module/ops.h"
#include "base/dtype.h"
#include "base/hash.h"
#include "ir/grouped.h"
#include "program/route.h"

namespace shardwise::pjrt {
namespace {

// The module has a form of its own for attention, and the plugin fuses the parts of the other
// composites, so each reads and writes only what its node does.
Support support(const ir::Graph& /*graph*/, const ir::Node& /*node*/) { return Support::Native; }

// The answer takes time in proportion to the devices, and every layer and every order asks again.
int64_t remembered_scratch_bytes(const Exchange& exchange, DType dtype) {
  constexpr size_t kMostEntries = 4096;
  thread_local std::unordered_map<uint64_t, int64_t> known;
  const uint64_t key = hash_combine(hash_of(exchange), size_of(dtype));
  if (const auto entry = known.find(key); entry != known.end()) return entry->second;
  if (known.size() == kMostEntries) known.clear();
  return known[key] = exchange_scratch_bytes(exchange, dtype);
}

int64_t scratch_bytes(const Platform& platform, const ir::Graph& graph, const ir::Node& node) {
  if (node.is(ir::ops::attention) || node.is(ir::ops::attention_grad)) {
    return attention_scratch_bytes(platform, graph, node);
  }
  if (node.is(ir::ops::dot)) return dot_scratch_bytes(platform, graph, node);
  if (node.is(ir::ops::grouped_dot) || node.is(ir::ops::grouped_outer)) {
    return grouped_scratch_bytes(platform, graph, node);
  }
  if (node.is(ir::ops::ragged_exchange)) return ragged_exchange_scratch_bytes(graph, node);
  if (node.is(ir::ops::exchange)) {
    return remembered_scratch_bytes(exchange_of(graph, node), graph.dtype(node.results[0]));
  }
  return node.is(ir::ops::scatter) ? scatter_scratch_bytes(platform, graph, node) : 0;
}

}  // namespace

Target target_for(std::string name, const Platform& platform, Rates rates) {
  return {.name = std::move(name),
          .support = support,
          .rates = std::move(rates),
          .platform = platform,
          .scratch_bytes = scratch_bytes};
}

}  // namespace shardwise::pjrt
