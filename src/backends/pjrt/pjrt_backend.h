#pragma once

#include "runtime/backend.h"
#include "shardwise/mesh.h"

namespace shardwise::pjrt {

Backend& backend_of(const PjrtBackend& plugin);

}  // namespace shardwise::pjrt
