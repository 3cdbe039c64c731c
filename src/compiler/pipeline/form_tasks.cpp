#include "compiler/pipeline/form_tasks.h"

#include <algorithm>
#include <map>
#include <set>
#include <utility>

#include "ir/ops.h"
#include "program/views.h"

namespace shardwise::compiler {
namespace {

using namespace ir;
using Role = FlatGraph::Role;
using Kind = Pipeline::Task::Kind;

// A task outside the loops sends its results first, if its other work is this many times longer.
constexpr double kWorthSendingFirst = 4;

class TaskFormer {
 public:
  TaskFormer(const FlatGraph& flat, const Units& units, const Assignment& assignment)
      : flat_(flat),
        graph_(flat.graph),
        units_(units),
        assignment_(assignment),
        before_(graph_.node_count()),
        after_(graph_.node_count()),
        task_of_(graph_.node_count(), kNoTask) {}

  std::vector<TaskOutline> run(bool splits_backward) {
    std::map<std::pair<int, int>, std::vector<NodeId>> groups;  // by segment and loop
    for (NodeId id = 0; id < graph_.node_count(); ++id) {
      const FlatGraph::NodeInfo& info = flat_.nodes[id];
      if (info.role != Role::Placed) continue;
      groups[{info.segment, info.loop}].push_back(id);
      for (const ValueId operand : graph_.node(id).operands) {
        const NodeId from = graph_.producer_id(base_of(graph_, operand));
        const FlatGraph::NodeInfo& other = flat_.nodes[from];
        if (other.role != Role::Placed || other.loop != info.loop) continue;
        before_[id].push_back(from);
        after_[from].push_back(id);
      }
    }
    for (const auto& [key, nodes] : groups) {
      key.second == FlatGraph::kNoLoop ? visit_by_levels(nodes) : visit_in_turn(nodes);
    }
    delay_nodes();
    for (NodeId id = 0; id < graph_.node_count(); ++id) {
      if (task_of_[id] != kNoTask) tasks_[task_of_[id]].nodes.push_back(id);
    }
    std::vector<TaskOutline> result;
    for (int task = 0; task < std::ssize(tasks_); ++task) {
      if (!tasks_[task].nodes.empty()) add_task(result, task, splits_backward);
    }
    return result;
  }

 private:
  // Outside the loops, the chunks of one stage need not be kept apart.
  int place_of(NodeId id) const {
    return flat_.nodes[id].loop == FlatGraph::kNoLoop ? assignment_.stage_of(id)
                                                      : assignment_.chunks[id];
  }

  int new_task(NodeId like) {
    const FlatGraph::NodeInfo& info = flat_.nodes[like];
    const int task = static_cast<int>(tasks_.size());
    tasks_.push_back({.stage = assignment_.stage_of(like),
                      .chunk = assignment_.chunks[like],
                      .loop = info.loop,
                      .segment = info.segment,
                      .visit = task});
    visits_[{info.loop, place_of(like)}].push_back(task);
    return task;
  }

  // As a tied weight's update does. The stage's other updates can go on while that travels.
  bool reads_result_of_other_stage(NodeId id) const {
    return std::ranges::any_of(graph_.node(id).operands, [&](ValueId x) {
      const NodeId from = graph_.producer_id(base_of(graph_, x));
      return flat_.nodes[from].role == Role::Result && !flat_.is_scalar(x) &&
             assignment_.stage_of(from) != assignment_.stage_of(id);
    });
  }

  // Stages work side by side: a task has the nodes that are equally many transfers from the start.
  void visit_by_levels(const std::vector<NodeId>& nodes) {
    std::map<NodeId, int> levels;
    std::map<std::pair<int, int>, std::vector<NodeId>> visits;
    for (const NodeId id : nodes) {
      int level = reads_result_of_other_stage(id) ? 1 : 0;
      for (const NodeId from : before_[id]) {
        if (!levels.contains(from)) continue;  // it is of an earlier segment
        level = std::max(level, levels.at(from) + (place_of(from) != place_of(id) ? 1 : 0));
      }
      levels[id] = level;
      visits[{level, place_of(id)}].push_back(id);
    }
    for (const auto& [key, members] : visits) {
      const int task = new_task(members[0]);
      for (const NodeId id : members) task_of_[id] = task;
    }
  }

