#pragma once

#include "base/hash.h"
#include "compiler/request.h"
#include "program/pipeline/pipeline.h"
#include "program/target.h"

// The compiler's folders include each other in this order only: the shared files at the top,
// simplify/, sharding/, splitting/, scheduling/, search/, pipeline/, and last the files that run
// the passes.
namespace shardwise::compiler {

// Compiling is pure: it touches no device, thread or tensor.
Program compile(const Request& request, const Target& target);

// The same for a mesh with stages.
Pipeline compile_pipeline(const Request& request, const Target& target);

// A digest of everything that changes what `compile` returns, apart from source locations.
Digest cache_key(const Request& request, const Target& target);

}  // namespace shardwise::compiler
