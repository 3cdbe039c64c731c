#include "ir/autodiff.h"

#include <algorithm>

#include "ir/backward.h"

namespace shardwise::ir {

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

void Backward::through_decomposition() {
  const Node& composite = *node_;
  const NodeId begin = builder_.graph().node_count();
  const Vals results = composite.op->decompose(builder_, operands(), composite.attrs);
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
  for (NodeId id = begin; id < end; ++id) {
    const Node& node = graph.node(id);
    if (node.op->gradient == nullptr && node.op->decompose == nullptr) continue;
    const auto is_active = [&](ValueId value) { return is_active_[value]; };
    if (std::none_of(node.operands.begin(), node.operands.end(), is_active)) continue;
    for (ValueId result : node.results) is_active_[result] = is_float(graph.dtype(result));
  }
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

Values Backward::run(ValueId output, const Values& inputs) {
  const Graph& graph = builder_.graph();
  const NodeId end = graph.node_count();
  is_active_.assign(graph.value_count(), false);
  for (ValueId input : inputs) is_active_[input] = true;
  activate(0, end);
  builder_.set_source(graph.producer(output).source);
  accumulate(output, builder_.full(graph.type(output), 1));
  sweep(0, end);

  Values result;
  for (ValueId input : inputs) result.push_back(gradient_of(input).id());
  return result;
}

Values differentiate(Graph& graph, ValueId output, const Values& inputs) {
  return Backward(graph).run(output, inputs);
}

}  // namespace shardwise::ir
