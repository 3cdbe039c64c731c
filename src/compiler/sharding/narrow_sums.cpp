#include "compiler/sharding/narrow_sums.h"

#include <algorithm>
#include <map>
#include <memory>
#include <utility>

#include "compiler/rewrite.h"
#include "compiler/sharding/reasons.h"
#include "compiler/sharding/unreduced.h"

namespace shardwise::compiler {
namespace {

using namespace ir;

// What the readers of a value need of it. With neither member set, any parts will do.
struct Demand {
  bool is_whole = false;
  const Layout* part = nullptr;

  void add(const Demand& other) {
    const bool differs = part != nullptr && other.part != nullptr && *part != *other.part;
    is_whole = is_whole || other.is_whole || differs;
    if (part == nullptr) part = other.part;
  }
};

Demand demand_of(const Graph& graph, const Node& reader, const Demand& of_result) {
  const ValueId y = reader.results[0];
  const Layout& layout = graph.layout(y);
  if (reader.op->has(kElementwise)) return of_result;
  if (reader.is(ops::reduce) && graph.shape(y).empty()) return {};
  const bool reads_a_part = reader.is(ops::narrow) && tiles(layout, graph.shape(y)) &&
                            layout.mesh == graph.layout(reader.operands[0]).mesh;
  return reads_a_part ? Demand{.part = &layout} : Demand{.is_whole = true};
}

// For each sum that is to be narrowed, the layout that its readers need.
std::map<ValueId, const Layout*> sums_to_narrow(const Graph& graph, const std::vector<int>& uses) {
  std::vector<Demand> demands(graph.value_count());
  for (ValueId y : graph.outputs()) demands[y].is_whole = true;
  for (NodeId id = graph.node_count(); id-- > 0;) {
    const Node& node = graph.node(id);
    if (node.operands.empty()) continue;
    const Demand demand = demand_of(graph, node, demands[node.results[0]]);
    for (ValueId x : node.operands) demands[x].add(demand);
  }

  std::map<ValueId, const Layout*> parts;
  std::vector<AxisSet> summed(graph.value_count());
  for (const Node& node : graph.nodes()) {
    const ValueId y = node.results[0];
    summed[y] = reduced_axes(node, Reducer::Sum);
    for (size_t i = 0; i < node.operands.size(); ++i) {
      const ValueId x = node.operands[i];
      if (summed[x] != 0 && uses[x] == 1 && is_linear_in(graph, node, i)) summed[y] = summed[x];
    }
    const Demand& demand = demands[y];
    if (demand.is_whole || demand.part == nullptr) continue;
    if ((summed[y] & demand.part->axis_set() & ~graph.layout(y).axis_set()) == 0) continue;
    parts[y] = demand.part;
    summed[y] = 0;
  }
  return parts;
}

class Narrower {
 public:
  explicit Narrower(const Graph& graph)
      : graph_(graph),
        uses_(use_counts(graph)),
        users_(graph.users()),
        parts_(sums_to_narrow(graph, uses_)),
        builder_(result_) {}

  std::optional<Graph> run() {
    std::map<const Node*, Region> bodies;
    for (const Node& node : graph_.nodes()) {
      if (!node.is(ops::repeat)) continue;
      std::optional<Graph> body = narrow_sums(*node.attrs.get<Region>("body"));
      if (body) bodies[&node] = std::make_shared<const Graph>(std::move(*body));
    }
    if (parts_.empty() && bodies.empty()) return std::nullopt;

    rewrite(graph_, result_, [&](const Node& node, const Values& operands) {
      builder_.set_source(node.source);
      if (const auto body = bodies.find(&node); body != bodies.end()) {
        Node loop = node;
        loop.attrs = node.attrs.with("body", body->second);
        return copy_node(graph_, result_, loop, operands);
      }
      Values results = visit(node, operands);
      if (const auto part = parts_.find(node.results[0]); part != parts_.end()) {
        results = {builder_.move(results[0], *part->second)};
      }
      return results;
    });
    return std::move(result_);
  }

 private:
  // The layout of an operand that has been narrowed, or null.
  const Layout* narrowed_layout(const Node& node, const Values& operands) const {
    for (size_t i = 0; i < operands.size(); ++i) {
      const Layout& layout = result_.layout(operands[i]);
      if (layout != graph_.layout(node.operands[i])) return &layout;
    }
    return nullptr;
  }

  Values visit(const Node& node, Values operands) {
    const ValueId y = node.results[0];
    if (node.is(ops::exchange) && wider_terms_.contains(node.operands[0])) {
      return {
          reduced(builder_, wider_terms_.at(node.operands[0]), graph_.layout(y), graph_.dtype(y))};
    }
    const Layout* part = narrowed_layout(node, operands);
    if (part == nullptr) return copy_node(graph_, result_, node, operands);
    if (node.is(ops::narrow)) return {builder_.move(operands[0], graph_.layout(y))};
    if (node.is(ops::reduce)) return {reduce_parts(node, operands[0])};
    for (ValueId& operand : operands) operand = builder_.move(operand, *part);
    return {builder_.emit(*node.op, operands, node.attrs, *part)};
  }

  // The result is what it was, a term on each device along the axes that split the operand before.
  // If an exchange combines those next, it takes in the new axes too.
  ValueId reduce_parts(const Node& node, ValueId operand) {
    const ValueId y = node.results[0];
    const Layout& layout = graph_.layout(y);
    const AxisSet before = graph_.layout(node.operands[0]).axis_set();
    const AxisSet axes = result_.layout(operand).axis_set();
    const Unreduced terms{builder_.emit(ops::reduce, {operand}, node.attrs, layout), axes,
                          node.source, why_finished(graph_, y, layout, axes),
                          node.attrs.get<Reducer>("reducer")};
    if (before == 0 || uses_[y] != 1 || users_[y].empty() ||
        reduced_axes(graph_.node(users_[y][0]), terms.reducer) != before) {
      return reduced(builder_, terms, layout, graph_.dtype(y), before);
    }
    wider_terms_[y] = terms;
    return terms.value;
  }

  const Graph& graph_;
  const std::vector<int> uses_;
  const std::vector<std::vector<NodeId>> users_;
  const std::map<ValueId, const Layout*> parts_;
  Graph result_;
  LocalBuilder builder_;
  std::map<ValueId, Unreduced> wider_terms_;  // by the operand of their exchange
};

}  // namespace

std::optional<Graph> narrow_sums(const Graph& graph) { return Narrower(graph).run(); }

}  // namespace shardwise::compiler
