#include "mesh/hardware.h"

#include <fmt/format.h>

#include <cmath>
#include <vector>

#include "base/error.h"
#include "mesh/gpu_model.h"

namespace shardwise {
namespace {

constexpr int64_t kGpusPerHost = 8;

// What the largest copies and collectives are assumed to sustain of a data sheet's peak.
constexpr double kSustainedMemoryBandwidth = 0.85;
constexpr double kSustainedNvlinkBandwidth = 0.8;
constexpr double kSustainedNetworkBandwidth = 0.9;

const GpuModel& checked_gpu(std::string_view name) {
  if (const GpuModel* gpu = gpu_named(name)) return *gpu;
  std::vector<std::string_view> names;
  for (const GpuModel& gpu : gpu_models()) names.push_back(gpu.name);
  fail<ShardingError>("Hardware: none is named \"{}\". Use one of {}, or give the rates yourself.",
                      name, fmt::join(names, ", "));
}

}  // namespace

Hardware Hardware::named(std::string_view name) {
  const GpuModel& gpu = checked_gpu(name);
  return {.flops = std::round(gpu.sustained_share * gpu.half_flops),
          .memory_bandwidth = std::round(kSustainedMemoryBandwidth * gpu.memory_bandwidth),
          .devices_per_host = kGpusPerHost,
          .intra_host = std::round(kSustainedNvlinkBandwidth * gpu.nvlink_bandwidth),
          .inter_host = std::round(kSustainedNetworkBandwidth * gpu.network_bandwidth),
          .name = std::string(name),
          .memory = gpu.usable_bytes()};
}

// This text also stands for the hardware in hashes and cache keys, so it shows every edit.
std::string Hardware::to_string() const {
  if (gpu_named(name) != nullptr && *this == named(name)) {
    return fmt::format("Hardware.named(\"{}\")", name);
  }
  return fmt::format(
      "Hardware(flops={}, memory_bandwidth={}, devices_per_host={}, intra_host={}, "
      "inter_host={}{}{})",
      flops, memory_bandwidth, devices_per_host, intra_host, inter_host,
      name.empty() ? "" : fmt::format(", name=\"{}\"", name),
      memory == 0 ? "" : fmt::format(", memory={}", memory));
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
  if (hardware.name.empty()) return;
  checked_gpu(hardware.name);
  check("memory", static_cast<double>(hardware.memory));
}

void check_can_run(std::string_view op, const Mesh& mesh) {
  if (!mesh.backend()) return;
  fail<StateError>(
      "{}: {} is for planning only, and holds and runs nothing. Read the plan of "
      "jit(f).compile(...), or use a mesh without a Hardware backend.",
      op, mesh.to_string());
}

}  // namespace shardwise
