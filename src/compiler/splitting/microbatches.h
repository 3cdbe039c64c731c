#pragma once

#include <optional>

#include "compiler/request.h"
#include "compiler/splitting/split_over_time.h"

namespace shardwise::compiler {

// Has a request work through its batch in parts, whose answer is the whole batch's.
class Microbatcher {
 public:
  // With `has_stages`, the loops are marked for a pipeline to cut.
  explicit Microbatcher(const Request& request, bool has_stages = false);

  // The rows of the device that has most, or 1 if the graph has no batch to split.
  int64_t most_parts() const;

  // The parts for a count that was asked for. ShapeError if `jit` has asked for more than there are
  // rows, and a ShardingError that names the line if the graph needs all rows at once.
  int64_t checked_count(int64_t count) const;

  // Rising counts, from 1 to the most: those that divide the rows, and others where these lie far
  // apart.
  Ints counts_to_try() const;

  // The request with loops over `parts` parts. Batches of other sizes, which a PyTorch step may
  // have, get loops of their own. See TimeSplitOptions for `gathers_once`.
  Request split(int64_t parts, bool gathers_once) const;

  // What `gathers_once` adds on a device. It is 0 if there is nothing to gather.
  int64_t bytes_of_gathering_once() const;

  // What it adds beyond that, by casting each weight once. It is 0 if none is cast.
  int64_t bytes_of_casting_once() const;

 private:
  bool can_split() const { return !plan_.obstacle; }
  void check_can_split() const;
  int64_t most_rows_given() const;
  void try_rows_of_one_device();
  void keep_terms_of_tables_apart();
  LoopPlan plan_to_gather_once() const;
  Cuts cuts_for(int64_t parts) const;

  Request request_;  // its graph has layouts, and keeps only the markers of other batches
  bool has_stages_;
  int64_t batch_rows_ = 1;
  LoopRequest rows_;
  LoopPlan plan_;
  Mesh mesh_;
  std::optional<Cuts> cuts_;  // of the rows, unless a search has yet to choose them
};

// The graph without its `batch` markers, if it has any.
std::optional<ir::Graph> without_batch_markers(const ir::Graph& graph);

}  // namespace shardwise::compiler
