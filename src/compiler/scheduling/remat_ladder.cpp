#include "compiler/scheduling/remat_ladder.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "base/lists.h"
#include "compiler/scheduling/savings.h"
#include "program/work.h"

namespace shardwise::compiler {
namespace {

using ir::NodeId;
using ir::ValueId;
using Rung = RematLadder::Rung;

constexpr int64_t kShareOfARound = 16;  // a round aims to take 1/16 off the peak
constexpr int kMaxRounds = 160;
constexpr int kMaxIdleRounds = 8;  // in a row, that do not lower the peak

// Recomputing everything from the inputs, for each layer, would take quadratic time and space.
constexpr int kMaxRunsPerSlot = 3;

// A round ends rather than take a saving that is this much worse than one that must wait.
constexpr double kMuchWorse = 1.25;

// Savings that only move work cost nothing, so they beat all others. But long chains of them, as in
// a routing, would use up the rounds. After this many idle ones, no round waits for such a saving.
constexpr int kPatientRounds = 2;

class LadderBuilder {
 public:
  LadderBuilder(const Operations& operations, const std::map<NodeId, const RematLadder*>& bodies)
      : operations_(operations) {
    for (const auto& [node, ladder] : bodies) loops_[node] = {ladder};
  }

  RematLadder run() {
    for (int round = 0, idle = 0; round < kMaxRounds && idle < kMaxIdleRounds; ++round) {
      const EvictedSchedule schedule(operations_, ladder_.evictions);
      if (std::ssize(schedule.runs()) > int64_t{kMaxRunsPerSlot} * operations_.slot_count()) break;
      MemoryProfile profile = profile_of(schedule);
      const int64_t peak = std::max<int64_t>(profile.peak().bytes, 0);
      if (ladder_.rungs.empty() || peak < ladder_.rungs.back().bytes) {
        ladder_.rungs.push_back({static_cast<int>(ladder_.steps.size()), peak, seconds_});
        idle = 0;
      } else if (++idle == kPatientRounds) {
        waits_for_moves_ = false;
      }
      if (!lower(schedule, profile, peak - peak / kShareOfARound - 1)) break;
    }
    ladder_.steps.resize(ladder_.rungs.back().steps);
    return std::move(ladder_);
  }

 private:
  struct Loop {
    const RematLadder* ladder = nullptr;
    size_t rung = 0;
  };

  // A saving, or with `loop` a move to a leaner rung of its body.
  struct Choice {
    Saving saving;
    std::optional<NodeId> loop;
    size_t rung = 0;
  };

  MemoryProfile profile_of(const EvictedSchedule& schedule) const {
    std::vector<int64_t> live = schedule.profile();
    for (size_t position = 0; position < live.size(); ++position) {
      const Instruction& instruction = schedule.runs()[position].operation->instruction;
      if (!instruction.body) continue;
      const Loop& loop = loops_.at(instruction.nodes[0]);
      live[position] += loop.ladder->rungs[loop.rung].bytes;
    }
    return MemoryProfile(live);
  }

  // The loop at `position` offers enough rungs to free half of `excess`, if it has that many.
  std::optional<Choice> leaner_body(const Instruction& repeat, int position, int64_t excess) const {
    const Loop& loop = loops_.at(repeat.nodes[0]);
    const std::vector<Rung>& rungs = loop.ladder->rungs;
    const Rung& now = rungs[loop.rung];
    size_t next = loop.rung + 1;
    if (excess <= 0 || next == rungs.size()) return std::nullopt;
    while (next + 1 < rungs.size() && now.bytes - rungs[next].bytes < excess / 2) ++next;
    const auto trips = static_cast<double>(trips_of(operations_.graph(), repeat));
    Saving saving{position, position + 1, now.bytes - rungs[next].bytes,
                  trips * (rungs[next].seconds - now.seconds)};
    saving.changes = {{saving.begin, saving.end, -saving.bytes}};
    return Choice{std::move(saving), repeat.nodes[0], next};
  }

