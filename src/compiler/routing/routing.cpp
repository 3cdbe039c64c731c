#include "compiler/routing/routing.h"

#include <algorithm>
#include <cmath>
#include <string>
#include <utility>

#include "base/lists.h"
#include "ir/grouped.h"
#include "ir/region.h"
#include "ir/while_loop.h"

namespace shardwise::compiler {
namespace {

using namespace ir;

// A second round repeats the exchanges, and in a gradient the forward pass too. Spare rows only
// cost memory and elementwise work.
constexpr double kSlack = 1.25;
constexpr int64_t kLeastCapacity = 256;
constexpr int64_t kRowAlignment = 16;

enum Table : uint8_t { kCounts, kSorted, kQueued, kTables };
enum Segment : uint8_t { kInSorted, kInRound, kLength };

int64_t capacity_for(double busiest, int64_t most) {
  const auto rows = std::max(static_cast<int64_t>(std::ceil(kSlack * busiest)), kLeastCapacity);
  return std::min(ceil_div(rows, kRowAlignment) * kRowAlignment, most);
}

Attrs row_lookup(int64_t table_rank, int64_t index_rank) {
  Ints table_dims = {0, 1, -1};
  if (table_rank > 3) table_dims.push_back(index_rank);
  return {{"table_dims", table_dims},
          {"index_dims", sequence(index_rank)},
          {"bounds", std::string("drop")}};
}

// Where each of these counts starts, if they follow each other along the last two dimensions.
Val starts_of(Val counts) {
  const Shape& shape = counts.shape();
  const Val flat = reshape(counts, {shape[0], shape[1], shape[2] * shape[3]});
  return reshape(running_sum(flat) - flat, shape);
}

// Tensors of one shape, along a new last dimension.
Val side_by_side(const Vals& columns) {
  const Shape& shape = columns[0].shape();
  Builder& builder = columns[0].builder();
  Vals operands = {builder.full({DType::Int64, joined(shape, {std::ssize(columns)})}, 0)};
  Ints starts;
  for (const Val& column : columns) {
    append(starts, joined(Ints(shape.size()), {std::ssize(operands) - 1}));
    operands.push_back(reshape(column, joined(shape, {1})));
  }
  return builder.emit(ops::update_slice, operands,
                      {{"starts", starts}, {"steps", Ints(starts.size(), 1)}});
}

Val column_of(Val table, int64_t column) {
  const Shape shape(table.shape().begin(), table.shape().end() - 1);
  return reshape(table.builder().emit(ops::slice, {table},
                                      {{"starts", joined(Ints(shape.size()), {column})},
                                       {"steps", Ints(table.rank(), 1)},
                                       {"shape", joined(shape, {1})}}),
                 shape);
}

// A table of segments, as the stacks at their other ends see it.
Val from_other_end(const Stacks& stacks, Val table) {
  Ints swapped = sequence(table.rank());
  std::swap(swapped[1], swapped[2]);
  return stacks.pin(transpose(stacks.pin(table), swapped));
}

// The parts of the segments that lie in a round, which begins at `first` in its stack's queue.
Vals segments_of(const Val* tables, Val first, int64_t capacity) {
  const Val ahead = broadcast(first, tables[kCounts].shape(), {}) - tables[kQueued];
  const auto clamped = [](Val x, Val most) {
    return apply(ops::minimum, apply(ops::maximum, x, full_like(x, 0)), most);
  };
  const Val room = full_like(ahead, static_cast<double>(capacity));
  const Val begin = clamped(ahead, tables[kCounts]);
  return {tables[kSorted] + begin, clamped(begin - ahead, room),
          clamped(ahead + room, tables[kCounts]) - begin};
}

Val exchanged(const Stacks& stacks, const Attrs& load, Val base, Val rows, const Vals& sent,
              const Vals& received) {
  const Sharding sharding = stacks.sharding_of_rows(base.shape());
  const Vals operands = {base, stacks.pin_rows(rows), stacks.pin(side_by_side(sent)),
                         stacks.pin(side_by_side(received))};
  return constrained(
      base.builder().emit(ops::ragged_exchange, operands, load.with("sharding", sharding)),
      sharding.layout());
}

}  // namespace

Val take_rows(Val table, Val indices) {
  return table.builder().emit(ops::gather, {table, indices},
                              row_lookup(table.rank(), indices.rank()));
}

Val add_rows(Val updates, Val indices, int64_t rows) {
  Shape shape = {indices.shape()[0], indices.shape()[1], rows};
  if (updates.rank() > indices.rank()) shape.push_back(updates.shape().back());
  return updates.builder().emit(ops::scatter_sum, {updates, indices},
                                row_lookup(std::ssize(shape), indices.rank()).with("shape", shape));
}

Val running_sum(Val x) {
  return x.builder().emit(
      ops::cumulative, {x},
      {{"axis", x.rank() - 1}, {"reducer", Reducer::Sum}, {"reverse", int64_t{0}}});
}

Round::Round(const Routing& routing, const Vals& tables, Val number)
    : routing_(routing), first_(number * static_cast<double>(routing.capacity_)) {
  if (!routing.has_rounds()) {
    incoming_.assign(3, tables[kCounts]);
    return;
  }
  if (!routing.stacks_.gathers_tokens()) {
    outgoing_ = segments_of(tables.data(), first_, routing.capacity_);
  }
  incoming_ = segments_of(tables.data() + tables.size() - kTables, first_, routing.capacity_);
}

Val Round::items(Val order) const {
  const Shape shape = {order.shape()[0], order.shape()[1], routing_.capacity_};
  const Val rows = order.builder().indices(shape, 2);
  const Val in_use = apply(ops::less, rows, unreduce(reduce(sizes(), {2}), shape, {2}));
  const Stacks& stacks = routing_.stacks_;
  const Val ranks = stacks.pin(rows + broadcast(first_, shape, {}));
  return stacks.pin(select(in_use, take_rows(stacks.pin(order), ranks), -1));
}

Val Round::send(Val sorted, double filler) const {
  if (outgoing_.empty()) return sorted;
  TensorType type = sorted.type();
  type.shape[2] = routing_.capacity_;
  return exchanged(routing_.stacks_, routing_.load_, sorted.builder().full(type, filler), sorted,
                   outgoing_, incoming_);
}

Val Round::bring_back(Val rows, Val answers) const {
  if (outgoing_.empty()) return rows;
  const auto reversed = [](const Vals& x) { return Vals{x[kInRound], x[kInSorted], x[kLength]}; };
  return exchanged(routing_.stacks_, routing_.load_, answers, rows, reversed(incoming_),
                   reversed(outgoing_));
}

Val Round::sizes() const { return routing_.stacks_.pin(reduce(incoming_[kLength], {2})); }

Routing::Routing(const Stacks& stacks, Val places, int64_t buckets, int64_t most,
                 double busiest_share)
    : stacks_(stacks), order_(places), capacity_(places.shape()[2]) {
  Builder& builder = places.builder();
  const int64_t parts = stacks.destinations();
  const double busiest = static_cast<double>(most) * (has_rounds() ? busiest_share : 1);
  const int64_t sharers = has_rounds() ? stacks.parts() : 1;
  load_ = {{"expected_rows", static_cast<double>(most) / static_cast<double>(sharers)},
           {"busiest_rows", busiest}};
  places = stacks.pin(places);
  order_ = stacks.pin(
      builder.emit_all(ops::sort, {places}, {{"axis", int64_t{2}}, {"descending", int64_t{0}}})[1]);
  const Val counts = reshape(stacks.pin(add_rows(full_like(places, 1), places, parts * buckets)),
                             {stacks.copies(), stacks.parts(), parts, buckets});
  tables_ = {counts};
  if (!has_rounds()) return;

  const Val starts = starts_of(counts);
  Val arriving = counts;
  if (stacks.gathers_tokens()) {
    append(tables_, {starts, starts});
  } else {
    // A stack queues what it receives by bucket, and within a bucket by source.
    const Val arrivals = from_other_end(stacks, side_by_side({counts, starts}));
    arriving = column_of(arrivals, kCounts);
    const Ints by_bucket = {0, 1, 3, 2};
    const Val queued = transpose(starts_of(transpose(arriving, by_bucket)), by_bucket);
    append(tables_, {starts, from_other_end(stacks, queued), arriving, column_of(arrivals, kSorted),
                     queued});
  }
  for (Val& table : tables_) table = stacks.pin(table);

  capacity_ = capacity_for(busiest, most);
  if (capacity_ < most) longest_queue_ = reduce(reduce(arriving, {2, 3}), {0, 1}, Reducer::Max);
}

Val Routing::ranks() const {
  return stacks_.pin(
      add_rows(order_.builder().indices(order_.shape(), 2), order_, order_.shape()[2]));
}

RoundResults Routing::run(const Vals& answers, const Vals& operands, const Work& work) const {
  Builder& outer = order_.builder();
  const TensorType scalar{DType::Int64, {}};
  RoundResults first = work(Round(*this, tables_, outer.full(scalar, 0)), answers, operands);
  if (!longest_queue_) return first;

  const auto is_needed = [&](Val round, Val longest_queue) {
    return apply(ops::less, round * static_cast<double>(capacity_), longest_queue);
  };
  const Val second = outer.full(scalar, 1);
  const std::vector<Vals> groups = {{is_needed(second, *longest_queue_), second},
                                    first.answers,
                                    first.sums,
                                    {*longest_queue_},
                                    tables_,
                                    operands};
  Graph body;
  Builder builder(body);
  builder.set_source(outer.source());
  Vals given;
  std::vector<Vals> inputs;
  for (const Vals& group : groups) {
    append(given, group);
    inputs.push_back(new_inputs(builder, outer.graph().types(ids_of(group))));
  }
  const Val number = inputs[0][1];
  const RoundResults next = work(Round(*this, inputs[4], number), inputs[1], inputs[5]);
  Vals outputs = joined({is_needed(number + 1, inputs[3][0]), number + 1}, next.answers);
  for (size_t i = 0; i < next.sums.size(); ++i) outputs.push_back(inputs[2][i] + next.sums[i]);

  const Vals last = outer.emit_all(
      ops::repeat, given,
      {{"body", make_region(std::move(body), outputs)}, {"trips", kWhileOverflowing}});
  const auto sums = last.end() - std::ssize(first.sums);
  return {{last.begin() + 2, sums}, {sums, last.end()}};
}

}  // namespace shardwise::compiler
