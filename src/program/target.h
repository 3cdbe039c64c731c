#pragma once

#include <cstdint>
#include <string>

#include "ir/graph.h"

namespace shardwise {

// How fast a machine is. Rates are per device and second, and in bytes where they are not flops.
struct Rates {
  double flops = 1e11;
  double memory_bandwidth = 1e10;
  double intra_host = 1e10;  // received from devices of the same host
  double inter_host = 1e10;
  int64_t devices_per_host = INT32_MAX;
};

// What the compiler knows about a backend.
struct Target {
  std::string name;  // stands for all the rest in cache keys

  // Whether a tuned kernel takes this composite whole; if not, it is decomposed. 16-bit floats have
  // been widened to float32 by the time this is asked.
  bool (*has_kernel)(const ir::Graph& graph, const ir::Node& node) = nullptr;

  Rates rates;  // from a fixed table, so that no measurement ever changes a Program

  int max_loop_nodes = 64;  // in one fused loop
  int64_t alignment = 64;   // of temporaries, in bytes
};

}  // namespace shardwise
