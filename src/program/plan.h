#pragma once

#include <memory>
#include <string>

#include "program/held.h"
#include "program/names.h"
#include "program/pipeline/pipeline.h"
#include "program/target.h"
#include "shardwise/plan.h"

namespace shardwise {

// Making a Plan is cheap: its figures are worked out when they are first asked for.
Plan make_plan(std::shared_ptr<const Program> program, const Target& target, PortNames names = {},
               HeldTensors held = {});
Plan make_plan(std::shared_ptr<const Pipeline> pipeline, const Target& target, PortNames names = {},
               HeldTensors held = {});

// For an error message: the largest tensors that the fullest device holds at its peak, one per
// line, each indented. The last line has no line break.
//
//     8.0 MiB  output     result[1]  float32 (2048, 2048)  (x, None)  train.py:12
std::string describe_largest_tensors(const Program& program, const PortNames& names = {},
                                     const HeldTensors& held = {});
std::string describe_largest_tensors(const Pipeline& pipeline, const PortNames& names = {},
                                     const HeldTensors& held = {});

}  // namespace shardwise
