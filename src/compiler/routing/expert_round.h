#pragma once

#include <vector>

#include "compiler/routing/stacks.h"

namespace shardwise::compiler {

// What the experts do with the rows of one round, however those have reached them. The members
// are as for run_grouped.
struct ExpertRound {
  const Stacks& stacks;
  const ir::Attrs& load;
  const ir::Attrs& attrs;
  ir::Val rows;
  ir::Val sizes;
  ir::Vals weights;

  ir::Val outputs() const;

  // A gradient for each of the mixture's `wanted` operands, given each row's gate, (copies, parts,
  // rows, 1), and the gradient `dy` by the result for its token. Those by tokens and gates have an
  // entry for each row. Those by params will lie as `layouts` says, but are not yet split over the
  // copies, so that all rounds share one reduction.
  ir::Vals gradients(ir::Val gates, ir::Val dy, const Ints& wanted,
                     const std::vector<Layout>& layouts) const;
};

// The type of what the experts of a mixture with these attributes make of one row.
const TensorType& output_type(const ir::Attrs& attrs);

// `rows` times their `gates`, in the dtype in which those are added up.
ir::Val gated(ir::Val rows, ir::Val gates);

}  // namespace shardwise::compiler
