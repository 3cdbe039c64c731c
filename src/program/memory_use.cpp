#include "program/memory_use.h"

#include <algorithm>
#include <optional>

#include "base/lists.h"
#include "base/saturating.h"

namespace shardwise {
namespace {

// The sums have more bits than the result, since nothing can be subtracted from a saturated sum.
std::vector<int64_t> temporary_bytes(const Program& program, const DeviceClass& devices) {
  std::vector<__int128> changes(program.instructions.size() + 1);
  for (size_t i = 0; i < program.temporaries.size(); ++i) {
    changes[program.temporaries[i].begin] += devices.lengths[i];
    changes[program.temporaries[i].end + 1] -= devices.lengths[i];
  }
  std::vector<int64_t> bytes(program.instructions.size());
  __int128 sum = 0;
  for (size_t step = 0; step < bytes.size(); ++step) {
    sum += changes[step];
    bytes[step] = static_cast<int64_t>(std::min<__int128>(sum, INT64_MAX));
  }
  return bytes;
}

int first_largest(const std::vector<int64_t>& values) {
  return static_cast<int>(std::max_element(values.begin(), values.end()) - values.begin());
}

std::optional<int> position_in(const Mesh& mesh, int device) {
  const auto position = static_cast<int>(index_of(mesh.devices(), device));
  return position < mesh.size() ? std::optional(position) : std::nullopt;
}

LiveTensor live(std::string_view role, std::string name, const Source& source,
                const TensorType& type, const Layout& layout, int position) {
  return {role, std::move(name), source.to_string(),
          type, layout,          layout.element_count(position) * size_of(type.dtype)};
}

void add_temporaries(const Program& program, const std::vector<std::string>& inputs, int position,
                     std::vector<LiveTensor>& tensors) {
  if (program.instructions.empty()) return;
  const ir::Graph& graph = program.graph;
  const int peak =
      first_largest(temporary_bytes(program, program.classes[program.class_of[position]]));
  std::vector<bool> is_written(graph.value_count());
  for (int step = 0; step <= peak; ++step) {
    for (ir::ValueId result : program.instructions[step].results) is_written[result] = true;
  }
  for (const Temporary& temporary : program.temporaries) {
    if (temporary.begin > peak || temporary.end < peak) continue;
    if (temporary.scratch_bytes > 0) {
      const ir::ValueId result = program.instructions[peak].results[0];
      const TensorType type{DType::UInt8, {temporary.scratch_bytes}};
      tensors.push_back(live("temporary", "scratch of " + origin_of(graph, result, inputs),
                             graph.producer(result).source, type,
                             Layout::replicated(program.mesh, type.shape), position));
    }
    const auto value = std::find_if(temporary.values.rbegin(), temporary.values.rend(),
                                    [&](ir::ValueId each) { return is_written[each]; });
    if (value == temporary.values.rend()) continue;
    tensors.push_back(live("temporary", origin_of(graph, *value, inputs),
                           graph.producer(*value).source, graph.type(*value), graph.layout(*value),
                           position));
  }
  const Instruction& instruction = program.instructions[peak];
  if (instruction.kind == Instruction::Kind::Repeat) {
    add_temporaries(*instruction.body, body_inputs(graph, instruction, inputs), position, tensors);
  }
}

void add_ports(const Program& program, const PortNames& names, int position, MemoryUse& use) {
  std::vector<bool> is_donated(program.inputs.size());
  for (const Program::Port& port : program.outputs) {
    if (port.donor) is_donated[*port.donor] = true;
  }
  for (size_t i = 0; i < program.inputs.size(); ++i) {
    const Program::Port& port = program.inputs[i];
    if (port.packed_offset) continue;
    use.at_peak.push_back(live(is_donated[i] ? "donated" : "input", names.inputs[i], {}, port.type,
                               port.layout, position));
    use.input_bytes = saturating_add(use.input_bytes, use.at_peak.back().bytes);
  }
  for (size_t i = 0; i < program.outputs.size(); ++i) {
    const Program::Port& port = program.outputs[i];
    if (port.donor) continue;
    const Source& source = program.graph.producer(program.graph.outputs()[i]).source;
    use.at_peak.push_back(
        live("output", names.outputs[i], source, port.type, port.layout, position));
    use.output_bytes = saturating_add(use.output_bytes, use.at_peak.back().bytes);
  }
}

}  // namespace

MemoryUse memory_use(const Program& program, const PortNames& names, const HeldTensors& held) {
  DeviceBytes bytes(program.mesh, held);
  bytes.add_peak_of(program);
  MemoryUse use{.device = bytes.fullest(), .peak_bytes = bytes.most()};
  use.temporary_bytes.resize(program.instructions.size());
  if (const std::optional<int> position = position_in(program.mesh, use.device)) {
    const DeviceClass& devices = program.classes[program.class_of[*position]];
    use.arena_bytes = devices.arena_bytes;
    use.temporary_bytes = temporary_bytes(program, devices);

    add_temporaries(program, names.inputs, *position, use.at_peak);
    use.gap_bytes = use.arena_bytes;
    for (const LiveTensor& tensor : use.at_peak) {
      use.gap_bytes -= std::min(use.gap_bytes, tensor.bytes);
    }
    add_ports(program, names, *position, use);
  }
  finish_with_held(program.mesh, held, use);
  return use;
}

std::vector<LiveTensor> temporaries_at_peak(const Program& program,
                                            const std::vector<std::string>& inputs, int position) {
  std::vector<LiveTensor> tensors;
  add_temporaries(program, inputs, position, tensors);
  return tensors;
}

void finish_with_held(const Mesh& mesh, const HeldTensors& held, MemoryUse& use) {
  for (const HeldTensor& tensor : held) {
    const std::optional<int> position = position_in(tensor.layout.mesh, use.device);
    if (!position || !share_backend(tensor.layout.mesh, mesh)) continue;
    use.at_peak.push_back(live("input", tensor.name, {}, tensor.type, tensor.layout, *position));
    use.input_bytes = saturating_add(use.input_bytes, use.at_peak.back().bytes);
  }
  std::erase_if(use.at_peak, [](const LiveTensor& tensor) { return tensor.bytes == 0; });
  std::stable_sort(use.at_peak.begin(), use.at_peak.end(),
                   [](const LiveTensor& a, const LiveTensor& b) { return a.bytes > b.bytes; });
}

}  // namespace shardwise
