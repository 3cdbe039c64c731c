#include "compiler/routing/mixture.h"

#include <utility>

#include "base/lists.h"
#include "compiler/routing/expert_round.h"
#include "compiler/routing/routing.h"
#include "ir/experts.h"

namespace shardwise::compiler {
namespace {

using namespace ir;

// An item of the routing is one choice of one token.
class Mixture {
 protected:
  Mixture(const Node& node, const Vals& operands, const Stacks& stacks)
      : attrs_(node.attrs),
        stacks_(stacks),
        choices_(operands[kChosen].shape().back()),
        x_(stacks.stack(operands[kTokens], 0, true)),
        gates_(stacks.stack(operands[kWeights], 0, false)),
        weights_(operands.begin() + kFirstParam, operands.end() - (node.is(ops::experts) ? 0 : 1)),
        routing_(stacks, places_of(operands[kChosen]), stacks.longest_part(),
                 std::min(sources() * stacks.tokens(), stacks.all_tokens()) * choices_,
                 static_cast<double>(stacks.longest_part()) /
                     static_cast<double>(stacks.part_starts().back())) {}

  Shape items_shape() const {
    return {stacks_.copies(), stacks_.parts(), stacks_.tokens() * choices_};
  }

  Val tokens_of(Val items) const {
    return stacks_.pin(
        apply(ops::floor_divide, items, full_like(items, static_cast<double>(choices_))));
  }

  // The last operands of a round are the weights.
  ExpertRound experts_in(const Round& round, Val rows, const Vals& operands) const {
    return {stacks_,       routing_.load(),
            attrs_,        stacks_.pin(rows),
            round.sizes(), {operands.end() - std::ssize(weights_), operands.end()}};
  }

  const Attrs& attrs_;
  const Stacks& stacks_;
  const int64_t choices_;
  const Val x_;
  const Val gates_;     // the weight of each choice
  const Vals weights_;  // the params, and what the experts share
  const Routing routing_;

 private:
  // The stacks whose items one stack may get.
  int64_t sources() const {
    return stacks_.gathers_tokens() ? stacks_.parts() : stacks_.destinations();
  }

  Val places_of(Val chosen) const {
    const auto buckets = static_cast<double>(stacks_.longest_part());
    const Val places = reshape(
        stacks_.stack(stacks_.place_of(chosen), static_cast<double>(sources()) * buckets, false),
        items_shape());
    if (!stacks_.gathers_tokens()) return places;
    const Val all = stacks_.all_gather(places);
    const Shape shape = {stacks_.copies(), stacks_.parts(), all.shape()[1]};
    const Val own = broadcast(all, shape, {0, 2}) - all.builder().indices(shape, 1) * buckets;
    return select(apply(ops::less_equal, full_like(own, 0), own), own, buckets);
  }
};

// Each item's row travels to its expert, and the answer comes back.
class SentRows : Mixture {
 public:
  SentRows(const Node& node, const Vals& operands, const Stacks& stacks)
      : Mixture(node, operands, stacks), senders_(tokens_of(routing_.order())) {}

  Val result() const {
    const auto work = [&](const Round& round, const Vals& answers, const Vals& operands) {
      return RoundResults{{round.bring_back(experts_for(round, operands).outputs(), answers[0])}};
    };
    const Vals none = {no_answers(output_type(attrs_))};
    const Val outputs =
        by_choice(routing_.run(none, joined({x_, senders_}, weights_), work).answers[0]);
    const Val gates = reshape(gates_, joined(gates_.shape(), {1}));
    return convert(reduce(gated(outputs, gates), {3}), gates_.dtype());
  }

  // The gates go to the experts, and their gradients come back. So nothing here reads what the
  // forward pass has brought back: that is a loop's result, which no memory limit could free.
  Vals gradients(Val given, const Ints& wanted, const std::vector<Layout>& layouts) const {
    const auto work = [&](const Round& round, const Vals& answers, const Vals& operands) {
      const ExpertRound experts = experts_for(round, operands);
      const Val dy = round.send(take_rows(operands[2], operands[1]), 0);
      const Vals found = experts.gradients(round.send(operands[3], 0), dy, wanted, layouts);
      RoundResults results{.sums = {found.begin() + std::ssize(answers), found.end()}};
      for (size_t i = 0; i < answers.size(); ++i) {
        results.answers.push_back(round.bring_back(found[i], answers[i]));
      }
      return results;
    };
    const Val gates = stacks_.pin(reshape(
        take_rows(reshape(gates_, items_shape()), routing_.order()), joined(items_shape(), {1})));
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
  Val no_answers(const TensorType& row) const {
    return x_.builder().full({row.dtype, joined(items_shape(), {row.shape.back()})}, 0);
  }

  // (copies, parts, tokens, choices, width), from rows in sorted order.
  Val by_choice(Val sorted) const {
    const Val ranks = stacks_.pin(reshape(routing_.ranks(), gates_.shape()));
    return stacks_.pin_rows(take_rows(stacks_.pin_rows(sorted), ranks));
  }

  // The first two operands of a round are the tokens, and the token of each sorted item.
  ExpertRound experts_for(const Round& round, const Vals& operands) const {
    return experts_in(round, round.send(take_rows(operands[0], operands[1]), 0), operands);
  }

  const Val senders_;
};

// Each device gathers all tokens of its copy, and picks those that chose its experts. Its answers
// are terms of a sum over the parts. Each round gathers anew, so that nothing gathered is kept.
class GatheredTokens : Mixture {
 public:
  GatheredTokens(const Node& node, const Vals& operands, const Stacks& stacks,
                 const Platform& platform)
      : Mixture(node, operands, stacks),
        platform_(platform),
        operands_{routing_.order(), x_, reshape(gates_, joined(items_shape(), {1}))} {}

