#include "compiler/scheduling/footprint.h"

#include <algorithm>

#include "compiler/scheduling/donation.h"
#include "ir/ops.h"
#include "program/views.h"

namespace shardwise::compiler {

using ir::ValueId;

Footprint::Footprint(const ir::Graph& graph) : graph_(graph), bytes_(graph.value_count()) {
  // This cap is far beyond any machine, and small enough that sums cannot overflow.
  const int64_t most = INT64_MAX / 4 / (graph.value_count() + 1);
  const std::vector<bool> is_unstored = unstored_iotas(graph);
  for (const ir::Node& node : graph.nodes()) {
    if (node.is(ir::ops::parameter) || node.is(ir::ops::constant)) continue;
    if (is_unstored[node.results[0]]) continue;
    for (ValueId result : node.results) {
      bytes_[result] =
          std::min(most, graph.layout(result).largest_box() * size_of(graph.dtype(result)));
    }
  }
  for (ValueId output : graph.outputs()) bytes_[base_of(graph, output)] = 0;
}

int64_t Footprint::taken_by(const Instruction& instruction) const {
  if (instruction.kind == Instruction::Kind::ExchangeWait) return 0;
  int64_t total = 0;
  for (ValueId result : instruction.results) total += bytes_[result];
  return total;
}

ir::Values Footprint::reads_of(const Instruction& instruction) const {
  ir::Values bases;
  bases.reserve(instruction.operands.size());
  for (ValueId operand : instruction.operands) bases.push_back(base_of(graph_, operand));
  std::sort(bases.begin(), bases.end());
  bases.erase(std::unique(bases.begin(), bases.end()), bases.end());
  return bases;
}

ValueId Footprint::overwritten_by(const Instruction& instruction) const {
  if (!graph_.node(instruction.nodes[0]).op->has(ir::kOverwrites)) return ir::kNoValue;
  const ValueId base = base_of(graph_, instruction.operands[0]);
  return can_overwrite(graph_, instruction, instruction.results[0], base) ? base : ir::kNoValue;
}

std::vector<int64_t> Footprint::profile(const std::vector<Instruction>& instructions) const {
  const std::vector<int> last_use = last_uses(graph_, instructions);
  std::vector<int64_t> freed(instructions.size());
  for (ValueId value = 0; value < graph_.value_count(); ++value) {
    const int step = last_use[value];
    if (step >= 0 && step < std::ssize(freed)) freed[step] += bytes_[value];
  }
  std::vector<int64_t> live(instructions.size());
  int64_t held = 0;
  for (size_t step = 0; step < instructions.size(); ++step) {
    live[step] = held += taken_by(instructions[step]);
    held -= freed[step];
    if (const ValueId base = overwritten_by(instructions[step]);
        base != ir::kNoValue && last_use[base] == static_cast<int>(step)) {
      live[step] -= std::min(bytes_[base], taken_by(instructions[step]));
    }
    if (const auto& body = instructions[step].body) live[step] += body->classes[0].arena_bytes;
  }
  return live;
}

int64_t scratch_of(const ir::Graph& graph, const Instruction& instruction, const Target& target) {
  const bool may_have_any = instruction.kind == Instruction::Kind::Kernel ||
                            instruction.kind == Instruction::Kind::ExchangeStart;
  if (target.scratch_bytes == nullptr || !may_have_any) return 0;
  return target.scratch_bytes(target.platform, graph, graph.node(instruction.nodes[0]));
}

std::vector<bool> unstored_iotas(const ir::Graph& graph) {
  std::vector<bool> is_unstored(graph.value_count());
  bool has_any = false;
  for (const ir::Node& node : graph.nodes()) {
    if (node.is(ir::ops::iota) && graph.layout(node.results[0]).largest_box() >= kLongIota) {
      has_any = is_unstored[node.results[0]] = true;
    }
    if (!has_any || node.op->has(ir::kView) || node.op->has(ir::kElementwise) ||
        node.is(ir::ops::reduce)) {
      continue;
    }
    for (ValueId operand : node.operands) is_unstored[base_of(graph, operand)] = false;
  }
  for (ValueId output : graph.outputs()) is_unstored[base_of(graph, output)] = false;
  return is_unstored;
}

std::vector<int> last_uses(const ir::Graph& graph, const std::vector<Instruction>& instructions) {
  std::vector<int> steps(graph.value_count(), -1);
  for (int step = 0; step < std::ssize(instructions); ++step) {
    const ir::Values& operands = instructions[step].operands;
    // An exchange that may work in place is done with operand 0 once it has started.
    const bool skips_first = instructions[step].kind == Instruction::Kind::ExchangeWait &&
                             graph.node(instructions[step].nodes[0]).op->has(ir::kInPlace);
    for (size_t i = skips_first ? 1 : 0; i < operands.size(); ++i) {
      steps[base_of(graph, operands[i])] = step;
    }
    for (ValueId result : instructions[step].results) steps[result] = step;
  }
  for (ValueId output : graph.outputs()) steps[base_of(graph, output)] = std::ssize(instructions);
  return steps;
}

}  // namespace shardwise::compiler
