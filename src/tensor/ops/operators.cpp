#include "shardwise/ops.h"
#include "tensor/ops/arguments.h"
#include "tensor/ops/in_place.h"
#include "tensor/ops/primitives.h"
#include "tensor/ops/promotion.h"

namespace shardwise {

Tensor& apply_in_place(const char* symbol, BinaryFunction function, Tensor& x,
                       const Operand& other) {
  const OpScope scope(symbol);
  const Tensor result = function(x, other);
  if (result.shape() != x.shape()) {
    refuse<ShapeError>(
        "shapes {} and {} give {}, but the tensor keeps its shape. Assign the result to a name "
        "instead.",
        shape_text(x), shape_text(other), shape_text(result));
  }
  if (is_float(result.dtype()) != is_float(x.dtype()) ||
      is_integer(result.dtype()) != is_integer(x.dtype())) {
    refuse<DTypeError>(
        "the result is {}, but the tensor keeps its dtype, {}. Assign the result to a name "
        "instead.",
        name_of(result.dtype()), name_of(x.dtype()));
  }
  assign(x, prim::convert(result, x.dtype()));
  return x;
}

Tensor operator-(const Tensor& x) { return negative(x); }
Tensor operator+(const Tensor& x) { return positive(x); }
Tensor operator~(const Tensor& x) { return bitwise_invert(x); }

Tensor operator+(const Operand& x1, const Operand& x2) { return add(x1, x2); }
Tensor operator-(const Operand& x1, const Operand& x2) { return subtract(x1, x2); }
Tensor operator*(const Operand& x1, const Operand& x2) { return multiply(x1, x2); }
Tensor operator/(const Operand& x1, const Operand& x2) { return divide(x1, x2); }
Tensor operator%(const Operand& x1, const Operand& x2) { return remainder(x1, x2); }
Tensor operator&(const Operand& x1, const Operand& x2) { return bitwise_and(x1, x2); }
Tensor operator|(const Operand& x1, const Operand& x2) { return bitwise_or(x1, x2); }
Tensor operator^(const Operand& x1, const Operand& x2) { return bitwise_xor(x1, x2); }
Tensor operator<<(const Operand& x1, const Operand& x2) { return bitwise_left_shift(x1, x2); }
Tensor operator>>(const Operand& x1, const Operand& x2) { return bitwise_right_shift(x1, x2); }
Tensor operator==(const Operand& x1, const Operand& x2) { return equal(x1, x2); }
Tensor operator!=(const Operand& x1, const Operand& x2) { return not_equal(x1, x2); }
Tensor operator<(const Operand& x1, const Operand& x2) { return less(x1, x2); }
Tensor operator<=(const Operand& x1, const Operand& x2) { return less_equal(x1, x2); }
Tensor operator>(const Operand& x1, const Operand& x2) { return greater(x1, x2); }
Tensor operator>=(const Operand& x1, const Operand& x2) { return greater_equal(x1, x2); }

Tensor& operator+=(Tensor& x, const Operand& other) { return apply_in_place("+=", add, x, other); }

Tensor& operator-=(Tensor& x, const Operand& other) {
  return apply_in_place("-=", subtract, x, other);
}

Tensor& operator*=(Tensor& x, const Operand& other) {
  return apply_in_place("*=", multiply, x, other);
}

Tensor& operator/=(Tensor& x, const Operand& other) {
  return apply_in_place("/=", divide, x, other);
}

Tensor& operator%=(Tensor& x, const Operand& other) {
  return apply_in_place("%=", remainder, x, other);
}

Tensor& operator&=(Tensor& x, const Operand& other) {
  return apply_in_place("&=", bitwise_and, x, other);
}

Tensor& operator|=(Tensor& x, const Operand& other) {
  return apply_in_place("|=", bitwise_or, x, other);
}

Tensor& operator^=(Tensor& x, const Operand& other) {
  return apply_in_place("^=", bitwise_xor, x, other);
}

Tensor& operator<<=(Tensor& x, const Operand& other) {
  return apply_in_place("<<=", bitwise_left_shift, x, other);
}

Tensor& operator>>=(Tensor& x, const Operand& other) {
  return apply_in_place(">>=", bitwise_right_shift, x, other);
}

}  // namespace shardwise
