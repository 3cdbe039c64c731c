#include "compiler/sharding/expand.h"

#include <algorithm>

#include "compiler/rewrite.h"
#include "compiler/sharding/precedence.h"
#include "ir/attention.h"
#include "ir/builder.h"
#include "ir/reshape_groups.h"

namespace shardwise::compiler {
namespace {

using namespace ir;

// Shorter rows, such as attention heads, are better kept whole; more rows make too many nodes.
constexpr int64_t kMinRowLength = 1024;
constexpr int64_t kMaxRows = 256;

// A reshape can only be cut between the rows that it merges or makes. This finds a group of
// dimensions with so few, long rows that some devices would gather what many held.
std::optional<ReshapeGroup> crowded_group(const Graph& graph, const Node& node) {
  if (!node.is(ops::reshape)) return std::nullopt;
  const Shape& from = graph.shape(node.operands[0]);
  const Shape& to = graph.shape(node.results[0]);
  const Layout& held = graph.layout(node.operands[0]);
  if (2 * graph.layout(node.results[0]).largest_box() <= 3 * held.largest_box())
    return std::nullopt;
  for (const ReshapeGroup& group : reshape_groups(from, to)) {
    const int64_t rows = std::min(from[group.from[0]], to[group.to[0]]);
    int64_t elements = 1;
    int64_t parts = 1;
    for (int64_t dim : group.from) {
      elements *= from[dim];
      parts *= std::ssize(held.dims[dim].parts());
    }
    if (rows <= kMaxRows && rows < 2 * parts && elements / rows >= kMinRowLength) return group;
  }
  return std::nullopt;
}

// The same reshape as a concatenation of its rows, which can be cut anywhere.
Val reshape_row_by_row(Val x, const Shape& shape, const ReshapeGroup& group) {
  Builder& builder = x.builder();
  const int64_t from = group.from[0];
  const int64_t to = group.to[0];
  const int64_t rows = std::min(x.shape()[from], shape[to]);
  Shape taken = x.shape();
  Shape placed = shape;
  taken[from] /= rows;
  placed[to] /= rows;

  Vals operands = {builder.full({x.dtype(), shape}, 0)};
  Ints places(rows * shape.size());
  for (int64_t row = 0; row < rows; ++row) {
    Ints starts(x.rank());
    starts[from] = row * taken[from];
    const Attrs range{{"starts", starts}, {"steps", Ints(x.rank(), 1)}, {"shape", taken}};
    operands.push_back(reshape(builder.emit(ops::slice, {x}, range), placed));
    places[row * shape.size() + to] = row * placed[to];
  }
  return builder.emit(ops::update_slice, operands,
                      {{"starts", places}, {"steps", Ints(places.size(), 1)}});
}

// Whether the forward pass of this attention_grad had heads of one group on different devices.
bool parts_a_group(const Graph& graph, const Node& node) {
  const int64_t group = graph.shape(node.operands[0])[1] / graph.shape(node.operands[1])[1];
  const std::vector<Range>& heads = graph.layout(node.operands[3]).dims[1].parts();
  return std::any_of(heads.begin(), heads.end(),
                     [&](const Range& part) { return part.begin % group != 0; });
}

}  // namespace

std::optional<Graph> expand(const Graph& graph, bool layouts_may_change) {
  const Precedence precedence(graph);
  const auto must_decompose = [&](const Node& node) {
    if (node.op->decompose == nullptr) return false;
    if (sums_head_groups(graph, node)) {
      // Over a split sequence, gradients for each query head would all have to travel.
      const bool is_open = layouts_may_change && !graph.layout(node.operands[1]).dims[2].is_split();
      if (is_open || parts_a_group(graph, node)) return true;
    }
    const FactorRule rule = node.op->factors(graph, node);
    Placement placement(rule, graph.layout(node.results[0]).mesh);
    precedence.follow_operands(placement, node, rule);
    return placement.splits(Factor::Kind::Decomposed);
  };
  const auto changes = [&](const Node& node) {
    return must_decompose(node) || crowded_group(graph, node);
  };
  if (std::none_of(graph.nodes().begin(), graph.nodes().end(), changes)) return std::nullopt;

  Graph result;
  Builder builder(result);
  rewrite(graph, result, [&](const Node& node, const Values& operands) -> Values {
    builder.set_source(node.source);
    if (must_decompose(node)) {
      return ids_of(node.op->decompose(builder, builder.wrap(operands), node.attrs));
    }
    if (const std::optional<ReshapeGroup> group = crowded_group(graph, node)) {
      return {reshape_row_by_row({builder, operands[0]}, node.attrs.ints("shape"), *group).id()};
    }
    return copy_node(graph, result, node, operands);
  });
  return result;
}

}  // namespace shardwise::compiler
