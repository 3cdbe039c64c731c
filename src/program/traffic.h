#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "program/names.h"
#include "program/pipeline/pipeline.h"
#include "program/program.h"
#include "shardwise/plan.h"

namespace shardwise {

// The exchanges of a Program and its loops in which anything moves, in the order in which they
// first start. A Pipeline's are those of its tasks, and each buffer that passes between stages. A
// Traffic points into what it describes.
struct Traffic {
  struct Detail {
    // An exchange has the first two, and a buffer the third.
    const ir::Graph* graph = nullptr;
    const Instruction* start = nullptr;
    const Pipeline::Buffer* buffer = nullptr;

    int64_t trips = 1;
    std::string input;  // the name of the input that the operand stems from, if any
    int stage = 0;      // on which it starts

    // A buffer's transfer, and its share of the bytes of that.
    int transfer = 0;
    double share = 0;

    const TensorType& type() const {
      return buffer ? buffer->type : graph->type(start->results[0]);
    }
    const Layout& from() const {
      return buffer ? buffer->layout : graph->layout(start->operands[0]);
    }
    const Layout& to() const { return buffer ? buffer->layout : graph->layout(start->results[0]); }
  };

  std::vector<Collective> collectives;
  std::vector<Detail> details;  // by collective
  int64_t bytes = 0;
};

// `names` must name every port, as those of complete_names do.
Traffic traffic_of(const Program& program, const PortNames& names);
Traffic traffic_of(const Pipeline& pipeline, const PortNames& names);

}  // namespace shardwise
