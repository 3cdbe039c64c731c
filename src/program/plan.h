#pragma once

#include <memory>
#include <string>
#include <vector>

#include "program/program.h"
#include "program/target.h"
#include "shardwise/plan.h"

namespace shardwise {

// What the user calls a Program's inputs and outputs, such as "params['wte']". One that is missing
// or empty is shown as "input 3" or "output 0".
struct PortNames {
  std::vector<std::string> inputs;
  std::vector<std::string> outputs;
};

// Cheap: the figures are worked out when they are first asked for.
Plan make_plan(std::shared_ptr<const Program> program, const Target& target, PortNames names = {});

// For an error message: the largest tensors that the fullest device holds at its peak, one per
// line, each indented. The last line has no line break.
//
//     8.0 MiB  float32 (2048, 2048), split (x, _)  output 1, from train.py:12
std::string describe_largest_tensors(const Program& program, const PortNames& names = {});

}  // namespace shardwise
