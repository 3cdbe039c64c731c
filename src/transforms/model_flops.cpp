#include "transforms/model_flops.h"

#include <algorithm>
#include <unordered_set>

#include "base/dtype.h"
#include "ir/experts.h"
#include "ir/heavy_work.h"
#include "ir/ops.h"
#include "lazy/extraction.h"
#include "lazy/handle.h"

namespace shardwise {
namespace {

double flops_of(ir::Graph graph, const std::vector<bool>& trained_inputs);

double heavy_flops(ir::Graph& graph, const ir::Node& node, const std::vector<bool>& has_gradient) {
  for (const ir::Values& values : {node.operands, node.results}) {
    for (ir::ValueId value : values) {
      graph.set_layout(value, Layout::replicated(Mesh(), graph.shape(value)));
    }
  }
  const ir::HeavyWork work = node.op->heavy_work({graph, ir::LocalSizes::Device::Busiest}, node);
  int64_t gradients = std::ranges::count(has_gradient, true);
  // Each of attention's two products has a gradient by both of its operands.
  if (work.kind == ir::HeavyWork::Kind::Attention && gradients > 0) gradients = 2;
  return 2 * work.multiply_adds * static_cast<double>(1 + gradients);
}

double mixture_flops(const ir::Graph& graph, const ir::Node& node, std::vector<bool> has_gradient) {
  has_gradient.erase(has_gradient.begin() + ir::kChosen, has_gradient.begin() + ir::kFirstParam);
  return flops_of(*node.attrs.get<ir::Region>("body"), has_gradient) *
         static_cast<double>(element_count(graph.shape(node.operands[ir::kChosen])));
}

double flops_of_bodies(const ir::Node& node, bool has_gradient) {
  double flops = 0;
  for (const auto& [name, value] : node.attrs.entries()) {
    const ir::Region* body = std::get_if<ir::Region>(&value);
    if (body == nullptr || name != "body") continue;
    flops += flops_of(**body, std::vector<bool>((*body)->inputs().size(), has_gradient));
  }
  if (node.is(ir::ops::scan)) return flops * static_cast<double>(node.attrs.integer("length"));
  if (node.is(ir::ops::repeat)) return flops * static_cast<double>(node.attrs.integer("trips"));
  return flops;
}

double flops_of(ir::Graph graph, const std::vector<bool>& trained_inputs) {
  std::vector<bool> depends(graph.value_count());  // on something that is trained
  for (size_t i = 0; i < trained_inputs.size(); ++i) depends[graph.inputs()[i]] = trained_inputs[i];
  double flops = 0;
  for (const ir::Node& node : graph.nodes()) {
    if (node.is(ir::ops::parameter)) continue;
    std::vector<bool> has_gradient;
    for (ir::ValueId operand : node.operands) has_gradient.push_back(depends[operand]);
    const bool any = std::ranges::count(has_gradient, true) > 0;
    flops += node.is(ir::ops::experts)  ? mixture_flops(graph, node, has_gradient)
             : node.op->has(ir::kHeavy) ? heavy_flops(graph, node, has_gradient)
                                        : flops_of_bodies(node, any);
    for (ir::ValueId result : node.results) {
      depends[result] = any && is_float(graph.dtype(result)) && !node.is(ir::ops::stop_gradient);
    }
  }
  return flops;
}

}  // namespace

double model_flops(const std::vector<Tensor>& results, const std::vector<Tensor>& trained,
                   const std::vector<Tensor>& from) {
  const lazy::Values roots = lazy::values_of(results);
  std::unordered_set<const lazy::Value*> weights;
  for (const lazy::ValuePtr& value : lazy::values_of(trained)) weights.insert(value.get());
  std::unordered_set<const lazy::Value*> ends = weights;
  for (const lazy::ValuePtr& value : lazy::values_of(from)) ends.insert(value.get());

  ir::Graph graph;
  std::vector<bool> trained_inputs;
  {
    const auto lock = lazy::lock_graph();
    lazy::Extraction extraction(roots, [&](const lazy::Value& value) {
      return (value.original || value.contents.producer) && !ends.contains(&value);
    });
    for (const lazy::ValuePtr& input : extraction.inputs) {
      trained_inputs.push_back(weights.contains(input.get()));
    }
    graph = extraction.take_graph(roots);
  }
  return flops_of(std::move(graph), trained_inputs);
}

}  // namespace shardwise
