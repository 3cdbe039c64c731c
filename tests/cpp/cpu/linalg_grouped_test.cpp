#include <gtest/gtest.h>
#include <omp.h>

#include <algorithm>
#include <cmath>

#include "backends/cpu/kernels/linalg/varying_matmul.h"
#include "base/dtype.h"
#include "ir/grouped.h"
#include "kernel_harness.h"
#include "runtime/host_block.h"

namespace shardwise::cpu::harness {
namespace {

const std::vector<DType> kFloats = {DType::Float32, DType::Float32, DType::BFloat16, DType::Float16,
                                    DType::Float64};

// Random groups in stacks of `capacity` rows, and what one device holds of them.
struct Routing {
  Routing(Bench& bench, int64_t most_stacks, int64_t capacity)
      : copies(bench.between(1, most_stacks)),
        parts(bench.between(1, most_stacks)),
        capacity(capacity),
        own_copies(bench.part_of(copies)),
        own_parts(bench.part_of(parts)) {
    int64_t longest = 0;
    for (int64_t part = 0; part < parts; ++part) {
      const int64_t length = bench.between(part == 0 ? 1 : 0, 4);
      longest = std::max(longest, length);
      starts.push_back(starts.back() + length);
    }
    sizes = Array(DType::Int64, {copies, parts, longest});
    experts = Array(DType::Int64, {copies, parts, capacity});
    std::ranges::fill(experts.values, -1);
    for_each_index(whole_box({copies, parts}), [&](const Ints& at) {
      int64_t row = 0;
      for (int64_t expert = starts[at[1]]; expert < starts[at[1] + 1]; ++expert) {
        const int64_t most = bench.pick<int64_t>({0, 9, capacity, capacity});
        const int64_t size = std::min(bench.between(0, most), capacity - row);
        sizes[{at[0], at[1], expert - starts[at[1]]}] = static_cast<double>(size);
        for (int64_t i = 0; i < size; ++i)
          experts[{at[0], at[1], row++}] = static_cast<double>(expert);
      }
    });
  }

  // Whole numbers, so that sums are exact in any order. The rows that are in no group hold NaN.
  Array rows(Bench& bench, DType dtype, int64_t width) const {
    Array array = bench.integers(dtype, {copies, parts, capacity, width}, -3, 3);
    for (size_t i = 0; i < array.values.size(); ++i) {
      if (experts.values[i / width] < 0) array.values[i] = NAN;
    }
    return array;
  }

  Box box(const Range& columns) const { return {own_copies, own_parts, {0, capacity}, columns}; }
  Range own_experts() const { return {starts[own_parts.begin], starts[own_parts.end]}; }
  Part own_sizes() const { return {sizes, {own_copies, own_parts, {0, sizes.shape[2]}}}; }

  // Visits the device's rows that are in a group, by their number among all rows.
  void each_row(const std::function<void(int64_t row, int64_t expert)>& visit) const {
    for_each_index({own_copies, own_parts, {0, capacity}}, [&](const Ints& at) {
      if (experts[at] >= 0) visit(experts.flat(at), static_cast<int64_t>(experts[at]));
    });
  }

