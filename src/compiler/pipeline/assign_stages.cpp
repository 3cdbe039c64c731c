#include "compiler/pipeline/assign_stages.h"

#include <algorithm>
#include <cstdlib>
#include <map>
#include <numeric>
#include <utility>

#include "ir/ops.h"
#include "program/views.h"

namespace shardwise::compiler {
namespace {

using namespace ir;
using Role = FlatGraph::Role;

constexpr int kFree = NestedCuts::kFree;

// A value that goes against the direction of its pass costs a stage another task, so it counts as
// this many more transfers.
constexpr int64_t kDetourCost = 4;

int64_t times(int64_t bytes, int64_t count) {
  return static_cast<int64_t>(std::min<__int128>(__int128{bytes} * count, int64_t{1} << 60));
}

}  // namespace

StageAssigner::StageAssigner(const FlatGraph& flat, const Units& units,
                             const std::vector<Input>& inputs, Pins pins, int stages,
                             double link_rate)
    : flat_(flat),
      units_(units),
      followers_(find_followers(flat, units)),
      pins_(std::move(pins)),
      is_heir_(pins_.outputs.size()),
      vertices_(flat.nodes.size()),
      is_connected_(flat.nodes.size()),
      cuts_(static_cast<int>(flat.nodes.size())),
      unit_of_(flat.nodes.size()) {
  const auto is_open = [](const std::optional<int>& pin) { return !pin; };
  is_all_open_ =
      std::ranges::all_of(pins_.inputs, is_open) && std::ranges::all_of(pins_.outputs, is_open);
  // A tensor's next value stays on its stage, or a loop of steps would wander and recompile.
  for (size_t i = 0; i < pins_.outputs.size(); ++i) {
    const ValueId old = units.updated[i];
    if (pins_.outputs[i] || old == kNoValue || flat.info_of(old).role != Role::Input) continue;
    pins_.outputs[i] = pins_.inputs[flat.graph.producer(old).attrs.integer("index")];
  }
  merge_carries();
  add_edges(inputs);
  if (!units.units.empty()) {
    measure_units(link_rate);
    pin_units();
    keep_light_heads_with_tables(link_rate);
  } else if (is_all_open_) {
    spread_outputs(stages);
  }
}

int StageAssigner::vertex_of(ValueId value) const {
  return vertices_[flat_.graph.producer_id(base_of(flat_.graph, value))];
}

void StageAssigner::merge_carries() {
  std::iota(vertices_.begin(), vertices_.end(), 0);
  for (const FlatGraph::Carry& carry : flat_.carries) {
    const int vertex = vertex_of(carry.first);
    vertices_[flat_.graph.producer_id(carry.given)] = vertex;
    vertices_[flat_.graph.producer_id(carry.last)] = vertex;
    for (const NodeId id : carry.updates) vertices_[id] = vertex;
  }
}

void StageAssigner::add_edges(const std::vector<Input>& inputs) {
  const Graph& graph = flat_.graph;
  std::vector<std::vector<int>> readers(graph.value_count());
  for (NodeId id = 0; id < graph.node_count(); ++id) {
    if (flat_.nodes[id].role != Role::Placed) continue;
    for (const ValueId operand : graph.node(id).operands) {
      const ValueId source = units_.sources[operand];
      if (source == kNoValue) continue;
      readers[source].push_back(vertices_[id]);
      const NodeId from = graph.producer_id(source);
      const bool is_same_pass = flat_.nodes[from].role == Role::Placed &&
                                flat_.nodes[from].loop == flat_.nodes[id].loop &&
                                units_.is_forward[from] == units_.is_forward[id];
      const bool is_in_model = flat_.loops.empty() || flat_.nodes[id].loop != FlatGraph::kNoLoop;
      if (!is_same_pass || !is_in_model || units_.units.empty()) continue;
      const auto [early, late] = units_.is_forward[id] ? std::pair(id, from) : std::pair(from, id);
      cuts_.add_arc(vertices_[early], vertices_[late],
                    times(flat_.bytes_of(source), kDetourCost * flat_.runs_of(id)));
    }
  }
  for (size_t i = 0; i < inputs.size(); ++i) {
    const std::optional<int>& heir = inputs[i].donated_to;
    if (!heir) continue;
    is_heir_[*heir] = true;
    const ValueId source = units_.sources[graph.outputs()[*heir]];
    if (source != kNoValue) readers[source].push_back(vertex_of(graph.inputs()[i]));
  }
  for (ValueId value = 0; value < graph.value_count(); ++value) {
    std::vector<int>& members = readers[value];
    members.push_back(vertices_[graph.producer_id(value)]);
    std::ranges::sort(members);
    members.erase(std::unique(members.begin(), members.end()), members.end());
    if (members.size() < 2) continue;
    for (const int member : members) is_connected_[member] = true;
    cuts_.add_edge(members, times(flat_.bytes_of(value), flat_.runs_of(graph.producer_id(value))));
  }
}

// With no model to go by, as when weights get their first values, each stage takes an equal share.
void StageAssigner::spread_outputs(int stages) {
  const Values& outputs = flat_.graph.outputs();
  double total = 0;
  for (const ValueId output : outputs) total += static_cast<double>(flat_.bytes_of(output));
  double before = 0;
  for (size_t i = 0; i < outputs.size(); ++i) {
    const auto bytes = static_cast<double>(flat_.bytes_of(outputs[i]));
    const double middle = outputs.size() > 1 ? before + bytes / 2 : 0;
    pins_.outputs[i] = static_cast<int>(middle * stages / (total + 1));
    before += bytes;
  }
}

std::vector<int> StageAssigner::fixed_by_units(const std::vector<int>& level_of_unit) const {
  std::vector<int> fixed(vertices_.size(), kFree);
  for (size_t index = 0; index < units_.units.size(); ++index) {
    const Unit& unit = units_.units[index];
    const auto fix = [&](int vertex) {
      if (fixed[vertex] == kFree) fixed[vertex] = level_of_unit[index];
    };
    if (!unit.is_copy) fix(vertex_of(unit.weight));
    for (const NodeId id : unit.uses) fix(vertices_[id]);
    for (const NodeId id : followers_[index].nodes) fix(vertices_[id]);
  }
  return fixed;
}

void StageAssigner::measure_units(double link_rate) {
  const Graph& graph = flat_.graph;
  std::vector<int> own_levels(units_.units.size());
  std::iota(own_levels.begin(), own_levels.end(), 0);
  NestedCuts::Answer answer =
      cuts_.solve(fixed_by_units(own_levels), static_cast<int>(own_levels.size()));
  unit_of_ = std::move(answer.levels);
  for (size_t index = 0; index < own_levels.size(); ++index) {
    const double each_way = static_cast<double>(answer.widths[index]) / 2;
    const int64_t trips = flat_.loops.empty() ? 1 : flat_.loops[0].trips;
    costs_.push_back({.cut_seconds = each_way / link_rate,
                      .cut_bytes = each_way / static_cast<double>(trips),
                      .has_own_weight = !units_.units[index].is_copy});
  }

  std::vector<bool> is_counted(graph.value_count());
  const auto count = [&](double UnitCost::*part, ValueId value, int vertex) {
    if (is_counted[value] || !is_connected_[vertex]) return;
    is_counted[value] = true;
    costs_[unit_of_[vertex]].*part += static_cast<double>(flat_.bytes_of(value));
  };
  for (const ValueId input : graph.inputs()) count(&UnitCost::state_bytes, input, vertex_of(input));
  for (const FlatGraph::Carry& carry : flat_.carries) {
    if (flat_.info_of(carry.first).role == Role::Result) continue;
    count(&UnitCost::state_bytes, carry.first, vertex_of(carry.first));
  }
  const int first_loop = flat_.loops.empty() ? FlatGraph::kNoLoop : 0;
  double local_seconds = 0;  // go to the next node that has a place
  for (NodeId id = 0; id < graph.node_count(); ++id) {
    const FlatGraph::NodeInfo& info = flat_.nodes[id];
    // Work outside the loops waits for no other stage's, so it would only skew those.
    const bool is_in_model = flat_.loops.empty() || info.loop != FlatGraph::kNoLoop;
    if (!is_in_model) continue;
    local_seconds += info.seconds * static_cast<double>(flat_.runs_of(id));
    if (info.role != Role::Placed) continue;
    costs_[unit_of_[vertices_[id]]].seconds += std::exchange(local_seconds, 0);
    for (const ValueId operand : graph.node(id).operands) {
      const ValueId base = base_of(graph, operand);
      const FlatGraph::NodeInfo& from = flat_.info_of(base);
      if (from.loop != info.loop && (from.role == Role::Local || from.role == Role::Placed)) {
        count(&UnitCost::state_bytes, base, vertices_[id]);
      } else if (info.loop == first_loop && from.role == Role::Placed && !units_.is_forward[id] &&
                 units_.is_forward[graph.producer_id(base)]) {
        count(&UnitCost::residual_bytes, base, vertices_[id]);
      }
    }
  }
}

void StageAssigner::pin_units() {
  std::map<ValueId, int> stages;  // by weight
  const auto note = [&](const Values& values, const std::vector<std::optional<int>>& pins) {
    for (size_t i = 0; i < values.size(); ++i) {
      if (const std::optional<int>& pin = pins[i]) stages.emplace(units_.weights[values[i]], *pin);
    }
  };
  note(flat_.graph.inputs(), pins_.inputs);
  note(flat_.graph.outputs(), pins_.outputs);
  for (size_t index = 0; index < costs_.size(); ++index) {
    const Unit& unit = units_.units[index];
    const auto found = stages.find(unit.weight);
    if (!unit.is_copy && found != stages.end()) costs_[index].stage = found->second;
  }
}

// In decoding, a tied head takes less time than its copy would take to cross, for every token.
void StageAssigner::keep_light_heads_with_tables(double link_rate) {
  if (units_.has_backward || has_open_units()) return;
  const std::vector<Unit>& units = units_.units;
  for (size_t index = 0; index < units.size(); ++index) {
    const ValueId table = units[index].weight;
    const double crossing = static_cast<double>(flat_.bytes_of(table)) / link_rate;
    if (!units[index].is_copy || (!flat_.loops.empty() && costs_[index].seconds > crossing))
      continue;
    costs_[index].stage =
        costs_[std::ranges::find(units, table, &Unit::weight) - units.begin()].stage;
  }
}

bool StageAssigner::is_adrift(ValueId value) const {
  return units_.sources[value] != kNoValue && !is_connected_[vertex_of(value)];
}

// Most is more than halfway from a stage's fair share to all.
const Node* StageAssigner::dominant_scan(int stages) const {
  double total = 0;
  for (const UnitCost& cost : costs_) total += cost.seconds;
  for (size_t index = 0; index < costs_.size(); ++index) {
    const Unit& unit = units_.units[index];
    const Node& use = flat_.graph.node(unit.uses[0]);
    const Shape& shape = flat_.graph.shape(unit.weight);
    const bool is_stack =
        use.is(ops::repeat) && shape.size() > 2 && shape[0] == use.attrs.integer("trips");
    if (is_stack && 2 * costs_[index].seconds > total * (1 + 1.0 / stages)) return &use;
  }
  return nullptr;
}

bool StageAssigner::has_open_units() const {
  return std::ranges::any_of(
      costs_, [](const UnitCost& unit) { return !unit.stage && unit.has_own_weight; });
}

// A pinned tensor goes to the chunk of its stage that is nearest to its readers, or to a new one.
void StageAssigner::fix_pinned(std::vector<int>& fixed, const Chunks& chunks,
                               Assignment& assignment) const {
  std::vector<int>& stages = assignment.stages;
  const auto fix = [&](const Values& values, const std::vector<std::optional<int>>& pins) {
    for (size_t i = 0; i < values.size(); ++i) {
      const int vertex = vertex_of(values[i]);
      const std::optional<int>& pin = pins[i];
      if (!pin) continue;
      const bool is_input = flat_.nodes[vertex].role == Role::Input;
      if (fixed[vertex] != kFree && (!is_input || stages[fixed[vertex]] == *pin)) continue;
      if (!contains(stages, *pin)) stages.push_back(*pin);
      const int near = chunks.of_unit.empty() ? 0 : chunks.of_unit[unit_of_[vertex]];
      int best = static_cast<int>(std::ranges::find(stages, *pin) - stages.begin());
      for (int chunk = best; chunk < std::ssize(stages); ++chunk) {
        if (stages[chunk] == *pin && std::abs(chunk - near) < std::abs(best - near)) best = chunk;
      }
      fixed[vertex] = best;
    }
  };
  fix(flat_.graph.inputs(), pins_.inputs);
  fix(flat_.graph.outputs(), pins_.outputs);
  if (stages.empty()) stages.push_back(0);
}

// Work on scalars stays with its operands. Where those of several chunks meet, as in a global norm,
// that is at the end of the model, so that each makes one hop.
void StageAssigner::place_unconnected(const std::vector<int>& fixed, Assignment& assignment) const {
  const Graph& graph = flat_.graph;
  std::vector<int>& chunks = assignment.chunks;
  const int last = std::max(assignment.model_chunks - 1, 0);
  constexpr int kNone = Assignment::kAnywhere;
  std::vector<int> nearest(graph.node_count(), kNone);
  for (NodeId id = 0; id < graph.node_count(); ++id) {
    if (fixed[id] == kFree && !is_connected_[id]) chunks[id] = kNone;
  }
  std::vector<bool> is_carried(graph.node_count());
  for (const FlatGraph::Carry& carry : flat_.carries) is_carried[vertex_of(carry.first)] = true;
  for (NodeId id = 0; id < graph.node_count(); ++id) {
    const FlatGraph::NodeInfo& info = flat_.nodes[id];
    for (const ValueId operand : graph.node(id).operands) {
      const int chunk = nearest[graph.producer_id(operand)];
      if (chunk != kNone) nearest[id] = nearest[id] == kNone || nearest[id] == chunk ? chunk : last;
    }
    if (info.role == Role::Local || info.role == Role::Trip) continue;
    // A carry stays where its terms are made.
    int& chunk = chunks[vertices_[id]];
    if (chunk == kNone && info.role == Role::Placed && !is_carried[id]) {
      chunk = nearest[id] == kNone ? last : nearest[id];
    }
    // Nothing in a loop should follow the batch to where it happens to lie.
    nearest[id] = info.role == Role::Input && !flat_.loops.empty() ? kNone : chunk;
  }
  for (NodeId id = 0; id < graph.node_count(); ++id) {
    const Role role = flat_.nodes[id].role;
    chunks[id] = role == Role::Local || role == Role::Trip ? kNone : chunks[vertices_[id]];
  }
}

Assignment StageAssigner::assign(const ChunkOptions& options) const {
  const Chunks chunks = balance_chunks(costs_, options);
  Assignment assignment{.stages = chunks.stages,
                        .model_chunks = static_cast<int>(chunks.stages.size()),
                        .output_stages = pins_.outputs,
                        .is_heir = is_heir_};
  for (size_t index = 0; index < units_.units.size(); ++index) {
    for (const size_t output : followers_[index].outputs) {
      std::optional<int>& stage = assignment.output_stages[output];
      if (!stage) stage = chunks.stages[chunks.of_unit[index]];
    }
  }
  std::vector<int> fixed = fixed_by_units(chunks.of_unit);
  fix_pinned(fixed, chunks, assignment);
  assignment.chunks = cuts_.solve(fixed, static_cast<int>(assignment.stages.size())).levels;
  place_unconnected(fixed, assignment);
  return assignment;
}

}  // namespace shardwise::compiler
