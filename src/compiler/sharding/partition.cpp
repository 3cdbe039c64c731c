#include "compiler/sharding/partition.h"

#include <algorithm>
#include <cstdlib>
#include <unordered_map>
#include <utility>

#include "base/dtype.h"
#include "compiler/rewrite.h"
#include "compiler/sharding/partial_sums.h"
#include "compiler/sharding/precedence.h"
#include "compiler/sharding/reasons.h"
#include "compiler/sharding/sequence/split_keys.h"
#include "compiler/sharding/unreduced.h"
#include "ir/grouped.h"
#include "ir/local_builder.h"
#include "ir/local_reshape.h"
#include "ir/lookups.h"
#include "program/route.h"

namespace shardwise::compiler {
namespace {

using namespace ir;
using Scope = Placement::Scope;
using Terms = Placement::Terms;

// What one multiply-add on every device is worth in bytes of traffic: between a CPU's ratio and an
// accelerator's. It only has to keep heavy work from being repeated or piled on one device.
constexpr double kBytesPerMultiplyAdd = 0.02;

// A local result, which the devices along `terms.axes` have yet to combine.
struct Unfinished {
  ValueId value = kNoValue;
  Terms terms;
};

// Values of the global graph are called `x` and `y` here, and those of the new one `local`.
class Partitioner {
 public:
  Partitioner(const Graph& graph, const Platform& platform, const Decisions* decisions,
              const Node* repeat = nullptr)
      : graph_(graph),
        platform_(platform),
        decisions_(decisions),
        precedence_(graph),
        users_(graph.users()),
        uses_(use_counts(graph)),
        trips_(repeat != nullptr ? std::max<int64_t>(repeat->attrs.integer("trips"), 1) : 1),
        is_accumulated_(accumulated_values(graph, trips_ > 1 ? repeat->results.size() : 0)),
        builder_(result_),
        copies_(graph.value_count()),
        last_steps_(decisions != nullptr ? graph.value_count() : 0) {}

  Graph run() {
    for (ValueId input : graph_.inputs()) {
      copies_[input] = {result_.add_input(graph_.type(input))};
      result_.set_layout(copies_[input][0], graph_.layout(input));
    }
    for (current_ = 0; current_ < graph_.node_count(); ++current_) {
      const Node& node = graph_.node(current_);
      if (decisions_ != nullptr) step_ = decisions_->steps[current_];
      if (node.is(ops::parameter) || node.op->has(kFree)) continue;
      builder_.set_source(node.source);
      if (node.op->has(kMarker)) {
        copies_[node.results[0]] = {fetch(node.operands[0], graph_.layout(node.results[0]))};
        explain([&] { return why_marked(graph_, node); });
      } else if (node.is(ops::repeat)) {
        place_loop(node);
      } else if (is_local_reshape(graph_, node)) {
        place_as_propagated(node);
      } else {
        place(node);
      }
    }
    Values outputs;
    for (ValueId y : graph_.outputs()) outputs.push_back(fetch(y, graph_.layout(y)));
    result_.set_outputs(std::move(outputs));
    return without_dead_nodes(result_);
  }

 private:
  // Gives a reason to each exchange that was made since the last call.
  template <class Reason>
  void explain(const Reason& reason) {
    for (; explained_ < result_.node_count(); ++explained_) {
      if (result_.node(explained_).is(ops::exchange)) result_.set_reason(explained_, reason());
    }
  }

  // ---- Values

  // The copy of `x` that already is, or else holds, what `layout` needs.
  ValueId covering_copy(ValueId x, const Layout& layout) const {
    for (ValueId local : copies_[x]) {
      if (result_.layout(local) == layout) return local;
    }
    if (graph_.producer(x).op->has(kFree)) return kNoValue;
    for (ValueId local : copies_[x]) {
      if (covers(result_.layout(local), layout)) return local;
    }
    return kNoValue;
  }

  static Placement placement_for(const FactorRule& rule, const Layout& layout) {
    Placement placement(rule, layout.mesh);
    placement.match(rule.results[0], layout);
    return placement;
  }

