#pragma once

#include <vector>

#include "compiler/search/network.h"
#include "solver/solver.h"

namespace shardwise::compiler {

// How much of an exchange's time counts. The schedule decides that, so several are tried.
struct Weights {
  double hidden = 1;  // for one that can go on beside other work
  double moved = 1;   // for one that gives an activation another layout
};

// A network as the solver's problem, which stays small however deep the model is. Variables whose
// surroundings look alike, such as the same step of different layers, make one choice together;
// and memory is only checked at the fullest moment of each stretch of time.
class TiedNetwork {
 public:
  explicit TiedNetwork(const Network& network);

  // With no usage limit yet.
  solver::Problem problem(const Weights& weights) const;

  // From one choice per node of the problem to one per variable.
  std::vector<int> untie(const std::vector<int>& choices) const;

  // No choices have a lower peak than this.
  int64_t least_usage() const { return least_usage_; }

 private:
  void add_holdings(const Network& network);

  std::vector<int> node_of_;  // by variable
  std::vector<std::vector<double>> seconds_;
  std::vector<std::vector<solver::Problem::Holding>> holdings_;
  std::vector<Network::Edge> edges_;  // between nodes; those of one pair are next to each other
  int64_t least_usage_ = 0;
};

}  // namespace shardwise::compiler
