#pragma once

#include <unordered_map>
#include <vector>

#include "compiler/sharding/placement.h"
#include "compiler/value_kinds.h"

namespace shardwise::compiler {

// Whose layout wins where a node's operands want the same mesh axis.
//
// An activation goes before a weight, and a broadcast goes last (see ValueKind). That one rule
// gives fully sharded data parallelism: the batch keeps its axis, so the weight is gathered.
//
// Sequence parallelism is the exception. Where a matmul's weight contests an axis that cuts a later
// dimension of the activation, the weight goes first if that is an axis of tensor parallelism (see
// tensor_axes.h), or else if the activation is the smaller to gather.
class Precedence {
 public:
  explicit Precedence(const ir::Graph& graph);

  // Call this if weights have got their layouts since the object was made.
  void read_weight_layouts();

  // The operands' indices, strongest first.
  std::vector<size_t> order(const ir::Node& node, const ir::FactorRule& rule) const;

  AxisSet tensor_axes() const { return tensor_axes_; }

  bool is_activation(ir::ValueId value) const { return kinds_[value] == ValueKind::Activation; }

  // Makes `placement` follow the operands' layouts: first in what reaches the result, then in what
  // is reduced. `weak` has the weakly cut dimensions of each value, or is empty.
  void follow_operands(Placement& placement, const ir::Node& node, const ir::FactorRule& rule,
                       const std::vector<DimSet>& weak = {}) const;

 private:
  // Whether that operand's layout is a reason to decompose or combine: only if gathering it would
  // move as much as the strongest operand holds.
  bool is_major(const ir::Node& node, size_t operand, size_t strongest) const;

  bool yields_to_weight(const ir::Node& node, const ir::FactorRule& rule, size_t activation,
                        size_t weight) const;

  const ir::Graph& graph_;
  std::vector<ValueKind> kinds_;
  std::unordered_map<ir::ValueId, int> products_of_;  // by stored weight
  AxisSet tensor_axes_ = 0;
};

}  // namespace shardwise::compiler
