#include <algorithm>
#include <cstdint>

#include "ir/backward.h"
#include "ir/custom_gradient.h"
#include "ir/factors.h"
#include "ir/lookups.h"
#include "ir/ops/checks.h"

namespace shardwise::ir {

namespace {

bool has_attribute(const Attrs& attrs, std::string_view name) {
  return std::ranges::any_of(attrs.entries(),
                             [&](const Attrs::Entry& entry) { return entry.first == name; });
}

}  // namespace

bool has_parts(const Attrs& attrs) { return has_attribute(attrs, "part_starts"); }

bool is_in_stacks(const Attrs& attrs) { return has_attribute(attrs, "in_stacks"); }

Val checked_indices(Val indices, int64_t length) {
  Builder& builder = indices.builder();
  return indices * builder.emit(ops::gather, {builder.full({DType::Int64, {length}}, 1), indices},
                                {{"table_dims", Ints{-1}},
                                 {"index_dims", sequence(indices.rank())},
                                 {"bounds", std::string("fail")}});
}

}  // namespace shardwise::ir

namespace shardwise::ir::ops {
namespace {

Types infer_update_slice(const Op& op, const Types& operands, const Attrs& attrs) {
  expect_count(op, operands, 1, SIZE_MAX);
  const TensorType& base = operands[0];
  const Ints& starts = attrs.ints("starts");
  const Ints& steps = attrs.ints("steps");
  bool fits = starts.size() == (operands.size() - 1) * base.rank() && steps.size() == starts.size();
  for (size_t i = 1; fits && i < operands.size(); ++i) {
    expect_dtype(op, operands[i], base.dtype);
    const size_t first = (i - 1) * base.rank();
    fits = lies_inside(operands[i].shape, starts.data() + first, steps.data() + first, base.shape);
  }
  expect(fits, op, operands, "pieces that lie inside the first tensor");
  return {base};
}

FactorRule update_slice_factors(const Graph& graph, const Node& node) {
  FactorRule rule = aligned_factors(graph, node);
  const Ints& starts = node.attrs.ints("starts");
  const Ints& steps = node.attrs.ints("steps");
  size_t entry = 0;
  for (size_t i = 1; i < rule.operands.size(); ++i) {
    for (size_t dim = 0; dim < rule.factors.size(); ++dim, ++entry) {
      const bool has_steps = graph.shape(node.operands[i])[dim] > 1;
      rule.operands[i][dim].window = {.offset = -starts[entry],
                                      .divisor = has_steps ? steps[entry] : 1};
    }
  }
  return rule;
}

void update_slice_gradient(Backward& pass) {
  Vals erased = pass.operands();
  const int64_t rank = pass.y().rank();
  for (size_t i = 1; i < erased.size(); ++i) {
    const auto of_piece = [&](const char* name) {
      const auto first = pass.attrs().ints(name).begin() + static_cast<int64_t>(i - 1) * rank;
      return Ints(first, first + rank);
    };
    if (pass.wants(i)) {
      pass.give(i, pass.builder().emit(slice, {pass.dy()},
                                       {{"starts", of_piece("starts")},
                                        {"steps", of_piece("steps")},
                                        {"shape", erased[i].shape()}}));
    }
    if (pass.wants(0)) erased[i] = full_like(erased[i], 0);
  }
  erased[0] = pass.dy();
  if (pass.wants(0)) pass.give(0, pass.builder().emit(update_slice, erased, pass.attrs()));
}

// The shape of what looking `indices` up in `table` gives.
Shape looked_up_shape(const Op& op, const Types& operands, const Shape& table, size_t first_index,
                      const Attrs& attrs) {
  expect_count(op, operands, first_index + 1, SIZE_MAX);
  const Shape& index = operands[first_index].shape;
  for (size_t i = first_index; i < operands.size(); ++i) {
    expect_type(op, operands[i], {DType::Int64, index});
  }
  const Ints& table_dims = attrs.ints("table_dims");
  const Ints& index_dims = attrs.ints("index_dims");
  Ints kept = table_dims;
  const size_t indexed = std::erase(kept, -1);
  const std::string& bounds = attrs.text("bounds");
  expect(table_dims.size() == table.size() && index_dims.size() == index.size() &&
             indexed == operands.size() - first_index && are_dims(kept, kMaxRank) &&
             are_dims(index_dims, kMaxRank) &&
             (bounds == "fail" || bounds == "clamp" || bounds == "drop"),
         op, operands, "one index tensor per dimension that is looked up");

  Shape result;
  const auto place = [&](int64_t dim, int64_t length) {
    if (dim >= std::ssize(result)) result.resize(dim + 1, -1);
    expect(result[dim] == -1 || result[dim] == length, op, operands,
           "equal lengths in the dimensions that the table and the indices share");
    result[dim] = length;
  };
  for (size_t dim = 0; dim < table.size(); ++dim) {
    if (table_dims[dim] != -1) place(table_dims[dim], table[dim]);
  }
  for (size_t dim = 0; dim < index.size(); ++dim) place(index_dims[dim], index[dim]);
  check_shape(op.name, result);
  return result;
}

// The looked-up tensor's dimensions are the first factors; the table's indexed ones follow.
struct LookupRule {
  LookupRule(const Shape& looked_up_shape, const Shape& table_shape, const Attrs& attrs)
      : rule(FactorRule::over(looked_up_shape)),
        looked_up(dims_of(sequence(std::ssize(looked_up_shape)))),
        index(dims_of(attrs.ints("index_dims"))),
        table(dims_of(attrs.ints("table_dims"))) {
    for (size_t dim = 0; dim < table.size(); ++dim) {
      if (table[dim].factor != kWhole) continue;
      table[dim] =
          has_parts(attrs)
              ? DimRule{index[1].factor, {.starts = attrs.ints("part_starts")}}
              : DimRule{rule.add_factor(table_shape[dim], Factor::Kind::Free, Reducer::Merge)};
    }
  }

