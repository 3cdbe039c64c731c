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
  const Platform& platform;

  const Layout& from(size_t operand = 0) const { return graph.layout(node.operands[operand]); }
  const Layout& to(size_t result = 0) const { return graph.layout(node.results[result]); }
  TensorType result_type(size_t result = 0) const {
    return {graph.dtype(node.results[result]), padded_shape(to(result))};
  }
};

// elementwise.cpp
Val write_elementwise(const Step& step);
Val threefry(const Val& key, const Val& counter);

// views.cpp: views, sources and update_slice
Val write_view(const Step& step);

// lookups.cpp
Val write_gather(const Step& step);
Val write_scatter(const Step& step);
int64_t scatter_scratch_bytes(const Platform& platform, const ir::Graph& graph,
                              const ir::Node& node);
Val take_along_last(const Val& x, const Val& indices);
Val take(const Val& x, int64_t dim, const Val& indices);

// `x`, with `rows` written at `places` of its dimension 0. A place of -1 is skipped.
Val put_rows(const Val& x, const Val& places, const Val& rows);

// reductions.cpp
Val write_reduce(const Step& step);
Val write_cumulative(const Step& step);
Vals write_sort(const Step& step);
Vals write_top_k(const Step& step);

// `operands`, in the stable order of the first along `dim`.
Vals sorted(const Vals& operands, int64_t dim, bool descends = false);

// contractions.cpp
Val write_dot(const Step& step);
int64_t dot_scratch_bytes(const Platform& platform, const ir::Graph& graph, const ir::Node& node);
Val write_conv(const Step& step);  // and its gradients

// The first `batch` dimensions of both go together, and `of_a` are summed with `of_b`. The result
// has the batch, and then the other dimensions of `a` and of `b`.
Val dot_general(const Val& a, const Ints& of_a, const Val& b, const Ints& of_b, int64_t batch,
                DType dtype);

// grouped.cpp: grouped_dot and grouped_outer
Val write_grouped(const Step& step);
int64_t grouped_scratch_bytes(const Platform& platform, const ir::Graph& graph,
                              const ir::Node& node);
Val running_sums(const Val& x);  // along the last dimension, which is short

// attention.cpp
Vals write_attention(const Step& step);  // and its gradient
int64_t attention_scratch_bytes(const Platform& platform, const ir::Graph& graph,
                                const ir::Node& node);

// composites.cpp: makes the operands' padding harmless; and gives a graph of those whole blocks.
void mask_padding(Step& step);
ir::Graph decomposition_of(const Step& step);

// exchanges.cpp. The replicas run on `devices`, which include those of both meshes.
Val write_exchange(const Val& x, const Exchange& exchange, const std::vector<int>& devices);
int64_t exchange_scratch_bytes(const Exchange& exchange, DType dtype);
Val all_reduce(const Val& x, const Mesh& mesh, AxisSet axes, Reducer reducer);

// Sends the i-th of equal blocks of dimension 0 to the i-th device along `axes`.
Val all_to_all_rows(const Val& x, const Mesh& mesh, const std::vector<int>& axes);

// ragged_exchange.cpp
Val write_ragged_exchange(const Step& step);
int64_t ragged_exchange_scratch_bytes(const ir::Graph& graph, const ir::Node& node);

}  // namespace shardwise::pjrt
