#include "compiler/sharding/propagate.h"

#include <algorithm>
#include <optional>
#include <unordered_map>
#include <utility>

#include "compiler/rewrite.h"
#include "compiler/sharding/expert_updates.h"
#include "compiler/sharding/precedence.h"
#include "compiler/sharding/sequence/split_keys.h"
#include "compiler/sharding/unreduced.h"
#include "compiler/simplify/simplify.h"
#include "ir/ops.h"

namespace shardwise::compiler {
namespace {

using namespace ir;

constexpr AxisSet kAllAxes = ~AxisSet{0};
constexpr DimSet kAllDims = ~DimSet{0};

// Each round carries a layout across one more change of direction.
constexpr int kMaxRounds = 8;

// What the users of a value ask of one of its dimensions.
struct Wish {
  std::optional<Cuts> cuts;
  Mesh mesh;
  bool is_weak = false;
  AxisSet refused = 0;  // axes that one of them would have to gather
};

// What a loop does with a carry.
enum class CarryUse : uint8_t { Reads, OnlyWritesRows, OnlyAdds };

// The layouts that the body of a `repeat` gives its inputs and outputs.
struct BodyLayouts {
  std::vector<Layout> inputs;
  std::vector<Layout> outputs;
  std::vector<CarryUse> carries;
};

std::vector<CarryUse> carry_uses(const Graph& body) {
  const std::vector<int> uses = use_counts(body);
  const std::vector<bool> is_accumulated = accumulated_values(body, body.outputs().size());
  std::vector<CarryUse> carries;
  for (ValueId next : body.outputs()) {
    const ValueId carry = body.inputs()[carries.size()];
    const Node& node = body.producer(next);
    const bool writes_rows =
        node.is(ops::scatter) && node.operands[0] == carry && uses[carry] == 1 && uses[next] == 1;
    carries.push_back(writes_rows            ? CarryUse::OnlyWritesRows
                      : is_accumulated[next] ? CarryUse::OnlyAdds
                                             : CarryUse::Reads);
  }
  return carries;
}

using KnownBodies = std::unordered_map<Digest, BodyLayouts, DigestHash>;

// The outermost BodyCache on this thread owns this table.
thread_local std::optional<KnownBodies> known_bodies;

// The input of a loop's body that lies in `layout`. Its whole dimensions are open to being cut,
// except for the `closed` ones.
Input body_input(const Layout& layout, DimSet closed) {
  const Sharding exact(layout);
  Spec spec = exact.spec();
  for (size_t dim = 0; dim < spec.size(); ++dim) {
    spec[dim].any = !layout.dims[dim].is_split() && (closed & dim_bit(dim)) == 0;
  }
  return {Sharding(layout.mesh, spec, exact.shape())};
}

class Propagator {
 public:
  Propagator(Graph& graph, const std::vector<Input>& inputs, const Mesh& mesh)
      : graph_(graph),
        precedence_(graph),
        uses_(use_counts(graph)),
        is_update_(updates_of_experts(graph, precedence_)),
        weak_(graph.value_count()),
        closed_(graph.value_count()),
        is_annotated_(graph.value_count()) {
    for (ValueId value = 0; value < graph.value_count(); ++value) {
      graph.set_layout(value, Layout::replicated(mesh, graph.shape(value)));
    }
    for (size_t i = 0; i < inputs.size(); ++i) {
      if (const auto& sharding = inputs[i].sharding) annotate(graph.inputs()[i], *sharding);
      if (inputs[i].packed) closed_[graph.inputs()[i]] = kAllDims;
    }
    for (const Node& node : graph.nodes()) {
      if (node.is(ops::constrain)) annotate(node.results[0], node.attrs.get<Sharding>("sharding"));
      rules_.push_back(node.is(ops::repeat) ? FactorRule{} : node.op->factors(graph, node));
    }
  }

