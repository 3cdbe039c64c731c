#include <algorithm>
#include <array>
#include <limits>
#include <utility>

#include "backends/cpu/kernels/kernels.h"
#include "backends/cpu/kernels/linalg/contraction.h"
#include "backends/cpu/kernels/linalg/gemm.h"
#include "backends/cpu/kernels/linalg/onednn.h"

namespace shardwise::cpu {
namespace {

constexpr size_t kA = Contraction::kA;
constexpr size_t kB = Contraction::kB;
constexpr size_t kC = Contraction::kC;

// Threads never share a cache line of a float32 row, nor split one of its vectors.
constexpr int64_t kColumnUnit = 16;

// Into how many parts the batch, the rows and the columns are cut.
struct Grid {
  int64_t batches = 1;
  int64_t rows = 1;
  int64_t columns = 1;
};

// The grid whose busiest thread finishes first. Sums are never split, so they keep their order.
Grid choose_grid(int64_t batch, const Product& product, int threads) {
  constexpr double kMultipliesPerLoad = 24;  // this many take as long as loading one element
  Grid best;
  double least = std::numeric_limits<double>::infinity();
  for (int64_t batches = std::min<int64_t>(batch, threads); batches > 0; --batches) {
    for (int64_t rows = 1; rows * batches <= threads; ++rows) {
      const int64_t columns = threads / (batches * rows);
      const auto m = static_cast<double>(ceil_div(product.m(), rows));
      const auto n = static_cast<double>(
          std::min(product.n(), ceil_div(product.n(), columns * kColumnUnit) * kColumnUnit));
      const double time =
          static_cast<double>(ceil_div(batch, batches)) * (m * n + kMultipliesPerLoad * (m + n));
      if (time < least) {
        least = time;
        best = {batches, rows, columns};
      }
    }
  }
  return best;
}

// With a few rows memory is the limit, and with little work generating code would take longer.
onednn::PrimitivePtr native_bfloat16(const Product& product) {
  constexpr int64_t kLeastSide = 16;
  const bool pays = product.dtype == DType::BFloat16 && onednn::has_fast_bfloat16() &&
                    std::min({product.m(), product.k(), product.n()}) >= kLeastSide;
  if (!pays || !product.a.suits_blas() || !product.b.suits_blas()) return nullptr;
  // Some of oneDNN's routines keep the whole result in float32.
  constexpr int64_t kMostScratch = int64_t{8} << 20;
  onednn::PrimitivePtr primitive = onednn::matmul(product, false);
  return primitive && primitive->scratch_bytes() <= kMostScratch ? std::move(primitive) : nullptr;
}

class DotKernel final : public Kernel {
 public:
  DotKernel(const Binding& binding, bool adds) : threads_(binding.threads), adds_(adds) {
    if (element_count(binding.results[0].box) == 0) return;
    plan_ = plan_contraction(binding.node(), binding.operands[0], binding.operands[1],
                             binding.results[0]);
    const Product& product = plan_.product;
    const int64_t batch = step_count(plan_.batch);
    const Grid grid = choose_grid(batch, product, threads_);
    for (int64_t i = 0; i < grid.batches * grid.rows * grid.columns; ++i) {
      const Range batches = fair_share({0, batch}, i / grid.columns / grid.rows, grid.batches);
      const Range rows = fair_share({0, product.m()}, i / grid.columns % grid.rows, grid.rows);
      const Range units =
          fair_share({0, ceil_div(product.n(), kColumnUnit)}, i % grid.columns, grid.columns);
      const Range columns =
          intersect({units.begin * kColumnUnit, units.end * kColumnUnit}, {0, product.n()});
      if (rows.empty() || columns.empty()) continue;
      const Product part = product.resized(rows.size(), product.k(), columns.size());
      shares_.push_back({batches,
                         {product.a.offset(rows.begin, 0), product.b.offset(0, columns.begin),
                          product.c().offset(rows.begin, columns.begin)},
                         Gemm(part),
                         native_bfloat16(part)});
    }
  }

  bool can_add() const {
    const auto can = [](const Share& share) { return !share.native && share.gemm.can_add(); };
    return !plan_.staging[kC] && std::ranges::all_of(shares_, can);
  }

  int64_t scratch_bytes() const override {
    int64_t bytes = 0;
    for (const Share& share : shares_) {
      bytes = std::max(bytes,
                       share.native ? share.native->scratch_bytes() : share.gemm.scratch_bytes());
    }
    return bytes;
  }

  int64_t shared_scratch_bytes() const override { return plan_.staging_bytes; }

  void run(const Call& call) const override {
    if (shares_.empty()) return;
    const std::byte* a = staged_operand(call, kA);
    const std::byte* b = staged_operand(call, kB);
    if (threads_ > 1 && (plan_.staging[kA] || plan_.staging[kB])) call.team.barrier();
    const auto& staging = plan_.staging[kC];
    std::byte* c = staging ? call.shared_scratch + staging->offset : call.results[0];
    const bool needs_barrier = staging && threads_ > 1;
    try {
      if (call.thread < shares_.size()) multiply(shares_[call.thread], a, b, c, call);
    } catch (...) {
      if (needs_barrier) call.team.barrier();  // or the others would wait for ever
      throw;
    }
    if (needs_barrier) call.team.barrier();
    if (staging) staging->copy.run(call.results[0], c, call.thread, threads_);
  }

 private:
  // One thread's block of each of its products.
  struct Share {
    Range batches;
    std::array<int64_t, 3> origins;
    Gemm gemm;
    onednn::PrimitivePtr native;  // if there is one, it is used in place of `gemm`
  };

  const std::byte* staged_operand(const Call& call, size_t array) const {
    const std::byte* operand = call.operands[plan_.swapped ? 1 - array : array];
    const auto& staging = plan_.staging[array];
    if (!staging) return operand;
    staging->copy.run(call.shared_scratch + staging->offset, operand, call.thread, threads_);
    return call.shared_scratch + staging->offset;
  }

  void multiply(const Share& share, const std::byte* a, const std::byte* b, std::byte* c,
                const Call& call) const {
    std::byte* scratch = call.scratch;
    const int64_t size = size_of(plan_.product.dtype);
    const int64_t result_size = size_of(plan_.product.result_dtype);
    for (int64_t step = share.batches.begin; step < share.batches.end; ++step) {
      std::array<int64_t, 3> at = share.origins;
      add_offsets(plan_.batch, step, at.data());
      if (share.native) {
        share.native->run(a + at[kA] * size, b + at[kB] * size, c + at[kC] * result_size, scratch);
      } else if (adds_) {
        share.gemm.add(a + at[kA] * size, b + at[kB] * size, c + at[kC] * result_size, scratch,
                       call.offer);
      } else {
        share.gemm.run(a + at[kA] * size, b + at[kB] * size, c + at[kC] * result_size, scratch,
                       call.offer);
      }
    }
  }

  int threads_;
  bool adds_;  // to the result
  Contraction plan_;
  std::vector<Share> shares_;
};

}  // namespace

KernelPtr bind_dot(const Binding& binding) { return std::make_unique<DotKernel>(binding, false); }

KernelPtr bind_adding_dot(const Binding& binding) {
  if (binding.operands[0].dtype != DType::Float32) return nullptr;
  auto kernel = std::make_unique<DotKernel>(binding, true);
  return kernel->can_add() ? std::move(kernel) : nullptr;
}

}  // namespace shardwise::cpu
