#include "compiler/pipeline/balance_chunks.h"

#include <algorithm>
#include <limits>
#include <numeric>
#include <utility>

#include "base/lists.h"

namespace shardwise::compiler {
namespace {

constexpr double kImpossible = std::numeric_limits<double>::infinity();

// An empty chunk is a last resort, for pins that leave a stage nothing.
constexpr double kEmptyChunkCost = 1e9;

// Open units simply follow their neighbours if the pins go round more often than this.
constexpr int kMostRounds = 16;

// Another way round the stages must be this many times as fast as the plain one.
constexpr double kWorthAnotherWay = 1.1;

// Recomputing all residuals repeats the forward pass.
constexpr double kForwardShare = 1.0 / 3;

// The share of the limit that the estimates may fill. A task's temporaries need the rest.
constexpr double kUsableShare = 0.9;

// No chunk is tried that takes this many times the mean, unless a pin or a single unit needs it.
constexpr double kLongestChunk = 4;

// The stages, in the order in which the pins first name them if they name all.
std::vector<int> cycle_of(const std::vector<UnitCost>& units, int stages) {
  std::vector<int> cycle;
  for (const UnitCost& unit : units) {
    if (unit.stage) add_once(cycle, *unit.stage);
  }
  if (std::ssize(cycle) == stages) return cycle;
  cycle.resize(stages);
  std::iota(cycle.begin(), cycle.end(), 0);
  return cycle;
}

int rounds_of_pins(const std::vector<UnitCost>& units, const std::vector<int>& cycle) {
  int rounds = 1;
  int64_t place = 0;
  for (const UnitCost& unit : units) {
    if (!unit.stage) continue;
    const int64_t next = index_of(cycle, *unit.stage);
    if (next < place) ++rounds;
    place = next;
  }
  return rounds;
}

class Balancer {
 public:
  Balancer(const std::vector<UnitCost>& units, const ChunkOptions& options, std::vector<int> stages)
      : units_(units), options_(options), stages_(std::move(stages)), before_(1) {
    for (const UnitCost& unit : units) {
      const UnitCost& sum = before_.back();
      before_.push_back({sum.seconds + unit.seconds, sum.state_bytes + unit.state_bytes,
                         sum.residual_bytes + unit.residual_bytes});
      has_pins_ |= unit.stage.has_value();
    }
    crowding_.resize(options.stages);
    for (const int stage : stages_) {
      crowding_[stage] += static_cast<double>(options.stages) / static_cast<double>(stages_.size());
    }
    mean_ = std::max(before_.back().seconds / static_cast<double>(stages_.size()), 1e-30);
  }

  // The stage of each unit.
  std::vector<int> run() const {
    const int count = static_cast<int>(units_.size());
    std::vector<double> costs(count + 1, kImpossible);  // by the number of units dealt out
    costs[0] = 0;
    std::vector<std::vector<int>> begins;  // by chunk and end
    for (const int stage : stages_) {
      std::vector<double> next(count + 1, kImpossible);
      begins.emplace_back(count + 1);
      for (int end = 0; end <= count; ++end) {
        for (int begin = end; begin >= 0 && may_hold(stage, begin, end); --begin) {
          if (costs[begin] == kImpossible) continue;
          const double cost = costs[begin] + cost_of(stage, begin, end);
          if (cost >= next[end]) continue;
          next[end] = cost;
          begins.back()[end] = begin;
        }
      }
      costs = std::move(next);
    }
    std::vector<int> result(count);
    for (int chunk = static_cast<int>(stages_.size()), end = count; chunk-- > 0;) {
      const int begin = begins[chunk][end];
      std::fill(result.begin() + begin, result.begin() + end, stages_[chunk]);
      end = begin;
    }
    return result;
  }

 private:
  // The units after `begin` are known to be allowed.
  bool may_hold(int stage, int begin, int end) const {
    if (begin == end) return true;
    if (has_pins_) return units_[begin].stage.value_or(stage) == stage;
    return before_[end].seconds - before_[begin + 1].seconds <= kLongestChunk * mean_;
  }

  // The longest chunk counts most, but unlike a maximum this also evens out the others.
  double cost_of(int stage, int begin, int end) const {
    if (begin == end) return kEmptyChunkCost;
    double seconds = before_[end].seconds - before_[begin].seconds;
    seconds *= 1 + slowdown(stage, begin, end);
    seconds += units_[end - 1].cut_seconds + (begin > 0 ? units_[begin - 1].cut_seconds : 0);
    seconds *= crowding_[stage];
    const double square = (seconds / mean_) * (seconds / mean_);
    const double cost = square * square * square * square;
    return cost < kEmptyChunkCost / 4 ? cost : kEmptyChunkCost / 4 + std::min(square, 1e8);
  }

  double slowdown(int stage, int begin, int end) const {
    if (options_.memory_limit.value_or(kLeanest) == kLeanest) return 0;
    const double room =
        std::max(kUsableShare * static_cast<double>(*options_.memory_limit) * options_.stages /
                     static_cast<double>(std::max<int64_t>(std::ssize(stages_), options_.stages)),
                 1.0);
    const double state = before_[end].state_bytes - before_[begin].state_bytes;
    const double residuals = (before_[end].residual_bytes - before_[begin].residual_bytes) *
                             static_cast<double>(options_.in_flight[stage]);
    if (state + residuals <= room) return 0;
    if (state < room) return kForwardShare * (state + residuals - room) / residuals;
    return std::min(state / room, 4.0);
  }

