#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "shardwise/dtype.h"
#include "shardwise/mesh.h"

namespace shardwise {

// A number for each dtype. A single number converts to the same one for all.
class PerDType {
 public:
  static constexpr size_t kCount = static_cast<size_t>(DType::Float64) + 1;

  PerDType(double all = 0) { numbers_.fill(all); }

  // The numbers that `of(dtype)` gives.
  template <class F>
  static PerDType from(const F& of) {
    PerDType result;
    for (size_t i = 0; i < kCount; ++i) result.numbers_[i] = of(static_cast<DType>(i));
    return result;
  }

  double& operator[](DType dtype) { return numbers_[static_cast<size_t>(dtype)]; }
  double operator[](DType dtype) const { return numbers_[static_cast<size_t>(dtype)]; }
  PerDType operator*(double scale) const {
    return from([&](DType dtype) { return (*this)[dtype] * scale; });
  }

 private:
  std::array<double, kCount> numbers_;
};

// How fast a machine is: all that CostModel needs to know of it. Rates are per device and second,
// and in bytes where they are not arithmetic. The defaults describe an ideal accelerator.
struct Rates {
  PerDType flops = 1e11;  // of a large matmul, by the dtype of its operands

  // Elementwise additions, which cannot use an accelerator's matrix units.
  PerDType operations = flops * (1.0 / 16);

  double memory_bandwidth = 1e10;
  double intra_host = 1e10;  // received from devices of the same host
  double inter_host = 1e10;  // received from other hosts; with shared cores, processes
  int64_t devices_per_host = INT32_MAX;

  // In seconds: what any instruction takes, and what each round of an exchange does.
  double step_latency = 2e-6;
  double intra_host_latency = 2e-6;
  double inter_host_latency = 5e-6;

  // How matmuls, convolutions and attention fall short of `flops`.
  struct HeavyKernels {
    double attention_efficiency = 1;
    double convolution_efficiency = 1;
    double convolution_passes = 1;  // how often each of its tensors goes through memory

    // The memory traffic that adds to their time, instead of hiding behind their arithmetic.
    enum class Exposed : uint8_t { Nothing, Results, Everything };
    Exposed exposed = Exposed::Nothing;

    // If this is not zero, a 16-bit matmul is cut into tiles for that many multiprocessors.
    int multiprocessors = 0;
  } heavy;

  // For devices that share a machine's cores, which also do the copying of exchanges. The rates
  // above are then those of one core. With a count of zero, each device is a machine of its own.
  struct Cores {
    int count = 0;
    double cache_bytes = 0;      // what one core can keep near it
    double cache_bandwidth = 0;  // for data that fits there
    double total_bandwidth = 0;  // of the memory, to all cores together
  } cores;

  // The host of each device of a running job. If the list is empty, device d is on host
  // d / devices_per_host.
  std::vector<int> hosts;

  bool shares_cores() const { return cores.count > 0; }
};

// The hardware's own figures. Named hardware also gets its GPU's rate for each dtype, its
// efficiencies and its latencies.
Rates rates_of(const Hardware& hardware);

// The same rates, except that where devices share cores, each of that many devices has one core to
// itself, with all of one core's bandwidth.
Rates with_a_core_each(Rates rates, int devices);

}  // namespace shardwise
