#include "ir/grouped.h"

#include <algorithm>
#include <cstring>

#include "backends/cpu/kernels/kernels.h"
#include "backends/cpu/kernels/linalg/panel.h"
#include "backends/cpu/kernels/linalg/varying_matmul.h"
#include "base/dtype.h"

// A grouped product is one product for each expert, with the sizes that it finds in each run.
namespace shardwise::cpu {
namespace {

// Reading or writing an expert's matrix takes about as long as multiplying this many rows by it.
constexpr int64_t kRowsPerMatrix = 16;

// Threads never share a cache line of a float32 row, nor split one of its vectors.
constexpr int64_t kShareUnit = 16;

// The rows of one stack that meet one expert.
struct Group {
  int64_t copy = 0;  // these three count from the start of the device's box
  int64_t part = 0;
  int64_t expert = 0;
  Range rows;
};

// Reads the groups of a device's stacks from their sizes. A run that is being stopped may leave
// anything there, so they are held to the stack.
class Groups {
 public:
  Groups(const Binding& binding, const LocalView& matrices)
      : strides_(binding.operands[2].strides),
        copies_(binding.operands[0].box[0].size()),
        capacity_(binding.operands[0].shape[2]) {
    const Ints& starts = binding.node().attrs.ints("part_starts");
    const Range parts = binding.operands[0].box[1];
    for (int64_t part = parts.begin; part <= parts.end; ++part) {
      starts_.push_back(starts[part] - matrices.box[0].begin);
    }
  }

  int64_t copies() const { return copies_; }
  int64_t parts() const { return std::ssize(starts_) - 1; }
  int64_t capacity() const { return capacity_; }
  Group largest() const { return {.rows = {0, capacity_}}; }

  // Visits every group of one stack, and returns the first row after them.
  template <class Visit>
  int64_t each_of(const Call& call, int64_t copy, int64_t part, const Visit& visit) const {
    int64_t row = 0;
    for (int64_t j = 0; j < starts_[part + 1] - starts_[part]; ++j) {
      const int64_t size =
          call.operand<int64_t>(2)[copy * strides_[0] + part * strides_[1] + j * strides_[2]];
      const Range rows{row, row + std::clamp<int64_t>(size, 0, capacity_ - row)};
      visit(Group{copy, part, starts_[part] + j, rows});
      row = rows.end;
    }
    return row;
  }

  template <class Visit>
  void each(const Call& call, const Visit& visit) const {
    for (int64_t stack = 0; stack < copies_ * parts(); ++stack) {
      each_of(call, stack / parts(), stack % parts(), visit);
    }
  }

 private:
  Ints strides_;
  Ints starts_;
  int64_t copies_;
  int64_t capacity_;
};

// A tensor of shape (copies, parts, rows, width).
class Stacks {
 public:
  explicit Stacks(const LocalView& view) : strides_(view.strides), width_(view.box[3].size()) {}

  int64_t width() const { return width_; }
  Matrix matrix(const Group& group) const {
    return {group.rows.size(), width_, strides_[2], strides_[3]};
  }
  int64_t offset(const Group& group) const {
    return group.copy * strides_[0] + group.part * strides_[1] + group.rows.begin * strides_[2];
  }

 private:
  Ints strides_;
  int64_t width_;
};

// Multiplies for the threads of one kernel, in the fastest way that the processor has.
class Multiplier {
 public:
  Multiplier(const Product& largest, VaryingMatmul::Varies varies, int threads)
      : result_dtype_(largest.result_dtype), varies_(varies) {
    if (largest.dtype != DType::BFloat16 || !onednn::has_fast_bfloat16()) return;
    for (int thread = 0; thread < threads; ++thread) {
      std::optional<VaryingMatmul> native = VaryingMatmul::make(largest, varies);
      if (!native) {
        natives_.clear();
        return;
      }
      natives_.push_back(std::move(*native));
    }
  }

  int64_t scratch_bytes() const {
    return natives_.empty() ? Gemm::most_scratch_bytes(result_dtype_) : natives_[0].scratch_bytes();
  }

  // Where threads may cut a product: at multiples of `unit` of its rows, or else of its columns.
  struct Cut {
    bool is_of_rows = false;
    int64_t unit = 1;
  };

  Cut cut_for(const Product& p) const {
    const int64_t length = varies_ == VaryingMatmul::Varies::Rows ? p.m() : p.k();
    if (natives_.empty() || length < VaryingMatmul::kShortest) return {p.m() > p.n(), kShareUnit};
    return {true, natives_[0].row_unit()};
  }

