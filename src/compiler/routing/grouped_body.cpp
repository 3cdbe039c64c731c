#include "compiler/routing/grouped_body.h"

#include <algorithm>
#include <string>

#include "base/lists.h"
#include "compiler/routing/routing.h"
#include "ir/experts.h"
#include "ir/grouped.h"
#include "ir/lift.h"

namespace shardwise::compiler {
namespace {

using namespace ir;

constexpr AxisSet kRowAxes = 0b111;  // copies, parts and rows

// A value of the body, stacked for each row, for each expert, or for neither.
struct Lifted {
  bool is_per_row() const { return !is_per_expert && stacked.axes != 0; }

  Stacked stacked;
  bool is_per_expert = false;
};

// The labels of a dot that one operand has, by what else has them.
struct Labels {
  Labels(const Ints& own, const Ints& other, const Ints& result) {
    for (int64_t label : own) {
      (!contains(other, label) ? free : contains(result, label) ? batch : summed).push_back(label);
    }
  }

  Ints batch, free, summed;
};

// `x`, whose last dimensions have `labels`, with those in the order `wanted`.
Val reordered(Val x, const Ints& labels, const Ints& wanted) {
  const int64_t depth = x.rank() - std::ssize(labels);
  Ints permutation = sequence(depth);
  for (int64_t dim : indices_of(labels, wanted)) permutation.push_back(depth + dim);
  return transpose(x, permutation);
}

Shape lengths_of(const Stacked& x, const Ints& labels, const Ints& wanted) {
  Shape lengths;
  for (int64_t dim : indices_of(labels, wanted)) lengths.push_back(x.local_shape()[dim]);
  return lengths;
}

// Index `i` of the dimension `dim`, which keeps a length of one.
Val one_of(Val x, int64_t dim, int64_t i) {
  Shape shape = x.shape();
  Ints starts(shape.size());
  shape[dim] = 1;
  starts[dim] = i;
  return x.builder().emit(ops::slice, {x},
                          {{"starts", starts}, {"steps", Ints(shape.size(), 1)}, {"shape", shape}});
}

class GroupedBody {
 public:
  GroupedBody(const Stacks& stacks, const Attrs& load, Val sizes, int64_t rows)
      : stacks_(stacks),
        load_(load),
        builder_(sizes.builder()),
        sizes_(sizes),
        by_expert_(Stacking::of_examples(stacks.part_starts().back())),
        by_row_{.lengths = {stacks.copies(), stacks.parts(), rows}},
        experts_(sizes) {
    const Shape& shape = by_row_.lengths;
    const Val ends = running_sum(sizes);
    const Val in_use =
        apply(ops::less, builder_.indices(shape, 2), unreduce(reduce(sizes, {2}), shape, {2}));
    const Val ended = running_sum(stacks.pin(add_rows(full_like(ends, 1), ends, rows)));
    experts_ = stacks.pin(select(in_use, stacks.first_indices(builder_, shape) + ended, -1));
    by_row_.active = Stacked{stacks.pin(in_use), kRowAxes};
  }

  Val run(const Graph& body, const std::vector<Lifted>& inputs) {
    std::vector<Lifted> values(body.value_count(), inputs[0]);
    for (size_t i = 0; i < inputs.size(); ++i) values[body.inputs()[i]] = inputs[i];
    const Source outer = builder_.source();
    for (const Node& node : body.nodes()) {
      if (node.is(ops::parameter)) continue;
      builder_.set_source(node.source.is_known() ? node.source : outer);
      std::vector<Lifted> operands;
      for (ValueId x : node.operands) operands.push_back(values[x]);
      const bool is_per_expert = std::ranges::none_of(operands, &Lifted::is_per_row) &&
                                 std::ranges::any_of(operands, &Lifted::is_per_expert);
      const Stack results = lifted(body, node, operands, is_per_expert);
      for (size_t i = 0; i < results.size(); ++i) {
        values[node.results[i]] = {results[i], is_per_expert && results[i].axes != 0};
      }
    }
    builder_.set_source(outer);
    return vary(by_row_, for_each_row(values[body.outputs()[0]]), kRowAxes).value;
  }

 private:
  Stack lifted(const Graph& body, const Node& node, const std::vector<Lifted>& operands,
               bool is_per_expert) {
    if (!is_per_expert && node.is(ops::dot) && is_float(operands[0].stacked.value.dtype())) {
      if (operands[0].is_per_expert) return {product(node, operands[1], "rhs", operands[0], "lhs")};
      if (operands[1].is_per_expert) return {product(node, operands[0], "lhs", operands[1], "rhs")};
    }
    const Stacking& stacking = is_per_expert ? by_expert_ : by_row_;
    LocalNode local{builder_, stacking, *node.op, node.attrs, {}, body.types(node.results)};
    for (const Lifted& x : operands) {
      local.operands.push_back(is_per_expert ? x.stacked : for_each_row(x));
      local.axes |= local.operands.back().axes;
    }
    return lift_node(std::move(local));
  }

