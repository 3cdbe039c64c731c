#include "compiler/pipeline/flat_graph.h"

#include <algorithm>
#include <map>
#include <utility>

#include "base/dtype.h"
#include "base/lists.h"
#include "compiler/rewrite.h"
#include "compiler/scheduling/fuse.h"
#include "compiler/splitting/part_loop.h"
#include "ir/ops.h"
#include "program/cost.h"
#include "program/views.h"
#include "program/work.h"

namespace shardwise::compiler {
namespace {

using namespace ir;
using Role = FlatGraph::Role;
using Bodies = std::map<NodeId, std::shared_ptr<const Unscheduled>>;

Bodies bodies_of(const Unscheduled& parent) {
  Bodies bodies;
  const Graph& graph = parent.program.graph;
  for (NodeId id = 0; id < graph.node_count(); ++id) {
    if (graph.node(id).is(ops::repeat)) bodies.emplace(id, parent.bodies.at(bodies.size()));
  }
  return bodies;
}

// The time of each node, as if no exchange were hidden. The nodes of a fusion share its time.
class NodeTimes {
 public:
  NodeTimes(const Target& target, int devices)
      : target_(target), costs_(with_a_core_each(target.rates, devices)) {}

  const std::vector<double>& of(const Unscheduled& unscheduled) {
    if (const auto found = known_.find(&unscheduled); found != known_.end()) return found->second;
    const Graph& graph = unscheduled.program.graph;
    const Bodies bodies = bodies_of(unscheduled);
    std::vector<double> times(graph.node_count());
    for (const Instruction& instruction : fuse(graph, target_)) {
      double seconds = 0;
      if (instruction.kind == Instruction::Kind::Repeat) {
        for (const double part : of(*bodies.at(instruction.nodes[0]))) seconds += part;
        seconds *= static_cast<double>(trips_of(graph, instruction));
      } else {
        seconds = costs_.seconds(graph, instruction);
      }
      const auto count = static_cast<double>(instruction.nodes.size());
      for (const NodeId id : instruction.nodes) times[id] += seconds / count;
    }
    return known_[&unscheduled] = std::move(times);
  }

 private:
  const Target& target_;
  CostModel costs_;
  std::map<const Unscheduled*, std::vector<double>> known_;
};

// Whether a loop only counts its trips in that carry.
bool is_trip_count(const Graph& body, size_t carry) {
  const ValueId given = body.inputs()[carry];
  const Node& next = body.producer(body.outputs()[carry]);
  return body.type(given) == TensorType{DType::Int64, {}} && next.is(ops::add) &&
         std::ranges::any_of(next.operands, [&](ValueId x) { return x == given; }) &&
         std::ranges::any_of(next.operands,
                             [&](ValueId x) { return body.producer(x).is(ops::constant); });
}

class Flattener {
 public:
  Flattener(const Unscheduled& step, const Target& target)
      : step_(step),
        outer_(step.program.graph),
        uses_(use_counts(outer_)),
        times_(target, step.program.mesh.size()),
        now_(outer_.value_count(), kNoValue) {}

  FlatGraph run() {
    for (const ValueId input : outer_.inputs()) {
      now_[input] = flat_.graph.add_input(outer_.type(input));
      flat_.graph.set_layout(now_[input], outer_.layout(input));
      flat_.nodes.push_back({Role::Input});
    }
    const Bodies bodies = bodies_of(step_);
    const std::vector<bool> is_deferred = first_values_of_loops();
    for (NodeId id = 0; id < outer_.node_count(); ++id) {
      const Node& node = outer_.node(id);
      if (first_part_of(node)) {
        add_loop(node, *bodies.at(id));
      } else if (!node.is(ops::parameter) && !is_deferred[id]) {
        add_node(step_, bodies, id, now_, FlatGraph::kNoLoop);
      }
    }
    Values outputs;
    for (const ValueId output : outer_.outputs()) outputs.push_back(with_own_task(now_[output]));
    flat_.graph.set_outputs(std::move(outputs));
    const Program& program = step_.program;
    flat_.signature = {.mesh = program.mesh,
                       .inputs = program.inputs,
                       .outputs = program.outputs,
                       .packed_bytes = program.packed_bytes,
                       .platform = program.platform};
    return std::move(flat_);
  }

 private:
  // By node. `lower` has made each of them a copy, which add_loop may be able to do without.
  std::vector<bool> first_values_of_loops() const {
    std::vector<bool> is_first(outer_.node_count());
    for (const Node& node : outer_.nodes()) {
      for (size_t i = 0; first_part_of(node) && i < node.results.size(); ++i) {
        ensure(outer_.producer(node.operands[i]).is(ops::copy) && uses_[node.operands[i]] == 1,
               "a carry does not start as a copy of its own");
        is_first[outer_.producer_id(node.operands[i])] = true;
      }
    }
    return is_first;
  }

  int first_segment_after(const Values& operands) const {
    int segment = 0;
    for (const ValueId x : operands) segment = std::max(segment, flat_.info_of(x).segment);
    return segment;
  }

  void add_node(const Unscheduled& parent, const Bodies& bodies, NodeId id, Values& now, int loop) {
    const Graph& graph = parent.program.graph;
    const Node& node = graph.node(id);
    Values operands = node.operands;
    for (ValueId& operand : operands) operand = now[operand];
    const int segment =
        loop == FlatGraph::kNoLoop ? first_segment_after(operands) : flat_.loops[loop].segment;
    const Values results = copy_node(graph, flat_.graph, node, operands);
    for (size_t i = 0; i < results.size(); ++i) now[node.results[i]] = results[i];
    flat_.nodes.push_back({Role::Placed, loop, segment, times_.of(parent)[id],
                           node.is(ops::repeat) ? bodies.at(id) : nullptr});
  }

