#include "compiler/scheduling/overlap.h"

#include <algorithm>
#include <utility>

#include "base/lists.h"
#include "compiler/scheduling/donation.h"
#include "compiler/scheduling/footprint.h"
#include "program/cost.h"

namespace shardwise::compiler {
namespace {

using Kind = Instruction::Kind;

// How many instructions a move may pass. It keeps the pass linear, and data near its use.
constexpr size_t kReach = 32;

// A wait that nothing urgent needs may pass more: about the backward pass of a layer and a half.
constexpr size_t kSinkReach = 192;

// The readers that sink with a wait may take this share of its stall.
constexpr double kLightShare = 0.25;

// One exchange in this many may be far larger than the rest, as those of a vocabulary are. Hiding
// those few would cost the most memory, where the peak already is.
constexpr int64_t kOutlierShare = 8;

bool have_any_in_common(const ir::Values& some, const ir::Values& others) {
  return std::ranges::find_first_of(some, others) != some.end();
}

class Overlapper {
 public:
  Overlapper(const Program& program, const Target& target, int64_t allowance)
      : graph_(program.graph), footprint_(program.graph), model_(target.rates) {
    const std::vector<int64_t> live = footprint_.profile(program.instructions);
    ir::Values donor_of(program.graph.value_count(), ir::kNoValue);
    for (const Donation& donation : donations_of(program)) donor_of[donation.heir] = donation.donor;
    for (size_t i = 0; i < live.size(); ++i) {
      const Instruction& instruction = program.instructions[i];
      ir::Values donors;
      for (const ir::ValueId result : instruction.results) {
        if (donor_of[result] != ir::kNoValue) donors.push_back(donor_of[result]);
      }
      slots_.push_back({&instruction, footprint_.reads_of(instruction),
                        model_.seconds(program.graph, instruction),
                        footprint_.taken_by(instruction), live[i], std::move(donors)});
      peak_ = std::max(peak_, live[i]);
    }
    allowance_ = allowance;
  }

  bool hoist_all() {
    for (size_t at = 1; at < slots_.size(); ++at) {
      if (slots_[at].instruction->kind == Kind::ExchangeWait) at = fill(at, start_early(at));
    }
    return has_moved_;
  }

  // A stall may only pass to the next exchange on the same link, so the whole must gain.
  bool sink_all() {
    const double before = simulate(false);
    return simulate(true) < before;
  }

  bool defer_all() {
    const double before = simulate(false);
    for (size_t at = 1; at < slots_.size(); ++at) {
      if (slots_[at].instruction->kind == Kind::ExchangeWait) defer_into(at);
    }
    return simulate(false) < before;
  }

  std::vector<Instruction> instructions() const {
    std::vector<Instruction> result;
    result.reserve(slots_.size());
    for (const Slot& slot : slots_) result.push_back(*slot.instruction);
    return result;
  }

 private:
  struct Slot {
    const Instruction* instruction = nullptr;
    ir::Values reads;
    double seconds = 0;
    int64_t taken = 0;
    int64_t live = 0;   // at most, while it runs
    ir::Values donors;  // that it overwrites
    bool may_sink = true;

    bool computes() const {
      return instruction->kind != Kind::ExchangeStart && instruction->kind != Kind::ExchangeWait;
    }
  };

  // Exchanges queue for their links, so only a simulation tells which waits still stall.
  double simulate(bool sinks) {
    CostModel::Simulation simulation(model_, graph_);
    double end = 0;
    for (size_t at = 0; at < slots_.size(); ++at) {
      while (sinks && slots_[at].instruction->kind == Kind::ExchangeWait &&
             std::exchange(slots_[at].may_sink, false)) {
        sink(at, simulation.stall_at(*slots_[at].instruction));
      }
      const Slot& slot = slots_[at];
      end = (slot.computes() ? simulation.take_work(slot.seconds)
                             : simulation.take(*slot.instruction))
                .end;
    }
    return end;
  }

  bool can_pass(const Slot& moving, const Slot& passed) const {
    return moving.donors.empty() && moving.instruction->kind != Kind::Repeat &&
           passed.live + moving.taken - peak_ <= allowance_ &&
           !have_any_in_common(passed.instruction->results, moving.reads);
  }

  void hoist(size_t from, size_t to) {
    for (size_t i = to; i < from; ++i) slots_[i].live += slots_[from].taken;
    slots_[from].live = slots_[to].live;
    std::rotate(slots_.begin() + to, slots_.begin() + from, slots_.begin() + from + 1);
    has_moved_ = true;
  }

  // The start of a wait's exchange, and the part of its time that no work between them covers.
  std::pair<size_t, double> start_of(size_t wait) const {
    double uncovered = slots_[wait].seconds;
    size_t start = wait - 1;
    for (; slots_[start].instruction->nodes != slots_[wait].instruction->nodes; --start) {
      if (slots_[start].computes()) uncovered -= slots_[start].seconds;
    }
    return {start, uncovered};
  }

  // Moves the start of an exchange earlier, and returns the time that is still not covered.
  double start_early(size_t wait) {
    auto [start, uncovered] = start_of(wait);
    size_t best = start;
    for (size_t i = start; i-- > 0 && start - i <= kReach && uncovered > 0;) {
      if (!can_pass(slots_[start], slots_[i])) break;
      if (!slots_[i].computes()) continue;
      uncovered -= slots_[i].seconds;
      best = i;
    }
    if (best != start) hoist(start, best);
    return uncovered;
  }

