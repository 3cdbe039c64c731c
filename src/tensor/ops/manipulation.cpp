#include <algorithm>

#include "shardwise/ops.h"
#include "tensor/ops/arguments.h"
#include "tensor/ops/primitives.h"
#include "tensor/ops/promotion.h"

namespace shardwise {
namespace {

void require_some(const std::vector<Tensor>& arrays) {
  if (arrays.empty()) refuse<ShapeError>("got no tensors. Give at least one.");
}

Tensor roll_axis(const Tensor& x, int64_t shift, int64_t axis) {
  const int64_t length = x.shape()[axis];
  const int64_t wrapped = length == 0 ? 0 : (shift % length + length) % length;
  if (wrapped == 0) return x;
  return prim::concat({prim::slice_axis(x, axis, length - wrapped, wrapped),
                       prim::slice_axis(x, axis, 0, length - wrapped)},
                      axis);
}

// Repeats each element along `axis` if `each`, and otherwise the axis as a whole.
Tensor repeat_axis(const Tensor& x, int64_t count, int64_t axis, bool each) {
  if (count == 1) return x;
  Shape merged = x.shape();
  merged[axis] = length_product(merged[axis], count);
  if (x.shape()[axis] == 1) return prim::broadcast(x, merged);
  const int64_t new_dim = each ? axis + 1 : axis;
  Shape spread = x.shape();
  spread.insert(spread.begin() + new_dim, count);
  return prim::reshape(prim::unreduce(x, {new_dim}, spread), merged);
}

}  // namespace

Tensor broadcast_to(const Tensor& x, const Shape& shape) {
  const OpScope scope("broadcast_to");
  check_shape(current_op(), shape);
  require_broadcastable("the tensor", x.shape(), shape);
  return prim::distinct(prim::broadcast(x, shape), x);
}

std::vector<Tensor> broadcast_arrays(const std::vector<Tensor>& arrays) {
  const OpScope scope("broadcast_arrays");
  Shape shape;
  for (const Tensor& x : arrays) shape = common_shape(shape, x.shape());
  std::vector<Tensor> results;
  results.reserve(arrays.size());
  for (const Tensor& x : arrays) results.push_back(broadcast_to(x, shape));
  return results;
}

Tensor reshape(const Tensor& x, const Shape& shape) {
  const OpScope scope("reshape");
  Shape resolved = shape;
  const auto unknown = std::find(resolved.begin(), resolved.end(), -1);
  if (unknown != resolved.end()) *unknown = 1;
  const bool is_valid =
      std::none_of(resolved.begin(), resolved.end(), [](int64_t length) { return length < 0; });
  if (is_valid) check_shape(current_op(), resolved);
  const int64_t known = is_valid ? element_count(resolved) : 0;
  if (unknown != resolved.end()) *unknown = known > 0 ? x.size() / known : -1;
  if (!is_valid || contains(resolved, -1) || element_count(resolved) != x.size()) {
    refuse<ShapeError>(
        "shape {} cannot become {}. Give lengths whose product is {}; one of them may be -1 if the "
        "others decide it.",
        shape_text(x), to_string(shape), x.size());
  }
  return prim::distinct(prim::reshape(x, resolved), x);
}

Tensor expand_dims(const Tensor& x, const Axes& axis) {
  const OpScope scope("expand_dims");
  const auto& listed = axis.listed();
  if (!listed) refuse<ShapeError>("got no axis for shape {}. Give one.", shape_text(x));
  const Ints axes = resolve_axes(axis, x.shape(), static_cast<int64_t>(listed->size()));
  return prim::distinct(prim::keep_dims(x, axes, true), x);
}

Tensor squeeze(const Tensor& x, const Axes& axis) {
  const OpScope scope("squeeze");
  const Ints axes = resolve_axes(axis, x.shape());
  Shape shape;
  for (int64_t dim = 0; dim < x.ndim(); ++dim) {
    const int64_t length = x.shape()[dim];
    if (length != 1 && axis.listed() && contains(axes, dim)) {
      refuse<ShapeError>("axis {} of shape {} has length {}. Name only axes of length 1.", dim,
                         shape_text(x), length);
    }
    if (length != 1 || !contains(axes, dim)) shape.push_back(length);
  }
  return prim::distinct(prim::reshape(x, shape), x);
}

Tensor permute_dims(const Tensor& x, const Axes& axes) {
  const OpScope scope("permute_dims");
  Ints permutation = resolve_axes(axes, x.shape());
  if (!axes.listed()) std::reverse(permutation.begin(), permutation.end());
  if (permutation.size() != x.ndim()) {
    refuse<ShapeError>("axes {} do not cover shape {}. Name every axis once.",
                       to_string(permutation), shape_text(x));
  }
  return prim::distinct(prim::transpose(x, permutation), x);
}

Tensor moveaxis(const Tensor& x, const Axes& source, const Axes& destination) {
  const OpScope scope("moveaxis");
  const Ints from = resolve_axes(source, x.shape());
  const Ints to = resolve_axes(destination, x.shape());
  if (from.size() != to.size()) {
    refuse<ShapeError>("source is {} and destination is {}, for shape {}. Give as many of each.",
                       to_string(from), to_string(to), shape_text(x));
  }
  Ints permutation(x.ndim(), -1);
  for (size_t i = 0; i < from.size(); ++i) permutation[to[i]] = from[i];
  for (int64_t dim = 0; dim < x.ndim(); ++dim) {
    if (!contains(from, dim)) *std::find(permutation.begin(), permutation.end(), -1) = dim;
  }
  return permute_dims(x, permutation);
}

Tensor matrix_transpose(const Tensor& x) {
  const OpScope scope("matrix_transpose");
  require_min_rank(x, 2);
  return moveaxis(x, -1, -2);
}

Tensor flip(const Tensor& x, const Axes& axis) {
  const OpScope scope("flip");
  return prim::distinct(prim::reverse(x, resolve_axes(axis, x.shape())), x);
}

Tensor tile(const Tensor& x, const std::vector<int64_t>& repetitions) {
  const OpScope scope("tile");
  Shape shape = x.shape();
  if (repetitions.size() > shape.size()) {
    shape.insert(shape.begin(), repetitions.size() - shape.size(), 1);
  }
  Tensor result = prim::reshape(x, shape);
  auto axis = static_cast<int64_t>(shape.size() - repetitions.size());
  for (int64_t count : repetitions) {
    require_count("a repetition", count);
    result = repeat_axis(result, count, axis++, false);
  }
  return prim::distinct(result, x);
}

Tensor repeat(const Tensor& x, int64_t repeats, std::optional<int64_t> axis) {
  const OpScope scope("repeat");
  require_count("repeats", repeats);
  const int64_t dim = axis ? resolve_axis(*axis, x.shape()) : 0;
  return prim::distinct(repeat_axis(axis ? x : prim::flatten(x), repeats, dim, true), x);
}

Tensor roll(const Tensor& x, const std::vector<int64_t>& shift, const Axes& axis) {
  const OpScope scope("roll");
  Ints axes = axis.listed().value_or(Ints{0});
  if (axes.size() == 1) axes = Ints(shift.size(), axes[0]);
  if (shift.size() != 1 && shift.size() != axes.size()) {
    refuse<ShapeError>("shift is {} and axis is {}, for shape {}. Give one shift for each axis.",
                       to_string(shift), to_string(axes), shape_text(x));
  }
  Tensor result = axis.listed() ? x : prim::flatten(x);
  for (size_t i = 0; i < axes.size(); ++i) {
    result = roll_axis(result, shift[i % shift.size()], resolve_axis(axes[i], result.shape()));
  }
  return prim::distinct(prim::reshape(result, x.shape()), x);
}

Tensor concat(const std::vector<Tensor>& arrays, std::optional<int64_t> axis) {
  const OpScope scope("concat");
  require_some(arrays);
  const Tensor& first = arrays.front();
  const int64_t dim = axis ? resolve_axis(*axis, first.shape()) : 0;
  const DType dtype = common_dtype(arrays);
  std::vector<Tensor> pieces;
  for (const Tensor& x : arrays) {
    Shape expected = first.shape();
    if (axis && x.ndim() == first.ndim()) expected[dim] = x.shape()[dim];
    if (axis && x.shape() != expected) {
      refuse<ShapeError>("shapes {} and {} cannot be joined. They may differ only along axis {}.",
                         shape_text(first), shape_text(x), dim);
    }
    pieces.push_back(prim::convert(axis ? x : prim::flatten(x), dtype));
  }
  return prim::distinct(prim::concat(pieces, dim), first);
}

Tensor stack(const std::vector<Tensor>& arrays, int64_t axis) {
  const OpScope scope("stack");
  require_some(arrays);
  const int64_t dim = resolve_axis(axis, arrays.front().shape(), 1);
  std::vector<Tensor> pieces;
  for (const Tensor& x : arrays) {
    if (x.shape() != arrays.front().shape()) {
      refuse<ShapeError>("shapes {} and {} differ. Give tensors of one shape, or use concat.",
                         shape_text(arrays.front()), shape_text(x));
    }
    pieces.push_back(prim::keep_dims(x, {dim}, true));
  }
  return concat(pieces, dim);
}

std::vector<Tensor> unstack(const Tensor& x, int64_t axis) {
  const OpScope scope("unstack");
  const int64_t dim = resolve_axis(axis, x.shape());
  Shape shape = x.shape();
  shape.erase(shape.begin() + dim);
  std::vector<Tensor> parts;
  parts.reserve(x.shape()[dim]);
  for (int64_t i = 0; i < x.shape()[dim]; ++i) {
    parts.push_back(prim::reshape(prim::slice_axis(x, dim, i, 1), shape));
  }
  return parts;
}

Tensor pad(const Tensor& x, const std::vector<std::pair<int64_t, int64_t>>& pad_width,
           const Operand& value) {
  const OpScope scope("pad");
  require_scalar("value", value);
  if (pad_width.size() != 1 && pad_width.size() != x.ndim()) {
    refuse<ShapeError>("got {} pairs for shape {}. Give one (before, after) per dimension.",
                       pad_width.size(), shape_text(x));
  }
  Ints starts;
  Shape shape = x.shape();
  for (size_t dim = 0; dim < shape.size(); ++dim) {
    const auto [before, after] = pad_width[dim % pad_width.size()];
    require_count("a width", before);
    require_count("a width", after);
    starts.push_back(before);
    shape[dim] += before + after;
  }
  return prim::distinct(prim::pad(x, starts, shape, typed(value, x.dtype())), x);
}

}  // namespace shardwise
