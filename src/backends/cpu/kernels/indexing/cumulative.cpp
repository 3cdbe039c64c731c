#include <algorithm>
#include <array>
#include <type_traits>

#include "backends/cpu/kernels/element.h"
#include "backends/cpu/kernels/kernels.h"
#include "backends/cpu/kernels/nest.h"
#include "base/error.h"

namespace shardwise::cpu {
namespace {

constexpr size_t kIn = 0;
constexpr size_t kOut = 1;

// Neighbouring lines are scanned side by side, this many at most, to use whole cache lines.
constexpr int64_t kMaxLines = 256;

// Scans `lines` lines along `along`. In the result, consecutive lines are adjacent.
template <class T, class Combine>
void scan(const std::byte* in_bytes, std::byte* out_bytes, const Axis& along, int64_t lines,
          int64_t line_stride) {
  // In float32 the error of a running sum would grow with its length.
  using Total = std::conditional_t<std::is_same_v<T, float>, double, T>;
  const auto* in = reinterpret_cast<const T*>(in_bytes);
  auto* out = reinterpret_cast<T*>(out_bytes);
  const int64_t length = along.extent;
  const int64_t in_stride = along.strides[kIn];
  const int64_t out_stride = along.strides[kOut];
  if (lines == 1) {
    Total total = out[0] = in[0];
    for (int64_t i = 1; i < length; ++i) {
      total = Combine()(total, Total{in[i * in_stride]});
      out[i * out_stride] = static_cast<T>(total);
    }
    return;
  }
  std::array<Total, kMaxLines> totals;
  for (int64_t line = 0; line < lines; ++line) totals[line] = out[line] = in[line * line_stride];
  for (int64_t i = 1; i < length; ++i) {
    for (int64_t line = 0; line < lines; ++line) {
      totals[line] = Combine()(totals[line], Total{in[i * in_stride + line * line_stride]});
      out[i * out_stride + line] = static_cast<T>(totals[line]);
    }
  }
}

class CumulativeKernel final : public Kernel {
 public:
  explicit CumulativeKernel(const Binding& binding)
      : element_size_(size_of(binding.results[0].dtype)), threads_(binding.threads) {
    const LocalView& x = binding.operands[0];
    const ir::Attrs& attrs = binding.node().attrs;
    const auto reducer = attrs.get<Reducer>("reducer");
    ensure(!is_half(x.dtype), "a running total is kept in a 16-bit float");
    ensure(reducer == Reducer::Sum || reducer == Reducer::Product, "an unknown running total");
    scan_ = dispatch_arithmetic(x.dtype, [&]<class T>(T) {
      return reducer == Reducer::Sum ? scan<T, Plus> : scan<T, Times>;
    });

    for (size_t dim = 0; dim < x.box.size(); ++dim) {
      Axis axis{x.box[dim].size(), {x.strides[dim], binding.results[0].strides[dim]}};
      if (dim == attrs.integer("axis")) {
        along_ = std::move(axis);
      } else {
        outer_.push_back(std::move(axis));
      }
    }
    outer_ = merged(outer_);
    if (!outer_.empty() && outer_.back().strides[kOut] == 1) lines_ = take_innermost(outer_, 2);
    if (attrs.flag("reverse")) {
      for (const size_t array : {kIn, kOut}) {
        origins_[array] = (along_.extent - 1) * along_.strides[array];
        along_.strides[array] = -along_.strides[array];
      }
    }
  }

  void run(const Call& call) const override {
    if (along_.extent == 0) return;
    const Range share = fair_share({0, step_count(outer_) * lines_.extent}, call.thread, threads_);
    for (int64_t done = share.begin; done < share.end;) {
      std::array<int64_t, 2> offsets = origins_;
      add_offsets(outer_, done / lines_.extent, offsets.data());
      const int64_t first = done % lines_.extent;
      const int64_t lines = std::min({lines_.extent - first, share.end - done, kMaxLines});
      scan_(call.operands[0] + (offsets[kIn] + first * lines_.strides[kIn]) * element_size_,
            call.results[0] + (offsets[kOut] + first) * element_size_, along_, lines,
            lines_.strides[kIn]);
      done += lines;
    }
  }

 private:
  int64_t element_size_;
  int threads_;
  decltype(&scan<float, Plus>) scan_ = nullptr;
  Nest outer_;
  Axis lines_{1, {0, 0}};
  Axis along_;
  std::array<int64_t, 2> origins_{};
};

}  // namespace

KernelPtr bind_cumulative(const Binding& binding) {
  return std::make_unique<CumulativeKernel>(binding);
}

}  // namespace shardwise::cpu
