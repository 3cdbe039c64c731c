#include "compiler/search/mixture_options.h"

#include <algorithm>

#include "base/lists.h"
#include "ir/experts.h"
#include "ir/heavy_work.h"

namespace shardwise::compiler {
namespace {

using namespace ir;

// The dimensions of a strategy. The tokens' follow.
enum : size_t { kExperts, kHidden, kFirstToken };

class MixtureLayouts {
 public:
  MixtureLayouts(const Graph& graph, const Node& node) : graph_(graph), node_(node) {
    const Graph& body = *node.attrs.get<Region>("body");
    widths_ = {body.shape(body.inputs()[0])[1], body.shape(body.outputs()[0])[1]};
    const Shape& x = graph.shape(node.operands[kTokens]);
    lengths_ = {graph.shape(node.operands[kFirstParam])[0], 1};
    for (int64_t i = kFirstParam; has_experts(node.attrs, i); ++i) {
      const Shape& shape = graph.shape(node.operands[i]);
      if (const size_t dim = hidden_dim(shape)) lengths_[kHidden] = shape[dim];
    }
    lengths_.insert(lengths_.end(), x.begin(), x.end() - 1);
  }

  const Shape& lengths() const { return lengths_; }

  // The layout of an operand, or of a result of that shape which is like it.
  Layout of(const Layout& strategy, int64_t operand, const Shape& shape) const {
    const Mesh& mesh = strategy.mesh;
    Layout layout = Layout::replicated(mesh, shape);
    if (has_tokens(*node_.op, node_.attrs, operand)) {
      std::copy(strategy.dims.begin() + kFirstToken, strategy.dims.end(), layout.dims.begin());
      if (!strategy.dims[kExperts].is_split()) return layout;
      // Rows come first, unless there are too few.
      const int64_t parts = std::ssize(strategy.dims[kExperts].parts());
      const size_t dim = layout.dims[0].largest_part() >= parts ? 0 : shape.size() - 2;
      layout.dims[dim] = Cuts::even(
          mesh, joined(layout.dims[dim].axes(), strategy.dims[kExperts].axes()), shape[dim]);
    } else if (has_experts(node_.attrs, operand)) {
      layout.dims[0] = strategy.dims[kExperts];
      const size_t dim = hidden_dim(shape);
      if (dim > 0 && strategy.dims[kHidden].is_split()) {
        layout.dims[dim] = Cuts::even(mesh, strategy.dims[kHidden].axes(), shape[dim]);
      }
    }
    return layout;
  }

  // The axes along which devices hold terms of a result that is like that operand.
  AxisSet terms(const Layout& strategy, int64_t operand) const {
    const AxisSet hidden = strategy.dims[kHidden].axis_set();
    if (operand < kFirstParam) return hidden;
    const AxisSet kept = has_experts(node_.attrs, operand) ? strategy.dims[kExperts].axis_set() : 0;
    return strategy.axis_set() & ~hidden & ~kept;
  }

  // The products, and the rows' way to the experts and back.
  double seconds(const Layout& strategy, Graph& scratch, CostModel& costs) const {
    const Node& node = scratch.node(scratch.node_count() - 1);
    for (int64_t i = 0; i < std::ssize(node.operands); ++i) {
      scratch.set_layout(node.operands[i], of(strategy, i, scratch.shape(node.operands[i])));
    }
    for (size_t i = 0; i < node.results.size(); ++i) {
      const ValueId y = node.results[i];
      scratch.set_layout(y, of(strategy, operand_like(*node.op, node.attrs, i), scratch.shape(y)));
    }
    const Cuts& experts = strategy.dims[kExperts];
    const double whole = costs.seconds(
        scratch,
        {.nodes = {scratch.node_count() - 1}, .operands = node.operands, .results = node.results});
    const double share = static_cast<double>(strategy.dims[kHidden].largest_part()) /
                         static_cast<double>(lengths_[kHidden]);
    const double products =
        whole * share * static_cast<double>(experts.largest_part()) / experts.mean_part();
    if (!experts.is_split()) return products;

    const int64_t parts = std::ssize(experts.parts());
    const int64_t each =
        ceil_div(scratch.layout(node.operands[kChosen]).largest_box() * (widths_[0] + widths_[1]),
                 2 * parts);
    const Cuts one_each = Cuts::even(strategy.mesh, experts.axes(), parts);
    const Exchange all_to_all{{strategy.mesh, {one_each, Cuts::whole(parts), Cuts::whole(each)}},
                              {strategy.mesh, {Cuts::whole(parts), one_each, Cuts::whole(each)}}};
    return products + 2 * costs.seconds(all_to_all, graph_.dtype(node_.operands[kTokens]));
  }

 private:
  // A param's hidden units are along a dimension whose length is no row's width. 0 stands for none.
  size_t hidden_dim(const Shape& shape) const {
    size_t dim = shape.size() - 1;
    while (dim > 0 && contains(widths_, shape[dim])) --dim;
    return dim;
  }

  const Graph& graph_;
  const Node& node_;
  Ints widths_;  // of a row before and after an expert
  Shape lengths_;
};

}  // namespace

Options mixture_options(const Graph& graph, const Node& node, const Strategies& strategies,
                        LayoutTables& tables, CostModel& costs) {
  const MixtureLayouts layouts(graph, node);
  Options options{strategies.layouts_of(layouts.lengths())};
  Graph scratch;
  Values inputs;
  for (ValueId x : node.operands) inputs.push_back(scratch.add_input(graph.type(x)));
  scratch.add(*node.op, inputs, node.attrs);
  std::vector<AxisSet> busy;
  for (const Layout& strategy : options.factor_layouts) {
    busy.push_back(strategy.axis_set());
    options.seconds.push_back(layouts.seconds(strategy, scratch, costs));
  }
  const auto table_of = [&](ValueId value, int64_t like, bool may_be_terms) {
    std::vector<Layout> all;
    std::vector<AxisSet> terms;
    for (const Layout& strategy : options.factor_layouts) {
      all.push_back(layouts.of(strategy, like, graph.shape(value)));
      terms.push_back(may_be_terms ? layouts.terms(strategy, like) : 0);
    }
    return tables.of(std::move(all), std::move(terms), busy);
  };
  for (ValueId x : node.operands)
    options.operands.push_back(table_of(x, std::ssize(options.operands), false));
  for (ValueId y : node.results) {
    options.results.push_back(
        table_of(y, operand_like(*node.op, node.attrs, options.results.size()), true));
  }
  return options;
}

}  // namespace shardwise::compiler
