#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "program/held.h"
#include "program/names.h"
#include "program/program.h"

namespace shardwise {

struct LiveTensor {
  std::string_view role;  // "input", "donated", "output" or "temporary"
  std::string name;
  std::string source;
  TensorType type;
  Layout layout;
  int64_t bytes = 0;  // on the device
};

// What the fullest device holds. Inputs and outputs stay for the whole run, and so does the arena,
// in which temporaries come and go.
struct MemoryUse {
  int device = 0;
  int64_t peak_bytes = 0;    // the sum of the next three
  int64_t input_bytes = 0;   // with what is held beside the Program
  int64_t output_bytes = 0;  // of those that have no donor
  int64_t arena_bytes = 0;

  std::vector<int64_t> temporary_bytes;  // in use, by instruction

  // The tensors that are live when most memory is first in use, largest first. They leave
  // `gap_bytes` of the arena unused.
  std::vector<LiveTensor> at_peak;
  int64_t gap_bytes = 0;
};

// `names` must name every port, as those of complete_names do.
MemoryUse memory_use(const Program& program, const PortNames& names, const HeldTensors& held);

// The temporaries of the device at `position` when they take most memory. `inputs` has a name,
// which may be empty, for each input.
std::vector<LiveTensor> temporaries_at_peak(const Program& program,
                                            const std::vector<std::string>& inputs, int position);

// Adds what the device holds beside a run on `mesh`, and puts the tensors at the peak in order.
void finish_with_held(const Mesh& mesh, const HeldTensors& held, MemoryUse& use);

}  // namespace shardwise
