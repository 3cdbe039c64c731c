#include "mesh/hardware.h"

#include <cmath>

#include "base/error.h"

namespace shardwise {

std::string Hardware::to_string() const {
  return fmt::format(
      "Hardware(flops={}, memory_bandwidth={}, devices_per_host={}, intra_host={}, inter_host={})",
      flops, memory_bandwidth, devices_per_host, intra_host, inter_host);
}

void check_hardware(const Hardware& hardware) {
  const auto check = [](const char* name, double figure) {
    if (std::isfinite(figure) && figure > 0) return;
    fail<ShardingError>("Hardware: {} is {}. Give a finite number above 0.", name, figure);
  };
  check("flops", hardware.flops);
  check("memory_bandwidth", hardware.memory_bandwidth);
  check("devices_per_host", static_cast<double>(hardware.devices_per_host));
  check("intra_host", hardware.intra_host);
  check("inter_host", hardware.inter_host);
}

void check_can_run(std::string_view op, const Mesh& mesh) {
  if (!mesh.backend()) return;
  fail<StateError>(
      "{}: {} is for planning only, and holds and runs nothing. Read the plan of "
      "jit(f).compile(...), or use a mesh without a Hardware backend.",
      op, mesh.to_string());
}

}  // namespace shardwise
