#include <cmath>

#include "importers/stablehlo/ragged_dot.h"
#include "importers/stablehlo/translator.h"
#include "ir/builder.h"
#include "shardwise/loops.h"
#include "transforms/linalg.h"

namespace shardwise::stablehlo {
namespace {

// The result has the batch dimensions, and then the free ones of each operand.
Tensors contract(const OpContext& ctx, const Ints& lhs_batch, const Ints& rhs_batch,
                 const Ints& lhs_summed, const Ints& rhs_summed) {
  const Tensor& a = ctx.x(0);
  const Tensor& b = ctx.x(1);
  need(lhs_batch.size() == rhs_batch.size() && lhs_summed.size() == rhs_summed.size(),
       "dimensions in pairs");
  const Ints lhs_paired = joined(lhs_batch, lhs_summed);
  const Ints rhs_paired = joined(rhs_batch, rhs_summed);
  Ints result = joined(lhs_batch, ir::other_dims(a.ndim(), lhs_paired));
  Ints rhs(b.ndim());
  for (size_t i = 0; i < rhs_paired.size(); ++i) rhs[rhs_paired[i]] = lhs_paired[i];
  for (int64_t dim : ir::other_dims(b.ndim(), rhs_paired))
    result.push_back(rhs[dim] = a.ndim() + dim);

  // Operands are never narrowed, and those of 16 bits need no widening to be summed in float32.
  const DType dtype = ctx.type().dtype;
  const bool is_ready = a.dtype() == b.dtype() && accumulator_of(a.dtype()) == dtype;
  DType common = is_ready ? a.dtype() : dtype;
  if (dtype == DType::Bool) common = DType::Int32;
  for (const Tensor& operand : ctx.operands) {
    if (is_float(operand.dtype())) common = result_type({common, operand.dtype()});
  }
  const Tensor product = record(ops::dot, {prim::convert(a, common), prim::convert(b, common)},
                                {{"lhs", sequence(a.ndim())},
                                 {"rhs", rhs},
                                 {"result", result},
                                 {"dtype", is_ready && is_half(common) ? dtype : common}});
  return {prim::convert(product, dtype)};
}

Tensors dot_general(const OpContext& ctx) {
  if (const std::optional<Tensor> ragged = dot_general_as_ragged_dot(ctx)) return {*ragged};
  const Fields numbers = ctx.fields("dot_dimension_numbers");
  const int lhs = ctx.x(0).ndim();
  const int rhs = ctx.x(1).ndim();
  return contract(ctx, numbers.dims("lhs_batching_dimensions", lhs),
                  numbers.dims("rhs_batching_dimensions", rhs),
                  numbers.dims("lhs_contracting_dimensions", lhs),
                  numbers.dims("rhs_contracting_dimensions", rhs));
}

Tensors dot(const OpContext& ctx) {
  need(ctx.x(0).ndim() > 0 && ctx.x(1).ndim() > 0, "vectors or matrices");
  return contract(ctx, {}, {}, {ctx.x(0).ndim() - 1}, {0});
}

int64_t order_of(const Tensor& a) {
  need(is_float(a.dtype()) && a.ndim() >= 2 && a.shape().back() == a.shape()[a.ndim() - 2],
       "square matrices of floats");
  return a.shape().back();
}

Tensors triangular_solve(const OpContext& ctx) {
  const Tensor& b = ctx.x(1);
  const bool is_left = ctx.flag("left_side");
  const int64_t order = order_of(ctx.x());
  need(b.ndim() == ctx.x().ndim() && b.shape()[b.ndim() - (is_left ? 2 : 1)] == order,
       "a right-hand side that fits the matrices");
  const bool is_transposed = ctx.choice("transpose_a") != "NO_TRANSPOSE";
  const Tensor x =
      linalg::solve_triangular(is_transposed ? matrix_transpose(ctx.x()) : ctx.x(), b, is_left,
                               ctx.flag("lower") != is_transposed, ctx.flag("unit_diagonal"));
  return {prim::convert(x, b.dtype())};
}

// A loop over columns. The other triangle gets zeros, and a matrix that has no factor gives NaN.
Tensors cholesky(const OpContext& ctx) {
  const int64_t order = order_of(ctx.x());
  if (ctx.x().size() == 0) return {ctx.x()};
  const bool is_lower = ctx.flag("lower");
  const Tensor a = prim::widen(is_lower ? ctx.x() : matrix_transpose(ctx.x()));
  const auto trip = [&](const Tensors& carry, const Tensors& index) {
    const Tensor& known = carry[0];
    const Tensor& i = index[0];
    const Tensor column = dynamic_slice(a, i, 1, -1) -
                          matmul(known, matrix_transpose(dynamic_slice(known, i, 1, -2)));
    const Tensor scaled = column / sqrt(dynamic_slice(column, i, 1, -2));
    const Tensor kept = where(prim::positions({order, 1}, 0) >= i, scaled, 0);
    return Scanned{{dynamic_update_slice(known, kept, i, -1)}};
  };
  Tensor factor = scan(trip, {prim::constant_like(0, a)}, {prim::positions({order}, 0)}).carry[0];
  factor = where(any(isnan(factor), {-2, -1}, true), NAN, factor);
  return {prim::convert(is_lower ? factor : matrix_transpose(factor), ctx.x().dtype())};
}

}  // namespace

void add_linear_algebra_rules(Rules& rules) {
  rules["chlo.ragged_dot"] = {ragged_dot};
  rules["stablehlo.cholesky"] = {cholesky};
  rules["stablehlo.dot"] = {dot};
  rules["stablehlo.dot_general"] = {dot_general};
  rules["stablehlo.triangular_solve"] = {triangular_solve};
}

}  // namespace shardwise::stablehlo