  void forget_old_copies(ValueId x) {
    if (std::abs(step_ - std::exchange(last_steps_[x], step_)) <= kNearSteps) return;
    copies_[x].resize(graph_.producer(x).op->has(kFree) ? 0 : 1);
  }

  ValueId fetch(ValueId x, const Layout& layout, bool keep = true) {
    if (decisions_ != nullptr) forget_old_copies(x);
    const Node& producer = graph_.producer(x);
    ValueId local = covering_copy(x, layout);
    if (local != kNoValue) return builder_.move(local, layout);
    if (producer.op->has(kFree)) {
      const FactorRule rule = producer.op->factors(graph_, producer);
      const Values operands = fetch_operands(producer, rule, placement_for(rule, layout));
      local = builder_.emit(*producer.op, operands, producer.attrs, {graph_.type(x)}, {layout})[0];
    } else {
      local = builder_.move(copies_[x][0], layout);
    }
    if (keep) keep_copy(x, local);
    return local;
  }

  // Each fetch looks through the copies, and thousands of slices may each want one of their own.
  // So only the first and the latest are kept.
  void keep_copy(ValueId x, ValueId local) {
    Values& copies = copies_[x];
    if (copies.size() == kMaxCopies) copies.erase(copies.begin() + kMaxCopies / 2);
    copies.push_back(local);
  }

  bool is_behind_a_barrier(ValueId x) const {
    for (const Node* node = &graph_.producer(x); !node->is(ops::barrier);
         node = &graph_.producer(node->operands[0])) {
      if (node->operands.empty()) return false;
    }
    return true;
  }

  // A gathered weight is freed after each use, or every weight would end up whole at once. But the
  // backward pass follows a recomputation closely, and so reads the copy that was made for that,
  // whether through the recomputation's barrier or not, and transposed or not.
  ValueId fetch_weight(ValueId x, const Layout& layout) {
    if (decisions_ != nullptr) return fetch(x, layout, false);
    if (const Node& view = graph_.producer(x);
        view.is(ops::transpose) && covering_copy(x, layout) == kNoValue) {
      Layout own{layout.mesh};
      for (const int64_t dim : inverse_of(view.attrs.ints("permutation")))
        own.dims.push_back(layout.dims[dim]);
      return builder_.emit(ops::transpose, {fetch_weight(view.operands[0], own)}, view.attrs,
                           layout);
    }
    ValueId weight = x;
    while (graph_.producer(weight).is(ops::barrier)) weight = graph_.producer(weight).operands[0];
    const auto left = recomputed_weights_.extract(weight);
    const bool is_there = left && result_.layout(left.mapped()) == layout;
    const ValueId local = is_there ? left.mapped() : fetch(x, layout, false);
    if (result_.producer(local).is(ops::exchange) && is_behind_a_barrier(x)) {
      recomputed_weights_[weight] = local;
    }
    return local;
  }

  Values fetch_operands(const Node& node, const FactorRule& rule, const Placement& placement) {
    Values operands;
    for (size_t i = 0; i < node.operands.size(); ++i) {
      const ValueId x = node.operands[i];
      const bool is_weight = node.op->has(kHeavy) && !precedence_.is_activation(x);
      const Layout needed = placement.layout_of(rule.operands[i], graph_.shape(x));
      operands.push_back(is_weight ? fetch_weight(x, needed) : fetch(x, needed));
      explain([&] { return why_fetched(graph_, node, x, needed, placement.axes()); });
    }
    return operands;
  }

  void fetch_shared(const Node& node, const Placement& placement) {
    for (auto [entry, end] = decisions_->shared.equal_range(current_); entry != end; ++entry) {
      const ValueId x = entry->second.first;
      const Layout& layout = *entry->second.second;
      fetch(x, layout);
      explain([&] { return why_fetched(graph_, node, x, layout, placement.axes()); });
    }
  }

