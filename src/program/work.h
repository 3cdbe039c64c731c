#pragma once

#include <cstdint>
#include <vector>

#include "ir/heavy_work.h"
#include "program/program.h"
#include "program/rates.h"

namespace shardwise {

// What one device does in a Kernel or a Fused instruction. It says nothing of how long that takes.
struct Work {
  // Two per multiply-add, and one per element of each other op that does arithmetic.
  double flops = 0;

  ir::HeavyWork heavy;
  DType heavy_dtype = DType::Float32;  // of the operands that are multiplied

  // All other arithmetic, in the unit of Op::cost.
  PerDType operations;

  double bytes = 0;          // read and written
  double cached_bytes = 0;   // the part of them in temporaries that are small enough for a cache
  double written_bytes = 0;  // the part of them in results
};

// Temporaries of up to `cache_bytes` count as cached.
Work work_of(const ir::LocalSizes& sizes, const Instruction& instruction, double cache_bytes = 0);

// The flops of all devices, over all trips of loops.
double total_flops(const Program& program);

// The trips of a Repeat, for planning: a loop that ends on a condition counts as one trip, and
// the further rounds of a routing as none.
int64_t trips_of(const ir::Graph& graph, const Instruction& repeat);

// The sources of the loops, at any depth, that end on a condition.
std::vector<Source> uncounted_loops(const Program& program);

}  // namespace shardwise
