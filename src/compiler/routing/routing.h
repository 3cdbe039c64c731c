#pragma once

#include <functional>
#include <optional>

#include "compiler/routing/stacks.h"

// Sends the *items* of each stack to the parts that they name, and brings an answer back for each.
//
// A device sorts its own items, and no others. It takes in the items for its part in *rounds* of a
// fixed capacity, which is somewhat more than an even routing needs. The first round is ordinary
// nodes, and any more are the trips of a loop. So nothing is dropped, and no shape depends on data.
namespace shardwise::compiler {

// Lookups inside each stack. `table` is (copies, parts, rows[, width]), and `indices` is
// (copies, parts, ...). An index that is out of range gives zeros, or adds nothing.
ir::Val take_rows(ir::Val table, ir::Val indices);
ir::Val add_rows(ir::Val updates, ir::Val indices, int64_t rows);

// The running sum along the last dimension, with each element itself.
ir::Val running_sum(ir::Val x);

class Routing;

class Round {
 public:
  // Each stack's rows for this round, from those of all items in sorted order. They are grouped by
  // bucket, and `filler` follows them.
  ir::Val send(ir::Val sorted, double filler) const;

  // `answers`, which are in sorted order, with those of this round's items taken from `rows`.
  ir::Val bring_back(ir::Val rows, ir::Val answers) const;

  // (copies, parts, buckets): how many rows each bucket has in this round.
  ir::Val sizes() const;

  // Where the stacks gather their tokens, nothing is sent. This is then (copies, parts, rows): the
  // item of each row, or -1. `order` is the Routing's.
  ir::Val items(ir::Val order) const;

 private:
  friend class Routing;
  Round(const Routing& routing, const ir::Vals& tables, ir::Val number);

  const Routing& routing_;
  ir::Val first_;  // the place in a stack's queue at which it begins

  // For each segment that leaves, and each that arrives: its start when sorted, its start in the
  // round, and its length.
  ir::Vals outgoing_;
  ir::Vals incoming_;
};

// What a round makes: answers, which it has written over those it was given, and terms of sums.
struct RoundResults {
  ir::Vals answers;
  ir::Vals sums;
};

class Routing {
 public:
  // `places` is (copies, parts, items): for each item, its part times `buckets`, plus its bucket in
  // that part. Items with the place `parts * buckets` go nowhere. Of each copy's items at most
  // `most` go anywhere, and an even routing gives a part the share `busiest_share` of those.
  Routing(const Stacks& stacks, ir::Val places, int64_t buckets, int64_t most,
          double busiest_share);

  // (copies, parts, items): which item has each rank in sorted order, and the rank of each item.
  ir::Val order() const { return order_; }
  ir::Val ranks() const;

  // What plans count, as the attributes of ir/grouped.h.
  const ir::Attrs& load() const { return load_; }

  // `work` may use no values but those that it is given, for it also writes the body of the loop.
  using Work = std::function<RoundResults(const Round& round, const ir::Vals& answers,
                                          const ir::Vals& operands)>;
  RoundResults run(const ir::Vals& answers, const ir::Vals& operands, const Work& work) const;

 private:
  friend class Round;

  // Whether a stack has items that others send, or picks some of theirs.
  bool has_rounds() const { return stacks_.destinations() > 1 || stacks_.gathers_tokens(); }

  const Stacks& stacks_;
  ir::Val order_;
  int64_t capacity_;
  ir::Attrs load_;

  // Each is (copies, parts, parts, buckets). For the segments that a stack sends, and then for
  // those that it receives: their counts, their starts when sorted, and their starts among all
  // rounds.
  ir::Vals tables_;
  std::optional<ir::Val> longest_queue_;  // a scalar, if one round may not be enough
};

}  // namespace shardwise::compiler
