#include "backends/pjrt/runs.h"

#include <utility>

#include "backends/pjrt/module/packed.h"

namespace shardwise::pjrt {

Arguments arguments_of(const Client& client, const CompiledProgram& compiled,
                       const std::vector<ArrayPtr>& inputs, const std::byte* packed) {
  const Program& program = *compiled.program;
  Arguments arguments;
  for (const int device : compiled.loaded.devices) {
    std::vector<abi::Buffer*>& list = arguments.lists.emplace_back();
    for (size_t input = 0; input < inputs.size(); ++input) {
      if (program.inputs[input].packed_offset) continue;
      list.push_back(as_pjrt(inputs[input]).written_on(device).get());
    }
    if (program.packed_bytes == 0) continue;
    arguments.packed.push_back(client.upload("launch", device, packed_type(program), packed));
    list.push_back(arguments.packed.back().get());
  }
  return arguments;
}

void pack_arrays(const std::vector<Program::Port>& ports, const std::vector<ArrayPtr>& inputs,
                 std::vector<std::byte>& packed) {
  for (size_t i = 0; i < inputs.size(); ++i) {
    const Program::Port& port = ports[i];
    if (!port.packed_offset || !inputs[i]) continue;
    as_pjrt(inputs[i]).download(whole_box(port.type.shape), packed.data() + *port.packed_offset,
                                dense_strides(port.type.shape, size_of(port.type.dtype)));
  }
}

void take_results(const Loaded& loaded, Run& run, const std::vector<ArrayPtr>& outputs) {
  for (size_t i = 0; i < loaded.devices.size(); ++i) {
    for (size_t result = 0; result < outputs.size(); ++result) {
      Buffer* buffer = as_pjrt(outputs[result]).buffer_on(loaded.devices[i]);
      if (buffer != nullptr) *buffer = std::move(run.results[i][result]);
    }
  }
}

std::vector<FailedInput> failed_among(const std::vector<ArrayPtr>& inputs) {
  std::vector<FailedInput> failed;
  for (int i = 0; i < std::ssize(inputs); ++i) {
    const std::exception_ptr failure = inputs[i] ? as_pjrt(inputs[i]).failure() : nullptr;
    if (failure) failed.push_back({i, failure});
  }
  return failed;
}

std::vector<BadIndex> bad_indices_of(const Client& client, const CompiledProgram& compiled,
                                     const Run& run) {
  const std::vector<BadIndex>& checks = compiled.checks;
  std::vector<BadIndex> bad;
  if (checks.empty()) return bad;
  const TensorType type{DType::Int64, {std::ssize(checks)}};
  Ints found(checks.size());
  for (const std::vector<Buffer>& results : run.results) {
    client.download("launch", results.back(), type, 0, type.bytes(),
                    reinterpret_cast<std::byte*>(found.data()));
    for (size_t i = 0; i < checks.size(); ++i) {
      if (found[i] == kNoBadIndex) continue;
      bad.push_back(checks[i]);
      bad.back().index = found[i] == kNoBadIndex - 1 ? kNoBadIndex : found[i];
    }
  }
  return bad;
}

}  // namespace shardwise::pjrt
