#include <algorithm>
#include <array>
#include <limits>
#include <numeric>
#include <utility>

#include "backends/cpu/kernels/element.h"
#include "backends/cpu/kernels/kernels.h"
#include "backends/cpu/kernels/nest.h"
#include "base/error.h"
#include "ir/ops.h"

namespace shardwise::cpu {
namespace {

constexpr size_t kIn = 0;
constexpr size_t kOut = 1;

// Ties go by position, so any way of sorting these is stable.
struct Entry {
  uint64_t key = 0;
  int64_t position = 0;

  bool operator<(const Entry& other) const {
    return key != other.key ? key < other.key : position < other.position;
  }
};

// Maps the bits of an element to an unsigned integer of the same size that sorts as wanted.
class Order {
 public:
  Order(DType dtype, bool descending)
      : sign_(uint64_t{1} << (8 * size_of(dtype) - 1)),
        all_(sign_ | (sign_ - 1)),
        infinity_(is_float(dtype) ? element_bits(dtype, std::numeric_limits<double>::infinity())
                                  : 0),
        flip_((descending ? all_ : 0) ^ (is_signed(dtype) ? sign_ : 0)) {}

  uint64_t key(uint64_t bits) const {
    if (infinity_ == 0) return bits ^ flip_;
    const uint64_t size = bits & ~sign_;
    const uint64_t negate = (bits & sign_) != 0 ? ~uint64_t{0} : 0;
    const uint64_t number = sign_ + ((size ^ negate) - negate);  // the same for -0.0 and 0.0
    return (size > infinity_ ? all_ : number) ^ flip_;
  }

 private:
  uint64_t sign_;
  uint64_t all_;
  uint64_t infinity_;  // zero for integers
  uint64_t flip_;
};

// Sorts entries that are in order of position, a byte of the key at a time, going back and forth
// between the two arrays. Returns the one that holds the result.
Entry* radix_sort(Entry* entries, Entry* spare, int64_t count, int key_bytes) {
  for (int shift = 0; shift < 8 * key_bytes; shift += 8) {
    const auto digit = [shift](const Entry& entry) { return (entry.key >> shift) & 0xffU; };
    std::array<int64_t, 256> starts{};
    for (int64_t i = 0; i < count; ++i) ++starts[digit(entries[i])];
    if (starts[digit(entries[0])] == count) continue;
    std::exclusive_scan(starts.begin(), starts.end(), starts.begin(), int64_t{0});
    for (int64_t i = 0; i < count; ++i) spare[starts[digit(entries[i])]++] = entries[i];
    std::swap(entries, spare);
  }
  return entries;
}

// Serves top_k too, which keeps the start of each sorted line.
class SortKernel final : public Kernel {
 public:
  explicit SortKernel(const Binding& binding)
      : order_(binding.operands[0].dtype,
               binding.node().is(ir::ops::top_k) || binding.node().attrs.flag("descending")),
        threads_(binding.threads) {
    const LocalView& x = binding.operands[0];
    const LocalView& result = binding.results[0];
    const int64_t axis = binding.node().attrs.integer("axis");
    for (size_t dim = 0; dim < x.box.size(); ++dim) {
      (dim == axis ? along_ : lines_.emplace_back()) = {x.box[dim].size(),
                                                        {x.strides[dim], result.strides[dim]}};
    }
    lines_ = merged(lines_);
    first_index_ = x.box[axis].begin;
    kept_ = result.box[axis].size();
    ensure(kept_ <= along_.extent, "top_k is to take more than a device holds");
    candidates_ = std::max<int64_t>(2 * kept_, 64);
    selects_ = along_.extent > 2 * candidates_;
    sort_line_ = dispatch_bits(x.dtype, []<class T>(T) { return &SortKernel::sort_line<T>; });
  }

  int64_t scratch_bytes() const override {
    return (selects_ ? candidates_ : 2 * along_.extent) * int64_t{sizeof(Entry)};
  }

  void run(const Call& call) const override {
    if (kept_ == 0) return;
    const Range share = fair_share({0, step_count(lines_)}, call.thread, threads_);
    for (int64_t line = share.begin; line < share.end; ++line) (this->*sort_line_)(call, line);
  }

 private:
  template <class T>
  void sort_line(const Call& call, int64_t line) const {
    std::array<int64_t, 2> offsets{};
    add_offsets(lines_, line, offsets.data());
    const T* in = call.operand<T>(0) + offsets[kIn];
    auto* entries = reinterpret_cast<Entry*>(call.scratch);
    const Entry* sorted = selects_ ? select(in, entries) : sort_all(in, entries);
    T* values = call.result<T>(0) + offsets[kOut];
    int64_t* indices = call.result<int64_t>(1) + offsets[kOut];
    const int64_t in_stride = along_.strides[kIn];
    const int64_t out_stride = along_.strides[kOut];
    for (int64_t i = 0; i < kept_; ++i) {
      values[i * out_stride] = in[sorted[i].position * in_stride];
      indices[i * out_stride] = first_index_ + sorted[i].position;
    }
  }

  template <class T>
  const Entry* sort_all(const T* in, Entry* entries) const {
    const Order order = order_;
    const int64_t count = along_.extent;
    const int64_t stride = along_.strides[kIn];
    for (int64_t i = 0; i < count; ++i) entries[i] = {order.key(in[i * stride]), i};
    constexpr int64_t kShortestForRadix = 16 * sizeof(T);
    if (count >= kShortestForRadix) return radix_sort(entries, entries + count, count, sizeof(T));
    std::sort(entries, entries + count);
    return entries;
  }

  // Collects the elements that beat the worst one kept so far, and drops the worse half of them
  // whenever the array is full. That takes linear time on any input.
  template <class T>
  const Entry* select(const T* in, Entry* entries) const {
    const Order order = order_;
    const int64_t length = along_.extent;
    const int64_t stride = along_.strides[kIn];
    int64_t count = 0;
    uint64_t worst = 0;
    for (int64_t i = 0; i < length; ++i) {
      const uint64_t key = order.key(in[i * stride]);
      if (key >= worst && i >= candidates_) continue;
      entries[count++] = {key, i};
      if (count == candidates_) {
        std::nth_element(entries, entries + kept_ - 1, entries + count);
        count = kept_;
        worst = entries[kept_ - 1].key;
      }
    }
    std::sort(entries, entries + count);
    return entries;
  }

  Order order_;
  int threads_;
  Nest lines_;
  Axis along_;
  int64_t first_index_ = 0;
  int64_t kept_ = 0;
  int64_t candidates_ = 0;
  bool selects_ = false;
  void (SortKernel::*sort_line_)(const Call&, int64_t) const = nullptr;
};

}  // namespace

KernelPtr bind_sort(const Binding& binding) { return std::make_unique<SortKernel>(binding); }

}  // namespace shardwise::cpu
