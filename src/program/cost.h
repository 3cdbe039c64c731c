#pragma once

#include "program/program.h"
#include "program/target.h"

namespace shardwise {

// Estimates how long instructions take. It remembers what it has worked out, so one model should
// serve a whole Program.
class CostModel {
 public:
  explicit CostModel(const Rates& rates) : rates_(rates) {}

  // On the slowest device. For either half of an exchange, the time of the whole exchange; for a
  // Repeat, that of all trips.
  double seconds(const ir::Graph& graph, const Instruction& instruction);

 private:
  Rates rates_;
};

}  // namespace shardwise
