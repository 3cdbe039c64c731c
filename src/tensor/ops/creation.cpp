#include <algorithm>
#include <cmath>
#include <variant>

#include "shardwise/ops.h"
#include "tensor/ops/arguments.h"
#include "tensor/ops/primitives.h"
#include "tensor/ops/promotion.h"

namespace shardwise {
namespace {

namespace ops = ir::ops;

Tensor constant(int value, const Shape& shape, DType dtype) {
  return prim::broadcast(constant_scalar(value, dtype), shape);
}

bool is_real(const Scalar& number) { return std::holds_alternative<double>(number.value()); }

[[noreturn]] void refuse_range(const Scalar& start, const Scalar& stop, const Scalar& step) {
  refuse<ShapeError>(
      "there is no tensor from {} to {} in steps of {}. Give a step other than 0, and at most "
      "2**58 steps.",
      number_text(start), number_text(stop), number_text(step));
}

// `step` is not zero.
int64_t range_length(const Scalar& start, const Scalar& stop, const Scalar& step) {
  if (is_real(start) || is_real(stop) || is_real(step)) {
    const double length = std::ceil((stop.as<double>() - start.as<double>()) / step.as<double>());
    if (!(length <= kMaxElements)) refuse_range(start, stop, step);
    return static_cast<int64_t>(std::max(length, 0.0));
  }
  const int direction = exact_integer(step) < 0 ? -1 : 1;
  const __int128 distance = direction * (exact_integer(stop) - exact_integer(start));
  const __int128 length = distance > 0 ? (distance - 1) / (direction * exact_integer(step)) + 1 : 0;
  if (length > kMaxElements) refuse_range(start, stop, step);
  return static_cast<int64_t>(length);
}

void require_range_fits(const Scalar& start, const Scalar& step, int64_t length, DType dtype) {
  if (length == 0 || !is_integer(dtype)) return;
  bool last_fits = fits(start.as<double>() + step.as<double>() * (length - 1), dtype);
  if (!is_real(start) && !is_real(step)) {
    const __int128 last = exact_integer(start) + exact_integer(step) * (length - 1);
    last_fits = last >= iinfo(dtype).min && last <= iinfo(dtype).max;
  }
  if (!last_fits || !fits(start, dtype)) {
    refuse<ShapeError>("{} values from {} in steps of {} do not fit in {}. Use a wider dtype.",
                       length, number_text(start), number_text(step), name_of(dtype));
  }
}

// Compares each element's column with its row plus `k`, on the last two dimensions.
Tensor against_diagonal(Tensor (*comparison)(const Operand&, const Operand&), int64_t rows,
                        int64_t columns, int64_t k) {
  const Shape shape = {rows, columns};
  check_shape(current_op(), shape);
  const Tensor diagonal = prim::positions({rows}, 0) + std::clamp(k, -rows, columns);
  return comparison(prim::positions(shape, 1), prim::broadcast(diagonal, shape, {0}));
}

Tensor triangle(Tensor (*comparison)(const Operand&, const Operand&), const Tensor& x, int64_t k) {
  require_min_rank(x, 2);
  const Tensor kept = against_diagonal(comparison, x.shape()[x.ndim() - 2], x.shape().back(), k);
  return prim::select(prim::broadcast(kept, x.shape()), x, 0);
}

}  // namespace

Tensor zeros(const Shape& shape, std::optional<DType> dtype) {
  const OpScope scope("zeros");
  return constant(0, shape, dtype.value_or(DType::Float32));
}

Tensor ones(const Shape& shape, std::optional<DType> dtype) {
  const OpScope scope("ones");
  return constant(1, shape, dtype.value_or(DType::Float32));
}

Tensor empty(const Shape& shape, std::optional<DType> dtype) {
  const OpScope scope("empty");
  return zeros(shape, dtype);
}

Tensor full(const Shape& shape, const Operand& fill_value, std::optional<DType> dtype) {
  const OpScope scope("full");
  check_shape(current_op(), shape);
  require_broadcastable("fill_value", shape_of(fill_value), shape);
  const Tensor filled =
      prim::broadcast(typed(fill_value, dtype.value_or(dtype_of(fill_value))), shape);
  return fill_value.tensor() != nullptr ? prim::distinct(filled, *fill_value.tensor()) : filled;
}

Tensor zeros_like(const Tensor& x, std::optional<DType> dtype) {
  const OpScope scope("zeros_like");
  return laid_out_like(zeros(x.shape(), dtype.value_or(x.dtype())), x);
}

Tensor ones_like(const Tensor& x, std::optional<DType> dtype) {
  const OpScope scope("ones_like");
  return laid_out_like(ones(x.shape(), dtype.value_or(x.dtype())), x);
}

Tensor empty_like(const Tensor& x, std::optional<DType> dtype) {
  const OpScope scope("empty_like");
  return zeros_like(x, dtype);
}

Tensor full_like(const Tensor& x, const Operand& fill_value, std::optional<DType> dtype) {
  const OpScope scope("full_like");
  return laid_out_like(full(x.shape(), fill_value, dtype.value_or(x.dtype())), x);
}

Tensor arange(Scalar start, std::optional<Scalar> stop, Scalar step, std::optional<DType> dtype) {
  const OpScope scope("arange");
  const Scalar first = stop ? start : Scalar(0);
  const Scalar end = stop.value_or(start);
  if (step.as<double>() == 0) refuse_range(first, end, step);
  const int64_t length = range_length(first, end, step);
  const bool has_real = is_real(first) || is_real(end) || is_real(step);
  const DType result = dtype.value_or(has_real ? DType::Float32 : DType::Int64);
  require_range_fits(first, step, length, result);

  // Integers wrap round, so int64 arithmetic also gives the right bits of a uint64.
  const auto operand = [&](const Scalar& number) {
    return has_real ? Scalar(number.as<double>()) : Scalar(number.as<int64_t>());
  };
  Tensor values = prim::positions({length}, 0);
  if (has_real) values = prim::convert(values, DType::Float64);
  if (has_real || step.as<double>() != 1) values = values * operand(step);
  if (stop) values = values + operand(first);
  return prim::convert(values, result);
}

Tensor linspace(const Operand& start, const Operand& stop, int64_t num, std::optional<DType> dtype,
                bool endpoint) {
  const OpScope scope("linspace");
  require_scalar("start", start);
  require_scalar("stop", stop);
  require_count("num", num);
  const DType result = dtype.value_or(floating(common_dtype(start, stop)));
  const Tensor first = typed(start, DType::Float64);
  const Tensor last = typed(stop, DType::Float64);
  const Tensor index = prim::positions({num}, 0);
  const int64_t intervals = std::max<int64_t>(endpoint ? num - 1 : num, 1);
  Tensor values = index * prim::apply(ops::divide, last - first, intervals) + first;
  if (endpoint && num > 1) values = where(prim::apply(ops::equal, index, num - 1), last, values);
  return prim::convert(is_integer(result) ? floor(values) : values, result);
}

Tensor eye(int64_t n_rows, std::optional<int64_t> n_cols, int64_t k, std::optional<DType> dtype) {
  const OpScope scope("eye");
  return prim::convert(against_diagonal(equal, n_rows, n_cols.value_or(n_rows), k),
                       dtype.value_or(DType::Float32));
}

Tensor tril(const Tensor& x, int64_t k) {
  const OpScope scope("tril");
  return triangle(less_equal, x, k);
}

Tensor triu(const Tensor& x, int64_t k) {
  const OpScope scope("triu");
  return triangle(greater_equal, x, k);
}

std::vector<Tensor> meshgrid(const std::vector<Tensor>& arrays, std::string_view indexing) {
  const OpScope scope("meshgrid");
  if (indexing != "xy" && indexing != "ij") {
    refuse<ShapeError>("indexing is \"{}\". Give \"xy\" or \"ij\".", indexing);
  }
  Ints dims = sequence(static_cast<int64_t>(arrays.size()));
  if (indexing == "xy" && dims.size() > 1) std::swap(dims[0], dims[1]);
  Shape shape(arrays.size());
  for (size_t i = 0; i < arrays.size(); ++i) shape[dims[i]] = arrays[i].size();
  std::vector<Tensor> grids;
  for (size_t i = 0; i < arrays.size(); ++i) {
    const Tensor grid = prim::broadcast(prim::flatten(arrays[i]), shape, {dims[i]});
    grids.push_back(prim::distinct(grid, arrays[i]));
  }
  return grids;
}

}  // namespace shardwise
