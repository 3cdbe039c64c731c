#include "ir/graph.h"

#include "ir/ops.h"

namespace shardwise::ir {

NodeId Graph::add(const Op& op, Values operands, Attrs attrs, Source source) {
  const Types results = op.infer(op, types(operands), attrs);
  return add(op, std::move(operands), std::move(attrs), results, source);
}

NodeId Graph::add(const Op& op, Values operands, Attrs attrs, const Types& results, Source source) {
  const NodeId id = node_count();
  Node& node = nodes_.emplace_back(Node{&op, std::move(operands), std::move(attrs), {}, source});
  for (const TensorType& type : results) {
    node.results.push_back(value_count());
    values_.push_back({type, id, std::nullopt});
  }
  return id;
}

ValueId Graph::add_input(const TensorType& type, bool is_activation) {
  Attrs attrs{{"index", std::ssize(inputs_)}, {"activation", static_cast<int64_t>(is_activation)}};
  inputs_.push_back(node(add(ops::parameter, {}, std::move(attrs), {type}, {})).results[0]);
  return inputs_.back();
}

Types Graph::types(const Values& values) const {
  Types result;
  result.reserve(values.size());
  for (ValueId value : values) result.push_back(type(value));
  return result;
}

std::vector<std::vector<NodeId>> Graph::users() const {
  std::vector<std::vector<NodeId>> result(value_count());
  for (NodeId id = 0; id < node_count(); ++id) {
    for (ValueId operand : nodes_[id].operands) result[operand].push_back(id);
  }
  return result;
}

void Graph::hash_into(Hasher& hasher) const {
  hasher.add(nodes_.size());
  for (const Node& node : nodes_) {
    hasher.add(node.op->name).add(node.attrs.hash()).add(node.operands.size());
    for (ValueId operand : node.operands) hasher.add(operand);
  }
  for (ValueId input : inputs_) hasher.add(static_cast<uint64_t>(dtype(input))).add(shape(input));
  hasher.add(outputs_.size());
  for (ValueId output : outputs_) hasher.add(output);
}

}  // namespace shardwise::ir
