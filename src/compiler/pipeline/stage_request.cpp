#include "compiler/pipeline/stage_request.h"

#include <algorithm>
#include <memory>
#include <unordered_map>
#include <utility>

#include "compiler/rewrite.h"
#include "compiler/value_kinds.h"
#include "ir/call.h"
#include "ir/cond.h"
#include "ir/region.h"
#include "mesh/stages.h"

namespace shardwise::compiler {
namespace {

using namespace ir;

std::optional<int> stage_asked_for(const Graph& graph, const Pins& pins, ValueId value) {
  for (const Node* node = &graph.producer(value); node->op->has(kMarker);) {
    if (node->is(ops::constrain)) return node->attrs.get<Sharding>("sharding").mesh().stage();
    if (!node->is(ops::shard_like)) break;
    node = &graph.producer(node->operands[1]);
    if (node->is(ops::parameter)) return pins.inputs[node->attrs.integer("index")];
  }
  return std::nullopt;
}

bool is_light_throughout(const Graph& graph) {
  return std::ranges::all_of(graph.nodes(), [](const Node& node) {
    if (node.is(ops::call)) return is_light_throughout(*node.attrs.get<Region>("body"));
    return is_light(node) || node.operands.empty() || node.is(ops::reduce);
  });
}

// A branch runs on one stage, so one that skips an optimizer's update would draw all its state
// there. If both sides are light, both run, and each result is selected where it lies.
Graph with_light_branches_selected(const Graph& graph) {
  Graph result;
  Builder builder(result);
  rewrite(graph, result, [&](const Node& node, const Values& operands) {
    const auto side = [&](const char* name) -> const Graph& {
      return *node.attrs.get<Region>(name);
    };
    if (!node.is(ops::cond) || !is_light_throughout(side("if_true")) ||
        !is_light_throughout(side("if_false"))) {
      return copy_node(graph, result, node, operands);
    }
    const Vals inputs = builder.wrap({operands.begin() + 1, operands.end()});
    Vals chosen = inline_body(builder, side("if_true"), inputs);
    const Vals others = inline_body(builder, side("if_false"), inputs);
    builder.set_source(node.source);
    for (size_t i = 0; i < chosen.size(); ++i) {
      chosen[i] =
          select(broadcast({builder, operands[0]}, chosen[i].shape(), {}), chosen[i], others[i]);
    }
    return ids_of(chosen);
  });
  return result;
}

class Mover {
 public:
  explicit Mover(Mesh mesh) : mesh_(std::move(mesh)) {}

  Graph moved(const Graph& graph) {
    Graph result;
    rewrite(graph, result, [&](Node node, const Values& operands) {
      const Attrs given = node.attrs;
      for (const auto& [name, value] : given.entries()) {
        if (const auto* sharding = std::get_if<Sharding>(&value)) {
          node.attrs = node.attrs.with(name, on_mesh(*sharding, mesh_));
        } else if (const auto* body = std::get_if<Region>(&value)) {
          if (!bodies_.contains(*body))
            bodies_[*body] = std::make_shared<const Graph>(moved(**body));
          node.attrs = node.attrs.with(name, bodies_.at(*body));
        }
      }
      return copy_node(graph, result, node, operands);
    });
    return result;
  }

 private:
  Mesh mesh_;
  std::unordered_map<Region, Region> bodies_;
};

}  // namespace

Pins pins_of(const Request& request) {
  Pins pins;
  for (const Input& input : request.inputs) {
    pins.inputs.push_back(input.sharding ? input.sharding->mesh().stage() : std::nullopt);
  }
  const Values& outputs = request.graph.outputs();
  pins.outputs = request.output_stages;
  pins.outputs.resize(outputs.size());
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (!pins.outputs[i]) pins.outputs[i] = stage_asked_for(request.graph, pins, outputs[i]);
  }
  for (size_t i = 0; i < request.inputs.size(); ++i) {
    const std::optional<int>& heir = request.inputs[i].donated_to;
    if (!heir) continue;
    if (!pins.inputs[i]) pins.inputs[i] = pins.outputs[*heir];
    pins.outputs[*heir] = pins.inputs[i];
  }
  return pins;
}

Request on_first_stage(Request request) {
  request.mesh = plain_mesh(stage_of(request.mesh, 0));
  request.graph = Mover(request.mesh).moved(with_light_branches_selected(request.graph));
  for (Input& input : request.inputs) {
    if (input.sharding) input.sharding = on_mesh(*input.sharding, request.mesh);
  }
  return request;
}

}  // namespace shardwise::compiler
