#include "compiler/sharding/route.h"

#include <algorithm>

#include "base/lists.h"
#include "compiler/rewrite.h"
#include "compiler/routing/choose_gathering.h"
#include "compiler/routing/mixture.h"
#include "compiler/routing/split_table.h"
#include "compiler/sharding/precedence.h"
#include "ir/experts.h"
#include "ir/lookups.h"

namespace shardwise::compiler {
namespace {

using namespace ir;

// A routed lookup takes several small exchanges, so it must save a device this many bytes.
constexpr int64_t kLeastSaving = 1 << 20;

// The tokens keep their axes, but for `spared` ones. An axis of the parts that they lack cuts the
// dimension that is longest on a device.
Arrangement arranged(const Layout& tokens, const Shape& shape, Cuts parts, AxisSet spared,
                     AxisSet of_width) {
  Arrangement arrangement{tokens.mesh, {shape.begin(), shape.end() - 1}, {}, std::move(parts)};
  AxisSet used = 0;
  size_t longest = 0;
  for (size_t dim = 0; dim + 1 < shape.size(); ++dim) {
    std::vector<int> axes = tokens.dims[dim].axes();
    std::erase_if(axes, [&](int axis) { return (set_of({axis}) & spared) != 0; });
    used |= set_of(axes);
    arrangement.token_axes.push_back(std::move(axes));
    if (tokens.dims[dim].largest_part() > tokens.dims[longest].largest_part()) longest = dim;
  }
  const AxisSet routed = arrangement.parts.axis_set();
  append(arrangement.token_axes[longest], axes_in(routed & ~used));
  arrangement.width_axes = axes_in(of_width & ~used & ~routed);
  return arrangement;
}

// With most parts empty, few devices would do all the work.
bool is_worth_routing(const Cuts& parts) {
  return 2 * std::ranges::count_if(parts.parts(), &Range::empty) < std::ssize(parts.parts());
}

// Whether only the rows of a batch are cut, and so that equal blocks would move them.
bool has_uneven_entries(const Layout& tokens, const Shape& shape) {
  const Cuts& rows = tokens.dims[0];
  return shape.size() > 2 && tokens.axis_set() == rows.axis_set() &&
         rows != Cuts::even(tokens.mesh, rows.axes(), shape[0]);
}

class RouteWriter {
 public:
  RouteWriter(const Graph& graph, const Target& target)
      : graph_(graph),
        platform_(target.platform),
        precedence_(graph),
        costs_(target.rates),
        builder_(result_) {}

  Graph run() {
    rewrite(graph_, result_, [&](const Node& node, const Values& operands) -> Values {
      builder_.set_source(node.source);
      if (is_mixture(*node.op)) return ids_of(mixture(node, builder_.wrap(operands)));
      if (const std::optional<Arrangement> arrangement = for_lookup(graph_, node)) {
        return {write_routed_lookup(node, builder_.wrap(operands), Stacks(*arrangement),
                                    graph_.layout(node.results[0]))
                    .id()};
      }
      return copy_node(graph_, result_, node, operands);
    });
    return std::move(result_);
  }

  // A lookup is routed if the axes that cut the table's rows also cut the rows that are looked up.
  // Otherwise the table or all of those rows would have to travel.
  static std::optional<Arrangement> for_lookup(const Graph& graph, const Node& node) {
    const bool is_gather = node.is(ops::gather);
    if ((!is_gather && !node.is(ops::scatter_sum)) || node.operands.size() != 2) return {};
    const ValueId table = is_gather ? node.operands[0] : node.results[0];
    const ValueId rows = is_gather ? node.results[0] : node.operands[0];
    const int64_t rank = std::ssize(graph.shape(node.operands[1]));
    if (rank == 0 || node.attrs.ints("table_dims") != Ints{-1, rank} || has_parts(node.attrs) ||
        graph.producer(table).op->has(kFree)) {
      return {};
    }
    const Layout& held = graph.layout(table);
    const Layout& wanted = graph.layout(rows);
    const Cuts& parts = held.dims[0];
    const AxisSet of_rows = wanted.axis_set() & ~wanted.dims.back().axis_set();
    if (!parts.is_split() || held.mesh != wanted.mesh || (parts.axis_set() & ~of_rows) != 0 ||
        !is_worth_routing(parts)) {
      return {};
    }
    const int64_t others = std::ssize(parts.parts()) - 1;
    const int64_t own_rows =
        wanted.largest_box() / std::max<int64_t>(wanted.dims.back().largest_part(), 1);
    if (graph.shape(table)[0] < own_rows * (others + 1) ||
        wanted.largest_box() * size_of(graph.dtype(rows)) * others < kLeastSaving) {
      return {};
    }
    return arranged(wanted, graph.shape(rows), parts, 0, held.dims[1].axis_set());
  }

