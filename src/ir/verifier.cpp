#include "ir/verifier.h"

#include <algorithm>

#include "ir/attention.h"
#include "ir/factors.h"
#include "ir/local_reshape.h"
#include "ir/ops.h"
#include "ir/relabel.h"

namespace shardwise::ir {
namespace {

void check(bool condition, const Node& node, const char* fault) {
  if (condition) return;
  fail<Error>("internal error: %{} = {}: {}. This is a bug in Shardwise.", node.results[0],
              node.op->name, fault);
}

bool tiles(const Graph& graph, ValueId value) {
  const Layout& layout = graph.layout(value);
  for (size_t dim = 0; dim < layout.dims.size(); ++dim) {
    if (!layout.dims[dim].tiles(graph.shape(value)[dim])) return false;
  }
  return true;
}

void check_structure(const Graph& graph, const Node& node) {
  for (ValueId operand : node.operands) {
    check(operand >= 0 && operand < node.results[0], node, "an operand is not defined before it");
  }
  for (ValueId result : node.results) {
    if (!graph.has_layout(result)) continue;
    const Layout& layout = graph.layout(result);
    check(layout.dims.size() == graph.shape(result).size(), node, "a layout has the wrong rank");
    AxisSet used = 0;
    for (const Cuts& cuts : layout.dims) {
      check((used & cuts.axis_set()) == 0, node, "an axis cuts two dimensions");
      check(cuts.parts().size() == part_count(layout.mesh, cuts.axes()), node,
            "the number of parts is not that of the axes");
      used |= cuts.axis_set();
    }
  }
}

bool have_equal_extents(const Layout& a, const Layout& b) {
  for (int position = 0; position < a.mesh.size(); ++position) {
    if (extents(a.box(position)) != extents(b.box(position))) return false;
  }
  return true;
}

// Whether a device may hold another range of this dimension than of its factor: more columns of
// attention's mask than it has keys, or a piece that fills only some of its box.
bool is_loose(const Graph& graph, const Node& node, ValueId value, size_t dim) {
  if (node.is(ops::update_slice)) {
    const ValueId y = node.results[0];
    return value != node.operands[0] && value != y && covers(graph.layout(y), graph.layout(value));
  }
  if (!is_attention(node) || dim != 3) return false;
  const std::optional<size_t> mask = AttentionOperands(graph, node).mask;
  return mask && value == node.operands[*mask] && !graph.layout(value).dims[dim].is_split();
}

// Dimensions that are one factor, index for index, must be cut alike; the others must be whole.
// The exceptions are what Op::combine makes, a scatter that sums a device's own updates, and a
// reshape that leaves each device its elements.
void check_factors(const Graph& graph, const Node& node) {
  if (is_local_reshape(graph, node)) return;
  const FactorRule rule = node.op->factors(graph, node);
  std::vector<const Cuts*> cuts_of(rule.factors.size());
  const bool is_combined = node.op->combine != nullptr || node.is(ops::broadcast) ||
                           (node.is(ops::scatter) && node.attrs.text("combiner") == "sum");
  const auto check_tensors = [&](const Values& values, const std::vector<TensorRule>& rules) {
    for (size_t i = 0; i < values.size(); ++i) {
      for (size_t dim = 0; dim < rules[i].size(); ++dim) {
        const auto& [factor, window] = rules[i][dim];
        const Cuts& cuts = graph.layout(values[i]).dims[dim];
        const int64_t length = graph.shape(values[i])[dim];
        if (factor == kWhole) {
          check(is_combined || cuts == Cuts::whole(length), node, "a dimension must be whole");
        } else if (window == Window{} && length == rule.factors[factor].size &&
                   !is_loose(graph, node, values[i], dim)) {
          if (cuts_of[factor] == nullptr) cuts_of[factor] = &cuts;
          check(*cuts_of[factor] == cuts, node, "a factor is cut in two ways");
        }
      }
    }
  };
  check_tensors(node.operands, rule.operands);
  check_tensors(node.results, rule.results);
}

}  // namespace

void verify(const Graph& graph) {
  for (const Node& node : graph.nodes()) {
    check_structure(graph, node);
    for (ValueId result : node.results) {
      check(!graph.has_layout(result) || tiles(graph, result), node, "a layout does not tile");
    }
    if (node.is(ops::parameter)) continue;
    check(!node.is(ops::narrow) && !node.is(ops::exchange), node,
          "it belongs in a partitioned graph");
    check(node.op->infer(*node.op, graph.types(node.operands), node.attrs) ==
              graph.types(node.results),
          node, "its types are not those of the shape rule");
  }
}

void verify_partitioned(const Graph& graph) {
  for (const Node& node : graph.nodes()) {
    const auto has_layout = [&](ValueId value) { return graph.has_layout(value); };
    check(std::all_of(node.results.begin(), node.results.end(), has_layout), node,
          "a result has no layout");
    check_structure(graph, node);
    check(!node.op->has(kMarker), node, "a marker is left");
    if (node.is(ops::narrow)) {
      check(covers(graph.layout(node.operands[0]), graph.layout(node.results[0])), node,
            "a device lacks part of its box");
    } else if (node.is(ops::relabel)) {
      check(have_equal_extents(graph.layout(node.operands[0]), graph.layout(node.results[0])), node,
            "a device's box changes its extents");
    } else if (node.is(ops::exchange)) {
      check(tiles(graph, node.operands[0]), node, "its operand does not tile");
    } else if (!node.is(ops::parameter) && !node.is(ops::repeat)) {
      check_factors(graph, node);
    }
  }
}

}  // namespace shardwise::ir
