#pragma once

#include "runtime/backend.h"

namespace shardwise::cpu {

// The process's CPU backend. Its threads start with the first work that needs them.
Backend& backend();

}  // namespace shardwise::cpu
