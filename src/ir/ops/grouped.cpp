#include "ir/grouped.h"

#include <algorithm>

#include "ir/backward.h"
#include "ir/factors.h"
#include "ir/heavy_work.h"
#include "ir/ops/checks.h"

namespace shardwise::ir::ops {
namespace {

// The factors of a grouped product.
enum : int64_t { kCopy, kPart, kDepth, kColumn };

// Checks the rows and their sizes, and gives the result's dtype.
DType checked_groups(const Op& op, const Types& operands, const Attrs& attrs) {
  expect_count(op, operands, 3, 3);
  const Shape& rows = operands[0].shape;
  const Ints& starts = attrs.ints("part_starts");
  expect(rows.size() == 4 && std::ssize(starts) == rows[1] + 1 && starts[0] == 0 &&
             std::ranges::is_sorted(starts),
         op, operands, "rows of shape (copies, parts, rows, width), and a start for each part");
  int64_t longest = 0;
  for (int64_t part = 0; part < rows[1]; ++part) {
    longest = std::max(longest, starts[part + 1] - starts[part]);
  }
  expect_domain(op, operands[0], Domain::Floats);
  expect_dtype(op, operands[1], operands[0].dtype);
  expect_type(op, operands[2], {DType::Int64, {rows[0], rows[1], longest}});
  const DType dtype = attrs.get<DType>("dtype");
  if (dtype != accumulator_of(operands[0].dtype)) expect_dtype(op, operands[0], dtype);
  return dtype;
}

Types infer_grouped_dot(const Op& op, const Types& operands, const Attrs& attrs) {
  const DType dtype = checked_groups(op, operands, attrs);
  const Shape& rows = operands[0].shape;
  const Shape& matrices = operands[1].shape;
  expect(matrices.size() == 3 && matrices[0] == attrs.ints("part_starts").back() &&
             matrices[1] == rows[3],
         op, operands, "a matrix for each expert, as deep as the rows are wide");
  return {{dtype, {rows[0], rows[1], rows[2], matrices[2]}}};
}

Types infer_grouped_outer(const Op& op, const Types& operands, const Attrs& attrs) {
  const DType dtype = checked_groups(op, operands, attrs);
  const Shape& a = operands[0].shape;
  const Shape& b = operands[1].shape;
  expect(b.size() == 4 && std::equal(a.begin(), a.end() - 1, b.begin()), op, operands,
         "equally many rows");
  return {{dtype, {attrs.ints("part_starts").back(), a[3], b[3]}}};
}

// Both products relate rows of depth K, rows of N columns, and the matrices.
struct GroupedValues {
  explicit GroupedValues(const Node& node)
      : deep(node.operands[0]),
        wide(node.is(grouped_dot) ? node.results[0] : node.operands[1]),
        matrices(node.is(grouped_dot) ? node.operands[1] : node.results[0]) {}

