#pragma once

#include <cstdint>
#include <vector>

namespace shardwise::compiler {

// Deals the vertices of a graph out to a row of *levels*. Some are fixed at theirs. The others go
// where, between each level and the next, the least weight is cut; of equal cuts, the earliest.
//
// The flow of one cut is kept for the next, so the work for a cut is near it, and a deep model
// takes about linear time.
class NestedCuts {
 public:
  static constexpr int kFree = -1;

  struct Answer {
    std::vector<int> levels;      // by vertex
    std::vector<int64_t> widths;  // by level: the weight that is cut after it
  };

  explicit NestedCuts(int vertices) : vertices_(vertices), arcs_from_(vertices) {}

  // Costs `weight` at each cut that has some of its members on either side.
  void add_edge(const std::vector<int>& members, int64_t weight);

  // Costs `weight` at each cut that has `early` before it and `late` after it.
  void add_arc(int early, int late, int64_t weight) { add_arcs(early, late, weight, 0); }

  // `fixed` has the level of each vertex, or kFree.
  Answer solve(std::vector<int> fixed, int level_count) const;

 private:
  struct Arc {
    int to = 0;
    int64_t capacity = 0;
  };
  class Sweep;

  void add_arcs(int from, int to, int64_t forwards, int64_t backwards);

  int vertices_;
  std::vector<Arc> arcs_;  // an arc's reverse is its neighbour
  std::vector<std::vector<int>> arcs_from_;
};

}  // namespace shardwise::compiler
