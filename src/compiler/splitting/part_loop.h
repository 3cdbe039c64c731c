#pragma once

#include <map>
#include <optional>
#include <vector>

#include "compiler/splitting/row_parts.h"

namespace shardwise::compiler {

// Some work, to be run once for each part.
struct PartLoop {
  PartWork work;
  std::vector<Need> results;  // which are wanted whole after the loop
};

// What a loop is told of the values that it reads and gives.
struct LoopLayouts {
  std::vector<bool> is_activation;  // by value

  // A part of the rows is cut as the whole value is.
  std::map<ir::ValueId, Layout> rows;

  // A sum is accumulated in this layout. Over axes that it lacks, it is reduced after the loop.
  std::map<ir::ValueId, Layout> sums;

  // Whether the parts are the microbatches of a pipeline.
  bool has_stages = false;
};

// Emits a `repeat` for each run, where `inputs` are the whole values of the work's inputs, and
// returns the whole results. Rows are filled in part by part. Terms are accumulated, in float32 if
// they have 16 bits.
ir::Vals emit_loops(ir::Builder& builder, const ir::Graph& graph, const PartLoop& loop,
                    const std::vector<PartRun>& runs, const LoopLayouts& layouts,
                    const ir::Vals& inputs);

// For a loop over the microbatches of a pipeline, the number of the first. Otherwise nothing.
std::optional<int64_t> first_part_of(const ir::Node& node);

}  // namespace shardwise::compiler
