#include <string>

#include "backends/cpu/kernels/element.h"
#include "backends/cpu/kernels/indexing/lookup.h"
#include "backends/cpu/kernels/kernels.h"
#include "base/error.h"
#include "runtime/strided_copy.h"

namespace shardwise::cpu {
namespace {

struct Replace {
  template <class T>
  T operator()(T /*old*/, T update) const {
    return update;
  }
};

template <bool kLargest>
struct Extreme {
  template <class T>
  T operator()(T old, T update) const {
    const bool is_nan = update != update;  // NOLINT(misc-redundant-expression)
    return is_nan || (kLargest ? update > old : update < old) ? update : old;
  }
};

template <class T, class Combine>
void combine_at(std::byte* element, const std::byte* update) {
  T& target = *reinterpret_cast<T*>(element);
  target = Combine()(target, *reinterpret_cast<const T*>(update));
}

// A loop of a fixed length over arrays that do not overlap is one that compilers vectorise.
template <class T, class Combine, int64_t kCount>
void combine_run(T* __restrict elements, const T* __restrict updates) {
  for (int64_t i = 0; i < kCount; ++i) elements[i] = Combine()(elements[i], updates[i]);
}

template <class T, class Combine>
void scatter_row(std::byte* table, const std::byte* updates, const Lookup::Row& row) {
  const auto [count, value_offset, value_stride, table_offset, table_stride] = row;
  if (table_offset == Lookup::kAbsent) return;
  table += table_offset;
  updates += value_offset;
  int64_t i = 0;
  if (table_stride == sizeof(T) && value_stride == sizeof(T)) {
    constexpr int64_t kRun = 64 / sizeof(T);
    for (; i + kRun <= count; i += kRun) {
      combine_run<T, Combine, kRun>(reinterpret_cast<T*>(table) + i,
                                    reinterpret_cast<const T*>(updates) + i);
    }
  }
  for (; i < count; ++i) {
    combine_at<T, Combine>(table + i * table_stride, updates + i * value_stride);
  }
}

template <class T, class Combine>
void scatter_scattered(std::byte* table, const std::byte* updates,
                       const Lookup::Scattered& values) {
  const auto [count, value_offset, value_stride, table_offsets] = values;
  for (int64_t i = 0; i < count; ++i) {
    if (table_offsets[i] == Lookup::kAbsent) continue;
    combine_at<T, Combine>(table + table_offsets[i], updates + value_offset + i * value_stride);
  }
}

template <class Combine>
struct ActionOf {
  template <class T>
  Lookup::Action operator()(T /*zero*/) const {
    return {scatter_row<T, Combine>, scatter_scattered<T, Combine>};
  }
};

Lookup::Action action_of(const std::string& combiner, DType dtype) {
  if (combiner == "set") return dispatch_bits(dtype, ActionOf<Replace>());
  if (combiner == "max") return dispatch(dtype, ActionOf<Extreme<true>>());
  if (combiner == "min") return dispatch(dtype, ActionOf<Extreme<false>>());
  ensure(!is_half(dtype), "a scatter accumulates in a 16-bit float");
  if (combiner == "sum") return dispatch_arithmetic(dtype, ActionOf<Plus>());
  return dispatch_arithmetic(dtype, ActionOf<Times>());
}

// Each thread owns a part of the table and applies, in order, the updates that land there. So no
// two threads write one element, and the result does not depend on their number.
class ScatterKernel final : public Kernel {
 public:
  explicit ScatterKernel(const Binding& binding)
      : action_(action_of(binding.node().attrs.text("combiner"), binding.results[0].dtype)) {
    const LocalView& table = binding.operands[0];
    const LocalView& result = binding.results[0];
    const Ints table_strides = in_bytes(table.strides, table.dtype);
    const Ints result_strides = in_bytes(result.strides, result.dtype);
    for (int thread = 0; thread < binding.threads; ++thread) {
      const Box box = result.box.empty()
                          ? result.box
                          : share_of(result.box, result.box.size(), thread, binding.threads);
      parts_.push_back(
          {offset_within(table.box, table_strides, box),
           offset_within(result.box, result_strides, box),
           StridedCopy(result_strides, table_strides, extents(box), size_of(result.dtype)),
           Lookup(binding, result, box, binding.operands[1], 2)});
      if (box.empty()) break;  // a scalar has one owner
    }
  }

  void run(const Call& call) const override {
    if (call.thread >= parts_.size()) return;
    const Part& part = parts_[call.thread];
    std::byte* result = call.results[0];
    if (result != call.operands[0]) {
      part.copy.run(result + part.result_offset, call.operands[0] + part.table_offset);
    }
    part.lookup.run(call, action_, result, call.operands[1], 0, 1);
  }

 private:
  struct Part {
    int64_t table_offset = 0;
    int64_t result_offset = 0;
    StridedCopy copy;
    Lookup lookup;
  };

  Lookup::Action action_;
  std::vector<Part> parts_;
};

}  // namespace

KernelPtr bind_scatter(const Binding& binding) { return std::make_unique<ScatterKernel>(binding); }

}  // namespace shardwise::cpu
