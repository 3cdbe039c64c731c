#pragma once

#include "backends/cpu/kernels/linalg/matrix.h"

namespace shardwise::cpu {

// A few vectors times a matrix, as when decoding. Memory is the limit, so b is read once, where it
// lies, and 16-bit floats are widened in registers. a and c are row-major float32; b has the
// product's dtype and is row-major or column-major. None is empty.
void few_rows_product(const Product& product, const float* a, const void* b, float* c,
                      bool accumulate);

}  // namespace shardwise::cpu