  Stacked for_each_row(const Lifted& x) {
    if (!x.is_per_expert) return x.stacked;
    Ints table_dims = {-1};
    for (int64_t dim = 1; dim < x.stacked.value.rank(); ++dim) table_dims.push_back(dim + 2);
    return {builder_.emit(ops::gather, {x.stacked.value, experts_},
                          {{"table_dims", table_dims},
                           {"index_dims", sequence(3)},
                           {"bounds", std::string("drop")},
                           {"part_starts", stacks_.part_starts()}}),
            kRowAxes};
  }

  // A row's free dimensions are more rows, and each index of a batch is a product of its own.
  Stacked product(const Node& dot, const Lifted& given, const char* row_list, const Lifted& params,
                  const char* param_list) {
    const Stacked rows = vary(by_row_, given.stacked, kRowAxes);
    const Ints& of_rows = dot.attrs.ints(row_list);
    const Ints& of_params = dot.attrs.ints(param_list);
    const Ints& of_result = dot.attrs.ints("result");
    const Labels own(of_rows, of_params, of_result);
    const Ints columns = not_among(of_params, of_rows);
    const Shape& stacked = by_row_.lengths;
    const Shape outer = lengths_of(rows, of_rows, joined(own.free, own.batch));
    const Shape inner = lengths_of(params.stacked, of_params, columns);
    const int64_t repeats = element_count(lengths_of(rows, of_rows, own.free));
    const int64_t batch = element_count(lengths_of(rows, of_rows, own.batch));
    const int64_t depth = element_count(lengths_of(rows, of_rows, own.summed));
    const int64_t width = element_count(inner);

    const Shape lead = {stacked[0], stacked[1], stacked[2] * repeats};
    const Val a = reshape(reordered(rows.value, of_rows, joined(own.free, own.batch, own.summed)),
                          joined(lead, {batch * depth}));
    const Val b =
        reordered(params.stacked.value, of_params, joined(own.batch, own.summed, columns));
    const Shape matrices = {b.shape()[0], depth, width};
    const auto times = static_cast<double>(repeats);
    const Attrs attrs{{"part_starts", stacks_.part_starts()},
                      {"dtype", dot.attrs.get<DType>("dtype")},
                      {"expected_rows", load_.real("expected_rows") * times},
                      {"busiest_rows", load_.real("busiest_rows") * times}};
    const auto multiplied = [&](Val left, Val right) {
      return builder_.emit(ops::grouped_dot, {left, reshape(right, matrices), sizes_ * times},
                           attrs);
    };

    Val result = builder_.full({attrs.get<DType>("dtype"), joined(lead, {batch * width})}, 0);
    if (batch == 1) result = multiplied(a, b);
    for (int64_t i = 0; batch > 1 && i < batch; ++i) {
      const Val left = one_of(reshape(a, joined(lead, {batch, depth})), 3, i);
      const Val right = one_of(reshape(b, {matrices[0], batch, depth, width}), 1, i);
      result = builder_.emit(ops::update_slice,
                             {result, multiplied(reshape(left, joined(lead, {depth})), right)},
                             {{"starts", Ints{0, 0, 0, i * width}}, {"steps", Ints(4, 1)}});
    }
    result = reshape(result, joined(stacked, outer, inner));
    return {reordered(result, joined(own.free, own.batch, columns), of_result), kRowAxes};
  }

  const Stacks& stacks_;
  const Attrs& load_;
  Builder& builder_;
  const Val sizes_;
  const Stacking by_expert_;
  Stacking by_row_;
  Val experts_;  // of each row, or -1
};

}  // namespace

Val run_grouped(const Stacks& stacks, const Attrs& load, const Attrs& attrs, Val rows, Val sizes,
                const Vals& weights) {
  Shape shape = rows.shape();
  std::vector<Lifted> inputs = {
      {{reshape(rows, {shape[0], shape[1], shape[2], 1, shape[3]}), kRowAxes}}};
  for (int64_t i = 0; i < std::ssize(weights); ++i) {
    const bool is_param = has_experts(attrs, kFirstParam + i);
    inputs.push_back({{weights[i], is_param ? kExampleAxis : 0}, is_param});
  }
  const Val result =
      GroupedBody(stacks, load, sizes, shape[2]).run(*attrs.get<Region>("body"), inputs);
  shape.back() = result.shape().back();
  return reshape(result, shape);
}

}  // namespace shardwise::compiler
