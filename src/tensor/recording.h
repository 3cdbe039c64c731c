#pragma once

#include "tensor/value.h"

namespace shardwise::lazy {

// The line of the user's program that is recording, if the front end tells.
Source current_source();

// record_all, on values. It never flushes.
Values record_values(const ir::Op& op, Values operands, ir::Attrs attrs = {});

}  // namespace shardwise::lazy
