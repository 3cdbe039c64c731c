#pragma once

#include "ir/op.h"

namespace shardwise::ir::ops {

// (x), only in partitioned graphs: a view of each device's elements as its box of another tensor,
// which may have any shape and lie on any mesh of the same devices. The two boxes have the same
// extents. So boxes that overlap, or are out of order, can become the operand of an exchange.
//
//   rows 0:4 | 2:8 of 8   as   rows 0:4 | 4:10 of 10
extern const Op relabel;

}  // namespace shardwise::ir::ops
