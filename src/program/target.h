#pragma once

#include <cstdint>
#include <string>

#include "ir/graph.h"

namespace shardwise {

// What the compiler knows about a backend.
struct Target {
  std::string name;  // stands for all the rest in cache keys

  // Whether a tuned kernel takes this composite whole; if not, it is decomposed. 16-bit floats have
  // been widened to float32 by the time this is asked.
  bool (*has_kernel)(const ir::Graph& graph, const ir::Node& node) = nullptr;

  int max_loop_nodes = 64;  // in one fused loop
  int64_t alignment = 64;   // of temporaries, in bytes
};

}  // namespace shardwise
