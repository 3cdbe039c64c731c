#include "compiler/choose_microbatches.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "compiler/splitting/microbatches.h"
#include "ir/batch.h"
#include "program/cost.h"
#include "program/traffic.h"

namespace shardwise::compiler {
namespace {

// Every count is tried if their graphs have no more nodes than this together.
constexpr int64_t kNodeBudget = 10'000;

// The share of a step, spent waiting for exchanges, that recomputation is unlikely to cost.
constexpr double kLongWait = 0.15;

struct Candidate {
  Program program;
  int64_t peak = 0;
  double seconds = 0;
  double exchange_seconds = 0;
};

// The peak of a Program, without the temporaries of its largest loop.
int64_t bytes_outside_loops(const Program& program) {
  int64_t inside = 0;
  for (const Instruction& instruction : program.instructions) {
    if (instruction.body) inside = std::max(inside, instruction.body->classes[0].arena_bytes);
  }
  return peak_bytes(program) - inside;
}

int64_t bytes_exchanged_by(const Program& program) {
  return traffic_of(program, complete_names(program, {})).bytes;
}

class Chooser {
 public:
  Chooser(const Request& request, const Target& target, CompileWhole compile)
      : request_(request),
        target_(target),
        compile_(compile),
        limit_(request.memory_limit.value_or(INT64_MAX)),
        costs_(with_a_core_each(target.rates, request.mesh.size())) {}

  Program with_count(int64_t count) {
    return compiled(batcher().checked_count(count), request_.may_recompute).program;
  }

  // Parts take memory in proportion to their rows, and smaller ones take longer. So the fastest
  // count is the first that fits as it is, or a smaller one that recomputes.
  Program fastest() {
    if (!request_.memory_limit) return compile_(request_, target_);
    Candidate whole = compiled(1, false);
    if (fits(whole)) return std::move(whole.program);
    const Ints counts = batcher().counts_to_try();
    const bool tries_all = std::ssize(counts) * whole.program.graph.node_count() <= kNodeBudget;

    int64_t index = std::ssize(counts) - 1;
    Candidate best = compiled(counts[index], request_.may_recompute);
    if (!tries_all && fits(best) && best.program.recomputed_flops == 0) {
      index = first_that_fits(counts, whole.peak, best);
    }
    while (index-- > 0) {
      if (!fits(best) && !tries_all) index = 0;  // which needs no accumulators
      Candidate other = compiled(counts[index], request_.may_recompute);
      // The leanest must not depend on the limit, so it is one of the two ends.
      if (is_better(other, best) && (fits(other) || index == 0)) {
        best = std::move(other);
      } else if (!tries_all) {
        break;
      }
    }
    return std::move(best.program);
  }

 private:
  const Microbatcher& batcher() {
    if (!batcher_) batcher_.emplace(request_);
    return *batcher_;
  }

  bool fits(const Candidate& candidate) const { return candidate.peak <= limit_; }

  bool is_better(const Candidate& a, const Candidate& b) const {
    return std::pair(std::max(a.peak, limit_), a.seconds) <
           std::pair(std::max(b.peak, limit_), b.seconds);
  }

  // The index of the first count that should fit with no recomputation, going by the peaks of one
  // part and of the most. `best` has the most, and becomes that of the index.
  int64_t first_that_fits(const Ints& counts, int64_t whole_peak, Candidate& best) {
    const int64_t rows = counts.back();
    const double per_row = static_cast<double>(whole_peak - best.peak) /
                           static_cast<double>(std::max<int64_t>(rows - 1, 1));
    const auto room = static_cast<double>(limit_ - best.peak);
    for (int64_t index = 1; index + 1 < std::ssize(counts); ++index) {
      if (per_row * static_cast<double>(ceil_div(rows, counts[index]) - 1) > room) continue;
      Candidate other = compiled(counts[index], request_.may_recompute);
      if (!is_better(other, best)) continue;
      best = std::move(other);
      return index;
    }
    return std::ssize(counts) - 1;
  }

  Candidate judged(Request request, int64_t count, bool may_recompute) {
    request.may_recompute = may_recompute;
    Program program = compile_(request, target_);
    program.microbatches = count;
    const int64_t peak = peak_bytes(program);
    const Timeline timeline = request.memory_limit ? costs_.simulate(program) : Timeline{};
    return {std::move(program), peak, timeline.seconds, timeline.exchange_seconds};
  }

  // Weights are cast and gathered once for all parts if the limit leaves room, unless that moves
  // more, as it does for a large table whose rows would otherwise be routed. Where the parts would
  // wait long for their weights, it may also pay to make that room by recomputing.
  Candidate compiled(int64_t count, bool may_recompute) {
    if (count == 1) return judged(request_, 1, may_recompute);
    Candidate each = judged(batcher().split(count, false), count, may_recompute);
    if (!request_.memory_limit || !fits(each)) return each;
    const int64_t gathered = batcher().bytes_of_gathering_once();
    const int64_t bytes = gathered + batcher().bytes_of_casting_once();
    const bool makes_room = may_recompute && gathered > 0 &&
                            each.exchange_seconds > kLongWait * each.seconds &&
                            bytes < limit_ - bytes_outside_loops(each.program);
    // A limit is spent on overlap too, so the peak says only roughly what is left.
    const bool may_have_room =
        each.program.recomputed_flops == 0 && bytes > 0 && bytes <= limit_ - each.peak / 2;
    if (!may_have_room && !makes_room) return each;
    Candidate once = judged(batcher().split(count, true), count, makes_room);
    const bool pays = once.program.recomputed_flops > 0
                          ? once.seconds < each.seconds
                          : bytes_exchanged_by(once.program) <= bytes_exchanged_by(each.program);
    return std::move(fits(once) && pays ? once : each);
  }

  const Request& request_;
  const Target& target_;
  const CompileWhole compile_;
  const int64_t limit_;
  CostModel costs_;
  std::optional<Microbatcher> batcher_;
};

}  // namespace

Program compile_in_microbatches(const Request& request, const Target& target,
                                CompileWhole compile) {
  Chooser chooser(request, target, compile);
  return request.microbatches == ir::kFastestCount ? chooser.fastest()
                                                   : chooser.with_count(request.microbatches);
}

}  // namespace shardwise::compiler