  void finish(ValueId y, const Unfinished& local) {
    const Layout& layout = graph_.layout(y);
    builder_.set_source(graph_.producer(y).source);
    ValueId value = builder_.move(local.value, layout, local.terms.axes, local.terms.reducer);
    explain([&] { return why_finished(graph_, y, result_.layout(local.value), local.terms.axes); });
    if (result_.dtype(value) != graph_.dtype(y)) {
      value = builder_.emit(ops::convert, {value}, {{"dtype", graph_.dtype(y)}}, layout);
    }
    if (decisions_ != nullptr) {
      last_steps_[y] = step_;
      // A view would keep the whole alive.
      if (value != local.value && result_.producer(value).is(ops::narrow)) {
        value = builder_.emit(ops::copy, {value}, {}, layout);
      }
    }
    copies_[y] = {value};
    if (local.terms.axes == 0 && value != local.value) copies_[y].push_back(local.value);
  }

  // ---- Costs, in bytes that devices receive

  double exchange_cost(const Exchange& exchange, DType dtype) {
    if (exchange.reduced == 0 && exchange.from == exchange.to) return 0;
    auto [entry, is_new] = elements_received_.try_emplace(hash_of(exchange));
    if (is_new) entry->second = exchange.elements_received();
    return static_cast<double>(entry->second) * static_cast<double>(size_of(dtype));
  }

  double fetch_cost(ValueId x, const Layout& layout) {
    if (covering_copy(x, layout) != kNoValue) return 0;
    const Node& producer = graph_.producer(x);
    if (!producer.op->has(kFree)) return exchange_cost({graph_.layout(x), layout}, graph_.dtype(x));
    if (producer.operands.empty() || graph_.shape(producer.operands[0]).empty()) return 0;
    const FactorRule rule = producer.op->factors(graph_, producer);
    return operand_cost(producer, rule, placement_for(rule, layout), 0);
  }

  double operand_cost(const Node& node, const FactorRule& rule, const Placement& placement,
                      size_t i) {
    const ValueId x = node.operands[i];
    return fetch_cost(x, placement.layout_of(rule.operands[i], graph_.shape(x)));
  }

  double results_cost(const Node& node, const FactorRule& rule, const Placement& placement) {
    double cost = 0;
    for (size_t i = 0; i < node.results.size(); ++i) {
      const ValueId y = node.results[i];
      const Terms terms = placement.terms_of(rule.results[i]);
      const Exchange exchange{placement.layout_of(rule.results[i], graph_.shape(y)),
                              graph_.layout(y), terms.axes};
      const bool is_deferred =
          is_accumulated_[y] && terms.reducer == Reducer::Sum && exchange.from == exchange.to;
      cost +=
          exchange_cost(exchange, graph_.dtype(y)) / static_cast<double>(is_deferred ? trips_ : 1);
    }
    return cost;
  }

  double traffic(const Node& node, const FactorRule& rule, const Placement& placement) {
    double cost = results_cost(node, rule, placement);
    for (size_t i = 0; i < node.operands.size(); ++i)
      cost += operand_cost(node, rule, placement, i);
    return cost;
  }

  // ---- Nodes

  // Whether heavy work runs where its batch already is: either it only gathers weights over axes
  // that the batch uses, or it only reduces its result (a weight's gradient).
  bool stays_with_batch(const Node& node, const FactorRule& rule, const Placement& placement) {
    const size_t strongest = precedence_.order(node, rule)[0];
    bool is_in_place = true;
    for (size_t i = 0; i < node.operands.size(); ++i) {
      const ValueId x = node.operands[i];
      const Layout needed = placement.layout_of(rule.operands[i], graph_.shape(x));
      is_in_place = is_in_place && needed == graph_.layout(x);
      const bool is_gathered_weight =
          i != strongest && !precedence_.is_activation(x) &&
          (graph_.layout(x).axis_set() & ~needed.axis_set() & placement.axes()) != 0;
      if (!is_gathered_weight && fetch_cost(x, needed) > 0) return false;
    }
    return results_cost(node, rule, placement) == 0 ||
           (is_in_place && placement.terms_of(rule.results[0]).axes != 0);
  }

