#include "kernel_harness.h"

#include <gtest/gtest.h>
#include <omp.h>

#include <algorithm>
#include <barrier>
#include <cmath>
#include <cstring>
#include <mutex>
#include <thread>

#include "backends/cpu/kernels/kernels.h"
#include "backends/cpu/kernels/simd/targets.h"
#include "base/dtype.h"

// After targets.h.
#include <hwy/targets.h>

namespace shardwise::cpu::harness {
namespace {

// Aligned, and filled with bytes that are NaN as floats, as are its margins.
class Memory {
 public:
  explicit Memory(int64_t size) : size_(size), bytes_(size + 3 * kMargin, kPoison) {}

  std::byte* data() {
    return bytes_.data() + 2 * kMargin - reinterpret_cast<uintptr_t>(bytes_.data()) % kMargin;
  }

  bool has_clean_margins() {
    return std::count(data() - kMargin, data(), kPoison) == kMargin &&
           std::count(data() + size_, data() + size_ + kMargin, kPoison) == kMargin;
  }

 private:
  static constexpr int64_t kMargin = 64;
  static constexpr std::byte kPoison{0xff};

  int64_t size_;
  std::vector<std::byte> bytes_;
};

class SimdTarget {
 public:
  explicit SimdTarget(int64_t target) { hwy::SetSupportedTargetsForTest(target); }
  ~SimdTarget() { hwy::SetSupportedTargetsForTest(0); }
};

class TestTeam final : public Team {
 public:
  explicit TestTeam(int threads) : barrier_(threads) {}

  void barrier() override { barrier_.arrive_and_wait(); }
  void report_bad_index(int64_t index, int64_t length) override {
    const std::lock_guard lock(mutex_);
    reports.emplace_back(index, length);
  }

  std::vector<std::pair<int64_t, int64_t>> reports;

