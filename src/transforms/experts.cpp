#include "shardwise/experts.h"

#include <algorithm>

#include "base/lists.h"
#include "compiler/simplify/simplify.h"
#include "compiler/splitting/time_split.h"
#include "ir/experts.h"
#include "ir/lookups.h"
#include "ir/region.h"
#include "lazy/handle.h"
#include "lazy/scopes.h"
#include "tensor/ops/arguments.h"
#include "tensor/ops/index_values.h"
#include "tensor/ops/primitives.h"
#include "tensor/ops/promotion.h"
#include "transforms/trace_body.h"

namespace shardwise::nn {
namespace {

using Tensors = std::vector<Tensor>;

constexpr const char* kName = "experts";

void check_arguments(const Tensors& params, const Tensor& x, const Tensor& chosen,
                     const Tensor& weights) {
  if (params.empty()) {
    refuse<ShapeError>("params has no tensor. Give tensors with the experts on dimension 0.");
  }
  for (const Tensor& param : params) {
    if (param.ndim() > 0 && param.shape()[0] == params[0].shape()[0]) continue;
    refuse<ShapeError>(
        "a param has shape {}, and the first has {}. Give each the experts on dimension 0, and let "
        "f close over what they share.",
        shape_text(param), shape_text(params[0]));
  }
  require_integers("chosen", chosen);
  if (x.ndim() == 0 || chosen.ndim() != x.ndim() || weights.shape() != chosen.shape() ||
      !std::equal(x.shape().begin(), x.shape().end() - 1, chosen.shape().begin())) {
    refuse<ShapeError>(
        "x has shape {}, chosen {} and weights {}. Give x as (..., width), and the others as "
        "(..., k).",
        shape_text(x), shape_text(chosen), shape_text(weights));
  }
}

bool counts_rows(const Shape& shape, int64_t rows) {
  return std::ranges::any_of(shape, [&](int64_t n) { return n > 0 && n % rows == 0; });
}

// How many rows `f` is traced with: a prime that divides no length of its arguments, so that the
// rows can be told from all else.
int64_t telltale_rows(const Tensors& arguments) {
  const auto divides_a_length = [&](int64_t rows) {
    return std::ranges::any_of(arguments,
                               [&](const Tensor& x) { return counts_rows(x.shape(), rows); });
  };
  const auto is_prime = [](int64_t n) {
    int64_t divisor = 2;
    while (n % divisor != 0) ++divisor;
    return divisor == n;
  };
  int64_t rows = 10'007;
  while (!is_prime(rows) || divides_a_length(rows)) ++rows;
  return rows;
}

// Whether `f` computes with the number of its rows, or with its reciprocal.
bool uses_row_count(const ir::Graph& graph, int64_t rows) {
  return std::ranges::any_of(graph.nodes(), [&](const ir::Node& node) {
    if (!node.is(ir::ops::constant)) return false;
    const DType dtype = node.attrs.get<DType>("dtype");
    if (size_of(dtype) < 4) return false;  // it cannot tell that number from its neighbours
    const auto count = static_cast<double>(rows);
    const int64_t bits = node.attrs.integer("bits");
    return bits == element_bits(dtype, count) ||
           (is_float(dtype) && bits == element_bits(dtype, 1 / count));
  });
}

ir::Region row_function(const ir::Graph& traced, int64_t rows) {
  const TensorType& result = traced.type(traced.outputs()[0]);
  if (result.rank() != 2 || result.shape[0] != rows || counts_rows({result.shape[1]}, rows)) {
    refuse<ShapeError>(
        "f returned shape {} for {} rows. Return one row for each, and treat each row alone.",
        to_string(result.shape), rows);
  }
  if (!is_float(result.dtype)) {
    refuse<DTypeError>("f returned {}. Return floats.", name_of(result.dtype));
  }
  const ir::Graph simple = compiler::simplify(traced);
  if (const ir::Node* node = compiler::first_to_mix_rows(simple, rows)) {
    refuse<ShapeError>(
        "f mixes its rows, in the `{}`{}. Which rows an expert gets together depends on the mesh, "
        "so work along their width only.",
        node->op->name, node->source.is_known() ? " at " + node->source.to_string() : "");
  }
  if (uses_row_count(simple, rows)) {
    refuse<ShapeError>(
        "f computes with the number of its rows, which depends on the mesh and the routing. Treat "
        "each row alone.");
  }
  const bool closes_over_rows =
      std::any_of(traced.inputs().begin() + 1, traced.inputs().end(),
                  [&](ir::ValueId input) { return counts_rows(traced.shape(input), rows); });
  ir::Region body = closes_over_rows ? nullptr : ir::for_one_row(traced, rows);
  if (!body) {
    refuse<ShapeError>(
        "f depends on where a row lies among the others, as dropout and arange(len(rows)) do. That "
        "depends on the mesh, so do such work before or after the mixture.");
  }
  return body;
}

Tensor checked_choices(const Tensor& chosen, const Tensor& param) {
  const Tensor indices = wrapped_indices(chosen, param.shape(), 0);
  ir::Graph graph;
  ir::Builder builder(graph);
  builder.set_source(lazy::current_source());
  const ir::Val given = ir::new_inputs(builder, {{DType::Int64, indices.shape()}})[0];
  graph.set_outputs({ir::checked_indices(given, param.shape()[0]).id()});
  return lazy::make_tensor({record_graph(kName, graph, {lazy::value_of(indices)})[0]});
}

}  // namespace

Tensor experts(const Expert& f, const Tensors& params, const Tensor& x, const Tensor& chosen,
               const Tensor& weights) {
  const auto named = [](const auto& work) {
    const OpScope scope(kName);
    return work();
  };
  named([&] { check_arguments(params, x, chosen, weights); });

  const int64_t rows = telltale_rows(joined(params, {x}));
  std::vector<StandIn> stand_ins = {{{x.dtype(), {rows, x.shape().back()}}, stand_in_for(x).mesh}};
  for (const Tensor& param : params) {
    const StandIn slice = stand_in_for_slice(param, 0);
    stand_ins.push_back({slice.type, slice.mesh});
  }
  const auto flat = [&](const Tensors& given) {
    const ConstantNumbers constants;  // so that the same `f` always gives an equal node
    return Tensors{f({given.begin() + 1, given.end()}, given[0])};
  };
  const TracedBody traced = trace_body(kName, flat, stand_ins);

  Tensor mixed = named([&] {
    const ir::Region body = row_function(traced.graph, rows);
    const TensorType& row = body->type(body->outputs()[0]);
    const DType dtype = common_dtype(constant_scalar(0, row.dtype), weights);
    const Shape shape = joined(Shape(x.shape().begin(), x.shape().end() - 1), {row.shape[1]});
    const Tensor choices = checked_choices(chosen, params[0]);
    if (chosen.size() == 0) return prim::broadcast(constant_scalar(0, dtype), shape);

    lazy::Values operands;
    for (const Tensor& each : {x, choices, prim::convert(weights, dtype)}) {
      operands.push_back(
          lazy::value_of(x.ndim() > 1 ? each : prim::reshape(each, {1, each.size()})));
    }
    append(operands, joined(lazy::values_of(params), traced.captured));
    const ir::Attrs attrs{{"body", body}, {"params", std::ssize(params)}, {"entries", int64_t{0}}};
    return prim::reshape(lazy::make_tensor({record_values(ir::ops::experts, operands, attrs)[0]}),
                         shape);
  });
  flush_outside_transforms();
  return mixed;
}

}  // namespace shardwise::nn
