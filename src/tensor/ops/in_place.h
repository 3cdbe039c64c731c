#pragma once

#include "shardwise/ops.h"

namespace shardwise {

using BinaryFunction = Tensor (*)(const Operand&, const Operand&);

// `x = function(x, other)`, keeping the shape, dtype and annotation of `x`. `symbol` is for errors.
Tensor& apply_in_place(const char* symbol, BinaryFunction function, Tensor& x,
                       const Operand& other);

}  // namespace shardwise
