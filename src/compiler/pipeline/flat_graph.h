#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "compiler/scheduling/fit.h"

namespace shardwise::compiler {

// A lowered step in which the body of each loop over microbatches is written out once, so that one
// walk sees a weight's uses and its update.
//
// Its *segments* run one after another. An odd one has loops that can share a schedule: those over
// the larger and the smaller parts of one batch. An even one has the work before or after them.
struct FlatGraph {
  static constexpr int kNoLoop = -1;

  enum class Role : uint8_t {
    Input,
    Trip,    // the number of a loop's trip
    Carry,   // a carry, as a trip gets it
    Result,  // a carry, after its loop
    Placed,  // runs in one task
    Local,   // runs in each task that needs it: a view, or light work on inputs
  };

  struct NodeInfo {
    Role role = Role::Placed;
    int loop = kNoLoop;
    int segment = 0;                          // the first in which it can run
    double seconds = 0;                       // of one run
    std::shared_ptr<const Unscheduled> body;  // of any other loop
  };

  struct Loop {
    int64_t trips = 0;
    int64_t first_microbatch = 0;
    int segment = 0;
  };

  // All four are one block of memory. `first` may be the `last` of an earlier loop of the segment.
  struct Carry {
    ir::ValueId first = ir::kNoValue;
    ir::ValueId given = ir::kNoValue;
    ir::ValueId next = ir::kNoValue;
    ir::ValueId last = ir::kNoValue;
    std::vector<ir::NodeId> updates;  // from `given` to `next`, which must be in one task
  };

  ir::Graph graph;
  std::vector<NodeInfo> nodes;
  std::vector<Loop> loops;
  std::vector<Carry> carries;
  int segments = 1;

  // The step's Program with its ports alone.
  Program signature;

  const NodeInfo& info_of(ir::ValueId value) const { return nodes[graph.producer_id(value)]; }
  int64_t runs_of(ir::NodeId id) const;

  // On the device that has most of it.
  int64_t bytes_of(ir::ValueId value) const;
  bool is_scalar(ir::ValueId value) const { return element_count(graph.shape(value)) <= 1; }
  bool have_one_size(ir::ValueId a, ir::ValueId b) const {
    return element_count(graph.shape(a)) == element_count(graph.shape(b));
  }
};

bool is_heavy_or_loop(const ir::Node& node);

// Whether each element of its result is made from one element of each operand.
bool keeps_elements(const ir::Node& node);

// Every node that computes is Placed, until find_units has looked at it.
FlatGraph flatten(const Unscheduled& step, const Target& target);

}  // namespace shardwise::compiler