  void run() {
    sweep_forwards(/*only_weights=*/true);
    precedence_.read_weight_layouts();
    sweep_forwards();
    for (int round = 0; round < kMaxRounds; ++round) {
      has_changed_ = false;
      sweep_backwards();
      if (!has_changed_) break;
      sweep_forwards();
    }
  }

 private:
  void annotate(ValueId value, const Sharding& sharding) {
    graph_.set_layout(value, sharding.layout().without_unit_axes());
    balance_.add_choices(graph_.layout(value));
    is_annotated_[value] = true;
    for (size_t dim = 0; dim < sharding.spec().size(); ++dim) {
      if (!sharding.spec()[dim].any) closed_[value] |= dim_bit(dim);
    }
  }

  // Cuts a dimension that is open, and either whole or weakly cut over the same axes.
  void adopt(ValueId value, size_t dim, const Mesh& mesh, const Cuts& cuts, bool is_weak) {
    const Layout& held = graph_.layout(value);
    if ((closed_[value] & dim_bit(dim)) != 0 || held.dims[dim] == cuts) return;
    if (held.mesh != mesh && (is_annotated_[value] || held.axis_set() != 0)) return;
    if (held.dims[dim].is_split()) {
      const bool is_better = !is_weak || cuts.largest_part() < held.dims[dim].largest_part();
      if ((weak_[value] & dim_bit(dim)) == 0 || held.dims[dim].axis_set() != cuts.axis_set() ||
          !is_better) {
        return;
      }
    } else if ((held.axis_set() & cuts.axis_set()) != 0) {
      return;
    }
    Layout layout{mesh, held.dims};
    layout.dims[dim] = cuts;
    graph_.set_layout(value, std::move(layout));
    weak_[value] = is_weak ? weak_[value] | dim_bit(dim) : weak_[value] & ~dim_bit(dim);
    has_changed_ = true;
  }

  void take_layout(ValueId value, ValueId model) {
    if (graph_.layout(value) == graph_.layout(model)) return;
    graph_.set_layout(value, graph_.layout(model));
    weak_[value] = 0;
    has_changed_ = true;
  }

  // A weight that is stored split over more axes than the batch leaves the others on the factor
  // that a matmul sums. They are better used as the result has them, since the weight moves anyway.
  void yield_spare_axes(Placement& placement, const Node& dot, const FactorRule& rule) const {
    const size_t lead = precedence_.order(dot, rule)[0];
    const Layout& held = graph_.layout(dot.operands[lead]);
    const AxisSet wanted = graph_.layout(dot.results[0]).axis_set();
    if (precedence_.is_activation(dot.operands[1 - lead])) return;
    for (size_t dim = 0; dim < held.dims.size(); ++dim) {
      const int factor = rule.operands[lead][dim].factor;
      if (factor == kWhole || held.dims[dim].is_split() || has_factor(rule.results[0], factor))
        continue;
      const std::optional<Cuts>& cuts = placement.cuts(factor);
      if (cuts && placement.is_weak(factor) && (cuts->axis_set() & wanted) != 0)
        placement.release(factor);
    }
  }

  Placement placement_of(const Node& node, const FactorRule& rule, bool with_results) const {
    Placement placement(rule, graph_.layout(node.results[0]).mesh);
    if (!node.op->has(kMarker) || !with_results) {
      precedence_.follow_operands(placement, node, rule, weak_);
    }
    if (node.operands.size() == 1 && !node.op->has(kFree)) {
      const ValueId x = node.operands[0];
      placement.rehome_axes(rule.operands[0], graph_.shape(x), graph_.layout(x));
    }
    if (with_results && node.is(ops::dot)) yield_spare_axes(placement, node, rule);
    for (size_t i = 0; with_results && i < node.results.size(); ++i) {
      const ValueId y = node.results[i];
      placement.follow(rule.results[i], graph_.shape(y), graph_.layout(y), Placement::Scope::Free,
                       weak_[y]);
    }
    if (node.op->has(kBalances)) placement.even_out_weak_cuts(balance_);
    return placement;
  }

