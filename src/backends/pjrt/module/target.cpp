#include "backends/pjrt/module/target.h"

#include "backends/pjrt/module/ops.h"
#include "ir/grouped.h"

namespace shardwise::pjrt {
namespace {

// The module has a form of its own for attention, and the plugin fuses the parts of the other
// composites, so each reads and writes only what its node does.
Support support(const ir::Graph& /*graph*/, const ir::Node& /*node*/) { return Support::Native; }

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
    return exchange_scratch_bytes(exchange_of(graph, node), graph.dtype(node.results[0]));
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
