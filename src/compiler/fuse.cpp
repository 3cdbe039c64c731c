#include "compiler/fuse.h"

#include <algorithm>
#include <numeric>

#include "ir/ops.h"

namespace shardwise::compiler {
namespace {

using namespace ir;

bool is_elementwise(const Node& node) { return node.op->has(kElementwise); }

// A node's depth is the most trips through memory on any path from it to an output. No path leaves
// a depth and comes back to it, so loops within one depth cannot come to wait for each other.
std::vector<int> depths_of(const Graph& graph) {
  std::vector<int> depths(graph.node_count());
  for (NodeId id = graph.node_count(); id-- > 0;) {
    const Node& node = graph.node(id);
    for (ValueId operand : node.operands) {
      const NodeId producer = graph.producer_id(operand);
      const bool can_fuse =
          is_elementwise(graph.node(producer)) && (is_elementwise(node) || node.is(ops::reduce));
      depths[producer] = std::max(depths[producer], depths[id] + (can_fuse ? 0 : 1));
    }
  }
  return depths;
}

// For each elementwise node, one node of those that it is connected to at its own depth.
std::vector<NodeId> leaders_of(const Graph& graph) {
  const std::vector<int> depths = depths_of(graph);
  std::vector<NodeId> leaders(graph.node_count());
  std::iota(leaders.begin(), leaders.end(), 0);
  const auto find = [&](NodeId id) {
    while (leaders[id] != id) id = leaders[id] = leaders[leaders[id]];
    return id;
  };
  for (NodeId id = 0; id < graph.node_count(); ++id) {
    if (!is_elementwise(graph.node(id))) continue;
    for (ValueId operand : graph.node(id).operands) {
      const NodeId producer = graph.producer_id(operand);
      if (is_elementwise(graph.node(producer)) && depths[producer] == depths[id]) {
        leaders[find(id)] = find(producer);
      }
    }
  }
  for (NodeId id = 0; id < graph.node_count(); ++id) leaders[id] = find(id);
  return leaders;
}

// Puts each node that takes a step in an instruction, and says which.
std::vector<int> group(const Graph& graph, const Target& target,
                       std::vector<Instruction>& instructions) {
  const std::vector<NodeId> leaders = leaders_of(graph);
  std::vector<int> home(graph.node_count(), -1);
  std::vector<int> open_loop(graph.node_count(), -1);  // by leader
  const auto open = [&](Instruction::Kind kind) {
    instructions.push_back({kind});
    return static_cast<int>(instructions.size()) - 1;
  };
  const auto join = [&](NodeId id, int instruction) {
    instructions[home[id] = instruction].nodes.push_back(id);
  };

  for (NodeId id = 0; id < graph.node_count(); ++id) {
    const Node& node = graph.node(id);
    if (is_elementwise(node)) {
      int& loop = open_loop[leaders[id]];
      // One place is kept for a reduction.
      if (loop < 0 || std::ssize(instructions[loop].nodes) + 1 >= target.max_loop_nodes) {
        loop = open(Instruction::Kind::Loop);
      }
      join(id, loop);
    } else if (node.is(ops::exchange)) {
      join(id, open(Instruction::Kind::ExchangeStart));
    } else if (node.is(ops::repeat)) {
      join(id, open(Instruction::Kind::Repeat));
    } else if (!node.op->has(kView) && !node.is(ops::parameter) && !node.is(ops::constant) &&
               !node.is(ops::reduce)) {
      join(id, open(Instruction::Kind::Kernel));
    }
  }
  // A reduction needs nothing but its operand, so it can always end the loop that makes that.
  for (NodeId id = 0; id < graph.node_count(); ++id) {
    if (!graph.node(id).is(ops::reduce)) continue;
    const NodeId producer = graph.producer_id(graph.node(id).operands[0]);
    const bool can_fuse = is_elementwise(graph.node(producer)) &&
                          is_elementwise(graph.node(instructions[home[producer]].nodes.back()));
    join(id, can_fuse ? home[producer] : open(Instruction::Kind::Loop));
  }
  return home;
}

}  // namespace

std::vector<Instruction> fuse(const Graph& graph, const Target& target) {
  std::vector<Instruction> instructions;
  const std::vector<int> home = group(graph, target, instructions);

  std::vector<bool> is_stored(graph.value_count());
  for (ValueId output : graph.outputs()) is_stored[output] = true;
  for (NodeId id = 0; id < graph.node_count(); ++id) {
    for (ValueId operand : graph.node(id).operands) {
      if (home[graph.producer_id(operand)] != home[id]) is_stored[operand] = true;
    }
  }
  for (Instruction& instruction : instructions) {
    const bool is_loop = instruction.kind == Instruction::Kind::Loop;
    for (NodeId id : instruction.nodes) {
      for (ValueId operand : graph.node(id).operands) {
        const bool is_inside = home[graph.producer_id(operand)] == home[id];
        if (!is_loop || (!is_inside && !contains(instruction.operands, operand))) {
          instruction.operands.push_back(operand);
        }
      }
      for (ValueId result : graph.node(id).results) {
        if (!is_loop || is_stored[result]) instruction.results.push_back(result);
      }
    }
  }
  return instructions;
}

}  // namespace shardwise::compiler
