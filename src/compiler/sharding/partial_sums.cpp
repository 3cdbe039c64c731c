#include "compiler/sharding/partial_sums.h"

#include <algorithm>

#include "base/dtype.h"
#include "base/lists.h"
#include "ir/grouped.h"
#include "ir/lookups.h"
#include "ir/ops.h"

namespace shardwise::compiler {
namespace {

using namespace ir;

bool sums_rows_of_both(const Node& dot) {
  const auto sums_rows = [&](const char* side) {
    const Ints& labels = dot.attrs.ints(side);
    return labels.size() > 1 && !contains(dot.attrs.ints("result"), labels[0]);
  };
  return sums_rows("lhs") && sums_rows("rhs");
}

bool becomes_like_an_input(const Graph& graph, const std::vector<NodeId>& users) {
  return std::any_of(users.begin(), users.end(), [&](NodeId id) {
    const Node& user = graph.node(id);
    const auto is_alike = [&](ValueId x) { return graph.type(x) == graph.type(user.results[0]); };
    return user.is(ops::convert) &&
           std::any_of(graph.inputs().begin(), graph.inputs().end(), is_alike);
  });
}

}  // namespace

DType dtype_of_terms(const Graph& graph, ValueId sum, const Precedence& precedence,
                     const std::vector<std::vector<NodeId>>& users, const Platform& platform) {
  const DType dtype = graph.dtype(sum);
  const Node& node = graph.producer(sum);
  if (node.is(ops::gather)) return dtype;  // all terms but one are zero
  if (!is_half(dtype) || !platform.is_accelerator()) return accumulator_of(dtype);
  if (node.is(ops::conv) || node.is(ops::conv_input_grad) || node.is(ops::grouped_dot) ||
      is_in_stacks(node.attrs)) {
    return dtype;
  }
  if (!node.is(ops::dot)) return accumulator_of(dtype);

  // No front end says which products are gradients. A weight's has no weight among its operands,
  // unless the batch itself counts as one; it then shows by what it sums over, or by its cast.
  const bool may_be_a_weights_gradient =
      (precedence.is_activation(node.operands[0]) && precedence.is_activation(node.operands[1])) ||
      sums_rows_of_both(node) || becomes_like_an_input(graph, users[sum]);
  return may_be_a_weights_gradient ? accumulator_of(dtype) : dtype;
}

}  // namespace shardwise::compiler
