#include "compiler/sharding/tensor_axes.h"

#include <algorithm>
#include <map>
#include <unordered_set>

#include "base/lists.h"
#include "ir/ops.h"

namespace shardwise::compiler {
namespace {

using namespace ir;

// A weight with few outputs, such as a classifier's, is split by its inputs in any layout.
constexpr int64_t kSimilarSize = 8;

}  // namespace

ValueId stored_weight(const Graph& graph, const std::vector<ValueKind>& kinds, ValueId weight) {
  while (true) {
    const Values& operands = graph.producer(weight).operands;
    if (operands.empty() || kinds[operands[0]] != ValueKind::Weight) return weight;
    weight = operands[0];
  }
}

AxisSet tensor_parallel_axes(const Graph& graph, const std::vector<ValueKind>& kinds) {
  AxisSet seen = 0;
  AxisSet found = 0;
  AxisSet mixed = 0;               // open when activations were multiplied with each other
  std::map<int, int64_t> openers;  // by axis: the size of the latest weight with split outputs
  std::unordered_set<ValueId> used;
  for (const Node& node : graph.nodes()) {
    const auto is_activation = [&](ValueId x) { return kinds[x] == ValueKind::Activation; };
    if (node.op->has(kHeavy) &&
        (!node.is(ops::dot) || std::ranges::all_of(node.operands, is_activation))) {
      for (const auto& [axis, size] : openers) mixed |= set_of({axis});
    }
    if (!node.is(ops::dot)) continue;
    const size_t side = kinds[node.operands[1]] == ValueKind::Weight ? 1 : 0;
    const ValueId weight = node.operands[side];
    if (kinds[weight] != ValueKind::Weight || !graph.has_layout(weight) ||
        !used.insert(stored_weight(graph, kinds, weight)).second) {
      continue;
    }
    const Ints& labels = node.attrs.ints(side == 0 ? "lhs" : "rhs");
    const int64_t size = element_count(graph.shape(weight));
    for (size_t dim = 0; dim < labels.size(); ++dim) {
      const bool is_output = contains(node.attrs.ints("result"), labels[dim]);
      // What both operands and the result have, such as the experts of a stack, is no output.
      if (is_output && contains(node.attrs.ints(side == 0 ? "rhs" : "lhs"), labels[dim])) continue;
      for (int axis : graph.layout(weight).dims[dim].axes()) {
        const AxisSet bit = set_of({axis});
        const auto opener = openers.find(axis);
        if (is_output && ((seen & bit) == 0 || opener != openers.end())) openers[axis] = size;
        if (!is_output && opener != openers.end() && size * kSimilarSize >= opener->second) {
          found |= bit & mixed;
        }
        seen |= bit;
      }
    }
  }
  return found;
}

}  // namespace shardwise::compiler
