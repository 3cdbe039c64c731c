#include "mesh/gpu_model.h"

#include <algorithm>
#include <array>
#include <cctype>

namespace shardwise {
namespace {

// The sustained shares of the A100 and the H100 follow published training runs. That of the B200 is
// the one that XLA's cost model tabulates.
constexpr GpuModel kA100 = {.name = "a100",
                            .device_kind = "NVIDIA A100-SXM4-80GB",
                            .compute_capability = 80,
                            .multiprocessors = 108,
                            .memory_bytes = 85'100'068'864,
                            .half_flops = 312e12,
                            .float32_flops = 19.5e12,
                            .float64_flops = 19.5e12,
                            .memory_bandwidth = 2.039e12,
                            .nvlink_bandwidth = 300e9,
                            .network_bandwidth = 25e9,
                            .sustained_share = 0.7};

constexpr GpuModel kH100 = {.name = "h100",
                            .device_kind = "NVIDIA H100 80GB HBM3",
                            .compute_capability = 90,
                            .multiprocessors = 132,
                            .memory_bytes = 84'942'979'072,
                            .half_flops = 989e12,
                            .float32_flops = 67e12,
                            .float64_flops = 67e12,
                            .memory_bandwidth = 3.35e12,
                            .nvlink_bandwidth = 450e9,
                            .network_bandwidth = 50e9,
                            .sustained_share = 0.6};

constexpr GpuModel kB200 = {.name = "b200",
                            .device_kind = "NVIDIA B200",
                            .compute_capability = 100,
                            .multiprocessors = 148,
                            .memory_bytes = 191'514'411'008,
                            .half_flops = 2250e12,
                            .float32_flops = 75e12,
                            .float64_flops = 37e12,
                            .memory_bandwidth = 7.7e12,
                            .nvlink_bandwidth = 900e9,
                            .network_bandwidth = 50e9,
                            .sustained_share = 0.7};

constexpr GpuModel with_other_memory(GpuModel chip, std::string_view name,
                                     std::string_view device_kind, int64_t bytes,
                                     double bandwidth) {
  chip.name = name;
  chip.device_kind = device_kind;
  chip.memory_bytes = bytes;
  chip.memory_bandwidth = bandwidth;
  return chip;
}

constexpr std::array kModels = {
    kA100, with_other_memory(kA100, "a100-40gb", "NVIDIA A100-SXM4-40GB", 42'331'013'120, 1.555e12),
    kH100, with_other_memory(kH100, "h200", "NVIDIA H200", 151'397'597'184, 4.8e12),
    kB200,
};

// Whether `part` is in `text` with no digit after it, so that an "RTX A1000" is no "A100".
bool mentions(std::string_view text, std::string_view part) {
  const size_t begin = text.find(part);
  if (begin == std::string_view::npos) return false;
  const std::string_view rest = text.substr(begin + part.size());
  return rest.empty() || std::isdigit(static_cast<unsigned char>(rest.front())) == 0;
}

}  // namespace

std::span<const GpuModel> gpu_models() { return kModels; }

const GpuModel* gpu_named(std::string_view name) {
  const auto* const found = std::ranges::find(kModels, name, &GpuModel::name);
  return found == kModels.end() ? nullptr : found;
}

const GpuModel* gpu_of_kind(std::string_view device_kind) {
  if (mentions(device_kind, "A100")) {
    return gpu_named(mentions(device_kind, "40GB") ? "a100-40gb" : "a100");
  }
  if (mentions(device_kind, "H100")) return gpu_named("h100");
  if (mentions(device_kind, "H200")) return gpu_named("h200");
  if (mentions(device_kind, "B200")) return gpu_named("b200");
  return nullptr;
}

}  // namespace shardwise