 private:
  // Both passes of a mixture must come to the same arrangement, so the gradient has no say.
  Layout token_layout(const Node& node) const {
    const FactorRule rule = node.op->factors(graph_, node);
    const ValueId x = node.operands[kTokens];
    Placement placement(rule, graph_.layout(x).mesh);
    for (const int64_t i : {kTokens, kChosen, kWeights, kFirstParam}) {
      const ValueId operand = node.operands[i];
      placement.follow(rule.operands[i], graph_.shape(operand), graph_.layout(operand),
                       Placement::Scope::Free);
    }
    return placement.layout_of(rule.operands[kTokens], graph_.shape(x));
  }

  Arrangement for_mixture(const Node& node) const {
    Layout tokens = token_layout(node);
    const Shape& shape = graph_.shape(node.operands[kTokens]);
    ValueId largest = node.operands[kFirstParam];
    for (int64_t i = kFirstParam; has_experts(node.attrs, i); ++i) {
      const ValueId param = node.operands[i];
      if (graph_.type(param).bytes() > graph_.type(largest).bytes()) largest = param;
    }
    const Layout& params = graph_.layout(largest);
    if (tokens.axis_set() == 0) tokens.mesh = params.mesh;
    const bool is_alike = params.mesh == tokens.mesh;
    const Cuts parts = is_alike && is_worth_routing(params.dims[0])
                           ? params.dims[0]
                           : Cuts::whole(graph_.shape(largest)[0]);
    const AxisSet inner = is_alike ? params.axis_set() & ~params.dims[0].axis_set() : 0;
    // As for a matmul, tensor parallelism takes an axis from the sequence, but not from the batch.
    const AxisSet of_batch = tokens.dims.size() > 2 ? tokens.dims[0].axis_set() : 0;
    const bool has_own = node.attrs.integer("entries") > 0;
    if (has_own || (!parts.is_split() && has_uneven_entries(tokens, shape))) {
      return {.mesh = tokens.mesh,
              .tokens = {shape.begin(), shape.end() - 1},
              .token_axes = std::vector<std::vector<int>>(shape.size() - 1),
              .parts = Cuts::whole(graph_.shape(largest)[0]),
              .entries = tokens.dims[0],
              .own_parts = has_own};
    }
    return arranged(tokens, shape, parts, inner & precedence_.tensor_axes() & ~of_batch, inner);
  }

  Vals mixture(const Node& node, const Vals& operands) {
    Arrangement arrangement = for_mixture(node);
    arrangement.gathers_tokens = arrangement.width_axes.empty() &&
                                 is_faster_gathered(graph_, node, Stacks(arrangement), costs_);
    const Stacks stacks(std::move(arrangement));

    // A gradient by weights is kept as leanly as they are, or as its users want it. Over copies
    // that have the whole weights, its users reduce it, so that microbatches add up their terms
    // first.
    std::vector<Layout> layouts;
    for (ValueId y : node.results) {
      const int64_t like = operand_like(*node.op, node.attrs, layouts.size());
      const Layout own = like < kFirstParam
                             ? graph_.layout(y)
                             : stacks.layout_of_terms(graph_.layout(y), graph_.shape(y));
      const Layout& model = graph_.layout(node.operands[like]);
      layouts.push_back(like < kFirstParam || own.largest_box() < model.largest_box() ? own
                                                                                      : model);
    }
    return write_mixture(node, operands, stacks, layouts, platform_);
  }

  const Graph& graph_;
  const Platform& platform_;
  const Precedence precedence_;
  CostModel costs_;
  Graph result_;
  Builder builder_;
};

}  // namespace

std::optional<Graph> route(const Graph& graph, const Target& target) {
  const auto is_routed = [&](const Node& node) {
    return is_mixture(*node.op) || RouteWriter::for_lookup(graph, node);
  };
  if (std::ranges::none_of(graph.nodes(), is_routed)) return std::nullopt;
  return RouteWriter(graph, target).run();
}

}  // namespace shardwise::compiler