  int64_t copies, parts, capacity;
  Range own_copies, own_parts;
  Ints starts = {0};
  Array sizes{DType::Int64, {}};
  Array experts{DType::Int64, {}};  // by row
};

void check_products(Bench& bench, const Routing& routing, int64_t depth, int64_t width) {
  const DType dtype = bench.pick(kFloats);
  const DType result = bench.one_in(2) ? dtype : accumulator_of(dtype);
  const Range ks = bench.part_of(depth);
  const Range ns = bench.part_of(width);
  const Array deep = routing.rows(bench, dtype, depth);
  const Array wide = routing.rows(bench, dtype, width);
  const Array matrices = bench.integers(dtype, {routing.starts.back(), depth, width}, -3, 3);
  Array product(result, wide.shape);
  Array outer(result, matrices.shape);
  routing.each_row([&](int64_t row, int64_t expert) {
    for (int64_t k = ks.begin; k < ks.end; ++k) {
      for (int64_t n = ns.begin; n < ns.end; ++n) {
        const int64_t at = (expert * depth + k) * width + n;
        product.values[row * width + n] += deep.values[row * depth + k] * matrices.values[at];
        outer.values[at] += deep.values[row * depth + k] * wide.values[row * width + n];
      }
    }
  });
  const ir::Attrs attrs{{"part_starts", routing.starts}, {"dtype", result}};
  const Box of_matrices = {routing.own_experts(), ks, ns};
  bench.check(ir::ops::grouped_dot, attrs,
              {{deep, routing.box(ks)}, {matrices, of_matrices}, routing.own_sizes()},
              {{product, routing.box(ns)}});
  bench.check(ir::ops::grouped_outer, attrs,
              {{deep, routing.box(ks)}, {wide, routing.box(ns)}, routing.own_sizes()},
              {{outer, of_matrices}});
}

TEST(GroupedProducts, AnyGroupsOnAnyBoxes) {
  for (int seed = 0; seed < 200; ++seed) {
    SCOPED_TRACE(seed);
    Bench bench(seed);
    const Routing routing(bench, 3, bench.between(1, 40));
    const Shape widths = bench.shape(2, 40);
    check_products(bench, routing, widths[0], widths[1]);
  }
}

TEST(GroupedProducts, MatricesOfSeveralBlocks) {
  const std::vector<Shape> sizes = {{900, 20, 270}, {60, 420, 210}, {40, 130, 900}};
  for (int seed = 0; seed < 12; ++seed) {
    SCOPED_TRACE(seed);
    Bench bench(seed);
    const Shape& size = sizes[seed % sizes.size()];
    check_products(bench, Routing(bench, 2, size[0]), size[1], size[2]);
  }
}

TEST(GroupedProducts, NoSizesNeedMoreScratchThanIsReserved) {
  Bench bench(0);
  for (int i = 0; i < 200'000; ++i) {
    const auto length = [&] { return bench.between(1, int64_t{1} << bench.between(1, 14)); };
    const auto matrix = [&](int64_t rows, int64_t columns) {
      return bench.pick<Matrix>({Matrix::dense(rows, columns),
                                 Matrix::dense(columns, rows).transposed(),
                                 {rows, columns, 2 * columns, 2}});
    };
    const DType dtype = bench.pick(kFloats);
    const DType result = bench.one_in(2) ? dtype : accumulator_of(dtype);
    const Shape sides = {length(), length(), length()};
    const Gemm gemm(
        {dtype, result, matrix(sides[0], sides[1]), matrix(sides[1], sides[2]), sides[2]});
    ASSERT_LE(gemm.scratch_bytes(), Gemm::most_scratch_bytes(result)) << to_string(sides);
  }
}

// Kernels use it for bfloat16 alone, which not every processor has. It works on float32 too.
TEST(GroupedProducts, PrimitivesOfFixedShapesCoverAnyLength) {
  omp_set_num_threads(1);
  using enum VaryingMatmul::Varies;
  for (int seed = 0; seed < 16; ++seed) {
    SCOPED_TRACE(seed);
    Bench bench(seed);
    const bool rows_vary = seed % 2 == 0;
    const int64_t most = bench.pick<int64_t>({40, 100, 1100});
    const int64_t side = bench.pick<int64_t>({33, 64, 263});
    const int64_t n = bench.pick<int64_t>({40, 521, 600}) / (most > 100 && side > 64 ? 10 : 1) + 32;
    const Product largest{
        .a = rows_vary ? Matrix::dense(most, side) : Matrix::dense(most, side).transposed(),
        .b = !rows_vary      ? Matrix::dense(most, n)
             : seed % 4 == 0 ? Matrix::dense(side, n)
                             : Matrix::dense(n, side).transposed(),
        .result_stride = n};
    const std::optional<VaryingMatmul> made =
        VaryingMatmul::make(largest, rows_vary ? Rows : Depth);
    ASSERT_TRUE(made.has_value());
    const auto filled = [&](const Matrix& matrix) {
      std::vector<float> values(matrix.rows * matrix.columns);
      for (float& value : values) value = static_cast<float>(bench.between(-3, 3));
      return values;
    };
    const std::vector<float> a = filled(largest.a);
    const std::vector<float> b = filled(largest.b);
    const HostBlock scratch(made->scratch_bytes());
    for (const int64_t length : {int64_t{0}, int64_t{31}, bench.between(32, most), most}) {
      const Product product =
          rows_vary ? largest.resized(length, side, n) : largest.resized(side, length, n);
      std::vector<float> actual(largest.m() * n, 0.5F);
      std::vector<float> expected = actual;
      const auto onto = [&](std::vector<float>& c) {
        return Operands{product, reinterpret_cast<const std::byte*>(a.data()),
                        reinterpret_cast<const std::byte*>(b.data()),
                        reinterpret_cast<std::byte*>(c.data())};
      };
      made->run(onto(actual), scratch.data());
      onto(expected).multiply(scratch.data());
      EXPECT_TRUE(actual == expected) << length;
    }
  }
}

}  // namespace
}  // namespace shardwise::cpu::harness
