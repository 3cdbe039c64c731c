#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>

#include "backends/cpu/kernels/kernel.h"
#include "backends/cpu/kernels/linalg/onednn.h"

namespace shardwise::cpu {

// A part of a convolution, or of one of its gradients, as a small convolution of its own in local
// indices. No array is empty, every element of y reaches x, and no end of x goes unused.
struct ConvPiece {
  struct Array {
    Shape shape;
    Ints strides;        // in elements, as is the offset
    int64_t offset = 0;  // from the first element of the device's box
  };

  onednn::Convolution convolution;
  std::array<Array, 3> arrays;  // the two operands, then the result
  std::array<Box, 3> boxes;     // of those arrays, in global indices
  bool fills_result = false;    // otherwise the rest of the box that was asked for is zero
};

// Which of ConvPiece::arrays are x, w and y.
struct ConvRoles {
  size_t x = 0;
  size_t w = 0;
  size_t y = 0;
};

ConvRoles roles_of(onednn::Convolution::Pass pass);

// A box of each operand, and then one of the result.
using ConvBoxes = std::array<Box, 3>;

// What those parts of the operands give to that part of the result, or nothing if it is all zero.
//
//   x holds [3,9), the kernel is 3 long and the padding 1. For y's [0,6), only [2,6) reaches x,
//   and only x's [3,7) is used, with 2 zeros before it and none after.
std::optional<ConvPiece> cut_conv_piece(const Binding& binding, const ConvBoxes& given);

}  // namespace shardwise::cpu
