#include "compiler/pipeline/followers.h"

#include <algorithm>
#include <map>
#include <optional>
#include <set>

#include "ir/ops.h"
#include "program/views.h"

namespace shardwise::compiler {
namespace {

using namespace ir;

// A weight multiplies an activation and then a cotangent. The product of those two is its gradient.
void add_gradients(const FlatGraph& flat, const Units& units, std::vector<Followers>& followers) {
  const Graph& graph = flat.graph;
  std::map<ValueId, std::set<size_t>> units_reading;
  std::set<NodeId> uses;
  for (size_t index = 0; index < units.units.size(); ++index) {
    for (const NodeId id : units.units[index].uses) {
      uses.insert(id);
      for (const ValueId x : graph.node(id).operands) {
        if (units.weights[x] == kNoValue) units_reading[units.sources[x]].insert(index);
      }
    }
  }
  units_reading.erase(kNoValue);
  for (NodeId id = 0; id < graph.node_count(); ++id) {
    const Node& node = graph.node(id);
    if (!node.op->has(kHeavy) || node.operands.size() != 2 || uses.contains(id)) continue;
    const std::set<size_t>& others = units_reading[units.sources[node.operands[1]]];
    for (const size_t index : units_reading[units.sources[node.operands[0]]]) {
      if (others.contains(index) &&
          flat.have_one_size(node.results[0], units.units[index].weight)) {
        followers[index].nodes.push_back(id);
      }
    }
  }
}

// The outputs that are made element by element from a weight, or from either part of a tied table's
// gradient.
void add_outputs(const FlatGraph& flat, const Units& units, std::vector<Followers>& followers) {
  const Graph& graph = flat.graph;
  std::vector<std::optional<size_t>> owners(graph.value_count());  // the unit, by value
  for (const auto& [weight, index] : units.owners) owners[weight] = index;
  Values tables;
  for (size_t index = 0; index < units.units.size(); ++index) {
    const Unit& unit = units.units[index];
    if (!unit.is_copy) continue;
    tables.push_back(unit.weight);
    for (const NodeId id : followers[index].nodes) {
      owners[graph.node(id).results[0]] = owners[unit.weight];
    }
  }
  std::map<ValueId, ValueId> nexts;  // by a carry's last value
  for (const FlatGraph::Carry& carry : flat.carries) nexts[carry.last] = carry.next;
  for (const Node& node : graph.nodes()) {
    const ValueId y = node.results[0];
    const auto inherit = [&](ValueId x) {
      if (!owners[y] && flat.have_one_size(x, y)) owners[y] = owners[x];
    };
    if (const auto next = nexts.find(y); next != nexts.end()) inherit(next->second);
    if (keeps_elements(node)) std::ranges::for_each(node.operands, inherit);
    for (const ValueId table : tables) {
      if (node.is(ops::scatter) && graph.shape(y) == graph.shape(table)) inherit(table);
    }
  }
  for (size_t i = 0; i < graph.outputs().size(); ++i) {
    const std::optional<size_t> owner = owners[graph.outputs()[i]];
    if (!owner) continue;
    followers[*owner].outputs.push_back(i);
    const NodeId id = graph.producer_id(base_of(graph, graph.outputs()[i]));
    if (flat.nodes[id].role == FlatGraph::Role::Placed) followers[*owner].nodes.push_back(id);
  }
}

}  // namespace

std::vector<Followers> find_followers(const FlatGraph& flat, const Units& units) {
  std::vector<Followers> followers(units.units.size());
  add_gradients(flat, units, followers);
  add_outputs(flat, units, followers);
  return followers;
}

}  // namespace shardwise::compiler
