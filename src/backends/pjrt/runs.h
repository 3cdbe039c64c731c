#pragma once

#include <string_view>
#include <vector>

#include "backends/pjrt/launchable.h"
#include "backends/pjrt/pjrt_array.h"

// The two ends of a run of a Program, whether it is a launch or a task of a pipeline.
namespace shardwise::pjrt {

struct Arguments {
  std::vector<std::vector<abi::Buffer*>> lists;  // by device of this process
  std::vector<Buffer> packed;                    // what the lists end with
};

Arguments arguments_of(const Client& client, const CompiledProgram& compiled,
                       const std::vector<ArrayPtr>& inputs, const std::byte* packed);

// Copies each array that was given for a packed input to that input's place. It throws no failure
// of theirs, which is only the run's to pass on.
void pack_arrays(const std::vector<Program::Port>& ports, const std::vector<ArrayPtr>& inputs,
                 std::vector<std::byte>& packed);

// Moves the first results of each device into `outputs`, where these lie on that device.
void take_results(const Loaded& loaded, Run& run, const std::vector<ArrayPtr>& outputs);

// These are for a run whose inputs have been written, and for one that has ended.
std::vector<FailedInput> failed_among(const std::vector<ArrayPtr>& inputs);
std::vector<BadIndex> bad_indices_of(const Client& client, const CompiledProgram& compiled,
                                     const Run& run);

}  // namespace shardwise::pjrt
