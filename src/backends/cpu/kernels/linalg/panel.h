#pragma once

#include <cstdint>

#include "backends/cpu/kernels/linalg/matrix.h"

// Moves blocks of matrices between their own layouts and the ones that products run fastest on.
namespace shardwise::cpu {

// Copies a matrix of `dtype` into rows that are `out_stride` elements apart, and widens 16-bit
// floats to float32 on the way.
void pack_panel(DType dtype, const void* in, const Matrix& matrix, void* out, int64_t out_stride);

// Rounds a row-major matrix to the 16-bit float `dtype`.
void narrow_panel(DType dtype, const float* in, const Matrix& matrix, void* out,
                  int64_t out_stride);

}  // namespace shardwise::cpu
