#include "program/cost.h"

namespace shardwise {

double CostModel::seconds(const ir::Graph& graph, const Instruction& instruction) {
  double bytes = 0;
  for (const ir::Values* values : {&instruction.operands, &instruction.results}) {
    for (ir::ValueId value : *values) {
      bytes += static_cast<double>(graph.layout(value).largest_box() * size_of(graph.dtype(value)));
    }
  }
  return bytes / rates_.memory_bandwidth;
}

}  // namespace shardwise
