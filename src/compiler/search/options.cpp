#include "compiler/search/options.h"

#include "base/lists.h"
#include "compiler/search/mixture_options.h"
#include "compiler/sharding/placement.h"
#include "ir/experts.h"
#include "ir/local_reshape.h"
#include "ir/ops.h"
#include "program/views.h"

namespace shardwise::compiler {
namespace {

using namespace ir;

Hasher hasher_of(std::string_view purpose, const Graph& graph, const Node& node) {
  Hasher hasher;
  hasher.add(purpose).add(node.op->name).add(node.attrs.hash());
  hasher.add(graph.shape(node.operands[0]));
  return hasher;
}

// A hash of all that the options of a step depend on.
uint64_t key_of(const Graph& replicated, const Instruction& step, const Layout& propagated) {
  Hasher hasher;
  const auto add_type = [&](ValueId value) {
    hasher.add(static_cast<uint64_t>(replicated.dtype(value))).add(replicated.shape(value));
  };
  hasher.add(propagated.hash());
  for (NodeId id : step.nodes)
    hasher.add(replicated.node(id).op->name).add(replicated.node(id).attrs.hash());
  for (ValueId x : step.operands) {
    add_type(x);
    add_type(base_of(replicated, x));
    hasher.add(replicated.producer(base_of(replicated, x)).is(ops::parameter));
  }
  for (ValueId y : step.results) {
    add_type(y);
    hasher.add(replicated.producer(y).is(ops::reduce));
  }
  return hasher.hash();
}

// A fusion has the factors of its last node, which are the dimensions of its box.
FactorRule rule_of(const Graph& replicated, const Instruction& step) {
  const Node& last = replicated.node(step.nodes.back());
  FactorRule rule = last.op->factors(replicated, last);
  if (step.kind != Instruction::Kind::Fused) return rule;
  const TensorRule box = rule.operands[0];
  const TensorRule final_result = rule.results[0];
  rule.operands.assign(step.operands.size(), box);
  rule.results.assign(step.results.size(), box);
  for (size_t i = 0; i < step.results.size(); ++i) {
    if (step.results[i] == last.results[0]) rule.results[i] = final_result;
  }
  return rule;
}

}  // namespace

Options OptionCache::describe(const Graph& graph, const FactorRule& rule, const Values& operands,
                              const Values& results, std::vector<Layout> factor_layouts) {
  std::vector<Placement> placements;
  placements.reserve(factor_layouts.size());
  for (const Layout& factor_layout : factor_layouts) placements.emplace_back(rule, factor_layout);
  std::vector<AxisSet> busy;
  busy.reserve(placements.size());
  for (const Placement& placement : placements) busy.push_back(placement.axes());
  const auto table_of = [&](const TensorRule& tensor, ValueId value, bool may_be_terms) {
    std::vector<Layout> layouts;
    std::vector<AxisSet> terms;
    for (const Placement& placement : placements) {
      layouts.push_back(placement.layout_of(tensor, graph.shape(value)));
      terms.push_back(may_be_terms ? placement.terms_of(tensor).axes : 0);
    }
    return tables_.of(std::move(layouts), std::move(terms), busy);
  };

  Options options{std::move(factor_layouts), std::vector<double>(placements.size())};
  // A fusion has no results if it only makes the model of a shard_like.
  const bool adds_terms = !results.empty() && graph.producer(results[0]).is(add_terms);
  for (size_t i = 0; i < operands.size(); ++i) {
    options.operands.push_back(table_of(rule.operands[i], operands[i], adds_terms));
  }
  for (size_t i = 0; i < results.size(); ++i) {
    options.results.push_back(table_of(rule.results[i], results[i], true));
  }
  return options;
}

double OptionCache::seconds_of(Graph& replicated, const Instruction& step, const Options& options,
                               size_t strategy) {
  for (size_t i = 0; i < step.operands.size(); ++i) {
    replicated.set_layout(step.operands[i], options.operands[i]->layouts[strategy]);
  }
  for (size_t i = 0; options.box != nullptr && i < step.nodes.size(); ++i) {
    replicated.set_layout(replicated.node(step.nodes[i]).results[0],
                          options.box->layouts[strategy]);
  }
  for (size_t i = 0; i < step.results.size(); ++i) {
    replicated.set_layout(step.results[i], options.results[i]->layouts[strategy]);
  }
  return costs_.seconds(replicated, step);
}

const Options& OptionCache::of_step(StepGraph& step_graph, const Instruction& step,
                                    const Layout& propagated) {
  Graph& replicated = step_graph.replicated;
  const auto [entry, is_new] = options_.try_emplace(key_of(replicated, step, propagated));
  Options& options = entry->second;
  if (!is_new) return options;

  if (const Node& node = replicated.node(step.nodes[0]); is_mixture(*node.op)) {
    options = mixture_options(replicated, node, strategies_, tables_, costs_);
    options.key = entry->first;
    return options;
  }
  const FactorRule rule = rule_of(replicated, step);
  const bool adds_terms = replicated.node(step.nodes[0]).is(add_terms);
  Shape with_terms = replicated.shape(replicated.node(step.nodes[0]).results[0]);
  with_terms.push_back(propagated.mesh.size());
  std::vector<Layout> factor_layouts =
      adds_terms ? strategies_.layouts_of(with_terms) : strategies_.factor_layouts_of(rule);
  if (!Placement(rule, propagated).splits(Factor::Kind::Decomposed))
    add_once(factor_layouts, propagated);

  options = describe(replicated, rule, step.operands, step.results, std::move(factor_layouts));
  options.key = entry->first;
  if (step.kind == Instruction::Kind::Fused) options.box = tables_.of(options.factor_layouts);
  // The last to be timed is the first strategy, which leaves the graph replicated again.
  for (size_t i = options.factor_layouts.size(); i-- > 0;) {
    options.seconds[i] = seconds_of(replicated, step, options, i);
  }
  return options;
}

const Options& OptionCache::of_view(const Graph& graph, const Node& node) {
  const ValueId y = node.results[0];
  const auto [entry, is_new] =
      options_.try_emplace(hasher_of("view", graph, node).add(graph.layout(y).hash()).hash());
  if (!is_new) return entry->second;

  const FactorRule rule = node.op->factors(graph, node);
  std::vector<Layout> factor_layouts = strategies_.factor_layouts_of(rule);
  Placement propagated(rule, graph.layout(y).mesh);
  propagated.follow(rule.results[0], graph.shape(y), graph.layout(y), Placement::Scope::Free);
  add_once(factor_layouts, propagated.factor_layout());
  entry->second = describe(graph, rule, node.operands, node.results, std::move(factor_layouts));
  entry->second.key = entry->first;
  return entry->second;
}

const Options& OptionCache::following(const Graph& graph, const Node& node,
                                      const LayoutTable& operand) {
  const ValueId x = node.operands[0];
  const ValueId y = node.results[0];
  const bool is_local = is_local_reshape(graph, node);
  Hasher hasher = hasher_of("following", graph, node).add(operand.hash);
  if (is_local) hasher.add(graph.layout(x).hash()).add(graph.layout(y).hash());
  const auto [entry, is_new] = options_.try_emplace(hasher.hash());
  Options& options = entry->second;
  if (!is_new) return options;

  const FactorRule rule = node.op->factors(graph, node);
  std::vector<Layout> factor_layouts;
  for (const Layout& layout : operand.layouts) {
    Placement placement(rule, layout.mesh);
    placement.follow(rule.operands[0], graph.shape(x), layout, Placement::Scope::Free);
    placement.rehome_axes(rule.operands[0], graph.shape(x), layout);
    factor_layouts.push_back(placement.factor_layout());
  }
  options = describe(graph, rule, node.operands, node.results, std::move(factor_layouts));

  std::vector<Layout> read = options.operands[0]->layouts;
  std::vector<Layout> made = options.results[0]->layouts;
  for (size_t i = 0; i < operand.size(); ++i) {
    if (is_local && operand.layouts[i] == graph.layout(x)) {
      read[i] = graph.layout(x);
      made[i] = graph.layout(y);
    }
    const bool is_copied = tables_.needs_exchange(operand.layouts[i], read[i]);
    options.copied.push_back(is_copied ? read[i].largest_box() : 0);
  }
  options.operands = {tables_.of(std::move(read))};
  options.results = {tables_.of(std::move(made))};
  return options;
}

const LayoutTable* OptionCache::before_broadcast(const Graph& graph, const Node& node,
                                                 const LayoutTable& made) {
  const LayoutTable*& table = derived_[hasher_of("broadcast", graph, node).add(made.hash).hash()];
  if (table != nullptr) return table;
  const FactorRule rule = node.op->factors(graph, node);
  std::vector<Layout> layouts;
  for (const Layout& layout : made.layouts) {
    Placement placement(rule, layout.mesh);
    placement.match(rule.results[0], layout);
    layouts.push_back(placement.layout_of(rule.operands[0], graph.shape(node.operands[0])));
  }
  return table = tables_.of(std::move(layouts), {}, made.busy);
}

const LayoutTable* OptionCache::storage_layouts(const Graph& graph, ValueId value,
                                                const LayoutTable* made) {
  const Layout& propagated = graph.layout(value);
  const LayoutTable*& table = derived_
      [Hasher().add("storage_layouts").add(propagated.hash()).add(made ? made->hash : 0).hash()];
  if (table != nullptr) return table;
  std::vector<Layout> layouts = strategies_.layouts_of(graph.shape(value));
  add_once(layouts, propagated);
  for (size_t i = 0; made != nullptr && i < made->size(); ++i) add_once(layouts, made->layouts[i]);
  return table = tables_.of(std::move(layouts));
}

const LayoutTable* OptionCache::storage_layouts_within(const Graph& graph, ValueId value,
                                                       const Sharding& sharding) {
  const Layout& propagated = graph.layout(value);
  const LayoutTable*& table =
      derived_[Hasher().add("within").add(propagated.hash()).add(sharding.hash()).hash()];
  if (table != nullptr) return table;
  std::vector<Layout> layouts = strategies_.layouts_within(sharding);
  if (layouts.size() > 1) add_once(layouts, propagated);
  return table = tables_.of(std::move(layouts));
}

}  // namespace shardwise::compiler
