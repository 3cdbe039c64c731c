#pragma once

#include <optional>
#include <vector>

#include "ir/graph.h"
#include "program/schedule.h"
#include "shardwise/sharding.h"

// What a caller asks of the compiler.
namespace shardwise::compiler {

struct Input {
  // Where the input is, or must go. The compiler chooses if there is none, and fills in `any`
  // dimensions.
  std::optional<Sharding> sharding;

  // A small host value that travels with the others in one block, whole on every device.
  bool packed = false;

  // The output, of the same type, that takes this input's memory and layout. No two inputs name one
  // output, and a packed input names none.
  std::optional<int> donated_to;

  // An output that may take this input's memory. The offer changes no layout, and lapses unless the
  // two turn out to be laid out alike.
  std::optional<int> offered_to;

  // Whether it has the batch's rows on dimension 0, as a value has that `ops::batch` marks.
  bool is_batch = false;

  // Whether the user has chosen its stage of a pipeline.
  bool is_pinned = false;
};

struct Request {
  ir::Graph graph;
  std::vector<Input> inputs;  // one per input of the graph

  // Every sharding in the inputs and the graph has the devices of this mesh, in this order. An
  // output has a chosen layout if it is the result of `constrain` or `shard_like`.
  Mesh mesh;

  // The limit is in bytes per device. If no schedule meets it, the result is the leanest that was
  // found: compare peak_bytes.
  std::optional<int64_t> memory_limit;

  // Whether layouts that nobody asked for are searched for, rather than propagated.
  bool is_automatic = false;

  // Whether the search chooses only the inputs' layouts, and the rest is propagated from those.
  // Inputs that are marked with those layouts then give the same Program with no search.
  bool searches_inputs_only = false;

  // Whether values may be computed again, if no order of the work meets the memory limit.
  bool may_recompute = true;

  // In how many parts each device works through its rows of the batch, or ir::kFastestCount.
  int64_t microbatches = 1;

  // If `mesh` is a pipeline: its schedule, unless the fastest is wanted; and for each output, or
  // for none, the stage on which it is wanted.
  std::optional<Schedule> schedule;
  std::vector<std::optional<int>> output_stages;
};

// Returns `layout` with the dimensions that `asked` fixes as the user spelled them: with any axes
// of size one, which propagation drops.
Layout as_spelled(Layout layout, const std::optional<Sharding>& asked);

// The request for the body of a `repeat` whose operands have layouts. Each carry is donated to its
// successor.
Request body_request(const ir::Graph& graph, const ir::Node& repeat, const Mesh& mesh);

}  // namespace shardwise::compiler