  Val result() const {
    const auto work = [&](const Round& round, const Vals& /*answers*/, const Vals& operands) {
      const Val items = round.items(operands[0]);
      const Val tokens = tokens_of(items);
      const Val outputs = experts_in(round, picked(operands[1], tokens), operands).outputs();
      const Val terms = gated(stacks_.pin(outputs), picked(operands[2], items));
      return RoundResults{.sums = {summed(terms, tokens, stacks_.tokens(), gates_.dtype())}};
    };
    return convert(routing_.run({}, joined(operands_, weights_), work).sums[0], gates_.dtype());
  }

  Vals gradients(Val given, const Ints& wanted, const std::vector<Layout>& layouts) const {
    const auto work = [&](const Round& round, const Vals& /*answers*/, const Vals& operands) {
      const Val items = round.items(operands[0]);
      const Val tokens = tokens_of(items);
      const ExpertRound experts = experts_in(round, picked(operands[1], tokens), operands);
      const Val gates = picked(operands[2], items);
      Vals found = experts.gradients(gates, picked(operands[3], tokens), wanted, layouts);
      for (size_t i = 0; i < found.size() && wanted[i] < kFirstParam; ++i) {
        found[i] = wanted[i] == kTokens ? summed(found[i], tokens, stacks_.tokens(), x_.dtype())
                                        : summed(found[i], items, items_shape()[2], gates_.dtype());
      }
      return RoundResults{.sums = std::move(found)};
    };
    const Vals operands = joined(operands_, Vals{stacks_.stack(given, 0, true)}, weights_);
    Vals found = routing_.run({}, operands, work).sums;
    for (size_t i = 0; i < found.size() && wanted[i] < kFirstParam; ++i) {
      const Val like = wanted[i] == kTokens ? x_ : gates_;
      found[i] = reshape(convert(found[i], like.dtype()), like.shape());
    }
    return found;
  }

 private:
  // A lookup in the rows of a whole copy.
  static Attrs lookup() {
    return {{"table_dims", Ints{0, -1, 3}},
            {"index_dims", sequence(3)},
            {"bounds", std::string("drop")},
            {"in_stacks", int64_t{1}}};
  }

  Val picked(Val stacked, Val indices) const {
    return stacks_.pin(
        stacked.builder().emit(ops::gather, {stacks_.all_gather(stacked), indices}, lookup()));
  }

  // Each of a stack's `count` rows has a term for each choice at most. So on an accelerator these
  // are added in 16 bits, like the terms of a tensor-parallel product.
  Val summed(Val terms, Val indices, int64_t count, DType dtype) const {
    if (!platform_.is_accelerator()) dtype = accumulator_of(dtype);
    const Shape shape = {stacks_.copies(), stacks_.parts() * count, terms.shape().back()};
    return stacks_.reduce_scatter(
        terms.builder().emit(ops::scatter_sum, {stacks_.pin(convert(terms, dtype)), indices},
                             lookup().with("shape", shape)));
  }

  const Platform& platform_;
  const Vals operands_;  // the first of each round: the order, the tokens and each item's gate
};

}  // namespace

Vals write_mixture(const Node& node, const Vals& operands, const Stacks& stacks,
                   const std::vector<Layout>& layouts, const Platform& platform) {
  // Gradients by tokens and their gates are still in stacks.
  const auto write = [&](const auto& mixture) {
    if (node.is(ops::experts)) return Vals{mixture.result()};
    return mixture.gradients(operands.back(), node.attrs.ints("wanted"), layouts);
  };
  Vals results = stacks.gathers_tokens() ? write(GatheredTokens(node, operands, stacks, platform))
                                         : write(SentRows(node, operands, stacks));
  for (size_t i = 0; i < results.size(); ++i) {
    const int64_t like = operand_like(*node.op, node.attrs, i);
    // Or else the loop would carry a gradient by params in its final layout.
    results[i] =
        like < kFirstParam
            ? stacks.unstack(results[i], like == kTokens)
            : constrained(results[i], stacks.layout_of_terms(layouts[i], results[i].shape()));
    results[i] = constrained(results[i], layouts[i]);
  }
  return results;
}

}  // namespace shardwise::compiler