  ValueId add_like(const Op& op, ValueId x, FlatGraph::NodeInfo info) {
    Graph& graph = flat_.graph;
    const NodeId id = graph.add(op, {x}, {}, {graph.type(x)}, graph.producer(x).source);
    graph.set_layout(graph.node(id).results[0], graph.layout(x));
    flat_.nodes.push_back(std::move(info));
    return graph.node(id).results[0];
  }

  // No task would make a view of a loop's result.
  ValueId with_own_task(ValueId output) {
    const ValueId base = base_of(flat_.graph, output);
    if (base == output || flat_.info_of(base).role != Role::Result) return output;
    return add_like(ops::copy, output, {.segment = flat_.info_of(base).segment});
  }

  // What a carry starts from, if that is the result of a loop in the last segment of loops.
  std::optional<ValueId> carried_on(ValueId first) const {
    const ValueId source = outer_.producer(first).operands[0];
    const FlatGraph::NodeInfo& info = flat_.info_of(now_[source]);
    const bool is_direct =
        info.role == Role::Result && info.segment == flat_.segments - 1 && uses_[source] == 1;
    return is_direct ? std::optional(now_[source]) : std::nullopt;
  }

  bool can_share_segment(const Node& loop) const {
    if (first_part_of(loop) == 0 || flat_.loops.empty()) return false;
    const FlatGraph::Loop& last = flat_.loops.back();
    if (first_part_of(loop) != last.first_microbatch + last.trips) return false;
    for (size_t i = 0; i < loop.operands.size(); ++i) {
      ValueId x = loop.operands[i];
      if (i < loop.results.size()) {
        if (carried_on(x)) continue;
        x = outer_.producer(x).operands[0];
      }
      if (flat_.info_of(now_[x]).segment > last.segment) return false;
    }
    return true;
  }

  void add_loop(const Node& node, const Unscheduled& unscheduled) {
    const Graph& body = unscheduled.program.graph;
    const bool shares = can_share_segment(node);
    const int segment = shares ? flat_.segments - 2 : flat_.segments;
    const int loop = static_cast<int>(flat_.loops.size());
    flat_.loops.push_back({node.attrs.integer("trips"), first_part_of(node).value(), segment});

    Values now(body.value_count(), kNoValue);
    std::map<size_t, FlatGraph::Carry> carries;
    for (size_t i = 0; i < node.operands.size(); ++i) {
      const ValueId operand = node.operands[i];
      ValueId& inside = now[body.inputs()[i]];
      if (i >= node.results.size()) {
        inside = now_[operand];
      } else if (is_trip_count(body, i)) {
        inside = add_like(ops::barrier, now_[outer_.producer(operand).operands[0]],
                          {Role::Trip, loop, segment});
      } else {
        const std::optional<ValueId> earlier = shares ? carried_on(operand) : std::nullopt;
        if (!earlier) add_node(step_, {}, outer_.producer_id(operand), now_, FlatGraph::kNoLoop);
        const ValueId first = earlier.value_or(now_[operand]);
        inside = add_like(ops::barrier, first, {Role::Carry, loop, segment});
        carries[i] = {first, inside};
      }
    }
    flat_.segments = segment + 2;

    const NodeId begin = flat_.graph.node_count();
    const Bodies bodies = bodies_of(unscheduled);
    for (NodeId id = 0; id < body.node_count(); ++id) {
      if (!body.node(id).is(ops::parameter)) add_node(unscheduled, bodies, id, now, loop);
    }
    std::vector<FlatGraph::Carry*> carry_of(flat_.graph.value_count());
    for (auto& [index, carry] : carries) carry_of[carry.given] = &carry;
    for (NodeId id = begin; id < flat_.graph.node_count(); ++id) {
      const Node& update = flat_.graph.node(id);
      const auto from =
          std::ranges::find_if(update.operands, [&](ValueId x) { return carry_of[x]; });
      if (from == update.operands.end()) continue;
      carry_of[*from]->updates.push_back(id);
      for (const ValueId y : update.results) carry_of[y] = carry_of[*from];
    }
    for (auto& [index, carry] : carries) {
      carry.next = now[body.outputs()[index]];
      add_once(carry.updates, flat_.graph.producer_id(base_of(flat_.graph, carry.next)));
      carry.last = now_[node.results[index]] =
          add_like(ops::barrier, carry.next, {.role = Role::Result, .segment = segment + 1});
      flat_.carries.push_back(std::move(carry));
    }
  }

  const Unscheduled& step_;
  const Graph& outer_;
  const std::vector<int> uses_;
  NodeTimes times_;
  Values now_;  // by value of the outer graph
  FlatGraph flat_;
};

}  // namespace

int64_t FlatGraph::runs_of(NodeId id) const {
  return nodes[id].loop == kNoLoop ? 1 : loops[nodes[id].loop].trips;
}

int64_t FlatGraph::bytes_of(ValueId value) const {
  return graph.layout(value).largest_box() * size_of(graph.dtype(value));
}

bool is_heavy_or_loop(const Node& node) { return node.op->has(kHeavy) || node.is(ops::repeat); }

bool keeps_elements(const Node& node) {
  return node.op->has(kElementwise) || node.op->has(kView) || node.is(ops::exchange);
}

FlatGraph flatten(const Unscheduled& step, const Target& target) {
  return Flattener(step, target).run();
}

}  // namespace shardwise::compiler