  // Leaves a table split over the axes of tensor parallelism, and its other axes to the batch.
  Placement by_words(const FactorRule& rule, const TensorRule& tensor, ValueId table) const {
    const Shape& shape = graph_.shape(table);
    Layout layout = graph_.layout(table);
    for (size_t dim = 0; dim < shape.size(); ++dim) {
      const AxisSet axes = layout.dims[dim].axis_set();
      const AxisSet kept = axes & precedence_.tensor_axes();
      if (kept != axes) layout.dims[dim] = Cuts::even(layout.mesh, axes_in(kept), shape[dim]);
    }
    Placement placement(rule, layout.mesh);
    placement.follow(tensor, shape, layout, Scope::Free);
    return placement;
  }

  static Placement pinned(const Node& node, const FactorRule& rule) {
    const auto& sharding = node.attrs.get<Sharding>("sharding");
    const Layout layout = sharding.layout().without_unit_axes();
    Placement placement(rule, layout.mesh);
    placement.follow(rule.results[0], sharding.shape(), layout, Scope::Free);
    return placement;
  }

  Placement choose(const Node& node, const FactorRule& rule) {
    if (node.is(ops::ragged_exchange)) return pinned(node, rule);
    const Placement blank(rule, graph_.layout(node.results[0]).mesh);
    if (is_in_stacks(node.attrs)) {
      Placement placement = blank;
      const ValueId indices = node.operands[1];
      placement.follow(rule.operands[1], graph_.shape(indices), graph_.layout(indices),
                       Scope::Free);
      return placement;
    }
    const auto follow_results = [&](Placement placement) {
      for (size_t i = 0; i < node.results.size(); ++i) {
        const ValueId y = node.results[i];
        placement.follow(rule.results[i], graph_.shape(y), graph_.layout(y), Scope::Free);
      }
      return placement;
    };
    const auto complete = [&](Placement placement) {
      precedence_.follow_operands(placement, node, rule);
      return follow_results(std::move(placement));
    };
    const bool is_heavy = node.op->has(kHeavy);
    const auto cost_of = [&](const Placement& placement) {
      const double work = is_heavy ? placement.largest_share() * placement.mesh().size() : 0;
      return traffic(node, rule, placement) + kBytesPerMultiplyAdd * work;
    };

    Placement best = complete(blank);
    if (best.splits(Factor::Kind::Combined)) return best;
    if (is_heavy && stays_with_batch(node, rule, best)) return best;
    double least = cost_of(best);
    // A matmul that left its tensor-parallel split would have its neighbours' layouts against it.
    const AxisSet fixed = node.is(ops::dot) ? best.axes() & precedence_.tensor_axes() : 0;
    const auto consider = [&](Placement placement) {
      if (placement.splits(Factor::Kind::Decomposed) || !placement.agrees_on(fixed, best)) return;
      if (const double cost = cost_of(placement); cost < least) {
        least = cost;
        best = std::move(placement);
      }
    };
    if (least == 0) return best;
    consider(complete(follow_results(blank)));
    for (size_t i = 0; i < std::min(node.operands.size(), kMaxLeaders); ++i) {
      const ValueId x = node.operands[i];
      Placement placement = blank;
      placement.follow(rule.operands[i], graph_.shape(x), graph_.layout(x), Scope::Free);
      consider(complete(std::move(placement)));
    }
    if (!is_heavy) consider(follow_results(blank));
    if (node.is(ops::gather))
      consider(complete(by_words(rule, rule.operands[0], node.operands[0])));
    if (node.is(ops::scatter_sum))
      consider(complete(by_words(rule, rule.results[0], node.results[0])));
    return best;
  }

  void place_loop(const Node& node) {
    std::vector<Layout> layouts;
    for (ValueId y : node.results) layouts.push_back(graph_.layout(y));
    Values operands;
    for (size_t i = 0; i < node.operands.size(); ++i) {
      const ValueId x = node.operands[i];
      const Layout& needed = i < layouts.size() ? layouts[i] : graph_.layout(x);
      operands.push_back(fetch(x, needed));
      explain([&] { return why_fetched(graph_, node, x, needed, 0); });
    }
    const Attrs attrs = decisions_ != nullptr
                            ? node.attrs.with("body", decisions_->bodies.at(current_))
                            : node.attrs;
    const Values results =
        builder_.emit(*node.op, operands, attrs, graph_.types(node.results), layouts);
    for (size_t i = 0; i < results.size(); ++i) copies_[node.results[i]] = {results[i]};
  }

