#include "backends/cpu/run/accumulation.h"

#include <algorithm>
#include <tuple>

#include "ir/ops.h"
#include "program/views.h"

namespace shardwise::cpu {

std::optional<ir::ValueId> sum_added_to(const Program& program, size_t index) {
  if (index + 1 >= program.instructions.size()) return std::nullopt;
  const ir::Graph& graph = program.graph;
  const Instruction& dot = program.instructions[index];
  const Instruction& add = program.instructions[index + 1];
  if (!graph.node(dot.nodes[0]).is(ir::ops::dot) || add.kind != Instruction::Kind::Fused ||
      add.nodes.size() != 1 || !graph.node(add.nodes[0]).is(ir::ops::add)) {
    return std::nullopt;
  }
  const ir::ValueId product = dot.results[0];
  const Storage& storage = program.storage[product];
  if (add.operands.size() != 2 || !contains(add.operands, product) ||
      storage.kind != Storage::Kind::Temporary ||
      program.temporaries[storage.index].end != static_cast<int>(index) + 1) {
    return std::nullopt;
  }
  const ir::ValueId sum = add.operands[add.operands[0] == product ? 1 : 0];
  const auto shares_memory = [&](ir::ValueId value) {
    return base_of(graph, value) == base_of(graph, sum);
  };
  if (shares_memory(product) || std::ranges::any_of(dot.operands, shares_memory))
    return std::nullopt;
  return sum;
}

bool adds_in_place(const BodyFrame& frame, const Instruction& add, ir::ValueId sum, int position) {
  const auto place = [&](ir::ValueId value) {
    const LocalView view = frame.locate(value, position);
    return std::tuple(view.block, view.index, view.offset, view.strides);
  };
  return place(sum) == place(add.results[0]);
}

}  // namespace shardwise::cpu
