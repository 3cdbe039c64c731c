#include "compiler/routing/split_table.h"

#include <algorithm>
#include <string>

#include "base/lists.h"
#include "compiler/routing/routing.h"
#include "ir/lookups.h"

namespace shardwise::compiler {
namespace {

using namespace ir;

// Each index as one in [0, length], where `length` names no row.
Val bounded(Val indices, int64_t length, const std::string& bounds) {
  const Val zeros = full_like(indices, 0);
  const Val last = full_like(indices, static_cast<double>(length - 1));
  if (bounds == "clamp") return apply(ops::minimum, apply(ops::maximum, indices, zeros), last);
  if (bounds == "fail") return checked_indices(indices, length);
  const Val is_inside =
      apply(ops::less_equal, zeros, indices) & apply(ops::less_equal, indices, last);
  return select(is_inside, indices, static_cast<double>(length));
}

// The distinct indices of each stack in rising order, followed by `length`s, and for each index its
// position among those.
struct Distinct {
  Distinct(const Stacks& stacks, Val indices, int64_t length)
      : values(indices), positions(indices) {
    Builder& builder = indices.builder();
    const int64_t count = indices.shape()[2];
    const Vals sorted = builder.emit_all(ops::sort, {stacks.pin(indices)},
                                         {{"axis", int64_t{2}}, {"descending", int64_t{0}}});
    // Counted down from `length`, so that the zeros where there is nothing stand for no row.
    const Val ahead = stacks.pin(static_cast<double>(length) - sorted[0]);
    const Val before = take_rows(ahead, builder.indices(indices.shape(), 2) - 1);
    const Val is_new = apply(ops::not_equal, ahead, stacks.pin(before));
    const Val ranks = stacks.pin(running_sum(convert(is_new, DType::Int64)) - 1);
    values =
        static_cast<double>(length) - stacks.pin(add_rows(select(is_new, ahead, 0), ranks, count));
    positions =
        stacks.pin(add_rows(select(equal(ahead, 0), -1, ranks), stacks.pin(sorted[1]), count));
  }

  Val values;
  Val positions;  // -1 for an index that names no row
};

}  // namespace

Val write_routed_lookup(const Node& node, const Vals& operands, const Stacks& stacks,
                        const Layout& layout) {
  Builder& builder = operands[0].builder();
  const int64_t length = stacks.part_starts().back();
  const Shape items = {stacks.copies(), stacks.parts(), stacks.tokens()};
  const Val given = bounded(operands[1], length, node.attrs.text("bounds"));
  const Val indices =
      stacks.stack(reshape(given, joined(given.shape(), {1})), static_cast<double>(length), false);
  const Distinct distinct(stacks, reshape(indices, items), length);

  // The distinct indices rise, so they are in the routing's order as they are.
  const Val parts = apply(ops::floor_divide, stacks.place_of(distinct.values),
                          full_like(distinct.values, static_cast<double>(stacks.longest_part())));
  const Val places = select(equal(distinct.values, static_cast<double>(length)),
                            static_cast<double>(stacks.parts()), parts);
  const Routing routing(stacks, places, 1,
                        std::min(stacks.parts() * stacks.tokens(), stacks.all_tokens()),
                        static_cast<double>(stacks.longest_part()) / static_cast<double>(length));
  const Val requests = stacks.pin(reshape(distinct.values, indices.shape()));
  const Attrs in_own_part{{"table_dims", Ints{-1, 3}},
                          {"index_dims", sequence(3)},
                          {"bounds", std::string("drop")},
                          {"part_starts", stacks.part_starts()}};
  const auto asked_in = [&](const Round& round, Val sent) {
    const Val asked = round.send(sent, -1);
    return stacks.pin(reshape(asked, {items[0], items[1], asked.shape()[2]}));
  };

  if (node.is(ops::gather)) {
    const auto work = [&](const Round& round, const Vals& answers, const Vals& inputs) {
      const Val rows = inputs[0].builder().emit(
          ops::gather, {inputs[1], asked_in(round, inputs[0])}, in_own_part);
      return RoundResults{{round.bring_back(rows, answers[0])}};
    };
    const Val none =
        builder.full({operands[0].dtype(), joined(items, {operands[0].shape()[1]})}, 0);
    const Val rows = routing.run({none}, {requests, operands[0]}, work).answers[0];
    return constrained(stacks.unstack(take_rows(rows, distinct.positions), true), layout);
  }
  const auto work = [&](const Round& round, const Vals& /*answers*/, const Vals& inputs) {
    const Val sum = inputs[0].builder().emit(ops::scatter_sum,
                                             {round.send(inputs[1], 0), asked_in(round, inputs[0])},
                                             in_own_part.with("shape", node.attrs.ints("shape")));
    return RoundResults{.sums = {constrained(sum, layout)}};
  };
  const Val updates =
      add_rows(stacks.stack(operands[0], 0, true), distinct.positions, stacks.tokens());
  return constrained(routing.run({}, {requests, stacks.pin_rows(updates)}, work).sums[0], layout);
}

}  // namespace shardwise::compiler
