#include "program/ragged.h"

#include <cmath>

namespace shardwise {

// Its tensor is (copies, senders, receivers, elements), so that only whole elements are rounded to.
Exchange even_all_to_all(const ir::Graph& graph, const ir::Node& node,
                         ir::LocalSizes::Device device) {
  const Layout& stacks = graph.layout(node.results[0]);
  const int64_t parts = graph.shape(node.results[0])[1];
  const bool is_busiest = device == ir::LocalSizes::Device::Busiest;
  const double rows =
      node.attrs.real(is_busiest ? "busiest_rows" : "expected_rows") / static_cast<double>(parts);
  Ints sizes = stacks.dims[3].sizes();
  for (int64_t& size : sizes) size = std::llround(rows * static_cast<double>(size));
  const Cuts elements = Cuts::of_sizes(stacks.dims[3].axes(), sizes);
  const Cuts whole = Cuts::whole(parts);
  return {{stacks.mesh, {stacks.dims[0], stacks.dims[1], whole, elements}},
          {stacks.mesh, {stacks.dims[0], whole, stacks.dims[1], elements}}};
}

}  // namespace shardwise
