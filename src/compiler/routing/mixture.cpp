#include "compiler/routing/mixture.h"

#include <utility>

#include "base/lists.h"
#include "compiler/routing/grouped_body.h"
#include "compiler/routing/routing.h"
#include "ir/autodiff.h"
#include "ir/experts.h"
#include "ir/region.h"

namespace shardwise::compiler {
namespace {

using namespace ir;

// An item of the routing is one choice of one token.
class Mixture {
 public:
  Mixture(const Node& node, const Vals& operands, const Stacks& stacks)
      : attrs_(node.attrs),
        stacks_(stacks),
        choices_(operands[kChosen].shape().back()),
        x_(stacks.stack(operands[kTokens], 0, true)),
        gates_(stacks.stack(operands[kWeights], 0, false)),
        weights_(operands.begin() + kFirstParam, operands.end() - (node.is(ops::experts) ? 0 : 1)),
        routing_(stacks, places_of(operands[kChosen]), stacks.longest_part(),
                 std::min(stacks.destinations() * stacks.tokens(), stacks.all_tokens()) * choices_,
                 static_cast<double>(stacks.longest_part()) /
                     static_cast<double>(stacks.part_starts().back())),
        senders_(stacks.pin(apply(ops::floor_divide, routing_.order(),
                                  full_like(routing_.order(), static_cast<double>(choices_))))) {}

  Val result() const {
    const auto work = [&](const Round& round, const Vals& answers, const Vals& operands) {
      const Val outputs = outputs_of(rows_for(round, operands), round.sizes(),
                                     {operands.begin() + 2, operands.end()});
      return RoundResults{{round.bring_back(outputs, answers[0])}};
    };
    const Val outputs =
        by_choice(routing_.run({no_answers(output_type())}, joined({x_, senders_}, weights_), work)
                      .answers[0]);
    const Val gates = unreduce(wide(gates_), outputs.shape(), {4});
    return convert(reduce(wide(outputs) * gates, {3}), gates_.dtype());
  }

  // `wanted` lists operands, and rises. Gradients by tokens and their weights are still in stacks.
  //
  // The weights go to the experts, and their gradients come back. So nothing here reads what the
  // forward pass has brought back: that is a loop's result, which no memory limit could free.
  Vals gradients(Val given, const Ints& wanted, const std::vector<Layout>& layouts) const {
    const auto work = [&](const Round& round, const Vals& answers, const Vals& operands) {
      const Val rows = rows_for(round, operands);
      const Vals weights(operands.begin() + 4, operands.end());
      const Val dy = wide(round.send(take_rows(operands[2], operands[1]), 0));
      const Val gates = broadcast(wide(round.send(operands[3], 0)), dy.shape(), sequence(4));
      const Val by_outputs = stacks_.pin(convert(dy * gates, output_type().dtype));
      const Vals found = pulled_back(joined({rows, round.sizes(), by_outputs}, weights), wanted);
      RoundResults results;
      for (size_t i = 0; i < wanted.size(); ++i) {
        Val gradient = found[i];
        if (wanted[i] >= kFirstParam) {
          results.sums.push_back(constrained(gradient, layouts[i]));
          continue;
        }
        if (wanted[i] == kWeights) {
          const Val outputs = stacks_.pin_rows(outputs_of(rows, round.sizes(), weights));
          gradient = as_rows(convert(reduce(wide(outputs) * dy, {3}), gates_.dtype()));
        }
        results.answers.push_back(round.bring_back(gradient, answers[i]));
      }
      return results;
    };
    const Val gates = as_rows(take_rows(reshape(gates_, senders_.shape()), routing_.order()));
    Vals none;
    if (contains(wanted, kTokens)) none.push_back(no_answers(x_.type()));
    if (contains(wanted, kWeights)) none.push_back(no_answers(gates.type()));
    const Vals operands = joined({x_, senders_, stacks_.stack(given, 0, true), gates}, weights_);
    RoundResults found = routing_.run(none, operands, work);
    for (size_t i = 0; i < none.size(); ++i) {
      const Val chosen = by_choice(found.answers[i]);
      found.answers[i] =
          wanted[i] == kTokens ? reduce(chosen, {3}) : reshape(chosen, gates_.shape());
    }
    return joined(found.answers, found.sums);
  }