  void sweep_forwards(bool only_weights = false) {
    for (NodeId id = 0; id < graph_.node_count(); ++id) {
      const Node& node = graph_.node(id);
      if (only_weights && precedence_.is_activation(node.results[0])) continue;
      if (is_update_[node.results[0]]) continue;
      if (node.is(ops::shard_like)) {
        take_layout(node.results[0], node.operands[1]);
        closed_[node.results[0]] = kAllDims;
        continue;
      }
      if (node.is(ops::repeat)) {
        settle_carries(id);
        continue;
      }
      Placement placement = placement_of(node, rules_[id], false);
      follow_split_keys(graph_, node, placement);
      for (size_t i = 0; placement.axes() != 0 && i < node.results.size(); ++i) {
        const TensorRule& tensor = rules_[id].results[i];
        const Layout layout = placement.layout_of(tensor, graph_.shape(node.results[i]));
        for (size_t dim = 0; dim < tensor.size(); ++dim) {
          if (!layout.dims[dim].is_split()) continue;
          adopt(node.results[i], dim, layout.mesh, layout.dims[dim],
                placement.is_weak(tensor[dim].factor));
        }
      }
    }
  }

  void sweep_backwards() {
    wishes_.assign(graph_.value_count(), {});
    for (ValueId value = 0; value < graph_.value_count(); ++value) {
      wishes_[value].resize(graph_.shape(value).size());
    }
    for (NodeId id = graph_.node_count(); id-- > 0;) {
      const Node& node = graph_.node(id);
      if (node.is(ops::repeat)) {
        grant_wishes_for_carries(id);
        wish_for_loop_operands(id);
        continue;
      }
      for (ValueId result : node.results) grant_wishes(result);
      if (node.operands.empty()) continue;

      const Placement placement = placement_of(node, rules_[id], true);
      const bool is_like = node.is(ops::shard_like);
      for (size_t i = 0; i < (is_like ? 1 : node.operands.size()); ++i) {
        wish_for_operand(node, rules_[id], placement, i);
      }
      if (is_like) pass_wishes_to_model(node);
      if (is_like || node.is(ops::constrain)) produce_in_place(node);
    }
  }

  // A carry has the layout of the loop's result throughout.
  const BodyLayouts& propagate_body(NodeId id) {
    const Node& node = graph_.node(id);
    const Mesh& mesh = graph_.layout(node.results[0]).mesh;
    std::vector<Input> inputs;
    Hasher hasher;
    hasher.add(node.attrs.hash()).add(mesh.hash());
    for (size_t i = 0; i < node.operands.size(); ++i) {
      const ValueId value = i < node.results.size() ? node.results[i] : node.operands[i];
      inputs.push_back(body_input(graph_.layout(value), closed_[value]));
      hasher.add(graph_.layout(value).hash()).add(closed_[value]);
    }
    const Digest key = hasher.digest();
    if (const auto found = known_bodies_.find(key); found != known_bodies_.end()) {
      return found->second;
    }
    Graph body = simplify(*node.attrs.get<Region>("body"));
    propagate(body, inputs, mesh);
    BodyLayouts layouts{.carries = carry_uses(body)};
    for (ValueId input : body.inputs()) layouts.inputs.push_back(body.layout(input));
    for (ValueId output : body.outputs()) layouts.outputs.push_back(body.layout(output));
    return known_bodies_.emplace(key, std::move(layouts)).first->second;
  }

