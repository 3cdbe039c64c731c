#include "compiler/pipeline/units.h"

#include <algorithm>
#include <map>
#include <set>
#include <utility>

#include "base/dtype.h"
#include "ir/attention.h"
#include "ir/ops.h"
#include "program/views.h"

namespace shardwise::compiler {
namespace {

using namespace ir;
using Role = FlatGraph::Role;

bool is_lookup(const Graph& graph, const Node& node) {
  return node.is(ops::gather) && is_float(graph.dtype(node.results[0]));
}

class UnitFinder {
 public:
  explicit UnitFinder(FlatGraph& flat)
      : flat_(flat),
        graph_(flat.graph),
        has_model_(std::ranges::any_of(
            graph_.nodes(),
            [&](const Node& node) { return is_heavy_or_loop(node) || is_lookup(graph_, node); })),
        must_be_placed_(graph_.node_count()),
        is_given_(graph_.value_count()),
        is_cheap_(graph_.value_count()),
        becomes_output_(graph_.value_count()),
        updated_(graph_.value_count(), kNoValue),
        found_{.sources = Values(graph_.value_count(), kNoValue),
               .weights = Values(graph_.value_count(), kNoValue)} {
    for (const ValueId output : graph_.outputs()) {
      must_be_placed_[graph_.producer_id(base_of(graph_, output))] = true;
      becomes_output_[output] = true;
    }
    for (NodeId id = graph_.node_count(); id-- > 0;) {
      const Node& node = graph_.node(id);
      if (!becomes_output_[node.results[0]] || !keeps_elements(node)) continue;
      for (const ValueId x : node.operands) {
        if (flat_.have_one_size(x, node.results[0])) becomes_output_[x] = true;
      }
    }
    for (const FlatGraph::Carry& carry : flat.carries) {
      must_be_placed_[graph_.producer_id(carry.first)] = true;
      for (const NodeId id : carry.updates) must_be_placed_[id] = !graph_.node(id).op->has(kView);
    }
  }

  Units run() {
    place_random_weights();
    for (NodeId id = 0; id < graph_.node_count(); ++id) visit(id);
    for (NodeId id = 0; id < graph_.node_count(); ++id) {
      const auto turn = turns_.find(flat_.nodes[id].loop);
      found_.is_forward.push_back(turn != turns_.end() && id <= turn->second);
    }
    free_later_uses_of_shared_weights();
    for (const auto& [key, unit] : unit_of_) {
      if (!found_.units[unit].is_copy) found_.owners.emplace(key.first, unit);
    }
    for (const ValueId output : graph_.outputs()) {
      found_.updated.push_back(batches_.contains(updated_[output]) ? kNoValue : updated_[output]);
    }
    return std::move(found_);
  }

 private:
  // Token ids, masks and the like. Without a model, every tensor counts as a weight.
  bool is_data(ValueId input, size_t index) const {
    const DType dtype = graph_.dtype(input);
    const bool is_index = !is_float(dtype) && (dtype == DType::Bool || size_of(dtype) > 1);
    return flat_.signature.inputs[index].packed_offset || flat_.is_scalar(input) ||
           (has_model_ && is_index);
  }

  bool is_in_loop(NodeId id) const { return flat_.nodes[id].loop != FlatGraph::kNoLoop; }

  // Whether a node can read `x` in any task of its segment.
  bool is_settled(ValueId x, NodeId reader) const {
    return is_given_[x] || (is_in_loop(reader) && !is_in_loop(graph_.producer_id(x)));
  }

  bool takes_a_part(const Node& node) const {
    return node.is(ops::gather) && flat_.info_of(node.operands[1]).role == Role::Trip;
  }

  // The weight that an operand stands for. To a loop, that is whatever was computed before it.
  ValueId weight_behind(ValueId x, NodeId reader) const {
    if (found_.weights[x] != kNoValue) return found_.weights[x];
    const ValueId source = found_.sources[x];
    const bool is_hoisted =
        source != kNoValue && is_in_loop(reader) && !is_in_loop(graph_.producer_id(source));
    if (!is_hoisted) return kNoValue;
    return updated_[source] != kNoValue ? updated_[source] : source;
  }

