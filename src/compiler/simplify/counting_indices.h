#pragma once

#include "compiler/simplify/rules.h"

namespace shardwise::compiler {

// An index that only counts along a dimension makes that dimension one that the table and the other
// indices share. It can then be split, over devices or over time.
//
//   logits[arange(rows), labels]   ->   take_along_axis(logits, labels, axis=1)
std::optional<ir::Vals> share_counted_dimension(const Candidate& node);

}  // namespace shardwise::compiler