  // A carry takes the cuts that it starts with, then those that the body gives it or wants of it.
  // What comes after the loop has no say here, for it would be paid for on every trip.
  void settle_carries(NodeId id) {
    const Node& node = graph_.node(id);
    const auto adopt_all = [&](size_t carry, const Layout& layout) {
      for (size_t dim = 0; dim < layout.dims.size(); ++dim) {
        if (!layout.dims[dim].is_split()) continue;
        adopt(node.results[carry], dim, layout.mesh, layout.dims[dim], false);
      }
    };
    for (size_t i = 0; i < node.results.size(); ++i) adopt_all(i, graph_.layout(node.operands[i]));
    // Cuts are only ever added, so this ends.
    for (const BodyLayouts* before = nullptr;;) {
      const BodyLayouts& body = propagate_body(id);
      if (std::exchange(before, &body) == &body) return;
      for (size_t i = 0; i < node.results.size(); ++i) {
        adopt_all(i, body.outputs[i]);
        adopt_all(i, body.inputs[i]);
      }
    }
  }

  // A stack that is only written costs nothing more if it is split. An accumulator does, so it is
  // split only like a weight that the loop reads, whose whole gradient might not fit.
  void grant_wishes_for_carries(NodeId id) {
    const Node& node = graph_.node(id);
    const BodyLayouts& body = propagate_body(id);
    for (size_t i = 0; i < node.results.size(); ++i) {
      const ValueId y = node.results[i];
      if (body.carries[i] == CarryUse::Reads) continue;
      if (body.carries[i] == CarryUse::OnlyAdds) limit_wishes_to_operands(node, y);
      grant_wishes(y);
    }
  }

  // Each wish gives way to the cuts of an operand of the same shape, which it equals or refines.
  void limit_wishes_to_operands(const Node& loop, ValueId y) {
    for (size_t dim = 0; dim < wishes_[y].size(); ++dim) {
      Wish& wish = wishes_[y][dim];
      const std::optional<Cuts> wanted = std::exchange(wish.cuts, std::nullopt);
      for (size_t i = loop.results.size(); wanted && i < loop.operands.size(); ++i) {
        const Layout& layout = graph_.layout(loop.operands[i]);
        if (graph_.shape(loop.operands[i]) != graph_.shape(y) || layout.mesh != wish.mesh) continue;
        const Cuts& cuts = layout.dims[dim];
        const Layout held{wish.mesh, {cuts}};
        const Layout asked{wish.mesh, {*wanted}};
        if (cuts.is_split() && covers(held, asked)) wish.cuts = cuts;
      }
    }
  }

  void wish_for_loop_operands(NodeId id) {
    const Node& node = graph_.node(id);
    const BodyLayouts& body = propagate_body(id);
    for (size_t i = 0; i < node.operands.size(); ++i) {
      const Layout& layout = body.inputs[i];
      for (size_t dim = 0; dim < layout.dims.size(); ++dim) {
        Wish& wish = wishes_[node.operands[i]][dim];
        if (layout.dims[dim].is_split()) {
          add_wish(wish, layout.mesh, layout.dims[dim], false);
        } else {
          wish.refused = kAllAxes;
        }
      }
    }
  }

  void grant_wishes(ValueId value) {
    for (size_t dim = 0; dim < wishes_[value].size(); ++dim) {
      const Wish& wish = wishes_[value][dim];
      if (wish.cuts && (wish.cuts->axis_set() & wish.refused) == 0) {
        adopt(value, dim, wish.mesh, *wish.cuts, wish.is_weak);
      }
    }
  }

  static void add_wish(Wish& wish, const Mesh& mesh, const Cuts& cuts, bool is_weak) {
    if (wish.cuts && (wish.mesh != mesh || wish.cuts->axes() != cuts.axes())) {
      wish.refused = kAllAxes;
    } else if (!wish.cuts || (wish.is_weak && !is_weak)) {
      wish = {cuts, mesh, is_weak, wish.refused};
    }
  }

  // A value that only a constraint uses is made in that layout: the partitioner then weighs moving
  // the result against moving the operands, and never does both.
  void produce_in_place(const Node& marker) {
    const ValueId x = marker.operands[0];
    if (uses_[x] != 1 || closed_[x] != 0 || is_annotated_[x]) return;
    take_layout(x, marker.results[0]);
    // The model of a shard_like may yet be cut, and `x` must be free to follow.
    if (marker.is(ops::constrain) || closed_[marker.operands[1]] != 0) {
      closed_[x] = closed_[marker.results[0]];
    }
  }

