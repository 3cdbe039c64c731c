#pragma once

#include <cstdint>
#include <optional>
#include <vector>

namespace shardwise::compiler {

// What one unit of a model, with the work around it, costs its stage.
struct UnitCost {
  double seconds = 0;         // of the whole step
  double state_bytes = 0;     // weights, gradients and the optimizer's state
  double residual_bytes = 0;  // that one microbatch keeps for its backward pass
  double cut_seconds = 0;     // of the transfers that a cut after it would take
  double cut_bytes = 0;       // that those hold on either side
  std::optional<int> stage;   // if its weight is pinned
  bool has_own_weight = true;
};

// The memory limit that asks for the leanest pipeline, whatever that costs.
constexpr int64_t kLeanest = 0;

struct ChunkOptions {
  int stages = 1;
  int rounds = 1;                       // the chunks that each stage should get
  std::optional<int64_t> memory_limit;  // with kLeanest, the chunks take equal memory instead
  std::vector<int64_t> in_flight;  // by stage: how many microbatches keep their residuals there
};

// Stretches of neighbouring units. No two neighbours are on one stage.
struct Chunks {
  std::vector<int> of_unit;
  std::vector<int> stages;  // by chunk
};

// Cuts the units into chunks that go round the stages, and that take about equally long. A chunk
// that passes its share of the limit is charged for the recomputation that it would need. Pinned
// units keep their stage, in whichever order that puts the chunks.
//
//   seconds 1, 3, 3, 3, 3, 7 on 2 stages   ->   (1, 3, 3, 3), (3, 7)
Chunks balance_chunks(const std::vector<UnitCost>& units, const ChunkOptions& options);

// The number of stages that the chunks go round, if they do so in one order, and else nothing.
//
//   0 1 2 0 1 -> 3      1 0 -> 2      0 1 2 1 -> nothing
std::optional<int> period_of(const std::vector<int>& stages);

}  // namespace shardwise::compiler
