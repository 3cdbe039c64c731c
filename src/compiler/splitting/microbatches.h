#pragma once

#include <optional>

#include "compiler/request.h"
#include "compiler/splitting/split_over_time.h"

namespace shardwise::compiler {

// Has a request work through its batch in parts, whose answer is the whole batch's.
class Microbatcher {
 public:
  explicit Microbatcher(const Request& request);

  // The rows of the device that has most, or 1 if the graph has no batch to split.
  int64_t most_parts() const;

  // The same as the batch arrives, which may be before it is cut.
  int64_t most_rows_given() const;

  // Throws a ShardingError that names the line, if the graph needs all rows at once.
  void check_can_split() const;
  bool can_split() const { return !plan_.obstacle; }

  // The request with loops over `parts` parts. Batches of other sizes, which a PyTorch step may
  // have, get loops of their own. See TimeSplitOptions for `gathers_once`.
  Request split(int64_t parts, bool gathers_once) const;

  // What `gathers_once` adds on a device. It is 0 if there is nothing to gather.
  int64_t bytes_of_gathering_once() const;

  // What it adds beyond that, by casting each weight once. It is 0 if none is cast.
  int64_t bytes_of_casting_once() const;

 private:
  void try_rows_of_one_device();
  LoopPlan plan_to_gather_once() const;
  Cuts cuts_for(int64_t parts) const;

  Request request_;  // its graph has layouts, and keeps only the markers of other batches
  int64_t batch_rows_ = 1;
  LoopRequest rows_;
  LoopPlan plan_;
  Mesh mesh_;
  std::optional<Cuts> cuts_;  // of the rows, unless a search has yet to choose them
};

// The graph without its `batch` markers, if it has any.
std::optional<ir::Graph> without_batch_markers(const ir::Graph& graph);

}  // namespace shardwise::compiler
