#include "ir/ops/checks.h"

#include <string>

namespace shardwise::ir::ops {

void expect_count(const Op& op, const Types& operands, size_t least, size_t most) {
  expect(operands.size() >= least && operands.size() <= most, op, operands,
         "another number of operands");
}

void expect_domain(const Op& op, const TensorType& type, Domain domain) {
  const DType dtype = type.dtype;
  const char* wanted = nullptr;
  if (domain == Domain::Floats && !is_float(dtype)) wanted = "a floating dtype";
  if (domain == Domain::Numbers && dtype == DType::Bool) wanted = "an integer or floating dtype";
  if (domain == Domain::Integers && !is_integer(dtype)) wanted = "an integer dtype";
  if (domain == Domain::Bits && is_float(dtype)) wanted = "an integer dtype or bool";
  if (wanted == nullptr) return;
  fail<DTypeError>("{}: the operand of shape {} is {}. Cast it to {} with astype.", op.name,
                   to_string(type.shape), name_of(dtype), wanted);
}

void expect_dtype(const Op& op, const TensorType& type, DType dtype) {
  if (type.dtype == dtype) return;
  fail<DTypeError>("{}: the operand of shape {} is {}. Cast it to {} with astype.", op.name,
                   to_string(type.shape), name_of(type.dtype), name_of(dtype));
}

void expect_type(const Op& op, const TensorType& type, const TensorType& expected) {
  if (type.shape != expected.shape) {
    fail<ShapeError>("{}: an operand has shape {}. Give it the shape {}.", op.name,
                     to_string(type.shape), to_string(expected.shape));
  }
  expect_dtype(op, type, expected.dtype);
}

void expect(bool condition, const Op& op, const Types& operands, const char* needs) {
  if (condition) return;
  std::string shapes;
  for (const TensorType& type : operands) {
    shapes += (shapes.empty() ? "" : " and ") + to_string(type.shape);
  }
  fail<ShapeError>("{}: got {}. It needs {}.", op.name, shapes.empty() ? "nothing" : shapes, needs);
}

bool are_dims(const Ints& dims, int64_t rank) {
  uint64_t seen = 0;
  for (int64_t dim : dims) {
    if (dim < 0 || dim >= rank || dim >= 64 || (seen >> dim & 1U) != 0) return false;
    seen |= uint64_t{1} << dim;
  }
  return true;
}

bool lies_inside(const Shape& block, const int64_t* starts, const int64_t* steps,
                 const Shape& outer) {
  if (block.size() != outer.size()) return false;
  for (size_t dim = 0; dim < block.size(); ++dim) {
    if (steps[dim] < 1) return false;
    if (block[dim] == 0) continue;
    if (starts[dim] < 0 || starts[dim] >= outer[dim] ||
        block[dim] - 1 > (outer[dim] - 1 - starts[dim]) / steps[dim]) {
      return false;
    }
  }
  return true;
}

}  // namespace shardwise::ir::ops
