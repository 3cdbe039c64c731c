#pragma once

#include "backends/cpu/kernels/linalg/matrix.h"

namespace shardwise::cpu {

// A product without oneDNN, which has none for float64, integers or bool, and which takes longer
// to start than a tiny one takes in all. It accepts any strides and any dtype but the 16-bit
// floats, and is vectorised where the rows of b, or both operands along k, are contiguous.
void plain_product(const Product& product, const void* a, const void* b, void* c, bool accumulate);

}  // namespace shardwise::cpu
