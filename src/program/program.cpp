#include "program/program.h"

#include <fmt/format.h>

#include "base/saturating.h"
#include "ir/grouped.h"
#include "ir/op.h"
#include "program/ragged.h"

namespace shardwise {
namespace {

std::string describe(const Program& program, const Storage& storage) {
  switch (storage.kind) {
    case Storage::Kind::Output:
      return fmt::format("output {}", storage.index);
    case Storage::Kind::Temporary:
      return fmt::format("arena {}", program.classes[0].offsets[storage.index]);
    default:
      return "nowhere";
  }
}

std::string describe(const Program& program, const Instruction& instruction) {
  if (instruction.kind == Instruction::Kind::ExchangeStart) return "start";
  const ir::Graph& graph = program.graph;
  if (instruction.kind == Instruction::Kind::ExchangeWait) {
    return fmt::format("wait {}", exchange_of(graph, graph.node(instruction.nodes[0])).kind());
  }
  std::vector<std::string_view> names;
  names.reserve(instruction.nodes.size());
  for (ir::NodeId id : instruction.nodes) names.push_back(graph.node(id).op->name);
  if (instruction.kind == Instruction::Kind::Repeat) {
    return fmt::format("repeat {{\n{}}}", to_string(*instruction.body));
  }
  if (instruction.kind == Instruction::Kind::Kernel) return std::string(names[0]);
  return fmt::format("fusion({})", fmt::join(names, " "));
}

}  // namespace

int64_t peak_bytes(const Program& program, const DeviceClass& devices) {
  int64_t total = devices.arena_bytes;
  for (const auto* ports : {&program.inputs, &program.outputs}) {
    for (const Program::Port& port : *ports) {
      if (port.packed_offset || port.donor) continue;
      const int64_t bytes = port.layout.element_count(devices.position) * size_of(port.type.dtype);
      total = saturating_add(total, bytes);
    }
  }
  return total;
}

int64_t peak_bytes(const Program& program) {
  int64_t peak = 0;
  for (const DeviceClass& devices : program.classes) {
    peak = std::max(peak, peak_bytes(program, devices));
  }
  return peak;
}

Exchange exchange_of(const ir::Graph& graph, const ir::Node& node) {
  if (node.is(ir::ops::ragged_exchange)) {
    return even_all_to_all(graph, node, ir::LocalSizes::Device::Average);
  }
  AxisSet reduced = 0;
  for (int64_t axis : node.attrs.ints("reduced")) reduced |= AxisSet{1} << axis;
  return {graph.layout(node.operands[0]), graph.layout(node.results[0]), reduced,
          node.attrs.get<Reducer>("reducer")};
}

std::vector<std::optional<std::string>> spread_faults(const Program& program,
                                                      const std::vector<Fault>& faults) {
  const ir::Graph& graph = program.graph;
  std::vector<const Fault*> fault_of(graph.node_count());
  for (const Fault& fault : faults) {
    if (fault_of[fault.node] == nullptr) fault_of[fault.node] = &fault;
  }
  // A fault upstream is the cause, so it goes before the node's own.
  for (ir::NodeId id = 0; id < graph.node_count(); ++id) {
    for (ir::ValueId operand : graph.node(id).operands) {
      if (const Fault* upstream = fault_of[graph.producer_id(operand)]) {
        fault_of[id] = upstream;
        break;
      }
    }
  }
  std::vector<std::optional<std::string>> messages(graph.outputs().size());
  for (size_t i = 0; i < messages.size(); ++i) {
    const Fault* fault = fault_of[graph.producer_id(graph.outputs()[i])];
    if (fault != nullptr) messages[i] = fault->message;
  }
  return messages;
}

std::string to_string(const Program& program) {
  std::string text;
  for (const Instruction& instruction : program.instructions) {
    text += describe(program, instruction);
    for (ir::ValueId operand : instruction.operands) text += fmt::format(" %{}", operand);
    for (ir::ValueId result : instruction.results) {
      text += fmt::format("{} %{} in {}", result == instruction.results[0] ? " ->" : ",", result,
                          describe(program, program.storage[result]));
    }
    text += "\n";
  }
  return text + fmt::format("arena of {} bytes\n", program.classes[0].arena_bytes);
}

}  // namespace shardwise