  // Moves later work in front of the wait, and returns the wait's new index.
  size_t fill(size_t wait, double uncovered) {
    const size_t end = std::min(slots_.size(), wait + kReach);
    for (size_t i = wait + 1; i < end && uncovered > 0; ++i) {
      const auto is_passable = [&](const Slot& passed) { return can_pass(slots_[i], passed); };
      if (!slots_[i].computes() ||
          !std::all_of(slots_.begin() + wait, slots_.begin() + i, is_passable)) {
        continue;
      }
      uncovered -= slots_[i].seconds;
      hoist(i, wait++);
    }
    return wait;
  }

  // Moves earlier work that nothing reads yet, such as a weight's gradient, behind the start.
  // Work before another wait may be covering that one, and stays.
  void defer_into(size_t wait) {
    auto [start, uncovered] = start_of(wait);
    for (size_t i = start; i-- > 0 && start - i <= kReach && uncovered > 0;) {
      const Slot& moving = slots_[i];
      if (moving.instruction->kind == Kind::ExchangeWait &&
          moving.seconds > kLightShare * uncovered)
        break;
      if (!moving.computes() || moving.instruction->kind == Kind::Repeat) continue;
      int64_t held = 0;
      for (const ir::ValueId value : moving.reads) held += footprint_.bytes(value);
      const auto is_passable = [&](const Slot& passed) {
        return passed.live + held - peak_ <= allowance_ &&
               !have_any_in_common(passed.reads, moving.instruction->results) &&
               !have_any_in_common(passed.donors, moving.reads);
      };
      const auto first = slots_.begin() + i;
      if (!std::all_of(first + 1, slots_.begin() + start + 1, is_passable)) continue;
      uncovered -= moving.seconds;
      for (size_t j = i + 1; j <= start; ++j) slots_[j].live += held;
      slots_[i].live = slots_[start].live;
      std::rotate(first, first + 1, slots_.begin() + start-- + 1);
    }
  }

  // Moves a wait, with the light work that reads it, behind later work and its exchanges. That
  // hides the reduction of a weight's gradient, which only a sum or a norm is waiting for.
  void sink(size_t wait, double uncovered) {
    std::vector<Slot> sunk;
    std::vector<Slot> passed;
    ir::Values read;
    ir::Values written;
    int64_t held = 0;  // at most, what the sunk instructions would have freed
    double light = kLightShare * uncovered;
    size_t sunk_count = 0;
    size_t passed_count = 0;
    const size_t end = std::min(slots_.size(), wait + kSinkReach);
    for (size_t i = wait; i < end && uncovered > 0; ++i) {
      Slot slot = slots_[i];
      if (i == wait || have_any_in_common(slot.reads, written) ||
          have_any_in_common(slot.donors, read)) {
        if (i > wait && (!slot.computes() || (light -= slot.seconds) < 0)) break;
        for (const ir::ValueId value : slot.reads) held += footprint_.bytes(value);
        append(read, slot.reads);
        append(written, slot.instruction->results);
        sunk.push_back(std::move(slot));
        continue;
      }
      slot.live += held;
      if (slot.live - peak_ > allowance_) break;
      passed.push_back(slot);
      if (!slot.computes()) continue;
      uncovered -= slot.seconds;
      sunk_count = sunk.size();
      passed_count = passed.size();
    }
    if (passed_count == 0) return;
    const auto rest = std::copy_n(passed.begin(), passed_count, slots_.begin() + wait);
    for (size_t i = 0; i < sunk_count; ++i) {
      sunk[i].live = passed[passed_count - 1].live + sunk[i].taken;
      rest[i] = std::move(sunk[i]);
    }
  }

  const ir::Graph& graph_;
  const Footprint footprint_;
  CostModel model_;
  std::vector<Slot> slots_;
  int64_t peak_ = 0;
  int64_t allowance_ = 0;
  bool has_moved_ = false;
};

bool reordered(Program& program, const Target& target, int64_t allowance,
               bool (Overlapper::*move)()) {
  const auto is_start = [](const Instruction& step) { return step.kind == Kind::ExchangeStart; };
  if (std::ranges::none_of(program.instructions, is_start)) return false;
  Overlapper overlapper(program, target, allowance);
  if (!(overlapper.*move)()) return false;
  program.instructions = overlapper.instructions();
  return true;
}

}  // namespace

bool has_exchanges(const Program& program) {
  return std::ranges::any_of(program.instructions, [](const Instruction& instruction) {
    return instruction.kind == Instruction::Kind::ExchangeStart ||
           (instruction.body && has_exchanges(*instruction.body));
  });
}

bool overlap(Program& program, const Target& target, int64_t allowance) {
  return reordered(program, target, allowance, &Overlapper::hoist_all);
}

bool sink_waits(Program& program, const Target& target, int64_t allowance) {
  return !target.rates.shares_cores() &&
         reordered(program, target, allowance, &Overlapper::sink_all);
}

bool defer_work(Program& program, const Target& target, int64_t allowance) {
  return !target.rates.shares_cores() &&
         reordered(program, target, allowance, &Overlapper::defer_all);
}

int64_t default_allowance(const Program& program) {
  std::vector<int64_t> buffers;
  for (const Instruction& instruction : program.instructions) {
    if (instruction.kind != Kind::ExchangeStart) continue;
    int64_t& largest = buffers.emplace_back();
    for (ir::ValueId value : {instruction.operands[0], instruction.results[0]}) {
      largest = std::max(
          largest, program.graph.layout(value).largest_box() * size_of(program.graph.dtype(value)));
    }
  }
  if (buffers.empty()) return 0;
  const auto usual = buffers.begin() + std::ssize(buffers) / kOutlierShare;
  std::nth_element(buffers.begin(), usual, buffers.end(), std::greater());
  return 2 * *usual;
}

}  // namespace shardwise::compiler
