#include "tensor/ops/arguments.h"

#include <algorithm>
#include <cmath>
#include <variant>

#include "base/dtype.h"

namespace shardwise {

const char* current_op() {
  const char* name = OpScope::current_name();
  return name != nullptr ? name : "shardwise";
}

const Shape& shape_of(const Operand& operand) {
  static const Shape kScalarShape;
  return operand.tensor() != nullptr ? operand.tensor()->shape() : kScalarShape;
}

std::string shape_text(const Operand& operand) { return to_string(shape_of(operand)); }

std::string number_text(const Scalar& number) {
  if (const auto* flag = std::get_if<bool>(&number.value())) return *flag ? "True" : "False";
  return std::visit([](auto held) { return fmt::format("{}", held); }, number.value());
}

int64_t resolve_axis(int64_t axis, const Shape& shape, int64_t new_dims) {
  const int64_t rank = static_cast<int64_t>(shape.size()) + new_dims;
  if (rank == 0) {
    refuse<ShapeError>("axis {} is out of range for shape (). Give a tensor with a dimension.",
                       axis);
  }
  if (axis < -rank || axis >= rank) {
    refuse<ShapeError>("axis {} is out of range for shape {}. Give one from {} to {}.", axis,
                       to_string(shape), -rank, rank - 1);
  }
  return axis < 0 ? axis + rank : axis;
}

Ints resolve_axes(const Axes& axes, const Shape& shape, int64_t new_dims) {
  const auto& listed = axes.listed();
  if (!listed) return sequence(static_cast<int64_t>(shape.size()));
  Ints resolved;
  for (int64_t axis : *listed) {
    const int64_t dim = resolve_axis(axis, shape, new_dims);
    if (contains(resolved, dim)) {
      refuse<ShapeError>("axes {} name dimension {} twice, for shape {}. Name each once.",
                         to_string(*listed), dim, to_string(shape));
    }
    resolved.push_back(dim);
  }
  return resolved;
}

Shape common_shape(const Shape& a, const Shape& b) {
  Shape shape = a.size() >= b.size() ? a : b;
  const Shape& shorter = a.size() >= b.size() ? b : a;
  const size_t offset = shape.size() - shorter.size();
  for (size_t dim = 0; dim < shorter.size(); ++dim) {
    int64_t& length = shape[offset + dim];
    if (length == 1) {
      length = shorter[dim];
    } else if (shorter[dim] != 1 && shorter[dim] != length) {
      refuse<ShapeError>(
          "shapes {} and {} do not broadcast. Counting from the last, lengths must be equal or 1.",
          to_string(a), to_string(b));
    }
  }
  return shape;
}

void require_broadcastable(const char* what, const Shape& from, const Shape& to) {
  const auto fits = [](int64_t have, int64_t want) { return have == want || have == 1; };
  if (from.size() > to.size() || !std::equal(from.rbegin(), from.rend(), to.rbegin(), fits)) {
    refuse<ShapeError>(
        "{} has shape {}, which does not broadcast to {}. Counting from the last, each of its "
        "lengths must be the target's or 1.",
        what, to_string(from), to_string(to));
  }
}

void require_rank(const char* what, const Tensor& x, int rank) {
  if (x.ndim() != rank) {
    refuse<ShapeError>("{} has shape {}. Give a tensor with {} dimension{}.", what, shape_text(x),
                       rank, rank == 1 ? "" : "s");
  }
}

void require_min_rank(const Tensor& x, int rank) {
  if (x.ndim() < rank) {
    refuse<ShapeError>("got shape {}. Give a tensor with at least {} dimension{}.", shape_text(x),
                       rank, rank == 1 ? "" : "s");
  }
}

void require_integers(const char* what, const Operand& operand) {
  if (const Tensor* tensor = operand.tensor()) {
    if (is_integer(tensor->dtype())) return;
    refuse<DTypeError>("{} must hold integers, not {}. Convert with astype.", what,
                       name_of(tensor->dtype()));
  }
  if (std::holds_alternative<double>(operand.scalar()->value())) {
    refuse<DTypeError>("{} is the float {}. Give an integer.", what,
                       number_text(*operand.scalar()));
  }
}

void require_scalar(const char* what, const Operand& operand) {
  if (!shape_of(operand).empty()) {
    refuse<ShapeError>("{} has shape {}. Give a number, or a tensor of shape ().", what,
                       shape_text(operand));
  }
}

void require_count(const char* what, int64_t count, int64_t least) {
  if (count < least || count > kMaxElements) {
    refuse<ShapeError>("{} is {}. Give a number from {} to 2**58.", what, count, least);
  }
}

int64_t length_product(int64_t a, int64_t b) {
  check_shape(current_op(), {a, b});
  return a * b;
}

void require_between(const char* what, double value, double least, double most) {
  if (value >= least && value <= most) return;
  if (std::isinf(most)) refuse<ShapeError>("{} is {}. Give {} or more.", what, value, least);
  refuse<ShapeError>("{} is {}. Give a number from {} to {}.", what, value, least, most);
}

void require_between(const char* what, const Operand& operand, double least, double most) {
  require_scalar(what, operand);
  if (const Scalar* number = operand.scalar()) {
    require_between(what, number->as<double>(), least, most);
  }
}

}  // namespace shardwise