 private:
  Val places_of(Val chosen) const {
    const auto nowhere = static_cast<double>(stacks_.destinations() * stacks_.longest_part());
    return reshape(stacks_.stack(stacks_.place_of(chosen), nowhere, false),
                   {stacks_.copies(), stacks_.parts(), stacks_.tokens() * choices_});
  }

  Val wide(Val x) const { return convert(x, accumulator_of(gates_.dtype())); }

  Val as_rows(Val numbers) const {
    return stacks_.pin(reshape(numbers, joined(numbers.shape(), {1})));
  }

  const TensorType& output_type() const {
    const Graph& body = *attrs_.get<Region>("body");
    return body.type(body.outputs()[0]);
  }

  Val no_answers(const TensorType& row) const {
    return x_.builder().full({row.dtype, joined(senders_.shape(), {row.shape.back()})}, 0);
  }

  // (copies, parts, tokens, choices, width), from rows in sorted order.
  Val by_choice(Val sorted) const {
    const Val ranks = stacks_.pin(reshape(routing_.ranks(), gates_.shape()));
    return stacks_.pin_rows(take_rows(stacks_.pin_rows(sorted), ranks));
  }

  // The first two operands of a round are the tokens, and the token of each sorted item.
  Val rows_for(const Round& round, const Vals& operands) const {
    return stacks_.pin(round.send(take_rows(operands[0], operands[1]), 0));
  }

  Val outputs_of(Val rows, Val sizes, const Vals& weights) const {
    return run_grouped(stacks_, routing_.load(), attrs_, rows, sizes, weights);
  }

  // From (rows, sizes, the gradient by the outputs, weights...), a gradient for each wanted
  // operand. They are taken in a graph of their own, since the rows may depend on the same weights.
  Vals pulled_back(const Vals& operands, const Ints& wanted) const {
    Builder& outer = operands[0].builder();
    Graph graph;
    Builder builder(graph);
    builder.set_source(outer.source());
    const Vals inputs = new_inputs(builder, outer.graph().types(ids_of(operands)));
    const Val outputs =
        outputs_of(inputs[0], inputs[1], {inputs.begin() + kFirstParam, inputs.end()});
    Values by;
    for (int64_t operand : wanted) by.push_back(inputs[operand].id());
    Values gradients = pull_back(graph, {{outputs.id(), inputs[2].id()}}, by);
    for (size_t i = 0; i < by.size(); ++i) {
      if (gradients[i] == kNoValue) gradients[i] = builder.full(graph.type(by[i]), 0).id();
    }
    graph.set_outputs(std::move(gradients));
    return inline_body(outer, graph, operands);
  }

  const Attrs& attrs_;
  const Stacks& stacks_;
  const int64_t choices_;
  const Val x_;
  const Val gates_;     // the weight of each choice
  const Vals weights_;  // the params, and what the experts share
  const Routing routing_;
  const Val senders_;
};

}  // namespace

Vals write_mixture(const Node& node, const Vals& operands, const Stacks& stacks,
                   const std::vector<Layout>& layouts) {
  const Mixture mixture(node, operands, stacks);
  Vals results = node.is(ops::experts)
                     ? Vals{mixture.result()}
                     : mixture.gradients(operands.back(), node.attrs.ints("wanted"), layouts);
  for (size_t i = 0; i < results.size(); ++i) {
    const int64_t like = operand_like(*node.op, node.attrs, i);
    if (like < kFirstParam) results[i] = stacks.unstack(results[i], like == kTokens);
    results[i] = constrained(results[i], layouts[i]);
  }
  return results;
}

}  // namespace shardwise::compiler