 private:
  std::barrier<> barrier_;
  std::mutex mutex_;
};

// Integers wrap round.
uint64_t bits_of(DType dtype, double value) {
  return is_float(dtype) ? element_bits(dtype, value)
                         : element_bits(dtype, static_cast<int64_t>(value));
}

int64_t offset_of(const LocalView& view, const Ints& index) {
  int64_t offset = 0;
  for (size_t dim = 0; dim < index.size(); ++dim) {
    offset += (index[dim] - view.box[dim].begin) * view.strides[dim];
  }
  return offset * size_of(view.dtype);
}

// Returns the first element.
std::byte* lay_out(const Part& part, const LocalView& view, std::vector<Memory>& memory) {
  int64_t before = 0;
  int64_t after = 1;
  for (size_t dim = 0; dim < view.box.size(); ++dim) {
    const int64_t reach = std::max<int64_t>(view.box[dim].size() - 1, 0) * view.strides[dim];
    (reach < 0 ? before : after) += std::abs(reach);
  }
  const int64_t size = size_of(view.dtype);
  std::byte* first = memory.emplace_back((before + after) * size).data() + before * size;
  for_each_index(part.box, [&](const Ints& index) {
    const uint64_t bits = bits_of(view.dtype, part.array[index]);
    std::memcpy(first + offset_of(view, index), &bits, size);
  });
  return first;
}

void expect_part(const Part& part, const LocalView& view, const std::byte* data, double tolerance) {
  bool failed = false;
  for_each_index(part.box, [&](const Ints& index) {
    uint64_t bits = 0;
    std::memcpy(&bits, data + offset_of(view, index), size_of(view.dtype));
    const double actual = element_value(view.dtype, bits);
    const double expected = element_value(view.dtype, bits_of(view.dtype, part.array[index]));
    const bool is_close = std::isfinite(expected) &&
                          std::abs(actual - expected) <= tolerance * (1 + std::abs(expected));
    if (failed || actual == expected || is_close || (std::isnan(actual) && std::isnan(expected))) {
      return;
    }
    failed = true;
    ADD_FAILURE() << name_of(view.dtype) << to_string(view.shape) << " has " << actual << " at "
                  << to_string(index) << ", not " << expected;
  });
}

bool repeats_along(const Array& array, size_t dim) {
  const int64_t stride = dense_strides(array.shape)[dim];
  for (size_t i = 0; i < array.values.size(); ++i) {
    if (i / stride % array.shape[dim] > 0 && array.values[i] != array.values[i - stride]) {
      return false;
    }
  }
  return true;
}

}  // namespace

Array::Array(DType dtype, Shape shape)
    : dtype(dtype), shape(std::move(shape)), values(element_count(this->shape)) {}

int64_t Array::flat(const Ints& index) const {
  int64_t position = 0;
  for (size_t dim = 0; dim < shape.size(); ++dim) position = position * shape[dim] + index[dim];
  return position;
}

void for_each_index(const Box& box, const std::function<void(const Ints&)>& visit) {
  Ints index;
  for (const Range& range : box) index.push_back(range.begin);
  for (int64_t left = element_count(box); left > 0; --left) {
    visit(index);
    for (size_t dim = box.size(); dim-- > 0 && ++index[dim] == box[dim].end;) {
      index[dim] = box[dim].begin;
    }
  }
}

bool holds(const Box& box, const Ints& index) {
  for (size_t dim = 0; dim < box.size(); ++dim) {
    if (index[dim] < box[dim].begin || index[dim] >= box[dim].end) return false;
  }
  return true;
}

int64_t Bench::between(int64_t low, int64_t high) {
  return low + static_cast<int64_t>(random_() % (high - low + 1));
}

Ints Bench::permutation(int64_t count) {
  Ints order = sequence(count);
  for (int64_t i = 1; i < count; ++i) std::swap(order[i], order[between(0, i)]);
  return order;
}

Shape Bench::shape(int64_t rank, int64_t longest) {
  Shape shape(rank);
  for (int64_t& length : shape) length = between(1, longest);
  return shape;
}

Range Bench::part_of(int64_t length) {
  if (length == 0 || one_in(2)) return {0, length};
  const int64_t begin = between(0, length - 1);
  return {begin, one_in(15) ? begin : between(begin + 1, length)};
}

Box Bench::part_of(const Shape& shape) {
  Box box;
  for (const int64_t length : shape) box.push_back(part_of(length));
  return box;
}

Array Bench::integers(DType dtype, const Shape& shape, int64_t low, int64_t high) {
  if (!is_float(dtype) && !is_signed(dtype)) low = std::max<int64_t>(low, 0);
  if (dtype == DType::Bool) high = 1;
  Array array(dtype, shape);
  for (double& value : array.values) value = static_cast<double>(between(low, high));
  for (size_t dim = 0; dim < shape.size(); ++dim) {
    if (dense || !one_in(12)) continue;
    for_each_index(whole_box(shape), [&](const Ints& index) {
      Ints first = index;
      first[dim] = 0;
      array[index] = array[first];
    });
  }
  return array;
}

Ints Bench::strides_for(const Part& part) {
  const auto rank = static_cast<int64_t>(part.box.size());
  Ints strides = dense_strides(extents(part.box));
  if (dense || one_in(4)) return strides;
  const Ints order = one_in(2) ? sequence(rank) : permutation(rank);
  int64_t stride = one_in(8) ? 2 : 1;
  for (int64_t i = rank - 1; i >= 0; --i) {
    const int64_t dim = order[i];
    strides[dim] = 0;
    if (repeats_along(part.array, dim)) continue;
    strides[dim] = one_in(10) ? -stride : stride;
    stride *= part.box[dim].size() + (one_in(4) ? between(1, 3) : 0);
  }
  return strides;
}

void Bench::check(const ir::Op& op, const ir::Attrs& attrs, const std::vector<Part>& operands,
                  const std::vector<Part>& results, double tolerance) {
  omp_set_num_threads(1);
  static const auto kTargets = hwy::SupportedAndGeneratedTargets();
  const SimdTarget target(pick(kTargets));
  ir::Graph graph;
  Instruction instruction;
  Binding binding{graph, instruction, {}, {}, one_in(2) ? 1 : static_cast<int>(between(2, 5))};
  std::vector<Memory> memory;
  std::vector<const std::byte*> inputs;
  std::vector<std::byte*> outputs;
  ir::Types types;
  for (const Part& part : results) {
    const Array& array = part.array;
    types.push_back({array.dtype, array.shape});
    binding.results.push_back(
        {array.dtype, array.shape, part.box, dense_strides(extents(part.box))});
    outputs.push_back(memory.emplace_back(element_count(part.box) * size_of(array.dtype)).data());
  }
  for (const Part& part : operands) {
    const Array& array = part.array;
    const bool is_result = in_place && inputs.empty();
    instruction.operands.push_back(graph.add_input({array.dtype, array.shape}));
    binding.operands.push_back({array.dtype, array.shape, part.box,
                                is_result ? binding.results[0].strides : strides_for(part)});
    std::byte* first = lay_out(part, binding.operands.back(), memory);
    inputs.push_back(first);
    if (is_result) outputs[0] = first;
  }
  instruction.nodes = {graph.add(op, instruction.operands, attrs, types, {})};
  instruction.results = binding.node().results;

  const KernelPtr kernel = bind_kernel(binding);
  TestTeam team(binding.threads);
  std::byte* shared = memory.emplace_back(kernel->shared_scratch_bytes()).data();
  std::vector<std::thread> threads;
  for (int thread = 0; thread < binding.threads; ++thread) {
    std::byte* scratch = memory.emplace_back(kernel->scratch_bytes()).data();
    threads.emplace_back([&, thread, scratch] {
      omp_set_num_threads(1);
      kernel->run({inputs, outputs, thread, team, scratch, shared});
    });
  }
  for (std::thread& thread : threads) thread.join();

  bad_indices = team.reports;
  for (size_t i = 0; i < results.size(); ++i) {
    SCOPED_TRACE(testing::Message() << op.name << " result " << i);
    expect_part(results[i], binding.results[i], outputs[i], tolerance);
  }
  for (Memory& block : memory) EXPECT_TRUE(block.has_clean_margins());
}

}  // namespace shardwise::cpu::harness
