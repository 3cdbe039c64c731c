#include "compiler/sharding/precedence.h"

#include <algorithm>
#include <numeric>

#include "compiler/sharding/tensor_axes.h"
#include "ir/ops.h"

namespace shardwise::compiler {

using ir::Node;
using ir::ValueId;

namespace {

constexpr double kWidestHiddenLayer = 8;  // over the width of its input

// A broadcast scalar is made in whatever layout a user needs. Equal ones are merged, so following
// its cuts would carry a layout between values that have nothing to do with each other.
bool is_filled(const ir::Graph& graph, ValueId value) {
  const Node& producer = graph.producer(value);
  return producer.is(ir::ops::broadcast) && graph.shape(producer.operands[0]).empty();
}

}  // namespace

Precedence::Precedence(const ir::Graph& graph) : graph_(graph), kinds_(value_kinds(graph)) {
  for (const Node& node : graph.nodes()) {
    if (!node.is(ir::ops::dot)) continue;
    for (const ValueId x : node.operands) {
      if (kinds_[x] == ValueKind::Weight) ++products_of_[stored_weight(graph, kinds_, x)];
    }
  }
  read_weight_layouts();
}

void Precedence::read_weight_layouts() { tensor_axes_ = tensor_parallel_axes(graph_, kinds_); }

std::vector<size_t> Precedence::order(const Node& node, const ir::FactorRule& rule) const {
  const auto rank = [&](size_t i) {
    ValueKind kind = kinds_[node.operands[i]];
    // What is updated keeps its cuts.
    if (i == 0 && node.op->has(ir::kInPlace) && kind == ValueKind::Weight) {
      kind = ValueKind::Activation;
    }
    return std::tuple(kind, i != rule.lead, i);
  };
  std::vector<size_t> indices(node.operands.size());
  std::iota(indices.begin(), indices.end(), 0);
  std::sort(indices.begin(), indices.end(), [&](size_t a, size_t b) { return rank(a) < rank(b); });
  if (node.is(ir::ops::dot) && yields_to_weight(node, rule, indices[0], indices[1])) {
    std::swap(indices[0], indices[1]);
  }
  return indices;
}

bool Precedence::yields_to_weight(const Node& node, const ir::FactorRule& rule, size_t activation,
                                  size_t weight) const {
  const ValueId x = node.operands[activation];
  const ValueId w = node.operands[weight];
  const Layout& rows = graph_.layout(x);
  const Layout& columns = graph_.layout(w);
  if (kinds_[w] != ValueKind::Weight || rows.mesh != columns.mesh) return false;

  // The axes that cut a dimension which an operand gives to the result, and the other one lacks.
  const auto own_axes = [&](size_t operand, size_t other, size_t first_dim) {
    AxisSet axes = 0;
    for (size_t dim = first_dim; dim < rule.operands[operand].size(); ++dim) {
      const int factor = rule.operands[operand][dim].factor;
      if (ir::has_factor(rule.results[0], factor) &&
          !ir::has_factor(rule.operands[other], factor)) {
        axes |= graph_.layout(node.operands[operand]).dims[dim].axis_set();
      }
    }
    return axes;
  };
  const AxisSet contested = own_axes(weight, activation, 0) & rows.axis_set();
  if (contested == 0 || (contested & ~own_axes(activation, weight, 1)) != 0) return false;
  if ((contested & ~tensor_axes_) == 0) return true;
  const int64_t gathered = rows.largest_box() * part_count(rows.mesh, axes_in(contested));
  // In a backward pass, hidden units that the weight has split meet gradients with a split
  // sequence, and so must move as well. Logits, which are far wider, meet only their own.
  const double widening = static_cast<double>(element_count(graph_.shape(node.results[0]))) /
                          static_cast<double>(std::max<int64_t>(element_count(graph_.shape(x)), 1));
  const bool moves_result = products_of_.at(stored_weight(graph_, kinds_, w)) > 1 && widening > 1 &&
                            widening <= kWidestHiddenLayer;
  return static_cast<double>(gathered) * (moves_result ? widening : 1) <
         static_cast<double>(element_count(graph_.shape(w)));
}

bool Precedence::is_major(const Node& node, size_t operand, size_t strongest) const {
  return element_count(graph_.shape(node.operands[operand])) >=
         element_count(graph_.shape(node.operands[strongest]));
}

void Precedence::follow_operands(Placement& placement, const Node& node, const ir::FactorRule& rule,
                                 const std::vector<DimSet>& weak) const {
  using enum Placement::Scope;
  const std::vector<size_t> indices = order(node, rule);
  for (const bool only_kept : {true, false}) {
    for (size_t i : indices) {
      const ValueId value = node.operands[i];
      if (is_filled(graph_, value)) continue;
      const bool is_any_kind = is_major(node, i, indices[0]);
      const auto scope =
          only_kept ? (is_any_kind ? KeptOfAnyKind : Kept) : (is_any_kind ? All : Free);
      placement.follow(rule.operands[i], graph_.shape(value), graph_.layout(value), scope,
                       weak.empty() ? 0 : weak[value]);
    }
  }
}

}  // namespace shardwise::compiler