  ValueId deep, wide, matrices;
};

FactorRule grouped_factors(const Graph& graph, const Node& node) {
  const Shape& rows = graph.shape(node.operands[0]);
  FactorRule rule =
      FactorRule::over({rows[0], rows[1], rows[3], graph.shape(GroupedValues(node).wide)[3]});
  const TensorRule wide = dims_of({kCopy, kPart, kWhole, kColumn});
  TensorRule matrices = dims_of({kPart, kDepth, kColumn});
  matrices[0].window.starts = node.attrs.ints("part_starts");
  const bool is_dot = node.is(grouped_dot);
  rule.operands = {dims_of({kCopy, kPart, kWhole, kDepth}), is_dot ? matrices : wide,
                   dims_of({kCopy, kPart, kWhole})};
  rule.results = {is_dot ? wide : matrices};
  return rule;
}

// A batch of products, one for each expert in each stack.
HeavyWork grouped_work(const LocalSizes& sizes, const Node& node) {
  const GroupedValues values(node);
  const bool is_busiest = sizes.device() == LocalSizes::Device::Busiest;
  const double rows = node.attrs.real(is_busiest ? "busiest_rows" : "expected_rows") *
                      sizes.length(values.deep, kCopy) * sizes.length(values.deep, kPart);
  const double depth = sizes.length(values.deep, 3);
  HeavyWork work{HeavyWork::Kind::Matmul};
  work.columns = sizes.length(values.wide, 3);
  work.multiply_adds = rows * depth * work.columns;
  work.batch = std::max(std::min(sizes.length(values.matrices, 0), rows), 1.0);
  work.rows = node.is(grouped_dot) ? rows / work.batch : depth;
  work.depth = node.is(grouped_dot) ? depth : rows / work.batch;
  return work;
}

Val product(Backward& pass, const Op& op, Val a, Val b) {
  return pass.builder().emit(op, {a, b, pass.x(2)}, pass.attrs().with("dtype", a.dtype()));
}

void grouped_dot_gradient(Backward& pass) {
  const Val dy = ir::convert(pass.dy(), pass.x().dtype());
  if (pass.wants(0)) {
    pass.give(0, product(pass, grouped_dot, dy, ir::transpose(pass.x(1), {0, 2, 1})));
  }
  if (pass.wants(1)) pass.give(1, product(pass, grouped_outer, pass.x(0), dy));
}

void grouped_outer_gradient(Backward& pass) {
  const Val dy = ir::convert(pass.dy(), pass.x().dtype());
  if (pass.wants(0)) {
    pass.give(0, product(pass, grouped_dot, pass.x(1), ir::transpose(dy, {0, 2, 1})));
  }
  if (pass.wants(1)) pass.give(1, product(pass, grouped_dot, pass.x(0), dy));
}

Types infer_ragged_exchange(const Op& op, const Types& operands, const Attrs& attrs) {
  expect_count(op, operands, 4, 4);
  const Shape& base = operands[0].shape;
  const Shape& rows = operands[1].shape;
  const Shape& table = operands[2].shape;
  expect(base.size() == 4 && rows.size() == 4 && table.size() == 5 &&
             attrs.get<Sharding>("sharding").shape() == base,
         op, operands, "stacks of shape (copies, parts, rows, width), and tables of segments");
  const std::vector<Cuts>& cuts = attrs.get<Sharding>("sharding").layout().dims;
  const auto is_one_each = [&](size_t dim) {
    return cuts[dim].largest_part() == 1 && std::ssize(cuts[dim].parts()) == base[dim];
  };
  expect(is_one_each(0) && is_one_each(1) && !cuts[2].is_split(), op, operands,
         "one whole stack on each device");
  expect_type(op, operands[1], {operands[0].dtype, {base[0], base[1], rows[2], base[3]}});
  for (size_t i : {2, 3}) {
    expect_type(op, operands[i], {DType::Int64, {base[0], base[1], base[1], table[3], 3}});
  }
  return {operands[0]};
}

// The rule says where the tensors lie. That rows cross between the parts is the op's own business.
FactorRule ragged_exchange_factors(const Graph& graph, const Node& node) {
  const Shape& base = graph.shape(node.operands[0]);
  FactorRule rule = FactorRule::over({base[0], base[1], base[3]});
  const TensorRule stacks = dims_of({0, 1, kWhole, 2});
  const TensorRule table = dims_of({0, 1, kWhole, kWhole, kWhole});
  rule.operands = {stacks, stacks, table, table};
  rule.results = {stacks};
  return rule;
}

}  // namespace

const Op grouped_dot{.name = "grouped_dot",
                     .traits = kHeavy,
                     .infer = infer_grouped_dot,
                     .factors = grouped_factors,
                     .gradient = grouped_dot_gradient,
                     .heavy_work = grouped_work};
const Op grouped_outer{.name = "grouped_outer",
                       .traits = kHeavy,
                       .infer = infer_grouped_outer,
                       .factors = grouped_factors,
                       .gradient = grouped_outer_gradient,
                       .heavy_work = grouped_work};
const Op ragged_exchange{.name = "ragged_exchange",
                         .traits = kInPlace | kNoFlops,
                         .infer = infer_ragged_exchange,
                         .factors = ragged_exchange_factors};

}  // namespace shardwise::ir::ops
