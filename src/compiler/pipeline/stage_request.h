#pragma once

#include <optional>
#include <vector>

#include "compiler/request.h"

namespace shardwise::compiler {

// The stages that a request has asked for, by input and by output.
struct Pins {
  std::vector<std::optional<int>> inputs;
  std::vector<std::optional<int>> outputs;
};

// An input is pinned if it lies on a stage. An output is pinned if it is wanted on one, if it is
// constrained to one, or if it is laid out like a pinned input. A donor and its heir share a stage.
Pins pins_of(const Request& request);

// The same request for the plain mesh of the first stage, as if that had to do all the work.
Request on_first_stage(Request request);

}  // namespace shardwise::compiler