  // A chunk does all that it can. The next is the one with the most transfers still ahead of it.
  void visit_in_turn(const std::vector<NodeId>& nodes) {
    std::vector<int> heights(graph_.node_count());
    std::vector<size_t> missing(graph_.node_count());
    std::map<int, std::vector<NodeId>> ready;  // by chunk
    for (auto id = nodes.rbegin(); id != nodes.rend(); ++id) {
      for (const NodeId to : after_[*id]) {
        heights[*id] =
            std::max(heights[*id], heights[to] + (place_of(to) != place_of(*id) ? 1 : 0));
      }
      missing[*id] = before_[*id].size();
      if (missing[*id] == 0) ready[place_of(*id)].push_back(*id);
    }
    while (!ready.empty()) {
      const auto urgency = [&](const auto& entry) {
        return heights[std::ranges::max(entry.second, {}, [&](NodeId id) { return heights[id]; })];
      };
      const auto chosen = std::ranges::max_element(ready, {}, urgency);
      std::vector<NodeId>& work = chosen->second;
      const int task = new_task(work[0]);
      while (!work.empty()) {
        const NodeId id = work.back();
        work.pop_back();
        task_of_[id] = task;
        for (const NodeId to : after_[id]) {
          if (--missing[to] == 0) ready[place_of(to)].push_back(to);
        }
      }
      ready.erase(chosen);
    }
  }

  // The term of a global norm is taken at once, since other stages may be waiting for the sum.
  bool is_term_of_a_scalar(NodeId id) const {
    const Node& node = graph_.node(id);
    return flat_.nodes[id].loop == FlatGraph::kNoLoop && flat_.is_scalar(node.results[0]) &&
           std::ranges::any_of(node.operands, [&](ValueId x) { return !flat_.is_scalar(x); });
  }

  void delay_nodes() {
    const int end = static_cast<int>(tasks_.size());
    std::vector<int> first_tasks(flat_.segments + 1, end);  // by segment
    for (int task = end; task-- > 0;) first_tasks[tasks_[task].segment] = task;
    for (int segment = flat_.segments; segment-- > 0;) {
      first_tasks[segment] = std::min(first_tasks[segment], first_tasks[segment + 1]);
    }
    std::vector<int> deadlines(graph_.node_count(), end);  // the first task that reads it
    for (NodeId id = graph_.node_count(); id-- > 0;) {
      const FlatGraph::NodeInfo& info = flat_.nodes[id];
      if (info.role == Role::Result) continue;
      int deadline = deadlines[id];
      if (info.role == Role::Placed) {
        if (deadline < end && !is_term_of_a_scalar(id)) {
          const std::vector<int>& own = visits_.at({info.loop, place_of(id)});
          task_of_[id] =
              std::max(task_of_[id], *std::prev(std::ranges::upper_bound(own, deadline)));
        }
        deadline = task_of_[id];
      }
      for (const ValueId operand : graph_.node(id).operands) {
        const NodeId from = graph_.producer_id(operand);
        const bool enters_loop = info.loop != flat_.nodes[from].loop && info.segment % 2 == 1;
        deadlines[from] =
            std::min(deadlines[from], enters_loop ? first_tasks[info.segment] : deadline);
      }
    }
  }

  // The task's nodes that another stage, or in a loop any other task, has to wait for.
  std::set<NodeId> urgent_nodes(int task) const {
    const TaskOutline& outline = tasks_[task];
    std::set<NodeId> urgent;
    for (auto id = outline.nodes.rbegin(); id != outline.nodes.rend(); ++id) {
      if (std::ranges::any_of(after_[*id], [&](NodeId to) {
            const bool is_in_loop = outline.loop != FlatGraph::kNoLoop;
            return urgent.contains(to) || assignment_.stage_of(to) != outline.stage ||
                   (is_in_loop && task_of_[to] != task);
          })) {
        urgent.insert(*id);
      }
    }
    return urgent;
  }

