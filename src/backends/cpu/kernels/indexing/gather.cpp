#include <cstring>

#include "backends/cpu/kernels/element.h"
#include "backends/cpu/kernels/indexing/lookup.h"
#include "backends/cpu/kernels/kernels.h"

namespace shardwise::cpu {
namespace {

// The result is dense, so both of these write consecutive elements.

template <class T>
void gather_row(std::byte* result, const std::byte* table, const Lookup::Row& row) {
  std::byte* out = result + row.value_offset;
  if (row.table_offset == Lookup::kAbsent) {
    std::memset(out, 0, row.count * sizeof(T));
  } else if (row.table_stride == sizeof(T)) {
    std::memcpy(out, table + row.table_offset, row.count * sizeof(T));
  } else {
    const auto [count, value_offset, value_stride, table_offset, table_stride] = row;
    for (int64_t i = 0; i < count; ++i) {
      std::memcpy(out + i * sizeof(T), table + table_offset + i * table_stride, sizeof(T));
    }
  }
}

template <class T>
void gather_scattered(std::byte* result, const std::byte* table, const Lookup::Scattered& values) {
  const auto [count, value_offset, value_stride, table_offsets] = values;
  for (int64_t i = 0; i < count; ++i) {
    T element = 0;
    if (table_offsets[i] != Lookup::kAbsent) {
      std::memcpy(&element, table + table_offsets[i], sizeof(T));
    }
    std::memcpy(result + value_offset + i * sizeof(T), &element, sizeof(T));
  }
}

class GatherKernel final : public Kernel {
 public:
  explicit GatherKernel(const Binding& binding)
      : lookup_(binding, binding.operands[0], binding.operands[0].box, binding.results[0], 1),
        action_(dispatch_bits(binding.results[0].dtype,
                              []<class T>(T) {
                                return Lookup::Action{gather_row<T>, gather_scattered<T>};
                              })),
        threads_(binding.threads) {}

  void run(const Call& call) const override {
    lookup_.run(call, action_, call.results[0], call.operands[0], call.thread, threads_);
  }

 private:
  Lookup lookup_;
  Lookup::Action action_;
  int threads_;
};

}  // namespace

KernelPtr bind_gather(const Binding& binding) { return std::make_unique<GatherKernel>(binding); }

}  // namespace shardwise::cpu
