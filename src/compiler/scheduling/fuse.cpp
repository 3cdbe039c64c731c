#include "compiler/scheduling/fuse.h"

#include <algorithm>

#include "compiler/scheduling/fusion_groups.h"
#include "ir/grouped.h"
#include "ir/ops.h"

namespace shardwise::compiler {
namespace {

using namespace ir;

// Puts each node that takes a step in an instruction. Returns that instruction's index by node, or
// -1.
std::vector<int> group(const Graph& graph, const Target& target,
                       std::vector<Instruction>& instructions) {
  const std::vector<NodeId> leaders = FusionGroups(graph).leaders;
  std::vector<int> home(graph.node_count(), -1);
  std::vector<int> open_fusion(graph.node_count(), -1);  // by leader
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
      int& fusion = open_fusion[leaders[id]];
      // One place is kept for a reduction.
      if (fusion < 0 || std::ssize(instructions[fusion].nodes) + 1 >= target.max_fusion_nodes) {
        fusion = open(Instruction::Kind::Fused);
      }
      join(id, fusion);
    } else if (node.is(ops::exchange) || node.is(ops::ragged_exchange)) {
      join(id, open(Instruction::Kind::ExchangeStart));
    } else if (node.is(ops::repeat)) {
      join(id, open(Instruction::Kind::Repeat));
    } else if (!node.op->has(kView) && !node.is(ops::parameter) && !node.is(ops::constant) &&
               !node.is(ops::reduce)) {
      join(id, open(Instruction::Kind::Kernel));
    }
  }
  // A reduction needs nothing but its operand, so it can always end the fusion that makes that
  // operand.
  for (NodeId id = 0; id < graph.node_count(); ++id) {
    if (!graph.node(id).is(ops::reduce)) continue;
    const NodeId producer = graph.producer_id(graph.node(id).operands[0]);
    const bool ends_a_fusion =
        is_elementwise(graph.node(producer)) &&
        is_elementwise(graph.node(instructions[home[producer]].nodes.back()));
    join(id, ends_a_fusion ? home[producer] : open(Instruction::Kind::Fused));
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
    const bool is_fusion = instruction.kind == Instruction::Kind::Fused;
    for (NodeId id : instruction.nodes) {
      for (ValueId operand : graph.node(id).operands) {
        const bool is_inside = home[graph.producer_id(operand)] == home[id];
        if (!is_fusion || (!is_inside && !contains(instruction.operands, operand))) {
          instruction.operands.push_back(operand);
        }
      }
      for (ValueId result : graph.node(id).results) {
        if (!is_fusion || is_stored[result]) instruction.results.push_back(result);
      }
    }
  }
  return instructions;
}

}  // namespace shardwise::compiler