  // The products that are not urgent, and what follows from them.
  std::set<NodeId> weight_gradients(int task) const {
    const std::set<NodeId> urgent = urgent_nodes(task);
    std::set<NodeId> late;
    for (const NodeId id : tasks_[task].nodes) {
      const bool follows =
          std::ranges::any_of(before_[id], [&](NodeId from) { return late.contains(from); });
      if (follows || (is_heavy_or_loop(graph_.node(id)) && !urgent.contains(id))) late.insert(id);
    }
    for (const FlatGraph::Carry& carry : flat_.carries) {
      if (std::ranges::none_of(carry.updates, [&](NodeId id) { return late.contains(id); }))
        continue;
      late.insert(carry.updates.begin(), carry.updates.end());
    }
    return urgent.empty() ? std::set<NodeId>() : late;
  }

  std::set<NodeId> work_after_sending(int task) const {
    const std::set<NodeId> urgent = urgent_nodes(task);
    std::set<NodeId> late;
    double early_seconds = 0;
    double late_seconds = 0;
    for (const NodeId id : tasks_[task].nodes) {
      const bool is_urgent = urgent.contains(id);
      (is_urgent ? early_seconds : late_seconds) += flat_.nodes[id].seconds;
      if (!is_urgent) late.insert(id);
    }
    if (urgent.empty() || late_seconds < kWorthSendingFirst * early_seconds) late.clear();
    return late;
  }

  // Outside the loops, only a step with no microbatches has passes.
  Kind kind_by_work(const TaskOutline& task) const {
    bool has_forward = false;
    bool has_backward = false;
    for (const NodeId id : task.nodes) {
      if (!flat_.loops.empty() || !is_heavy_or_loop(graph_.node(id))) continue;
      (units_.is_forward[id] || !units_.has_backward ? has_forward : has_backward) = true;
    }
    if (!has_backward) return has_forward ? Kind::Forward : Kind::Other;
    return has_forward ? Kind::ForwardBackward : Kind::Backward;
  }

  void add_task(std::vector<TaskOutline>& result, int index, bool splits_backward) {
    TaskOutline task = tasks_[index];
    const bool is_in_loop = task.loop != FlatGraph::kNoLoop;
    task.kind = is_in_loop ? kind_by_direction(task) : kind_by_work(task);
    std::set<NodeId> late;
    if (!is_in_loop) {
      late = work_after_sending(index);
    } else if (splits_backward && task.kind != Kind::Forward) {
      late = weight_gradients(index);
    }
    TaskOutline rest = task;
    if (is_in_loop) rest.kind = Kind::WeightGradient;
    std::erase_if(task.nodes, [&](NodeId id) { return late.contains(id); });
    std::erase_if(rest.nodes, [&](NodeId id) { return !late.contains(id); });
    result.push_back(std::move(task));
    if (!rest.nodes.empty()) result.push_back(std::move(rest));
  }

  // A few nodes may run in the other pass than they were written in, so a loop's tasks go by where
  // a microbatch turns back.
  Kind kind_by_direction(const TaskOutline& task) const {
    int turn = task.visit;
    for (const TaskOutline& other : tasks_) {
      if (other.loop != task.loop || other.nodes.empty()) continue;
      if (std::pair(-other.chunk, other.visit) < std::pair(-tasks_[turn].chunk, turn)) {
        turn = other.visit;
      }
    }
    if (task.visit != turn) return task.visit < turn ? Kind::Forward : Kind::Backward;
    return units_.has_backward ? Kind::ForwardBackward : Kind::Forward;
  }

  const FlatGraph& flat_;
  const Graph& graph_;
  const Units& units_;
  const Assignment& assignment_;
  std::vector<std::vector<NodeId>> before_;  // by node: the Placed nodes of its loop that it reads
  std::vector<std::vector<NodeId>> after_;
  std::vector<int> task_of_;
  std::vector<TaskOutline> tasks_;
  std::map<std::pair<int, int>, std::vector<int>> visits_;  // by loop and place: the tasks there
};

}  // namespace

std::vector<TaskOutline> form_tasks(const FlatGraph& flat, const Units& units,
                                    const Assignment& assignment, bool splits_backward) {
  return TaskFormer(flat, units, assignment).run(splits_backward);
}

}  // namespace shardwise::compiler
