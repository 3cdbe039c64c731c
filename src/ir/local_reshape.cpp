#include "ir/local_reshape.h"

#include <bit>
#include <optional>

#include "ir/ops.h"
#include "ir/reshape_groups.h"

namespace shardwise::ir {
namespace {

// The axes that cut `dims`, taken as one dimension, into equal blocks, if they do.
std::optional<std::vector<int>> block_axes(const Graph& graph, ValueId value, const Ints& dims) {
  std::vector<int> axes;
  bool is_inside_block = false;
  for (int64_t dim : dims) {
    const Cuts& cuts = graph.layout(value).dims[dim];
    const int64_t length = graph.shape(value)[dim];
    if (cuts.is_split()) {
      const bool is_even = cuts.largest_part() * std::ssize(cuts.parts()) == length;
      if (is_inside_block || !is_even || !cuts.tiles(length)) return std::nullopt;
      axes.insert(axes.end(), cuts.axes().begin(), cuts.axes().end());
    }
    is_inside_block = is_inside_block || cuts.largest_part() > 1;
  }
  return axes;
}

}  // namespace

bool is_local_reshape(const Graph& graph, const Node& node) {
  if (!node.is(ops::reshape)) return false;
  const ValueId x = node.operands[0];
  const ValueId y = node.results[0];
  const AxisSet axes = graph.layout(x).axis_set();
  if (std::popcount(axes) < 2 || axes != graph.layout(y).axis_set() ||
      graph.layout(x).mesh != graph.layout(y).mesh || element_count(graph.shape(x)) == 0) {
    return false;
  }
  int64_t matched = 0;
  for (const ReshapeGroup& group : reshape_groups(graph.shape(x), graph.shape(y))) {
    const auto from = block_axes(graph, x, group.from);
    if (!from || from != block_axes(graph, y, group.to)) return false;
    matched += std::ssize(*from);
  }
  return matched == std::popcount(axes);
}

}  // namespace shardwise::ir