  void run(const Operands& operands, const Call& call) const {
    if (natives_.empty()) return operands.multiply(call.scratch);
    natives_[call.thread].run(operands, call.scratch);
  }

 private:
  DType result_dtype_;
  VaryingMatmul::Varies varies_;
  std::vector<VaryingMatmul> natives_;  // by thread, or none
};

// One thread's stretch of a series of products, which are laid end to end by their costs. So most
// products have one thread, and only those at the ends of a stretch are cut. Sums are never split.
class Share {
 public:
  Share(int64_t total_cost, int thread, int threads)
      : stretch_(fair_share({0, total_cost}, thread, threads)) {}

  // The rows and columns that this thread computes of the next product.
  std::pair<Range, Range> next(int64_t cost, const Product& p, const Multiplier::Cut& cut) {
    const int64_t length = cut.is_of_rows ? p.m() : p.n();
    const auto index_at = [&](int64_t at) {
      const int64_t passed = std::clamp<int64_t>(at - begin_, 0, cost);
      return std::min(length, ceil_div(length, cut.unit) * passed / cost * cut.unit);
    };
    const Range own{index_at(stretch_.begin), index_at(stretch_.end)};
    begin_ += cost;
    return cut.is_of_rows ? std::pair(own, Range{0, p.n()}) : std::pair(Range{0, p.m()}, own);
  }

 private:
  Range stretch_;
  int64_t begin_ = 0;
};

int64_t cost_of(const Group& group) { return group.rows.size() + kRowsPerMatrix; }

class GroupedDotKernel final : public Kernel {
 public:
  explicit GroupedDotKernel(const Binding& binding)
      : threads_(binding.threads),
        dtype_(binding.operands[0].dtype),
        result_dtype_(binding.results[0].dtype),
        groups_(binding, binding.operands[1]),
        rows_(binding.operands[0]),
        result_(binding.results[0]),
        matrix_strides_(binding.operands[1].strides),
        multiplier_(product_of(groups_.largest()), VaryingMatmul::Varies::Rows, threads_) {}

  int64_t scratch_bytes() const override { return multiplier_.scratch_bytes(); }

  void run(const Call& call) const override {
    if (result_.width() == 0) return;
    int64_t total_cost = 0;
    groups_.each(call, [&](const Group& group) {
      if (!group.rows.empty()) total_cost += cost_of(group);
    });
    Share share(total_cost, call.thread, threads_);
    const auto multiply = [&](const Group& group) {
      if (group.rows.empty()) return;
      const Operands whole = operands_of(call, group);
      const auto [rows, columns] =
          share.next(cost_of(group), whole.product, multiplier_.cut_for(whole.product));
      multiplier_.run(whole.block(rows, columns), call);
    };
    for (int64_t copy = 0; copy < groups_.copies(); ++copy) {
      for (int64_t part = 0; part < groups_.parts(); ++part) {
        const Range unused{groups_.each_of(call, copy, part, multiply), groups_.capacity()};
        clear(call, {copy, part, 0, fair_share(unused, call.thread, threads_)});
      }
    }
  }

 private:
  Product product_of(const Group& group) const {
    const Matrix matrix{rows_.width(), result_.width(), matrix_strides_[1], matrix_strides_[2]};
    return {dtype_, result_dtype_, rows_.matrix(group), matrix, result_.width()};
  }

  Operands operands_of(const Call& call, const Group& group) const {
    return {product_of(group), call.operands[0] + rows_.offset(group) * size_of(dtype_),
            call.operands[1] + group.expert * matrix_strides_[0] * size_of(dtype_),
            call.results[0] + result_.offset(group) * size_of(result_dtype_)};
  }

  void clear(const Call& call, const Group& group) const {
    if (group.rows.empty()) return;
    std::memset(call.results[0] + result_.offset(group) * size_of(result_dtype_), 0,
                group.rows.size() * result_.width() * size_of(result_dtype_));
  }

  int threads_;
  DType dtype_;
  DType result_dtype_;
  Groups groups_;
  Stacks rows_;
  Stacks result_;
  Ints matrix_strides_;
  Multiplier multiplier_;
};

template <class T>
void add_to(std::byte* sums, const std::byte* terms, int64_t count) {
  for (int64_t i = 0; i < count; ++i) {
    reinterpret_cast<T*>(sums)[i] += reinterpret_cast<const T*>(terms)[i];
  }
}

class GroupedOuterKernel final : public Kernel {
 public:
  explicit GroupedOuterKernel(const Binding& binding)
      : threads_(binding.threads),
        dtype_(binding.operands[0].dtype),
        result_dtype_(binding.results[0].dtype),
        groups_(binding, binding.results[0]),
        a_(binding.operands[0]),
        b_(binding.operands[1]),
        result_count_(element_count(binding.results[0].box)),
        multiplier_(product_of(groups_.largest()), VaryingMatmul::Varies::Depth, threads_) {}

