#include "ir/autodiff.h"

#include <algorithm>
#include <utility>

#include "ir/backward.h"
#include "ir/region.h"
#include "ir/while_loop.h"

namespace shardwise::ir {
namespace {

void mark_active(const Graph& graph, NodeId begin, NodeId end, std::vector<bool>& is_active);

// A while loop has no gradient, so only the carries that its body does make active count. One that
// is only compared with an active value, as in a search for a step size, does not.
void mark_active_carries(const Node& loop, std::vector<bool>& is_active) {
  const Graph& body = *loop.attrs.get<Region>("body");
  std::vector<bool> inside(body.value_count());
  for (size_t i = 0; i < loop.operands.size(); ++i) {
    inside[body.inputs()[i]] = is_active[loop.operands[i]];
  }
  for (bool has_grown = true; std::exchange(has_grown, false);) {
    mark_active(body, 0, body.node_count(), inside);
    for (size_t i = 0; i < loop.results.size(); ++i) {
      if (inside[body.outputs()[i]] && !inside[body.inputs()[i]]) {
        inside[body.inputs()[i]] = has_grown = true;
      }
    }
  }
  for (size_t i = 0; i < loop.results.size(); ++i) {
    is_active[loop.results[i]] = inside[body.inputs()[i]];
  }
}

// Marks the floats that these nodes compute differentiably from active values.
void mark_active(const Graph& graph, NodeId begin, NodeId end, std::vector<bool>& is_active) {
  for (NodeId id = begin; id < end; ++id) {
    const Node& node = graph.node(id);
    if (node.op->gradient == nullptr && node.op->decompose == nullptr) continue;
    if (std::ranges::none_of(node.operands, [&](ValueId value) { return is_active[value]; }))
      continue;
    if (node.is(ops::while_loop)) {
      mark_active_carries(node, is_active);
      continue;
    }
    for (ValueId result : node.results) is_active[result] = is_float(graph.dtype(result));
  }
}

}  // namespace

Val Backward::gradient_of(ValueId value) {
  if (gradients_[value] == kNoValue) return builder_.full(builder_.graph().type(value), 0);
  return {builder_, gradients_[value]};
}

void Backward::accumulate(ValueId value, Val gradient) {
  if (!is_active_[value]) return;
  ensure(gradient.type() == builder_.graph().type(value), "a gradient has the wrong type");
  gradients_[value] =
      (gradients_[value] == kNoValue ? gradient : gradient_of(value) + gradient).id();
}

void Backward::give(size_t i, Val gradient) { accumulate(node_->operands[i], gradient); }

void Backward::through(decltype(Op::decompose) equivalent) {
  const NodeId begin = builder_.graph().node_count();
  const Vals results = equivalent(builder_, operands(), attrs());
  const NodeId end = builder_.graph().node_count();
  activate(begin, end);
  for (size_t i = 0; i < results.size(); ++i) {
    if (has_dy(i)) accumulate(results[i].id(), dy(i));
  }
  sweep(begin, end);
}

void Backward::activate(NodeId begin, NodeId end) {
  const Graph& graph = builder_.graph();
  is_active_.resize(graph.value_count());
  gradients_.resize(graph.value_count(), kNoValue);
  mark_active(graph, begin, end, is_active_);
}

void Backward::sweep(NodeId begin, NodeId end) {
  const auto has_gradient = [&](ValueId value) { return gradients_[value] != kNoValue; };
  const auto is_active = [&](ValueId value) { return is_active_[value]; };
  for (NodeId id = end; id-- > begin;) {
    node_ = &builder_.graph().node(id);
    if (std::none_of(node_->results.begin(), node_->results.end(), has_gradient) ||
        std::none_of(node_->operands.begin(), node_->operands.end(), is_active)) {
      continue;
    }
    builder_.set_source(node_->source);
    if (op().gradient != nullptr) {
      op().gradient(*this);
    } else if (op().decompose != nullptr) {
      through_decomposition();
    }
  }
}

Values Backward::run(const std::vector<Seed>& seeds, const Values& inputs) {
  const Graph& graph = builder_.graph();
  const NodeId end = graph.node_count();
  is_active_.assign(graph.value_count(), false);
  for (ValueId input : inputs) {
    if (input != kNoValue) is_active_[input] = true;
  }
  activate(0, end);
  for (const Seed& seed : seeds) {
    builder_.set_source(graph.producer(seed.output).source);
    accumulate(seed.output, {builder_, seed.gradient});
  }
  sweep(0, end);

  Values result;
  for (ValueId input : inputs) result.push_back(input == kNoValue ? kNoValue : gradients_[input]);
  return result;
}

Values pull_back(Graph& graph, const std::vector<Seed>& seeds, const Values& inputs) {
  return Backward(graph).run(seeds, inputs);
}

Values differentiate(Graph& graph, ValueId output, const Values& inputs) {
  Builder builder(graph);
  builder.set_source(graph.producer(output).source);
  Values gradients = pull_back(graph, {{output, builder.full(graph.type(output), 1).id()}}, inputs);
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (gradients[i] == kNoValue) gradients[i] = builder.full(graph.type(inputs[i]), 0).id();
  }
  return gradients;
}

Vals pull_back_apart(Builder& builder, const Vals& operands, size_t seed, const Ints& wanted,
                     const std::function<Val(Builder&, const Vals&)>& forward) {
  Graph graph;
  Builder inner(graph);
  inner.set_source(builder.source());
  const Vals inputs = new_inputs(inner, builder.graph().types(ids_of(operands)));
  const Val y = forward(inner, inputs);
  Values by;
  for (int64_t operand : wanted) by.push_back(inputs[operand].id());
  Values gradients = pull_back(graph, {{y.id(), inputs[seed].id()}}, by);
  for (size_t i = 0; i < by.size(); ++i) {
    if (gradients[i] == kNoValue) gradients[i] = inner.full(graph.type(by[i]), 0).id();
  }
  graph.set_outputs(std::move(gradients));
  return inline_body(builder, graph, operands);
}

Val zeros_laid_out_like(Val model) { return apply(ops::shard_like, full_like(model, 0), model); }

}  // namespace shardwise::ir
