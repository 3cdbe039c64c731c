#include "compiler/routing/choose_gathering.h"

#include "base/dtype.h"
#include "compiler/routing/expert_round.h"
#include "ir/experts.h"

namespace shardwise::compiler {
namespace {

using namespace ir;

// A device that sends its rows holds them this often: sorted, in the round, answered and unsorted.
// Gathered tokens may take as much.
constexpr int64_t kCopiesOfSentRows = 4;

}  // namespace

bool is_faster_gathered(const Graph& graph, const Node& node, const Stacks& stacks,
                        CostModel& costs) {
  const int64_t choices = graph.shape(node.operands[kChosen]).back();
  const int64_t parts = stacks.destinations();
  if (parts == 1 || parts > kCopiesOfSentRows * choices) return false;

  // As in an even routing, one stack has so many elements for each other.
  const auto all_to_all = [&](const TensorType& row) {
    const int64_t elements = ceil_div(stacks.tokens() * choices, parts) * row.shape.back();
    const Layout from = stacks.layout_of({stacks.copies(), parts, parts, elements});
    Layout to = from;
    std::swap(to.dims[1], to.dims[2]);
    return costs.seconds({from, to}, row.dtype);
  };
  const auto layouts_of = [&](const TensorType& row) {
    const Layout own =
        stacks.layout_of({stacks.copies(), parts, stacks.tokens() * row.shape.back()});
    Layout all = own;
    all.dims[1] = Cuts::whole(parts);
    return Exchange{own, all};
  };
  const TensorType& x = graph.type(node.operands[kTokens]);
  const TensorType& output = output_type(node.attrs);
  const DType summed = graph.dtype(node.operands[kWeights]);
  const Exchange back = layouts_of(output);

  // The terms begin as zeros, and scattering rows into them takes a pass more than unsorting does.
  const int64_t bytes_of_tokens = stacks.tokens() * output.shape.back() * size_of(summed);
  const int64_t copied_bytes = bytes_of_tokens * (parts / 2 + choices);
  const double local = copy_seconds(costs.rates(), static_cast<double>(copied_bytes));
  const double gathered = costs.seconds(layouts_of(x), x.dtype) + local +
                          costs.seconds({back.to, back.from, back.from.dims[1].axis_set()}, summed);
  return gathered < all_to_all(x) + all_to_all(output);
}

}  // namespace shardwise::compiler