  void pass_wishes_to_model(const Node& node) {
    for (size_t dim = 0; dim < wishes_[node.results[0]].size(); ++dim) {
      const Wish& wish = wishes_[node.results[0]][dim];
      if (!wish.cuts) continue;
      add_wish(wishes_[node.operands[1]][dim], wish.mesh, *wish.cuts, wish.is_weak);
    }
  }

  void wish_for_operand(const Node& node, const FactorRule& rule, const Placement& placement,
                        size_t operand) {
    const ValueId x = node.operands[operand];
    const Shape& shape = graph_.shape(x);
    const TensorRule& tensor = rule.operands[operand];
    const Layout needed = placement.axes() == 0 ? Layout{} : placement.layout_of(tensor, shape);
    for (size_t dim = 0; dim < tensor.size(); ++dim) {
      Wish& wish = wishes_[x][dim];
      const int factor = tensor[dim].factor;
      if (factor == kWhole || !placement.cuts(factor)) {
        wish.refused |= placement.axes() | refused_by_results(node, rule, factor, x);
        continue;
      }
      const Cuts& cuts = needed.dims[dim];
      const int64_t reach = cuts.parts().back().end - cuts.parts().front().begin;
      const bool is_direct = cuts == *placement.cuts(factor);
      if (cuts.tiles(shape[dim]) &&
          (is_direct || !balance_.is_lopsided(needed.mesh, cuts, shape[dim]))) {
        add_wish(wish, needed.mesh, cuts, placement.is_weak(factor));
      } else if (2 * reach > shape[dim]) {  // a shift or a halo: fair cuts are close
        add_wish(wish, needed.mesh, balance_.fair_cuts(needed.mesh, cuts, shape[dim]), true);
      }
    }
  }

  // The axes that would cost traffic, here or further on, if they cut a factor that is whole so
  // far.
  AxisSet refused_by_results(const Node& node, const FactorRule& rule, int factor,
                             ValueId x) const {
    if (factor == kWhole || rule.factors[factor].kind != Factor::Kind::Free) return kAllAxes;
    const ValueId y = node.results[0];
    const TensorRule& result = rule.results[0];
    for (size_t dim = 0; dim < result.size(); ++dim) {
      if (result[dim].factor != factor) continue;
      // The result of a shard_like follows its model, which is asked in its own right.
      if (node.is(ops::shard_like)) return closed_[node.operands[1]] & dim_bit(dim) ? kAllAxes : 0;
      return (closed_[y] & dim_bit(dim)) != 0 ? kAllAxes : wishes_[y][dim].refused;
    }
    const bool is_cheap_to_reduce =
        element_count(graph_.shape(y)) <= element_count(graph_.shape(x)) / 16;
    return is_cheap_to_reduce ? 0 : kAllAxes;
  }

  Graph& graph_;
  Precedence precedence_;
  const std::vector<int> uses_;
  const std::vector<bool> is_update_;
  Balance balance_;
  KnownBodies& known_bodies_ = known_bodies.value();
  std::vector<FactorRule> rules_;  // by node; all the rest is by value
  std::vector<DimSet> weak_;
  std::vector<DimSet> closed_;
  std::vector<bool> is_annotated_;
  std::vector<std::vector<Wish>> wishes_;
  bool has_changed_ = false;
};

}  // namespace

BodyCache::BodyCache() : is_outermost_(!known_bodies) {
  if (is_outermost_) known_bodies.emplace();
}

BodyCache::~BodyCache() {
  if (is_outermost_) known_bodies.reset();
}

void propagate(Graph& graph, const std::vector<Input>& inputs, const Mesh& mesh) {
  const BodyCache cache;
  Propagator(graph, inputs, mesh).run();
}

}  // namespace shardwise::compiler
