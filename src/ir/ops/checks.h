#pragma once

#include "base/dtype.h"
#include "ir/op.h"

// What shape rules share. Each check throws an error that starts with the op's name.
namespace shardwise::ir::ops {

enum class Domain : uint8_t { Any, Floats, Numbers, Integers, Bits };

void expect_count(const Op& op, const Types& operands, size_t least, size_t most);
void expect_domain(const Op& op, const TensorType& type, Domain domain);
void expect_dtype(const Op& op, const TensorType& type, DType dtype);
void expect_type(const Op& op, const TensorType& type, const TensorType& expected);

// A ShapeError that shows the operands' shapes, and says what the op `needs`.
void expect(bool condition, const Op& op, const Types& operands, const char* needs);

// Whether `dims` are distinct dimensions of a tensor of that rank.
bool are_dims(const Ints& dims, int64_t rank);

// Whether a block of that shape, spread from `starts` by positive `steps`, stays inside `outer`.
bool lies_inside(const Shape& block, const int64_t* starts, const int64_t* steps,
                 const Shape& outer);

// The rule of an op whose `Count` operands and result have one type.
template <size_t Count, Domain Accepted>
Types infer_same(const Op& op, const Types& operands, const Attrs& /*attrs*/) {
  expect_count(op, operands, Count, Count);
  expect_domain(op, operands[0], Accepted);
  for (const TensorType& type : operands) expect_type(op, type, operands[0]);
  return {operands[0]};
}

}  // namespace shardwise::ir::ops
