#include "compiler/pipeline/task_graphs.h"

#include <algorithm>
#include <map>
#include <set>
#include <utility>

#include "ir/op.h"

namespace shardwise::compiler {
namespace {

using namespace ir;
using Role = FlatGraph::Role;
using Kind = Pipeline::Task::Kind;

// Whether a loop reads that node's result from memory, though it is Local.
bool is_hoisted(const FlatGraph& flat, NodeId id) {
  const Node& node = flat.graph.node(id);
  return flat.nodes[id].role == Role::Local && flat.nodes[id].loop == FlatGraph::kNoLoop &&
         !node.op->has(kView) && !node.operands.empty();
}

class GraphCollector {
 public:
  GraphCollector(const FlatGraph& flat, const std::vector<TaskOutline>& tasks,
                 const std::vector<bool>& is_dropped)
      : flat_(flat),
        tasks_(tasks),
        is_dropped_(is_dropped),
        task_of_(flat.nodes.size(), kNoTask),
        made_in_(flat.nodes.size(), kNoTask),
        read_in_(flat.graph.value_count(), kNoTask) {
    for (int task = 0; task < std::ssize(tasks); ++task) {
      for (const NodeId id : tasks[task].nodes) {
        if (flat.nodes[id].role == Role::Placed) task_of_[id] = task;
      }
    }
  }

  TaskGraph collect(int task) {
    TaskGraph result;
    for (const NodeId root : tasks_[task].nodes) {
      if (flat_.nodes[root].role == Role::Local) hoisters_[{tasks_[task].stage, root}] = task;
      for (std::vector<NodeId> path = {root}; !path.empty();) {
        const NodeId id = path.back();
        if (made_in_[id] == task) {
          path.pop_back();
          continue;
        }
        const size_t depth = path.size();
        const Values& operands = flat_.graph.node(id).operands;
        for (auto x = operands.rbegin(); x != operands.rend(); ++x) {
          const NodeId from = flat_.graph.producer_id(*x);
          if (made_in_[from] != task && !stored_for(task, *x)) path.push_back(from);
        }
        if (path.size() > depth) continue;
        for (const ValueId x : operands) {
          if (made_in_[flat_.graph.producer_id(x)] == task || read_in_[x] == task) continue;
          read_in_[x] = task;
          result.reads.push_back(stored_for(task, x).value());
        }
        made_in_[id] = task;
        result.nodes.push_back(id);
      }
    }
    return result;
  }

 private:
  // Where a task finds `x`, unless it must compute that.
  std::optional<TaskGraph::Stored> stored_for(int task, ValueId x) const {
    const NodeId id = flat_.graph.producer_id(x);
    const TaskOutline& reader = tasks_[task];
    if (flat_.nodes[id].role == Role::Local) {
      if (reader.loop == FlatGraph::kNoLoop || !is_hoisted(flat_, id)) return std::nullopt;
      return TaskGraph::Stored{x, hoisters_.at({reader.stage, id})};
    }
    if (task_of_[id] == task) return std::nullopt;
    if (!is_dropped_[x] || tasks_[task_of_[id]].stage != reader.stage ||
        tasks_[task_of_[id]].loop != reader.loop) {
      return TaskGraph::Stored{x};
    }
    // A weight gradient comes right after its backward task, whose copy it shares.
    const bool shares = reader.kind == Kind::WeightGradient && made_in_[id] == task - 1;
    return shares ? std::optional(TaskGraph::Stored{x, task - 1}) : std::nullopt;
  }

  const FlatGraph& flat_;
  const std::vector<TaskOutline>& tasks_;
  const std::vector<bool>& is_dropped_;
  std::vector<int> task_of_;                        // by node
  std::vector<int> made_in_;                        // by node: the last task that has computed it
  std::vector<int> read_in_;                        // by value
  std::map<std::pair<int, NodeId>, int> hoisters_;  // by stage and node
};

// The hoisted nodes that a task of a loop reads, through any Local nodes.
void add_hoisted(const FlatGraph& flat, const TaskOutline& task, std::set<NodeId>& hoisted) {
  std::set<NodeId> seen;
  for (std::vector<NodeId> work = task.nodes; !work.empty();) {
    const Node& node = flat.graph.node(work.back());
    work.pop_back();
    for (const ValueId x : node.operands) {
      const NodeId from = flat.graph.producer_id(x);
      if (flat.nodes[from].role != Role::Local || !seen.insert(from).second) continue;
      if (is_hoisted(flat, from)) {
        hoisted.insert(from);
      } else {
        work.push_back(from);
      }
    }
  }
}

}  // namespace

std::vector<TaskGraph> task_graphs(const FlatGraph& flat, const std::vector<TaskOutline>& tasks,
                                   const std::vector<bool>& is_dropped) {
  GraphCollector collector(flat, tasks, is_dropped);
  std::vector<TaskGraph> graphs;
  graphs.reserve(tasks.size());
  for (int task = 0; task < std::ssize(tasks); ++task) graphs.push_back(collector.collect(task));
  return graphs;
}

std::vector<TaskOutline> with_hoisted_work(const FlatGraph& flat, std::vector<TaskOutline> tasks) {
  std::map<int, std::map<int, std::set<NodeId>>> hoisted;  // by segment and stage
  for (const TaskOutline& task : tasks) {
    if (task.loop != FlatGraph::kNoLoop) add_hoisted(flat, task, hoisted[task.segment][task.stage]);
  }
  std::set<std::pair<int, NodeId>> done;  // for an earlier segment
  std::vector<TaskOutline> result;
  for (TaskOutline& task : tasks) {
    for (const auto& [stage, nodes] : std::exchange(hoisted[task.segment], {})) {
      TaskOutline added{.stage = stage, .segment = task.segment - 1};
      for (const NodeId id : nodes) {
        if (done.emplace(stage, id).second) added.nodes.push_back(id);
      }
      if (!added.nodes.empty()) result.push_back(std::move(added));
    }
    result.push_back(std::move(task));
  }
  return result;
}

}  // namespace shardwise::compiler
