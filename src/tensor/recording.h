#pragma once

#include "tensor/value.h"

namespace shardwise::lazy {

// record_all, on values. It never flushes.
Values record_values(const ir::Op& op, Values operands, ir::Attrs attrs = {});

}  // namespace shardwise::lazy
