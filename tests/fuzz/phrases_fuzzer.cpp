// The input is an amount of memory, or the subscripts of einsum with a NUL before each operand's
// shape, which has a byte for each dimension.

#include "shardwise/ops.h"
#include "shardwise/transforms.h"
#include "support.h"

void shardwise::fuzz::take(std::string_view input) {
  const std::string_view phrase = next_field(input);
  if (input.empty()) return static_cast<void>(ByteCount(phrase));
  std::vector<Tensor> operands;
  while (!input.empty()) {
    Shape shape;
    for (const unsigned char byte : next_field(input)) shape.push_back(byte % 4);
    operands.push_back(placeholder(shape, DType::Float32));
  }
  einsum(phrase, operands);
}