  FactorRule with(std::vector<TensorRule> operands, size_t count, const TensorRule& result) {
    operands.resize(count, index);
    rule.operands = std::move(operands);
    rule.results = {result};
    return rule;
  }

  FactorRule rule;
  TensorRule looked_up;
  TensorRule index;
  TensorRule table;
};

Attrs lookup_attrs(const Attrs& attrs) {
  const Attrs lookup{{"table_dims", attrs.ints("table_dims")},
                     {"index_dims", attrs.ints("index_dims")},
                     {"bounds", attrs.text("bounds")}};
  return has_parts(attrs) ? lookup.with("part_starts", attrs.ints("part_starts")) : lookup;
}

// `leading`, followed by the node's operands from `first_index` on.
Vals with_indices(Backward& pass, Vals leading, size_t first_index) {
  const Vals operands = pass.operands();
  leading.insert(leading.end(), operands.begin() + static_cast<int64_t>(first_index),
                 operands.end());
  return leading;
}

Types infer_gather(const Op& op, const Types& operands, const Attrs& attrs) {
  expect_count(op, operands, 2, SIZE_MAX);
  return {{operands[0].dtype, looked_up_shape(op, operands, operands[0].shape, 1, attrs)}};
}

FactorRule gather_factors(const Graph& graph, const Node& node) {
  LookupRule lookup(graph.shape(node.results[0]), graph.shape(node.operands[0]), node.attrs);
  lookup.rule.lead = 1;
  return lookup.with({lookup.table}, node.operands.size(), lookup.looked_up);
}

void gather_gradient(Backward& pass) {
  const Attrs attrs = lookup_attrs(pass.attrs()).with("shape", pass.x().shape());
  pass.give(0, pass.builder().emit(scatter_sum, with_indices(pass, {pass.dy()}, 1), attrs));
}

Types infer_scatter(const Op& op, const Types& operands, const Attrs& attrs) {
  expect_count(op, operands, 3, SIZE_MAX);
  const TensorType& table = operands[0];
  expect_type(op, operands[1], {table.dtype, looked_up_shape(op, operands, table.shape, 2, attrs)});
  if (attrs.text("combiner") != "set") reducer_named(attrs.text("combiner"));
  return {table};
}

// Updates apply in order, so each device needs all of those that may reach its box.
FactorRule scatter_factors(const Graph& graph, const Node& node) {
  LookupRule lookup(graph.shape(node.operands[1]), graph.shape(node.operands[0]), node.attrs);
  for (TensorRule* tensor : {&lookup.looked_up, &lookup.index}) {
    for (DimRule& dim : *tensor) {
      if (!has_factor(lookup.table, dim.factor)) dim.factor = kWhole;
    }
  }
  return lookup.with({lookup.table, lookup.looked_up}, node.operands.size(), lookup.table);
}

// Whether each update of a "set" scatter is the last one to reach its place.
Val is_last_update(Backward& pass) {
  Builder& builder = pass.builder();
  const Ints& index_dims = pass.attrs().ints("index_dims");
  const Shape& index_shape = pass.x(2).shape();
  Shape places;
  Ints place_dims;
  const Ints& table_dims = pass.attrs().ints("table_dims");
  for (size_t dim = 0; dim < table_dims.size(); ++dim) {
    const auto shared = std::find(index_dims.begin(), index_dims.end(), table_dims[dim]);
    if (table_dims[dim] != -1 && shared == index_dims.end()) continue;
    places.push_back(pass.y().shape()[dim]);
    place_dims.push_back(table_dims[dim] == -1 ? -1 : shared - index_dims.begin());
  }
  const Attrs lookup = lookup_attrs(pass.attrs())
                           .with("table_dims", place_dims)
                           .with("index_dims", sequence(std::ssize(index_dims)));
  const Val numbers = ir::reshape(builder.indices({element_count(index_shape)}, 0), index_shape);
  const Val last = builder.emit(
      scatter, with_indices(pass, {builder.full({DType::Int64, places}, 0), numbers}, 2),
      lookup.with("combiner", std::string("set")));
  const Val is_last =
      ir::equal(builder.emit(gather, with_indices(pass, {last}, 2), lookup), numbers);
  return ir::broadcast(is_last, pass.x(1).shape(), index_dims);
}

// For each update of a scatter, the element of `table` at its place.
Val at_updates(Backward& pass, Val table) {
  return pass.builder().emit(gather, with_indices(pass, {table}, 2), lookup_attrs(pass.attrs()));
}

// For each place, how many of the table's element and the updates that reach it are flagged.
Val count_at_places(Backward& pass, Val in_table, Val in_updates) {
  const DType dtype = accumulator_of(pass.y().dtype());
  const Vals flags = {ir::convert(in_table, dtype), ir::convert(in_updates, dtype)};
  return pass.builder().emit(scatter, with_indices(pass, flags, 2),
                             pass.attrs().with("combiner", std::string("sum")));
}

// Ties share the gradient. Where the extreme is NaN, the NaNs do.
void scatter_extreme_gradient(Backward& pass) {
  const auto wins = [](Val x, Val y) {
    return apply(bit_or, ir::equal(x, y), apply(not_equal, x, x));
  };
  const Val table_wins = wins(pass.x(0), pass.y());
  const Val update_wins = wins(pass.x(1), at_updates(pass, pass.y()));
  const Val ties = count_at_places(pass, table_wins, update_wins);
  const Val share = ir::convert(ir::convert(pass.dy(), ties.dtype()) / ties, pass.y().dtype());
  pass.give(0, ir::select(table_wins, share, 0));
  if (pass.wants(1)) pass.give(1, ir::select(update_wins, at_updates(pass, share), 0));
}

// The product of the others at a place: zero if any of them is. The derivative of this formula
// would be wrong at zeros, so it has none.
void scatter_product_gradient(Backward& pass) {
  const Vals is_zero = {ir::equal(pass.x(0), 0), ir::equal(pass.x(1), 0)};
  const Vals nonzero = {ir::select(is_zero[0], 1, pass.x(0)), ir::select(is_zero[1], 1, pass.x(1))};
  const Val zeros = count_at_places(pass, is_zero[0], is_zero[1]);
  const Val all =
      pass.dy() * pass.builder().emit(scatter, with_indices(pass, nonzero, 2), pass.attrs());
  for (size_t i : {0, 1}) {
    if (!pass.wants(i)) continue;
    const auto here = [&](Val table) { return i == 0 ? table : at_updates(pass, table); };
    const Val is_alone = ir::equal(here(zeros), ir::convert(is_zero[i], zeros.dtype()));
    const Val gradient = ir::select(is_alone, here(all) / nonzero[i], 0);
    const std::string reason =
        "a scatter that multiplies has no second derivative. Gather the elements and multiply "
        "them.";
    pass.give(i, pass.builder().emit(no_gradient, {gradient, pass.x(0), pass.x(1)},
                                     {{"count", int64_t{1}}, {"reason", reason}}));
  }
}

void scatter_gradient(Backward& pass) {
  const std::string& combiner = pass.attrs().text("combiner");
  if (combiner == "product") return scatter_product_gradient(pass);
  if (combiner == "min" || combiner == "max") return scatter_extreme_gradient(pass);
  Builder& builder = pass.builder();
  const Val taken = at_updates(pass, pass.dy());
  if (combiner == "sum") {
    pass.give(0, pass.dy());
    pass.give(1, taken);
    return;
  }
  const Vals erasing = with_indices(pass, {pass.dy(), full_like(taken, 0)}, 2);
  if (pass.wants(0)) pass.give(0, builder.emit(scatter, erasing, pass.attrs()));
  if (pass.wants(1)) pass.give(1, ir::select(is_last_update(pass), taken, 0));
}

Types infer_scatter_sum(const Op& op, const Types& operands, const Attrs& attrs) {
  const Shape& table = attrs.ints("shape");
  const Shape updates = looked_up_shape(op, operands, table, 1, attrs);
  expect_type(op, operands[0], {operands[0].dtype, updates});
  return {{operands[0].dtype, table}};
}

FactorRule scatter_sum_factors(const Graph& graph, const Node& node) {
  LookupRule lookup(graph.shape(node.operands[0]), graph.shape(node.results[0]), node.attrs);
  return lookup.with({lookup.looked_up}, node.operands.size(), lookup.table);
}

void scatter_sum_gradient(Backward& pass) {
  pass.give(0, pass.builder().emit(gather, with_indices(pass, {pass.dy()}, 1),
                                   lookup_attrs(pass.attrs())));
}

}  // namespace

const Op update_slice{"update_slice", kBalances | kInPlace | kNoFlops, infer_update_slice,
                      update_slice_factors, update_slice_gradient};
const Op gather{"gather", kLooksUp | kNoFlops, infer_gather, gather_factors, gather_gradient};
const Op scatter{"scatter", kInPlace, infer_scatter, scatter_factors, scatter_gradient};
const Op scatter_sum{"scatter_sum", kAccumulates, infer_scatter_sum, scatter_sum_factors,
                     scatter_sum_gradient};

}  // namespace shardwise::ir::ops