  void place_as_propagated(const Node& node) {
    const ValueId x = fetch(node.operands[0], graph_.layout(node.operands[0]));
    const ValueId y = node.results[0];
    copies_[y] = {builder_.emit(*node.op, {x}, node.attrs, graph_.layout(y))};
  }

  void place(const Node& node) {
    FactorRule rule = node.op->factors(graph_, node);
    Placement placement = decisions_ != nullptr
                              ? Placement(rule, *decisions_->factor_layouts[current_])
                              : choose(node, rule);
    ensure(!placement.splits(Factor::Kind::Decomposed), "a split composite was not expanded");
    keep_keys_split(graph_, node, rule, placement);
    if (decisions_ != nullptr) fetch_shared(node, placement);
    const Values operands = fetch_operands(node, rule, placement);
    if (node.op->combine != nullptr && placement.splits(Factor::Kind::Combined)) {
      const Values results = node.op->combine(builder_, operands, node.attrs);
      explain([&] { return why_combined(node); });
      for (size_t i = 0; i < results.size(); ++i) finish(node.results[i], {results[i]});
      return;
    }

    Types types = graph_.types(node.results);
    Attrs attrs = node.attrs;
    const auto terms_dtype = [&](size_t i) {
      const Terms terms = placement.terms_of(rule.results[i]);
      if (terms.axes == 0 || terms.reducer != Reducer::Sum) return graph_.dtype(node.results[i]);
      return dtype_of_terms(graph_, node.results[i], precedence_, users_, platform_);
    };
    if (node.is(ops::dot) || node.is(ops::grouped_dot) || node.is(ops::grouped_outer)) {
      attrs = attrs.with("dtype", types[0].dtype = terms_dtype(0));
    }
    std::vector<Layout> layouts;
    layouts.reserve(types.size());
    for (size_t i = 0; i < types.size(); ++i) {
      layouts.push_back(placement.layout_of(rule.results[i], types[i].shape));
    }
    const Values results = builder_.emit(*node.op, operands, attrs, types, layouts);
    for (size_t i = 0; i < results.size(); ++i) {
      if (uses_[node.results[i]] == 0) continue;
      ValueId local = results[i];
      if (const DType dtype = terms_dtype(i); dtype != types[i].dtype) {
        local = builder_.emit(ops::convert, {local}, {{"dtype", dtype}}, layouts[i]);
      }
      finish(node.results[i], {local, placement.terms_of(rule.results[i])});
    }
  }

  static constexpr size_t kMaxLeaders = 8;  // a concatenation may have thousands of operands
  static constexpr size_t kMaxCopies = 32;

  const Graph& graph_;
  const Platform platform_;
  const Decisions* decisions_;
  const Precedence precedence_;
  const std::vector<std::vector<NodeId>> users_;
  const std::vector<int> uses_;
  const int64_t trips_;  // of the loop whose body this is
  const std::vector<bool> is_accumulated_;
  Graph result_;
  LocalBuilder builder_;
  NodeId explained_ = 0;
  NodeId current_ = 0;
  int step_ = 0;
  std::vector<Values> copies_;   // by global value; the first is in its propagated layout
  std::vector<int> last_steps_;  // by global value: when it was last made or fetched
  std::unordered_map<ValueId, ValueId> recomputed_weights_;  // their gathered copies
  std::unordered_map<uint64_t, int64_t> elements_received_;
};

}  // namespace

Graph partition(const Graph& graph, const Platform& platform, const Decisions* decisions) {
  return Partitioner(graph, platform, decisions).run();
}

Graph partition_body(const Graph& body, const Platform& platform, const Node& repeat) {
  return Partitioner(body, platform, nullptr, &repeat).run();
}

}  // namespace shardwise::compiler
