#pragma once

#include "compiler/routing/stacks.h"

namespace shardwise::compiler {

// Runs the body of a mixture, which takes one row and one expert's params, on stacks of rows that
// are grouped by expert. A product of rows and params becomes a grouped product. Any other use of
// a param looks it up for each row.
//
// `rows` is (copies, parts, rows, width), and `sizes` is as for grouped_dot. `attrs` and `weights`
// are the mixture's attributes, and its operands from the first param on.
ir::Val run_grouped(const Stacks& stacks, const ir::Attrs& load, const ir::Attrs& attrs,
                    ir::Val rows, ir::Val sizes, const ir::Vals& weights);

}  // namespace shardwise::compiler
