#include "backends/cpu/rates.h"

#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstring>

#include "backends/cpu/kernels/linalg/gemm.h"
#include "backends/cpu/kernels/linalg/onednn.h"
#include "backends/cpu/threads/core_sharing.h"
#include "backends/cpu/threads/workers.h"
#include "base/job.h"
#include "runtime/host_block.h"

namespace shardwise::cpu {
namespace {

constexpr double kTypicalHertz = 2.5e9;
constexpr double kFlopsPerLane = 3.5;                  // in one cycle: most of two multiply-adds
constexpr double kTypicalLinkBandwidth = 2e9;          // between processes: one core's TCP
constexpr int64_t kStreamedBytes = int64_t{64} << 20;  // more than most caches give to one core

// The fastest run is the one that other processes disturbed least.
template <class F>
double least_seconds(int runs, const F& f) {
  double least = HUGE_VAL;
  for (int run = 0; run < runs; ++run) {
    const auto start = std::chrono::steady_clock::now();
    f();
    const std::chrono::duration<double> time = std::chrono::steady_clock::now() - start;
    least = std::min(least, time.count());
  }
  return std::max(least, 1e-9);
}

double measure_flops(const HostBlock& zeros) {
  constexpr int64_t kSide = 384;
  constexpr int64_t kBytes = kSide * kSide * sizeof(float);
  const Matrix square = Matrix::dense(kSide, kSide);
  const Gemm gemm({DType::Float32, DType::Float32, square, square, kSide});
  std::byte* data = zeros.data();
  const auto multiply = [&] {
    gemm.run(data, data + kBytes, data + 2 * kBytes, data + 3 * kBytes);
  };
  double seconds = 0;
  CallingThread().run([&](int /*core*/) { seconds = least_seconds(12, multiply); });
  return 2.0 * kSide * kSide * kSide / seconds;
}

// In pieces, since memcpy would send one long copy past the cache, which kernels do not.
double measure_bandwidth(const HostBlock& block) {
  constexpr int64_t kPiece = 16384;
  constexpr int64_t kHalf = kStreamedBytes / 2;
  constexpr int64_t kStretch = kHalf / 8;  // brief enough to fit between interruptions
  int64_t at = 0;
  const auto copy = [&] {
    for (const int64_t end = at + kStretch; at < end; at += kPiece) {
      std::memmove(block.data() + kHalf + at % kHalf, block.data() + at % kHalf, kPiece);
    }
  };
  least_seconds(8, copy);  // the end of the block was cached
  return 2.0 * kStretch / least_seconds(8, copy);
}

// The rates of one core that does `flops` in float32 matmuls.
Rates core_rates(double flops, double memory_bandwidth) {
  const auto of_dtype = [&](DType dtype) { return size_of(dtype) == 8 ? flops / 2 : flops; };
  const PerDType by_dtype = PerDType::from(of_dtype);
  return {.flops = by_dtype,
          .operations = by_dtype * (0.5 / kFlopsPerLane),  // one addition in two cycles
          .memory_bandwidth = memory_bandwidth,
          .intra_host = memory_bandwidth,
          .inter_host = kTypicalLinkBandwidth,
          .step_latency = 3e-7,
          .intra_host_latency = 5e-7,
          // A kernel packs its operands before it multiplies them. A convolution reads, writes and
          // reads again each of its tensors, to put their channels last.
          .heavy = {.convolution_efficiency = 0.8,
                    .convolution_passes = 3,
                    .exposed = Rates::HeavyKernels::Exposed::Everything},
          .cores = {.count = 1,
                    .cache_bytes = 1 << 20,
                    .cache_bandwidth = 16 * kTypicalHertz,
                    .total_bandwidth = memory_bandwidth}};
}

Rates measure() {
  const HostBlock block(kStreamedBytes);
  std::memset(block.data(), 0, kStreamedBytes);
  const double bandwidth = measure_bandwidth(block);
  const double flops = measure_flops(block);
  Rates rates = core_rates(flops, bandwidth);
  if (onednn::has_fast_bfloat16()) rates.flops[DType::BFloat16] *= 2;

  if (core_share().link_bandwidth > 0) rates.inter_host = core_share().link_bandwidth;

  Rates::Cores& cores = rates.cores;
  cores.count = static_cast<int>(core_share().cores.size()) * process_count();
  const double speed = flops / typical_rates().flops[DType::Float32];
  cores.cache_bandwidth = std::max(cores.cache_bandwidth * speed, bandwidth);
  // One thread cannot measure this. Memory keeps up with a few cores, and less so with more.
  cores.total_bandwidth = bandwidth * 2 * std::sqrt(cores.count);
  return rates;
}

}  // namespace

Rates typical_rates() {
  const int lanes = is_in_job() ? core_share().vector_lanes : vector_lanes();
  return core_rates(kFlopsPerLane * kTypicalHertz * lanes, 1.2e10);
}

const Rates& one_thread_rates() {
  static const Rates& fixed = *[] {  // outlives threads at exit
    auto* rates = new Rates(core_rates(kFlopsPerLane * kTypicalHertz * 8, 1.6e10));
    // A thread by itself waits for no other. One bandwidth stands for both cache and memory.
    rates->step_latency = 6e-8;
    rates->intra_host_latency = 0;
    rates->cores.cache_bytes = 0;
    return rates;
  }();
  return fixed;
}

const Rates& measured_rates() {
  static const Rates rates = measure();
  return rates;
}

}  // namespace shardwise::cpu
