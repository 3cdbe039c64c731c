#pragma once

#include "runtime/backend.h"
#include "shardwise/mesh.h"

namespace shardwise::pjrt {

// A plugin's backend, like its library, lasts as long as the process.
Backend& backend_of(const PjrtBackend& plugin);

// Of all plugins that have been loaded.
std::vector<Backend*> all_backends();

}  // namespace shardwise::pjrt
