#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <numeric>
#include <random>

#include "ir/grouped.h"
#include "shardwise/shardwise.h"
#include "tensor/record.h"

namespace shardwise {
namespace {

using Tensors = std::vector<Tensor>;

Tensor tensor_of(const Ints& values, const Shape& shape) {
  return asarray(HostView{values.data(), DType::Int64, shape});
}

Ints values_of(const Tensor& x) {
  Ints values(x.size());
  x.read(values.data());
  return values;
}

// Random segments among the stacks of each copy, with gaps between them, and many of them empty.
struct Case {
  Case(int seed, const Mesh& mesh) : mesh(mesh), random(seed) {
    const int64_t most = seed % 4 == 0 ? 3000 : 30;
    const int64_t copies = mesh.shape()[0].size;
    const int64_t parts = mesh.shape()[1].size;
    base_shape = {copies, parts, 1 + below(most), 1 + below(40)};
    rows_shape = {copies, parts, 1 + below(most), base_shape[3]};
    table_shape = {copies, parts, parts, 1 + below(3), 3};
    rows.resize(element_count(rows_shape));
    std::iota(rows.begin(), rows.end(), 1);
    expected.assign(element_count(base_shape), -7);
    sent.resize(element_count(table_shape));
    received = sent;
    for (int64_t stack = 0; stack < copies * parts; ++stack) fill(stack / parts, stack % parts);
  }

  int64_t below(int64_t limit) { return static_cast<int64_t>(random() % limit); }

  void fill(int64_t copy, int64_t receiver) {
    const int64_t parts = table_shape[1];
    const int64_t segments = table_shape[3];
    const int64_t width = base_shape[3];
    Ints order = sequence(parts * segments);
    std::ranges::shuffle(order, random);
    int64_t to = 0;
    for (const int64_t i : order) {
      const int64_t sender = i / segments;
      to += below(std::min<int64_t>(base_shape[2] - to, 2) + 1);
      const int64_t length = below(2) * below(std::min(base_shape[2] - to, rows_shape[2]) + 1);
      const int64_t from = below(rows_shape[2] - length + 1);
      const auto entry = [&](int64_t a, int64_t b) {
        return (((copy * parts + a) * parts + b) * segments + i % segments) * 3;
      };
      const Ints segment = {from, to, length};
      std::ranges::copy(segment, sent.begin() + entry(sender, receiver));
      std::ranges::copy(segment, received.begin() + entry(receiver, sender));
      std::copy_n(rows.begin() + ((copy * parts + sender) * rows_shape[2] + from) * width,
                  length * width,
                  expected.begin() + ((copy * parts + receiver) * base_shape[2] + to) * width);
      if (sender != receiver) bytes += length * width * 8;
      to += length;
    }
  }

  Tensor stacks(const Tensor& x) const {
    return shard(x, mesh, {Split{{"copy"}}, Split{{"part"}}, Split{}, Split{{"width"}}});
  }

  Tensor exchange(const Tensor& base, const Tensor& from, double planned_rows = 0) const {
    const Spec of_tables = {Split{{"copy"}}, Split{{"part"}}, Split{}, Split{}, Split{}};
    return record(ir::ops::ragged_exchange,
                  {base, from, shard(tensor_of(sent, table_shape), mesh, of_tables),
                   shard(tensor_of(received, table_shape), mesh, of_tables)},
                  {{"sharding", stacks(base).annotation().value()},
                   {"expected_rows", planned_rows},
                   {"busiest_rows", planned_rows}});
  }

  Tensor base() const { return full(base_shape, -7, DType::Int64); }
  Tensor source() const { return stacks(tensor_of(rows, rows_shape)); }

  Mesh mesh;
  std::mt19937_64 random;
  Shape base_shape, rows_shape, table_shape;
  Ints rows, sent, received, expected;
  int64_t bytes = 0;
};

Mesh mesh_of(int seed) {
  return Mesh({{"copy", 1 + seed % 2}, {"part", 1 + seed % 5}, {"width", 1 + seed % 3}});
}

TEST(RaggedExchange, MovesAndCountsOnlyItsSegments) {
  for (int seed = 0; seed < 60; ++seed) {
    SCOPED_TRACE(seed);
    const Case c(seed, mesh_of(seed));
    const Tensor result = c.exchange(c.base(), c.source());
    reset_metrics();
    sync({result});
    EXPECT_EQ(metrics().bytes_exchanged, c.bytes);
    EXPECT_EQ(values_of(result), c.expected);
  }
}

TEST(RaggedExchange, WritesOverTheCarryOfALoop) {
  for (int seed = 0; seed < 30; ++seed) {
    SCOPED_TRACE(seed);
    const Case c(seed, mesh_of(seed));
    const Tensor source = c.source();
    const auto trip = [&](const Tensors& carry) {
      return Tensors{c.exchange(carry[0], source + carry[1]), carry[1] + 1};
    };
    const Tensors first = {c.stacks(c.base()), full({}, -2, DType::Int64)};
    const Tensor result = while_loop([](const Tensors& x) { return x[1] <= 0; }, trip, first)[0];
    EXPECT_EQ(values_of(result), c.expected);
  }
}

TEST(RaggedExchange, ReadsViewsAndSparesABaseThatIsStillNeeded) {
  for (int seed = 0; seed < 30; ++seed) {
    SCOPED_TRACE(seed);
    const Case c(seed, mesh_of(seed));
    const Tensor base = c.stacks(c.base()) * 2 + 7;
    const Tensor turned = matrix_transpose(c.source()) * 1;
    sync({turned});
    const Tensor result = c.exchange(base, matrix_transpose(turned));
    EXPECT_EQ(values_of(result + base * sign(abs(result)) + 7), c.expected);
  }
}

}  // namespace
}  // namespace shardwise
