#pragma once

#include <cstddef>

#include "backends/cpu/kernels/conv/piece.h"

namespace shardwise::cpu {

// Adds the piece to its result with plain loops, for float64 and for what oneDNN refuses. The
// pointers are to the first elements of the device's boxes.
void add_direct_conv(const ConvPiece& piece, DType dtype, const std::byte* first,
                     const std::byte* second, std::byte* result);

}  // namespace shardwise::cpu
