#pragma once

#include <vector>

#include "backends/pjrt/module/module.h"
#include "backends/pjrt/module/padding.h"
#include "ir/ops.h"
#include "mesh/exchange.h"
#include "runtime/faults.h"

// Each node of a partitioned graph, over padded blocks.
namespace shardwise::pjrt {

// The smallest bad index that a lookup met, as an int64 scalar, and where.
struct IndexCheck {
  Val index;
  BadIndex site;
};

struct Step {
  Writer& writer;
  const ir::Graph& graph;
  const ir::Node& node;
  Vals operands;
  std::vector<IndexCheck>& checks;

  const Layout& from(size_t operand = 0) const { return graph.layout(node.operands[operand]); }
  const Layout& to(size_t result = 0) const { return graph.layout(node.results[result]); }
  TensorType result_type(size_t result = 0) const {
    return {graph.dtype(node.results[result]), padded_shape(to(result))};
  }
};

// elementwise.cpp
Val write_elementwise(const Step& step);

// views.cpp: views, sources and update_slice
Val write_view(const Step& step);

// lookups.cpp
Val write_gather(const Step& step);
Val write_scatter(const Step& step);
Val take(const Val& x, int64_t dim, const Val& indices);

// reductions.cpp
Val write_reduce(const Step& step);
Val write_cumulative(const Step& step);
Vals write_sort(const Step& step);  // and top_k

// contractions.cpp
Val write_dot(const Step& step);
Val write_conv(const Step& step);  // and its gradients

// composites.cpp: the decomposition as a graph of whole blocks, and the inputs for it.
struct Decomposition {
  ir::Graph graph;
  Vals inputs;
};
Decomposition decompose(const Step& step);

// exchanges.cpp. The replicas run on `devices`, which include those of both meshes.
Val write_exchange(const Val& x, const Exchange& exchange, const std::vector<int>& devices);

}  // namespace shardwise::pjrt