  void visit(NodeId id) {
    const Node& node = graph_.node(id);
    Role& role = flat_.nodes[id].role;
    const ValueId y = node.results[0];
    if (role == Role::Input) {
      is_given_[y] = is_cheap_[y] = true;
      if (!is_data(y, node.attrs.integer("index"))) found_.sources[y] = found_.weights[y] = y;
      return;
    }
    if (role == Role::Trip) {
      is_given_[y] = is_cheap_[y] = true;
      return;
    }
    if (role == Role::Placed) {
      if (takes_a_part(node)) {
        is_cheap_[y] = true;
      } else {
        follow_weight(id);
        follow_update(id);
        note_use(id);
      }
      if (!must_be_placed_[id] && make_local(id)) return;
    }
    for (const ValueId result : node.results) {
      if (!flat_.is_scalar(result)) found_.sources[result] = result;
    }
  }

  // A result that is made from nothing, such as a weight's first value, is a weight too.
  void follow_weight(NodeId id) {
    const Node& node = graph_.node(id);
    const ValueId y = node.results[0];
    ValueId weight = kNoValue;
    for (const ValueId x : node.operands) {
      if (is_heavy_or_loop(node) || !(is_cheap_[x] || is_settled(x, id))) return;
      const ValueId other = weight_behind(x, id);
      if (other == kNoValue) continue;
      if (!keeps_elements(node) && !node.is(ops::update_slice)) return;
      if (weight == kNoValue || graph_.type(other).bytes() > graph_.type(weight).bytes()) {
        weight = other;
      }
    }
    const bool is_new = must_be_placed_[id] && is_float(graph_.dtype(y)) && !flat_.is_scalar(y);
    found_.weights[y] = weight == kNoValue && is_new ? y : weight;
    for (const ValueId result : node.results) is_cheap_[result] = true;
  }

  // A weight's next value is made from it element by element, and ends up as an output. The same
  // graph reads that too if it has two steps, or the end of one and the start of the next.
  void follow_update(NodeId id) {
    const Node& node = graph_.node(id);
    const ValueId y = node.results[0];
    if (!keeps_elements(node)) return;
    for (const ValueId x : node.operands) {
      if (updated_[y] != kNoValue) break;
      if (becomes_output_[y] && flat_.have_one_size(x, y)) {
        updated_[y] = updated_[x] == kNoValue && found_.weights[x] == x ? x : updated_[x];
      } else if (node.operands.size() == 1) {
        updated_[y] = updated_[x];
      }
    }
  }

  bool make_local(NodeId id) {
    const Node& node = graph_.node(id);
    const bool is_given =
        std::ranges::all_of(node.operands, [&](ValueId x) { return is_settled(x, id); });
    if (!node.op->has(kView) && (!is_given || is_heavy_or_loop(node))) return false;
    ValueId source = kNoValue;
    for (const ValueId x : takes_a_part(node) ? Values{} : node.operands) {
      const ValueId other = found_.sources[x];
      if (other == kNoValue || other == source) continue;
      if (source != kNoValue || !keeps_elements(node)) return false;
      source = other;
    }
    flat_.nodes[id].role = Role::Local;
    for (const ValueId y : node.results) {
      is_given_[y] = is_given;
      found_.sources[y] = source;
    }
    return true;
  }

  // The weights among a node's operands, the likeliest first. Without microbatches a batch is an
  // input like any other, so the right side of a product is taken for the weight.
  Values weights_read_by(NodeId id) const {
    const Node& node = graph_.node(id);
    Values operands = node.operands;
    if (node.is(ops::gather)) operands.resize(1);
    if (node.is(ops::repeat))
      operands.erase(operands.begin(), operands.begin() + std::ssize(node.results));
    Values weights;
    for (const ValueId x : operands) {
      const ValueId weight = weight_behind(x, id);
      if (weight != kNoValue && !batches_.contains(weight)) weights.push_back(weight);
    }
    for (const ValueId x : operands) {
      if (!weights.empty()) break;
      if (updated_[x] != kNoValue && !batches_.contains(updated_[x])) weights = {updated_[x]};
    }
    if (node.is(ops::repeat)) {
      std::ranges::stable_sort(weights, std::greater(),
                               [&](ValueId x) { return graph_.type(x).bytes(); });
    } else if (weights.size() > 1 && graph_.type(weights[1]).rank() > 1) {
      std::swap(weights[0], weights[1]);
    }
    return weights;
  }

