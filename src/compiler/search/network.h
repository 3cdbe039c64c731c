#pragma once

#include <vector>

#include "compiler/search/columns.h"

namespace shardwise::compiler {

// What a graph costs, as a function of one choice for each variable.
struct Network {
  // A tensor goes from a layout that `a` chooses to one that `b` does. They may be one variable.
  struct Edge {
    int a = 0;
    int b = 0;
    const Crossing* crossing = nullptr;
    double trips = 1;

    // No heavy step has to wait for it: it fetches a weight, or delivers a weight's gradient.
    bool can_hide = false;
  };

  // Memory that is taken during the times [begin, end).
  struct Holding {
    int variable = 0;
    const Ints* elements = nullptr;  // by strategy
    int64_t element_size = 0;
    int begin = 0;
    int end = 0;
  };

  std::vector<std::vector<double>> seconds;  // by variable and strategy
  std::vector<uint64_t> kinds;               // by variable; equal only if the strategies are
  std::vector<Edge> edges;
  std::vector<Holding> holdings;
  int duration = 0;
};

}  // namespace shardwise::compiler
