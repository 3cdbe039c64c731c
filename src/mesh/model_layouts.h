#pragma once

#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "shardwise/sharding.h"

// The usual ways to lay out a model's parameters, from their names, shapes and roles alone. Errors
// start with "shard_module", by which users reach these.
namespace shardwise {

// A weight or bias of a mixture, with the experts on dimension 0. An axis that splits that
// dimension sends the tokens to their experts, so full sharding keeps to the other dimensions.
struct StackedExperts {
  std::optional<int> hidden_dim;  // the dimension that counts hidden units, if there is one
  int64_t entries_per_unit = 1;   // there; 2 where the gate and the up projection are fused
};

struct ModelParameter {
  // What tensor parallelism does with it. Weights are stored as (outputs, inputs).
  enum class Role : uint8_t {
    Other,           // stays whole
    ColumnParallel,  // a weight or bias, split by outputs
    RowParallel,     // a weight, split by inputs; the bias of such a layer stays whole
    Table,           // embeddings or stacked experts, split by entries
  };

  std::vector<std::string> names;  // several if it is tied; the first is its own
  Shape shape;
  std::optional<Sharding> annotation;
  Role role = Role::Other;
  std::optional<StackedExperts> experts;
};

using ModelParameters = std::vector<ModelParameter>;
using ModelLayout = std::vector<std::optional<Sharding>>;  // by parameter; none leaves it as it is

struct LayoutRule {
  std::string pattern;  // see name_patterns.h
  Mesh mesh;
  Spec spec;
};

// The first rule that matches one of a parameter's names decides. ShardingError for a rule that
// matches nothing, does not fit a shape, contradicts an annotation, or is overruled throughout.
ModelLayout layout_by_rules(const ModelParameters& parameters,
                            const std::vector<LayoutRule>& rules);

// Splits each parameter that has no annotation over `axes`: by rows, unless another dimension gives
// clearly smaller shards. With no axes, they are replicated.
//
//   Over 4 devices, (8, 768) is split by rows, and (1, 768) and (5, 768) by columns.
ModelLayout fully_sharded(const ModelParameters& parameters, const Mesh& mesh,
                          const std::vector<std::string>& axes);

// Splits each parameter over `axis` as its role says, and fully shards the rest over `others`.
ModelLayout tensor_parallel(const ModelParameters& parameters, const Mesh& mesh,
                            const std::string& axis, const std::vector<std::string>& others);

// The axes that a spec may name: all but that of a pipeline's stages.
std::vector<std::string> axes_within_stage(const Mesh& mesh);

// What those axes are for, by their names. ShardingError for any other name.
//
//   "replica" splits the batch and the optimizer's state, "data" those and the weights, and "model"
//   heads, hidden units, words and the sequence between layers. "expert" splits the experts of a
//   mixture, and is like "data" elsewhere. "context" splits the sequence, and weights like "data".
struct AxisUses {
  explicit AxisUses(const Mesh& mesh);

  std::vector<std::string> batch;    // "replica", "data" and "expert", in the order of the mesh
  std::vector<std::string> weights;  // "data", "expert" and "context", likewise
  std::vector<std::string> replica, expert, context, model;
};

// Lays out each parameter that has no annotation as its role and the axes' names say. A matrix with
// no role is stored split over "model" too, and gathered where it is used.
ModelLayout by_axis_names(const ModelParameters& parameters, const Mesh& mesh);

// The layout of the gradient and the optimizer's state of a weight: its own, split over "replica".
Sharding optimizer_state_layout(const Sharding& weight, bool stacks_experts = false);

// A few patterns from which layout_by_rules gives the parameters' annotations again. Layers that
// are laid out alike share one, and the exceptions come before it.
//
//   h.0.w (None, x), h.1.w (x, None), h.2.w (x, None) -> "h.0.w" (None, x), "h.*.w" (x, None)
std::vector<std::pair<std::string, Spec>> patterns_of(const ModelParameters& parameters);

}  // namespace shardwise
