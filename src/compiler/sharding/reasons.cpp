#include "compiler/sharding/reasons.h"

#include <fmt/format.h>

#include "ir/grouped.h"
#include "ir/ops.h"

namespace shardwise::compiler {
namespace {

using namespace ir;

std::string names_of(const Mesh& mesh, const std::vector<int>& axes) {
  std::vector<std::string_view> names;
  names.reserve(axes.size());
  for (int axis : axes) names.emplace_back(mesh.shape()[axis].name);
  return fmt::format("{}", fmt::join(names, "*"));
}

std::string spec_of(const Layout& layout) {
  if (layout.axis_set() == 0) return "replicated";
  std::vector<std::string> entries;
  entries.reserve(layout.dims.size());
  for (const Cuts& cuts : layout.dims) {
    entries.push_back(cuts.is_split() ? names_of(layout.mesh, cuts.axes()) : "None");
  }
  return fmt::format("({})", fmt::join(entries, ", "));
}

// "from (x, None) to replicated"
std::string change(const Layout& from, const Layout& to) {
  if (spec_of(from) == spec_of(to)) return "to other cuts of " + spec_of(to);
  return fmt::format("from {} to {}", spec_of(from), spec_of(to));
}

std::string_view name_of(const Node& node) {
  if (node.is(ops::dot)) return "matmul";
  if (node.is(ops::grouped_dot) || node.is(ops::grouped_outer)) return "the experts' matmul";
  if (node.is(ops::ragged_exchange)) return "the routing of rows";
  if (node.is(ops::reduce)) return name_of(node.attrs.get<Reducer>("reducer"));
  if (node.is(ops::gather)) return "a lookup";
  if (node.is(ops::scatter_sum)) return "the sum of scattered rows";
  if (node.is(ops::update_slice)) return "a concatenation, padding or update";
  return node.is(ops::repeat) ? "a loop" : node.op->name;
}

}  // namespace

std::string why_fetched(const Graph& graph, const Node& node, ValueId x, const Layout& needed,
                        AxisSet used) {
  const Layout& held = graph.layout(x);
  std::string reason = fmt::format("{} needs its operand of shape {} moved {}", name_of(node),
                                   to_string(graph.shape(x)), change(held, needed));
  const AxisSet contested =
      held.mesh == needed.mesh ? held.axis_set() & ~needed.axis_set() & used : 0;
  if (contested == 0) return reason;
  return fmt::format("{}, because {} splits another of its dimensions", reason,
                     names_of(held.mesh, axes_in(contested)));
}

std::string why_finished(const Graph& graph, ValueId y, const Layout& computed, AxisSet reduced) {
  const std::string_view name = name_of(graph.producer(y));
  if (reduced == 0) {
    return fmt::format("the result of {}, of shape {}, is moved {} for what follows", name,
                       to_string(graph.shape(y)), change(computed, graph.layout(y)));
  }
  return fmt::format("{} has a partial result of shape {} on each device along {}", name,
                     to_string(graph.shape(y)), names_of(computed.mesh, axes_in(reduced)));
}

std::string why_marked(const Graph& graph, const Node& marker) {
  const ValueId y = marker.results[0];
  return fmt::format("a tensor of shape {} is moved {}, as {}", to_string(graph.shape(y)),
                     change(graph.layout(marker.operands[0]), graph.layout(y)),
                     marker.is(ops::constrain) ? "it is marked" : "it must lie like another");
}

std::string why_combined(const Node& node) {
  return fmt::format("{} runs along a split dimension, so devices share what their parts gave",
                     name_of(node));
}

}  // namespace shardwise::compiler
