#include "compiler/sharding/lay_out.h"

#include "compiler/debug.h"
#include "compiler/sharding/expand.h"
#include "compiler/sharding/propagate.h"
#include "compiler/sharding/route.h"
#include "compiler/simplify/legalize.h"
#include "compiler/simplify/simplify.h"
#include "ir/ops.h"
#include "ir/verifier.h"

namespace shardwise::compiler {
namespace {

using ir::Graph;
using ir::ValueId;

void tie_heirs_to_donors(Graph& graph, const std::vector<Input>& inputs) {
  ir::Values outputs = graph.outputs();
  for (size_t i = 0; i < inputs.size(); ++i) {
    const std::optional<int>& heir = inputs[i].donated_to;
    if (!heir) continue;
    ValueId& output = outputs[*heir];
    const ir::NodeId id = graph.add(ir::ops::shard_like, {output, graph.inputs()[i]}, {},
                                    graph.producer(output).source);
    output = graph.node(id).results[0];
  }
  graph.set_outputs(std::move(outputs));
}

Graph legalized(const Graph& graph, const Target& target) {
  Graph simple = simplify(graph);
  const std::optional<Graph> legal = legalize(simple, target);
  return legal ? simplify(*legal) : std::move(simple);
}

}  // namespace

// Whether a composite is decomposed depends on layouts, and decomposing it changes them. Each round
// leaves fewer composites.
Graph lay_out(const Request& request, const Target& target, bool layouts_may_change) {
  Graph current = legalized(request.graph, target);
  tie_heirs_to_donors(current, request.inputs);
  while (true) {
    after_pass("simplify", current, ir::verify);
    propagate(current, request.inputs, request.mesh);
    after_pass("propagate", current, ir::verify);
    const std::optional<Graph> expanded = expand(current, layouts_may_change);
    if (expanded) {
      after_pass("expand", *expanded, ir::verify);
      current = simplify(*expanded);
      continue;
    }
    const std::optional<Graph> routed = layouts_may_change ? std::nullopt : route(current, target);
    if (!routed) return current;
    after_pass("route", *routed, ir::verify);
    current = legalized(*routed, target);
  }
}

}  // namespace shardwise::compiler
