#include "compiler/scheduling/lower.h"

#include <algorithm>
#include <unordered_set>

#include "compiler/rewrite.h"
#include "ir/grouped.h"
#include "ir/local_builder.h"
#include "ir/relabel.h"
#include "ir/reshape_groups.h"
#include "program/views.h"

namespace shardwise::compiler {
namespace {

using namespace ir;

// Views are followed at each use, so a long chain of them is cut short with a copy.
constexpr int kMaxViewDepth = 32;

bool merges_dims(const Shape& from, const Shape& to) {
  if (element_count(from) == 0) return false;
  const std::vector<ReshapeGroup> groups = reshape_groups(from, to);
  return std::any_of(groups.begin(), groups.end(),
                     [](const ReshapeGroup& group) { return group.from.size() > 1; });
}

// Whether it is a large reduction in which each device has a single term, as before an all-reduce.
bool only_takes_own_term(const Graph& graph, const Node& node) {
  constexpr int64_t kLeastElements = 4096;
  if (!node.is(ops::reduce) || graph.layout(node.results[0]).largest_box() < kLeastElements)
    return false;
  return std::ranges::all_of(node.attrs.ints("axes"), [&](int64_t dim) {
    return std::ranges::all_of(graph.layout(node.operands[0]).dims[dim].parts(),
                               [](const Range& part) { return part.size() == 1; });
  });
}

class Lowering {
 public:
  explicit Lowering(const Graph& graph)
      : graph_(graph), uses_(use_counts(graph)), builder_(result_) {}

  Graph run() {
    rewrite(graph_, result_, [this](const Node& node, const Values& operands) {
      builder_.set_source(node.source);
      return lower_node(node, operands);
    });
    separate_outputs();
    return without_dead_nodes(result_);
  }

 private:
  ValueId dense_copy(ValueId x) { return builder_.emit(ops::copy, {x}, {}, result_.layout(x)); }

  int view_depth(ValueId x) const {
    int depth = 0;
    for (; result_.producer(x).op->has(kView); x = result_.producer(x).operands[0]) ++depth;
    return depth;
  }

  ValueId own_term(const Node& reduction, ValueId x) {
    TensorType type = result_.type(x);
    Layout layout = result_.layout(x);
    for (const int64_t dim : reduction.attrs.ints("axes")) {
      layout.dims[dim] = Cuts::whole(type.shape[dim] = 1);
    }
    const ValueId y = reduction.results[0];
    return builder_.emit(ops::reshape, builder_.emit(ops::relabel, {x}, {}, {type}, {layout}),
                         {{"shape", graph_.shape(y)}}, graph_.layout(y));
  }

  Values lower_node(const Node& node, Values operands) {
    if (only_takes_own_term(graph_, node) && is_dense(result_, operands[0])) {
      return {own_term(node, operands[0])};
    }
    const ValueId y = node.results[0];
    if (node.is(ops::scatter_sum)) {
      operands.insert(operands.begin(), builder_.full(graph_.type(y), 0, graph_.layout(y)));
      const Attrs attrs{{"table_dims", node.attrs.ints("table_dims")},
                        {"index_dims", node.attrs.ints("index_dims")},
                        {"bounds", node.attrs.text("bounds")},
                        {"combiner", std::string("sum")}};
      return {builder_.emit(ops::scatter, operands, attrs, graph_.layout(y))};
    }
    for (size_t i = 0; node.is(ops::add) && i < 2; ++i) {
      const ValueId sums = node.operands[i];
      if (!graph_.producer(sums).is(ops::scatter_sum) || uses_[sums] > 1) continue;
      const Node& scatter = result_.producer(operands[i]);
      Values onto = scatter.operands;
      onto[0] = operands[1 - i];
      builder_.set_source(scatter.source);
      return {builder_.emit(ops::scatter, onto, scatter.attrs, graph_.layout(y))};
    }
    for (size_t i = 0; node.is(ops::repeat) && i < operands.size(); ++i) {
      if (i < node.results.size() || !is_dense(result_, operands[i])) {
        operands[i] = dense_copy(operands[i]);
      }
    }
    if (node.is(ops::ragged_exchange) && !is_dense(result_, operands[1])) {
      operands[1] = dense_copy(operands[1]);
    }
    if (node.op->has(kView)) {
      const bool needs_dense = node.is(ops::reshape) && !is_dense(result_, operands[0]) &&
                               merges_dims(result_.shape(operands[0]), graph_.shape(y));
      if (needs_dense || view_depth(operands[0]) >= kMaxViewDepth) {
        operands[0] = dense_copy(operands[0]);
      }
    }
    return copy_node(graph_, result_, node, operands);
  }

  void separate_outputs() {
    Values outputs = result_.outputs();
    std::unordered_set<ValueId> taken;
    for (ValueId& output : outputs) {
      const ValueId base = base_of(result_, output);
      const Node& producer = result_.producer(base);
      const bool is_given = producer.is(ops::parameter) || producer.is(ops::constant);
      if (!is_given && is_dense(result_, output) && taken.insert(base).second) continue;
      builder_.set_source(result_.producer(output).source);
      output = dense_copy(output);
    }
    result_.set_outputs(std::move(outputs));
  }

  const Graph& graph_;
  const std::vector<int> uses_;
  Graph result_;
  LocalBuilder builder_;
};

}  // namespace

Graph lower(const Graph& graph) { return Lowering(graph).run(); }

}  // namespace shardwise::compiler