  const std::vector<UnitCost>& units_;
  const ChunkOptions& options_;
  const std::vector<int> stages_;  // by chunk
  std::vector<UnitCost> before_;   // sums, by the number of units
  std::vector<double> crowding_;   // by stage: its number of chunks, over the mean
  double mean_ = 0;
  bool has_pins_ = false;
};

std::vector<int> following_the_pins(const std::vector<UnitCost>& units) {
  const auto is_pinned = [](const UnitCost& unit) { return unit.stage.has_value(); };
  int stage = std::ranges::find_if(units, is_pinned)->stage.value_or(0);
  std::vector<int> stages;
  stages.reserve(units.size());
  for (const UnitCost& unit : units) stages.push_back(stage = unit.stage.value_or(stage));
  return stages;
}

std::vector<int> going_round(const std::vector<int>& cycle, int rounds) {
  std::vector<int> stages;
  for (int round = 0; round < rounds; ++round) append(stages, cycle);
  return stages;
}

// Lower is better: an order that a schedule can run, and then the time of the busiest stage.
std::pair<bool, double> rank_of(std::vector<int> stages, const std::vector<UnitCost>& units) {
  std::vector<double> seconds(std::ranges::max(stages) + 1);
  for (size_t unit = 0; unit < units.size(); ++unit) seconds[stages[unit]] += units[unit].seconds;
  stages.erase(std::unique(stages.begin(), stages.end()), stages.end());
  return {!period_of(stages), std::ranges::max(seconds)};
}

std::vector<int> stages_of_units(const std::vector<UnitCost>& units, const ChunkOptions& options) {
  const auto is_open = [](const UnitCost& unit) { return !unit.stage; };
  const int wanted = std::clamp<int>(std::ssize(units) / options.stages, 1, options.rounds);
  std::vector<int> cycle = cycle_of(units, options.stages);
  if (std::ranges::all_of(units, is_open)) {
    std::vector<int> stages = going_round(cycle, wanted);
    stages.resize(std::min(stages.size(), units.size()));
    return Balancer(units, options, std::move(stages)).run();
  }
  if (std::ranges::none_of(units, is_open) || rounds_of_pins(units, cycle) > kMostRounds) {
    return following_the_pins(units);
  }
  const auto balanced = [&](int rounds, int more_chunks) {
    std::vector<int> stages = going_round(cycle, std::max(rounds, rounds_of_pins(units, cycle)));
    stages.insert(stages.end(), cycle.begin(), cycle.begin() + more_chunks);
    return Balancer(units, options, std::move(stages)).run();
  };
  const auto is_movable = [](const UnitCost& unit) { return !unit.stage && unit.has_own_weight; };
  if (std::ranges::none_of(units, is_movable)) return balanced(1, 0);

  // A few pins may call for a way round that starts at another stage, or ends in mid-round.
  std::vector<int> best = balanced(wanted, 0);
  const int first = std::ranges::find_if_not(units, is_open)->stage.value_or(0);
  const int last = std::find_if_not(units.rbegin(), units.rend(), is_open)->stage.value_or(0);
  for (int turn = 0; turn < 2; ++turn) {
    for (const int more : {0, static_cast<int>(index_of(cycle, last)) + 1}) {
      std::vector<int> other = balanced(wanted, more);
      const auto [is_irregular, seconds] = rank_of(other, units);
      if (std::pair(is_irregular, kWorthAnotherWay * seconds) < rank_of(best, units)) {
        best = std::move(other);
      }
    }
    std::rotate(cycle.begin(), std::ranges::find(cycle, first), cycle.end());
  }
  return best;
}

// Residuals that are recomputed are held for one microbatch at most.
std::vector<UnitCost> by_memory(std::vector<UnitCost> units) {
  for (UnitCost& unit : units) {
    unit.seconds = unit.state_bytes + unit.residual_bytes + 1;
    unit.cut_seconds = unit.cut_bytes;
  }
  return units;
}

}  // namespace

Chunks balance_chunks(const std::vector<UnitCost>& units, const ChunkOptions& options) {
  Chunks chunks;
  if (units.empty()) return chunks;
  const bool is_by_memory = options.memory_limit == kLeanest;
  for (const int stage : stages_of_units(is_by_memory ? by_memory(units) : units, options)) {
    if (chunks.stages.empty() || chunks.stages.back() != stage) chunks.stages.push_back(stage);
    chunks.of_unit.push_back(static_cast<int>(chunks.stages.size()) - 1);
  }
  return chunks;
}

std::optional<int> period_of(const std::vector<int>& stages) {
  std::vector<int> cycle;
  for (const int stage : stages) add_once(cycle, stage);
  for (size_t chunk = 0; chunk < stages.size(); ++chunk) {
    if (stages[chunk] != cycle[chunk % cycle.size()]) return std::nullopt;
  }
  return static_cast<int>(std::max<size_t>(cycle.size(), 1));
}

}  // namespace shardwise::compiler