  // The best comes first. Among equals, that is the one that frees its bytes for longest.
  std::vector<Choice> ranked_choices(const EvictedSchedule& schedule, const MemoryProfile& profile,
                                     int64_t level) const {
    std::vector<Choice> choices;
    for (Saving& saving : find_savings(operations_, schedule, profile, level)) {
      choices.push_back({std::move(saving)});
    }
    for (int position = 0; position < std::ssize(schedule.runs()); ++position) {
      const Instruction& instruction = schedule.runs()[position].operation->instruction;
      if (!instruction.body) continue;
      const int64_t excess = profile.peak(position, position + 1).bytes - level;
      if (auto choice = leaner_body(instruction, position, excess)) {
        choices.push_back(std::move(*choice));
      }
    }
    std::ranges::stable_sort(choices, std::greater(), [](const Choice& choice) {
      return std::pair(choice.saving.bytes_per_second(), choice.saving.end - choice.saving.begin);
    });
    return choices;
  }

  // Changes the profile if all that the saving touches then lies below `peak`.
  static bool try_out(const Saving& saving, MemoryProfile& profile, int64_t peak) {
    for (const auto& [begin, end, bytes] : saving.changes) profile.add(begin, end, bytes);
    const bool helps = std::ranges::all_of(saving.changes, [&](const Saving::Change& change) {
      return change.bytes == 0 || profile.peak(change.begin, change.end).bytes < peak;
    });
    if (helps) return true;
    for (const auto& [begin, end, bytes] : saving.changes) profile.add(begin, end, -bytes);
    return false;
  }

  // One round. A saving that counts on a value which another has just freed, or the reverse, waits
  // for the next round's estimates. Returns whether any step was added.
  bool lower(const EvictedSchedule& schedule, MemoryProfile& profile, int64_t level) {
    const size_t steps_before = ladder_.steps.size();
    std::vector<bool> is_freed(operations_.graph().value_count());
    std::vector<bool> is_counted_on(is_freed.size());
    double best_waiting = 0;
    for (const Choice& choice : ranked_choices(schedule, profile, level)) {
      const Saving& saving = choice.saving;
      if (kMuchWorse * saving.bytes_per_second() < best_waiting) break;
      const int64_t peak = profile.peak(saving.begin, saving.end).bytes;
      if (peak <= level) continue;
      const bool must_wait =
          !choice.loop &&
          (is_counted_on[saving.evictions[0].value] ||
           std::ranges::any_of(saving.operands, [&](ValueId value) { return is_freed[value]; }));
      if (must_wait) {
        if (saving.seconds > 0 || waits_for_moves_) {
          best_waiting = std::max(best_waiting, saving.bytes_per_second());
        }
      } else if (try_out(saving, profile, peak)) {
        if (!choice.loop) is_freed[saving.evictions[0].value] = true;
        for (ValueId value : saving.operands) is_counted_on[value] = true;
        take(choice);
      }
    }
    return ladder_.steps.size() > steps_before;
  }

  void take(const Choice& choice) {
    seconds_ += choice.saving.seconds;
    append(ladder_.evictions, choice.saving.evictions);
    const RematLadder::Step step{static_cast<int>(ladder_.evictions.size()),
                                 choice.loop.value_or(-1)};
    int count = 1;
    if (choice.loop) {
      Loop& loop = loops_.at(*choice.loop);
      count = loop.ladder->rungs[choice.rung].steps - loop.ladder->rungs[loop.rung].steps;
      loop.rung = choice.rung;
    }
    ladder_.steps.insert(ladder_.steps.end(), count, step);
  }

  const Operations& operations_;
  std::map<NodeId, Loop> loops_;
  RematLadder ladder_;
  double seconds_ = 0;
  bool waits_for_moves_ = true;
};

}  // namespace

RematLadder build_ladder(const Operations& operations,
                         const std::map<NodeId, const RematLadder*>& bodies) {
  return LadderBuilder(operations, bodies).run();
}

}  // namespace shardwise::compiler
