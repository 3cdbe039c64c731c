#include "base/error.h"
#include "compiler/compile.h"

namespace shardwise::compiler {

Pipeline compile_pipeline(const Request&, const Target&) { fail<StateError>("not yet"); }

}  // namespace shardwise::compiler
