#pragma once

#include <string>

#include "backends/cpu/task.h"

// With SHARDWISE_TIMINGS=1, the time of tasks is added up by label and printed at exit.
namespace shardwise::cpu {

bool timings_are_on();

TaskPtr timed(TaskPtr task, const std::string& label);

// "loop add multiply", "dot float32[8,64] x float32[64,32] -> float32[8,32]", "softmax".
std::string label_of(const Binding& binding);

}  // namespace shardwise::cpu
