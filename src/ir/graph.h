#pragma once

#include <deque>
#include <optional>
#include <vector>

#include "base/hash.h"
#include "base/shape.h"
#include "base/source.h"
#include "ir/attrs.h"
#include "mesh/layout.h"

namespace shardwise::ir {

struct Op;

using NodeId = int;
using ValueId = int;
using Values = std::vector<ValueId>;
using Types = std::vector<TensorType>;

constexpr ValueId kNoValue = -1;

struct Node {
  const Op* op = nullptr;
  Values operands;
  Attrs attrs;
  Values results;
  Source source;
  std::string reason;  // for an exchange: why the compiler needed it

  bool is(const Op& other) const { return op == &other; }
};

// A tensor program over global shapes. Nodes are numbered in an order in which they can run, and
// references to nodes and types stay valid as the graph grows.
//
// Values have layouts once shardings are propagated. After partitioning, a node means what each
// device computes: its boxes of the results from its boxes of the operands.
class Graph {
 public:
  // Appends a node whose result types follow from the op's shape rule, which may throw.
  NodeId add(const Op& op, Values operands, Attrs attrs = {}, Source source = {});

  // The same, with the result types already known.
  NodeId add(const Op& op, Values operands, Attrs attrs, const Types& results, Source source);

  // Appends a `parameter` node, which stands for the next input. A loop's body may get an
  // activation; any other input counts as a weight when layouts conflict.
  ValueId add_input(const TensorType& type, bool is_activation = false);

  void set_reason(NodeId id, std::string reason) { nodes_[id].reason = std::move(reason); }
  void set_outputs(Values outputs) { outputs_ = std::move(outputs); }
  const Values& inputs() const { return inputs_; }
  const Values& outputs() const { return outputs_; }

  int node_count() const { return static_cast<int>(nodes_.size()); }
  int value_count() const { return static_cast<int>(values_.size()); }
  const std::deque<Node>& nodes() const { return nodes_; }
  const Node& node(NodeId id) const { return nodes_[id]; }

  NodeId producer_id(ValueId value) const { return values_[value].producer; }
  const Node& producer(ValueId value) const { return nodes_[producer_id(value)]; }
  const TensorType& type(ValueId value) const { return values_[value].type; }
  const Shape& shape(ValueId value) const { return type(value).shape; }
  DType dtype(ValueId value) const { return type(value).dtype; }
  Types types(const Values& values) const;

  bool has_layout(ValueId value) const { return values_[value].layout.has_value(); }
  const Layout& layout(ValueId value) const { return values_[value].layout.value(); }
  void set_layout(ValueId value, Layout layout) { values_[value].layout = std::move(layout); }

  // For each value, the nodes that read it, in order, once per use.
  std::vector<std::vector<NodeId>> users() const;

  // Adds all that gives the graph its meaning; sources and layouts are left out.
  void hash_into(Hasher& hasher) const;

 private:
  struct ValueInfo {
    TensorType type;
    NodeId producer = 0;
    std::optional<Layout> layout;
  };

  std::deque<Node> nodes_;
  std::deque<ValueInfo> values_;
  Values inputs_;
  Values outputs_;
};

}  // namespace shardwise::ir
