#pragma once

#include "compiler/request.h"
#include "program/program.h"
#include "program/target.h"

namespace shardwise::compiler {

// Compiles a request whose batch, if it has one, is no longer to be split.
using CompileWhole = Program (*)(const Request& request, const Target& target);

// The Program for the request's count of microbatches or, for ir::kFastestCount, the fastest that
// was found within the memory limit. If none fits, it is the leaner of one part and the most, so
// its peak is a limit that this function meets.
Program compile_in_microbatches(const Request& request, const Target& target, CompileWhole compile);

}  // namespace shardwise::compiler
