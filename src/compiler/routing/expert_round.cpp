#include "compiler/routing/expert_round.h"

#include "base/lists.h"
#include "compiler/routing/grouped_body.h"
#include "ir/autodiff.h"
#include "ir/experts.h"

namespace shardwise::compiler {
namespace {

using namespace ir;

// The gradients are taken in a graph of their own, since the rows may depend on the same weights.
Vals pulled_back(const ExpertRound& round, Val gates, Val dy, const Ints& wanted) {
  const Val by_outputs =
      round.stacks.pin(convert(gated(dy, gates), output_type(round.attrs).dtype));
  const Vals operands = joined({round.rows, round.sizes, by_outputs}, round.weights);
  const auto forward = [&](Builder& /*inner*/, const Vals& inputs) {
    return run_grouped(round.stacks, round.load, round.attrs, inputs[0], inputs[1],
                       {inputs.begin() + kFirstParam, inputs.end()});
  };
  return pull_back_apart(by_outputs.builder(), operands, /*seed=*/2, wanted, forward);
}

}  // namespace

Val ExpertRound::outputs() const { return run_grouped(stacks, load, attrs, rows, sizes, weights); }

Vals ExpertRound::gradients(Val gates, Val dy, const Ints& wanted,
                            const std::vector<Layout>& layouts) const {
  Vals found = pulled_back(*this, gates, dy, wanted);
  for (size_t i = 0; i < wanted.size(); ++i) {
    if (wanted[i] >= kFirstParam) {
      found[i] = constrained(found[i], stacks.layout_of_terms(layouts[i], found[i].shape()));
    }
    if (wanted[i] != kWeights) continue;
    const DType wide = accumulator_of(gates.dtype());
    const Val terms = convert(stacks.pin_rows(outputs()), wide) * convert(dy, wide);
    found[i] = stacks.pin(reshape(convert(reduce(terms, {3}), gates.dtype()), gates.shape()));
  }
  return found;
}

const TensorType& output_type(const Attrs& attrs) {
  const Graph& body = *attrs.get<Region>("body");
  return body.type(body.outputs()[0]);
}

Val gated(Val rows, Val gates) {
  const DType wide = accumulator_of(gates.dtype());
  return convert(rows, wide) * broadcast(convert(gates, wide), rows.shape(), sequence(rows.rank()));
}

}  // namespace shardwise::compiler