  int64_t scratch_bytes() const override {
    return groups_.copies() > 1 ? 2 * kTileBytes + Gemm::most_scratch_bytes(accumulator_of(dtype_))
                                : multiplier_.scratch_bytes();
  }

  void run(const Call& call) const override {
    if (result_count_ == 0) return;
    if (groups_.copies() == 0) {
      const Range bytes =
          fair_share({0, result_count_ * size_of(result_dtype_)}, call.thread, threads_);
      std::memset(call.results[0] + bytes.begin, 0, bytes.size());
      return;
    }
    // The first copy's sizes stand for those of the others in dividing the work.
    const auto each_expert = [&](const auto& visit) {
      for (int64_t part = 0; part < groups_.parts(); ++part) groups_.each_of(call, 0, part, visit);
    };
    int64_t total_cost = 0;
    each_expert([&](const Group& group) { total_cost += cost_of(group); });
    Share share(total_cost, call.thread, threads_);
    each_expert([&](const Group& group) {
      const Operands whole = operands_of(call, group);
      const auto [rows, columns] =
          share.next(cost_of(group), whole.product, multiplier_.cut_for(whole.product));
      if (groups_.copies() == 1) return multiplier_.run(whole.block(rows, columns), call);
      for (int64_t row = rows.begin; row < rows.end; row += kTileSide) {
        for (int64_t column = columns.begin; column < columns.end; column += kTileSide) {
          sum_copies(call, group, intersect({row, row + kTileSide}, rows),
                     intersect({column, column + kTileSide}, columns));
        }
      }
    });
  }

 private:
  static constexpr int64_t kTileSide = 192;
  static constexpr int64_t kTileBytes = kTileSide * kTileSide * int64_t{sizeof(double)};

  Product product_of(const Group& group) const {
    return {dtype_, result_dtype_, a_.matrix(group).transposed(), b_.matrix(group), b_.width()};
  }

  Operands operands_of(const Call& call, const Group& group) const {
    return {product_of(group), call.operands[0] + a_.offset(group) * size_of(dtype_),
            call.operands[1] + b_.offset(group) * size_of(dtype_),
            call.results[0] + group.expert * a_.width() * b_.width() * size_of(result_dtype_)};
  }

  // Adds up one tile of an expert's result over the device's copies, and rounds it once.
  void sum_copies(const Call& call, const Group& first, const Range& rows,
                  const Range& columns) const {
    const DType wide = accumulator_of(dtype_);
    const Matrix tile = Matrix::dense(rows.size(), columns.size());
    const int64_t count = tile.rows * tile.columns;
    std::byte* sums = call.scratch;
    std::memset(sums, 0, count * size_of(wide));
    for (int64_t copy = 0; copy < groups_.copies(); ++copy) {
      groups_.each_of(call, copy, first.part, [&](const Group& group) {
        if (group.expert != first.expert || group.rows.empty()) return;
        Operands term = operands_of(call, group).block(rows, columns);
        term.product.result_dtype = wide;
        term.product.result_stride = tile.columns;
        term.c = call.scratch + kTileBytes;
        term.multiply(call.scratch + 2 * kTileBytes);
        (wide == DType::Float64 ? add_to<double> : add_to<float>)(sums, term.c, count);
      });
    }
    std::byte* result = operands_of(call, first).block(rows, columns).c;
    if (result_dtype_ == wide) return pack_panel(wide, sums, tile, result, b_.width());
    narrow_panel(result_dtype_, reinterpret_cast<const float*>(sums), tile, result, b_.width());
  }

  int threads_;
  DType dtype_;
  DType result_dtype_;
  Groups groups_;
  Stacks a_;
  Stacks b_;
  int64_t result_count_;
  Multiplier multiplier_;
};

}  // namespace

KernelPtr bind_grouped(const Binding& binding) {
  if (binding.node().is(ir::ops::grouped_dot)) return std::make_unique<GroupedDotKernel>(binding);
  return std::make_unique<GroupedOuterKernel>(binding);
}

}  // namespace shardwise::cpu
