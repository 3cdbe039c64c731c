#pragma once

#include <cstdint>
#include <span>
#include <string_view>

namespace shardwise {

// The share of a GPU's memory that a program may use. The driver, NCCL and cuDNN need the rest.
constexpr double kUsableMemoryShare = 0.95;

// An NVIDIA GPU in a host of eight, by its data sheet. Rates are peaks, per device and second.
struct GpuModel {
  std::string_view name;         // as Hardware::named takes it
  std::string_view device_kind;  // as the driver reports it
  int compute_capability = 0;    // 90 stands for 9.0
  int multiprocessors = 0;
  int64_t memory_bytes = 0;  // all that the driver reports

  double half_flops = 0;     // of dense bfloat16 and float16 products, on the tensor cores
  double float32_flops = 0;  // on the ordinary cores, since products never use TF32
  double float64_flops = 0;  // of products, on the tensor cores

  // Bandwidths are in bytes a second. Links are rated in one direction.
  double memory_bandwidth = 0;
  double nvlink_bandwidth = 0;
  double network_bandwidth = 0;

  // The share of its peak that a large product keeps up through a training step.
  double sustained_share = 0;

  int64_t usable_bytes() const {
    return static_cast<int64_t>(kUsableMemoryShare * static_cast<double>(memory_bytes));
  }
};

std::span<const GpuModel> gpu_models();

// Returns null if no model has that name.
const GpuModel* gpu_named(std::string_view name);

// The model with the same chip as a device of that kind, or null. Another board of that chip, such
// as "NVIDIA H100 PCIe", has the model's compute capability, but its own memory and lower rates.
const GpuModel* gpu_of_kind(std::string_view device_kind);

}  // namespace shardwise
