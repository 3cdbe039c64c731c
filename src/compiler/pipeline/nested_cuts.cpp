#include "compiler/pipeline/nested_cuts.h"

#include <algorithm>
#include <utility>

namespace shardwise::compiler {
namespace {

constexpr int64_t kHeaviest = int64_t{1} << 48;
constexpr int64_t kUncuttable = int64_t{1} << 61;

}  // namespace

// Vertices that have their level are the source, and those fixed at a later level are the sink.
class NestedCuts::Sweep {
 public:
  Sweep(const NestedCuts& graph, std::vector<int> fixed)
      : graph_(graph),
        fixed_(std::move(fixed)),
        levels_(graph.arcs_from_.size(), kFree),
        arc_to_(levels_.size()),
        seen_in_(levels_.size()) {
    fixed_.resize(levels_.size(), kFree);
    for (const Arc& arc : graph.arcs_) room_.push_back(arc.capacity);
  }

  Answer run(int level_count) {
    std::vector<std::vector<int>> starts(level_count);
    for (int vertex = 0; vertex < graph_.vertices_; ++vertex) {
      if (fixed_[vertex] != kFree) starts[fixed_[vertex]].push_back(vertex);
    }
    Answer answer;
    __int128 width = 0;
    for (int level = 0; level + 1 < level_count; ++level) {
      // The arcs that leave earlier levels are full, and stay so.
      while (augment(starts[level], level)) {
      }
      for (const int vertex : reached_) {
        levels_[vertex] = level;
        for (const int arc : graph_.arcs_from_[vertex]) {
          const bool is_inside = levels_[graph_.arcs_[arc].to] != kFree;
          width += is_inside ? -graph_.arcs_[arc ^ 1].capacity : graph_.arcs_[arc].capacity;
        }
      }
      answer.widths.push_back(static_cast<int64_t>(std::min<__int128>(width, kUncuttable)));
    }
    answer.widths.push_back(0);
    levels_.resize(graph_.vertices_);
    std::ranges::replace(levels_, kFree, level_count - 1);
    answer.levels = std::move(levels_);
    return answer;
  }

 private:
  // Sends flow along a shortest path to a later level. If there is none, reached_ is the level.
  bool augment(const std::vector<int>& starts, int level) {
    ++search_;
    reached_ = starts;
    for (const int start : starts) seen_in_[start] = search_;
    for (size_t next = 0; next < reached_.size(); ++next) {
      for (const int arc : graph_.arcs_from_[reached_[next]]) {
        const int to = graph_.arcs_[arc].to;
        if (room_[arc] == 0 || levels_[to] != kFree || seen_in_[to] == search_) continue;
        seen_in_[to] = search_;
        arc_to_[to] = arc;
        if (fixed_[to] > level) {
          fill_path_to(to, level);
          return true;
        }
        reached_.push_back(to);
      }
    }
    return false;
  }

  void fill_path_to(int end, int level) {
    std::vector<int> path;
    for (int vertex = end; fixed_[vertex] != level; vertex = graph_.arcs_[path.back() ^ 1].to) {
      path.push_back(arc_to_[vertex]);
    }
    const int64_t flow = room_[std::ranges::min(path, {}, [&](int arc) { return room_[arc]; })];
    for (const int arc : path) {
      room_[arc] -= flow;
      room_[arc ^ 1] += flow;
    }
  }

  const NestedCuts& graph_;
  std::vector<int> fixed_;
  std::vector<int> levels_;
  std::vector<int64_t> room_;  // by arc
  std::vector<int> arc_to_;    // by vertex: by which the last search came to it
  std::vector<int> seen_in_;
  std::vector<int> reached_;
  int search_ = 0;
};

void NestedCuts::add_arcs(int from, int to, int64_t forwards, int64_t backwards) {
  if (from == to) return;
  const auto capped = [](int64_t weight) {
    return weight == kUncuttable ? weight : std::min(weight, kHeaviest);
  };
  arcs_from_[from].push_back(static_cast<int>(arcs_.size()));
  arcs_.push_back({to, capped(forwards)});
  arcs_from_[to].push_back(static_cast<int>(arcs_.size()));
  arcs_.push_back({from, capped(backwards)});
}

// An edge with more than two members is one arc, which every path between them must take.
void NestedCuts::add_edge(const std::vector<int>& members, int64_t weight) {
  if (members.size() < 2) return;
  if (members.size() == 2) return add_arcs(members[0], members[1], weight, weight);
  const int entrance = static_cast<int>(arcs_from_.size());
  const int exit = entrance + 1;
  arcs_from_.resize(arcs_from_.size() + 2);
  add_arcs(entrance, exit, weight, 0);
  for (const int member : members) {
    add_arcs(member, entrance, kUncuttable, 0);
    add_arcs(exit, member, kUncuttable, 0);
  }
}

NestedCuts::Answer NestedCuts::solve(std::vector<int> fixed, int level_count) const {
  return Sweep(*this, std::move(fixed)).run(level_count);
}

}  // namespace shardwise::compiler