  void note_use(NodeId id) {
    const Node& node = graph_.node(id);
    const bool looks_up = is_lookup(graph_, node);
    if ((!looks_up && !is_heavy_or_loop(node)) || is_attention(node)) return;
    if (!flat_.loops.empty() && !is_in_loop(id)) return;
    const Values weights = weights_read_by(id);
    if (weights.empty()) return;
    const auto [entry, is_new] = unit_of_.try_emplace({weights[0], looks_up}, found_.units.size());
    if (is_new) found_.units.push_back({weights[0], unit_of_.contains({weights[0], !looks_up})});
    for (const ValueId other : weights) {
      if (node.is(ops::repeat)) {
        found_.weights_in_loops += unit_of_.try_emplace({other, false}, entry->second).second;
      } else if (!unit_of_.contains({other, false}) && !unit_of_.contains({other, true})) {
        batches_.insert(other);
      }
    }
    std::vector<NodeId>& uses = found_.units[entry->second].uses;
    const int loop = flat_.nodes[id].loop;
    if (uses.empty() || flat_.nodes[uses.back()].loop != loop) {
      turns_[loop] = id;
    } else {
      found_.has_backward = true;
    }
    uses.push_back(id);
    must_be_placed_[id] = true;
  }

  // Weights that are drawn in this very graph, as in a first step without jit, are no inputs.
  void place_random_weights() {
    std::vector<bool> has_data(graph_.node_count());
    std::vector<bool> is_random(graph_.node_count());
    for (NodeId id = 0; id < graph_.node_count(); ++id) {
      const Node& node = graph_.node(id);
      has_data[id] =
          is_in_loop(id) || (node.is(ops::parameter) && !flat_.is_scalar(node.results[0]));
      is_random[id] = node.is(ops::threefry);
      for (const ValueId x : node.operands) {
        const NodeId from = graph_.producer_id(base_of(graph_, x));
        has_data[id] = has_data[id] || has_data[from];
        is_random[id] = is_random[id] || is_random[from];
        if (is_random[from] && !has_data[from] &&
            (is_heavy_or_loop(node) || is_lookup(graph_, node))) {
          must_be_placed_[from] = true;
        }
      }
      has_data[id] = has_data[id] || is_heavy_or_loop(node);
    }
  }

  // A weight that the forward pass comes back to, such as a rotation in every layer, would draw all
  // that work to its stage. Those uses go with their activations instead, and read a copy.
  void free_later_uses_of_shared_weights() {
    std::set<NodeId> firsts;  // of any unit in any loop
    const auto is_first = [&](const std::vector<NodeId>& uses, size_t i) {
      return i == 0 || flat_.nodes[uses[i]].loop != flat_.nodes[uses[i - 1]].loop;
    };
    for (const Unit& unit : found_.units) {
      for (size_t i = 0; i < unit.uses.size(); ++i) {
        if (is_first(unit.uses, i)) firsts.insert(unit.uses[i]);
      }
    }
    for (Unit& unit : found_.units) {
      std::vector<NodeId> kept;
      bool is_shared = false;
      for (size_t i = 0; i < unit.uses.size(); ++i) {
        const NodeId use = unit.uses[i];
        if (is_first(unit.uses, i)) {
          kept.push_back(use);
        } else if (found_.is_forward[use] && *firsts.upper_bound(unit.uses[i - 1]) < use) {
          is_shared = true;
        }
      }
      if (is_shared) unit.uses = std::move(kept);
    }
  }

  FlatGraph& flat_;
  const Graph& graph_;
  const bool has_model_;
  std::vector<bool> must_be_placed_;  // by node
  std::vector<bool> is_given_;        // by value: an input, or made from inputs by Local nodes
  std::vector<bool> is_cheap_;        // by value: made from inputs by any light nodes
  std::vector<bool> becomes_output_;  // by value, element by element
  Values updated_;                    // by value: the weight that it is a later value of
  std::map<std::pair<ValueId, bool>, size_t> unit_of_;  // by weight, and whether it is looked up
  std::set<ValueId> batches_;                           // inputs that a weight has multiplied
  std::map<int, NodeId> turns_;                         // by loop: its last forward node
  Units found_;
};

}  // namespace

Units find_units(FlatGraph& flat) { return UnitFinder(flat).run(); }

}  // namespace shardwise::compiler
