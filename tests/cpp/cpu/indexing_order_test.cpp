#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <limits>

#include "base/dtype.h"
#include "kernel_harness.h"

namespace shardwise::cpu::harness {
namespace {

// Calls `visit` with the indices of each line of the box along `axis`.
void for_each_line(const Box& box, int64_t axis,
                   const std::function<void(std::vector<Ints>&)>& visit) {
  Box firsts = box;
  firsts[axis] = {0, 1};
  for_each_index(firsts, [&](Ints index) {
    std::vector<Ints> line;
    for (index[axis] = box[axis].begin; index[axis] < box[axis].end; ++index[axis]) {
      line.push_back(index);
    }
    visit(line);
  });
}

Shape with_one_long_dimension(Bench& bench) {
  Shape shape = bench.shape(bench.between(1, 3), 4);
  shape[bench.between(0, std::ssize(shape) - 1)] = bench.between(1, bench.one_in(2) ? 20 : 700);
  return shape;
}

TEST(Cumulative, AnyAxisInEitherDirection) {
  for (int seed = 0; seed < 500; ++seed) {
    SCOPED_TRACE(seed);
    Bench bench(seed);
    const bool sums = bench.one_in(2);
    const bool reverse = bench.one_in(2);
    const Array x = bench.integers(accumulator_of(bench.pick(kAllDTypes)),
                                   with_one_long_dimension(bench), -1, sums ? 100 : 1);
    const int64_t axis = bench.between(0, std::ssize(x.shape) - 1);
    const Box box = bench.part_of(x.shape);
    Array result = x;
    for_each_line(box, axis, [&](std::vector<Ints>& line) {
      if (reverse) std::reverse(line.begin(), line.end());
      double total = sums ? 0 : 1;
      for (const Ints& index : line) {
        result[index] = total = sums ? total + x[index] : total * x[index];
      }
    });
    bench.check(ir::ops::cumulative,
                {{"axis", axis},
                 {"reducer", sums ? Reducer::Sum : Reducer::Product},
                 {"reverse", int64_t{reverse}}},
                {{x, box}}, {{result, box}});
  }
}

TEST(Cumulative, LongFloat32SumsDoNotDrift) {
  Array x(DType::Float32, {200000});
  Array result = x;
  x.values.assign(x.values.size(), 0.1F);
  for (size_t i = 0; i < x.values.size(); ++i) {
    result.values[i] = static_cast<double>(i + 1) * x.values[i];
  }
  Bench(0).check(ir::ops::cumulative,
                 {{"axis", int64_t{0}}, {"reducer", Reducer::Sum}, {"reverse", int64_t{0}}},
                 {{x, whole_box(x.shape)}}, {{result, whole_box(x.shape)}}, 2e-7);
}

Array with_ties_and_special_values(Bench& bench) {
  Array x = bench.integers(bench.pick(kAllDTypes), with_one_long_dimension(bench), -100, 100);
  const double infinity = std::numeric_limits<double>::infinity();
  for (double& value : x.values) {
    if (size_of(x.dtype) >= 4) value *= 4099;
    if (is_float(x.dtype) && bench.one_in(10)) {
      value = bench.pick<double>({0.0, -0.0, infinity, -infinity, std::nan(""), -std::nan("")});
    }
  }
  return x;
}

void check_order(Bench& bench, const ir::Op& op) {
  const Array x = with_ties_and_special_values(bench);
  const int64_t axis = bench.between(0, std::ssize(x.shape) - 1);
  const bool is_top_k = &op == &ir::ops::top_k;
  const bool descending = is_top_k || bench.one_in(2);
  Box box = bench.part_of(x.shape);
  if (!is_top_k) box[axis] = {0, x.shape[axis]};
  Box kept = box;
  if (is_top_k) kept[axis] = {0, std::min(box[axis].size(), bench.between(1, 50))};

  const auto less = [](double a, double b) { return !std::isnan(a) && (std::isnan(b) || a < b); };
  Array values = x;
  Array indices(DType::Int64, x.shape);
  for_each_line(box, axis, [&](std::vector<Ints>& line) {
    std::stable_sort(line.begin(), line.end(), [&](const Ints& a, const Ints& b) {
      return descending ? less(x[b], x[a]) : less(x[a], x[b]);
    });
    for (int64_t i = 0; i < kept[axis].size(); ++i) {
      Ints at = line[i];
      at[axis] = i;
      values[at] = x[line[i]];
      indices[at] = static_cast<double>(line[i][axis]);
    }
  });
  const ir::Attrs attrs = {{"axis", axis}};
  bench.check(
      op,
      is_top_k ? attrs.with("k", kept[axis].size()) : attrs.with("descending", int64_t{descending}),
      {{x, box}}, {{values, kept}, {indices, kept}});
}

TEST(Sort, IsStableAndPutsNaNLast) {
  for (int seed = 0; seed < 500; ++seed) {
    SCOPED_TRACE(seed);
    Bench bench(seed);
    check_order(bench, ir::ops::sort);
  }
}

TEST(TopK, GivesTheStartOfADescendingSortWithGlobalIndices) {
  for (int seed = 0; seed < 500; ++seed) {
    SCOPED_TRACE(seed);
    Bench bench(seed);
    check_order(bench, ir::ops::top_k);
  }
}

}  // namespace
}  // namespace shardwise::cpu::harness
