#include "mesh/model_layouts.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "base/error.h"
#include "base/lists.h"
#include "mesh/name_patterns.h"

namespace shardwise {
namespace {

using Names = std::vector<std::string>;

// Rows are contiguous in memory and in files, so another dimension must be this much better.
constexpr double kGainToLeaveRows = 1.25;

// Every name of every parameter.
struct NameIndex {
  explicit NameIndex(const ModelParameters& parameters) {
    for (size_t i = 0; i < parameters.size(); ++i) {
      append(names, parameters[i].names);
      owners.resize(names.size(), i);
    }
  }

  Names names;
  std::vector<size_t> owners;  // the parameter of each name
};

[[noreturn]] void refuse_unmatched(const std::string& pattern, const Names& names) {
  fail<ShardingError>(
      "shard_module: the pattern '{}' matches no parameter. {} A pattern covers a whole name of "
      "model.named_parameters(), and * stands for any text.",
      pattern,
      names.empty() ? "The model has none."
                    : fmt::format("Did you mean '{}'?", closest_pattern(pattern, names)));
}

Sharding resolve(const LayoutRule& rule, const std::string& name, const ModelParameter& parameter) {
  Sharding sharding(rule.mesh, rule.spec, parameter.shape,
                    fmt::format("shard_module: {}, matched by '{}'", name, rule.pattern));
  if (!parameter.annotation || *parameter.annotation == sharding) return sharding;
  fail<ShardingError>(
      "shard_module: {} is already marked {}, and '{}' asks for {}. Call clear_sharding on it "
      "first.",
      name, parameter.annotation->to_string(), rule.pattern, sharding.to_string());
}

// The first dimension that full sharding may split.
int first_dim_of(const ModelParameter& parameter) { return parameter.experts ? 1 : 0; }

// Splits over `axes` one of the dimensions from `first_dim` on that `spec` leaves whole, if any.
Sharding split_further(const Mesh& mesh, const Spec& spec, const Shape& shape, const Names& axes,
                       int first_dim) {
  Sharding best(mesh, spec, shape, "shard_module");
  double smallest = INFINITY;
  for (int dim = first_dim; dim < std::ssize(shape); ++dim) {
    if (axes.empty() || !spec[dim].axes.empty() || shape[dim] == 0) continue;
    Spec further = spec;
    further[dim].axes = axes;
    const Sharding option(mesh, further, shape, "shard_module");
    const double share = static_cast<double>(std::ranges::max(option.sizes(dim))) / shape[dim];
    if (share * kGainToLeaveRows >= smallest) continue;
    best = option;
    smallest = share;
  }
  return best;
}

// The spec that splits a parameter over `axis` as its role says.
Spec tensor_parallel_spec(const ModelParameter& parameter, const Names& axis) {
  using enum ModelParameter::Role;
  Spec spec(parameter.shape.size());
  const bool splits_rows = parameter.role == ColumnParallel || parameter.role == Table;
  if (splits_rows && !spec.empty()) spec[0].axes = axis;
  if (parameter.role == RowParallel && spec.size() == 2) spec[1].axes = axis;
  return spec;
}

// Cuts fall between hidden units, so that a gate stays beside its interleaved up projection.
//
//   5 units of 2 entries, over 2 devices: 6,4 and not 5,5.
Split split_of_hidden_units(const ModelParameter& parameter, const Mesh& mesh, const Names& axis) {
  const int64_t length = parameter.shape.at(*parameter.experts->hidden_dim);
  const int64_t entries = parameter.experts->entries_per_unit;
  Split even{.axes = axis};
  if (axis.empty() || length % entries != 0) return even;
  Ints sizes = Sharding(mesh, {even}, {length / entries}).sizes(0);
  for (int64_t& size : sizes) size *= entries;
  if (sizes == Sharding(mesh, {even}, {length}).sizes(0)) return even;
  return {.axes = axis, .sizes = std::move(sizes)};
}

int64_t device_count(const Mesh& mesh, const Names& axes) {
  int64_t count = 1;
  for (const std::string& axis : axes) count *= mesh.shape()[mesh.axis_index(axis)].size;
  return count;
}

// Split hidden units have each routed row gathered over "model", and its answer reduced. So beside
// an "expert" axis, the devices of "model" rather take whole experts, if each gets equally many.
Sharding layout_of_experts(const ModelParameter& parameter, const Mesh& mesh,
                           const AxisUses& uses) {
  Spec spec(parameter.shape.size());
  spec.at(0).axes = uses.expert;
  Names storing = uses.weights;
  std::erase(storing, "expert");
  const int64_t parts = device_count(mesh, uses.expert);
  if (parts > 1 && parameter.shape[0] % (parts * device_count(mesh, uses.model)) == 0) {
    append(spec[0].axes, uses.model);
  } else if (const std::optional<int> hidden = parameter.experts->hidden_dim) {
    spec.at(*hidden) = split_of_hidden_units(parameter, mesh, uses.model);
  } else if (spec.size() > 2) {
    append(storing, uses.model);
  }
  return split_further(mesh, spec, parameter.shape, storing, 1);
}

// The spec that gives `sharding`, with sizes only where its cuts are not the even ones.
Spec plain_spec(const Sharding& sharding) {
  Spec spec;
  for (const Split& split : sharding.spec()) spec.push_back({.axes = split.axes, .any = split.any});
  const Sharding even(sharding.mesh(), spec, sharding.shape());
  for (int dim = 0; dim < std::ssize(spec); ++dim) {
    if (sharding.sizes(dim) != even.sizes(dim)) spec[dim].sizes = sharding.sizes(dim);
  }
  return spec;
}

// Annotated parameters whose names differ only in numbers.
struct Group {
  std::string pattern;
  Names names;
  std::vector<Spec> specs;

  int64_t count(const Spec& spec) const { return std::count(specs.begin(), specs.end(), spec); }
};

// The parts of `whole` whose names differ only in their first `numbers` numbers, in order.
std::vector<Group> subgroups(const Group& whole, size_t numbers) {
  std::vector<Group> groups;
  std::map<std::string, size_t> positions;
  for (size_t i = 0; i < whole.names.size(); ++i) {
    const std::string pattern = with_wildcards(whole.names[i], numbers);
    const auto [position, is_new] = positions.try_emplace(pattern, groups.size());
    if (is_new) groups.push_back({pattern});
    groups[position->second].names.push_back(whole.names[i]);
    groups[position->second].specs.push_back(whole.specs[i]);
  }
  return groups;
}

}  // namespace

ModelLayout layout_by_rules(const ModelParameters& parameters,
                            const std::vector<LayoutRule>& rules) {
  const NameIndex index(parameters);
  ModelLayout layout(parameters.size());
  std::vector<const LayoutRule*> deciders(parameters.size());
  for (const LayoutRule& rule : rules) {
    const std::vector<size_t> matches = matches_of(rule.pattern, index.names);
    if (matches.empty()) refuse_unmatched(rule.pattern, index.names);
    bool has_effect = false;
    for (const size_t match : matches) {
      const size_t owner = index.owners[match];
      if (deciders[owner] != nullptr) continue;
      layout[owner] = resolve(rule, index.names[match], parameters[owner]);
      deciders[owner] = &rule;
      has_effect = true;
    }
    if (has_effect) continue;
    // A rule that only repeats earlier ones is harmless.
    for (const size_t match : matches) {
      const size_t owner = index.owners[match];
      const std::optional<Sharding>& decided = layout[owner];
      if (!decided || decided == resolve(rule, index.names[match], parameters[owner])) continue;
      fail<ShardingError>(
          "shard_module: the pattern '{}' would have no effect, because '{}' comes first and gives "
          "{}, or a weight tied to it, {}. Put it first, or remove it.",
          rule.pattern, deciders[owner]->pattern, index.names[match], decided->to_string());
    }
  }
  return layout;
}

ModelLayout fully_sharded(const ModelParameters& parameters, const Mesh& mesh, const Names& axes) {
  ModelLayout layout(parameters.size());
  for (size_t i = 0; i < parameters.size(); ++i) {
    const Shape& shape = parameters[i].shape;
    if (parameters[i].annotation) continue;
    layout[i] = split_further(mesh, Spec(shape.size()), shape, axes, first_dim_of(parameters[i]));
  }
  return layout;
}

ModelLayout tensor_parallel(const ModelParameters& parameters, const Mesh& mesh,
                            const std::string& axis, const Names& others) {
  ModelLayout layout;
  for (const ModelParameter& parameter : parameters) {
    const Spec spec = tensor_parallel_spec(parameter, {axis});
    layout.emplace_back(
        split_further(mesh, spec, parameter.shape, others, first_dim_of(parameter)));
  }
  return layout;
}

Names axes_within_stage(const Mesh& mesh) {
  Names axes;
  for (const auto& [name, size] : mesh.shape()) {
    if (name != mesh.stages()) axes.push_back(name);
  }
  return axes;
}

AxisUses::AxisUses(const Mesh& mesh) {
  for (const std::string& name : axes_within_stage(mesh)) {
    if (name == "stage") {
      fail<ShardingError>(
          R"(shard_module: {} has an axis "stage", but no stages along it. Add stages="stage" )"
          "to make it a pipeline, or rename the axis.",
          mesh.to_string());
    }
    if (name == "replica") {
      replica = {name};
    } else if (name == "expert") {
      expert = {name};
    } else if (name == "context") {
      context = {name};
    } else if (name == "model") {
      model = {name};
    } else if (name != "data") {
      fail<ShardingError>(
          R"(shard_module: the layout "axes" has no use for the axis "{}". Name the axes )"
          R"("stage", "replica", "data", "expert", "context" and "model", or give another )"
          R"(layout, such as "fsdp".)",
          name);
    }
    if (name != "model" && name != "context") batch.push_back(name);
    if (name != "model" && name != "replica") weights.push_back(name);
  }
}

ModelLayout by_axis_names(const ModelParameters& parameters, const Mesh& mesh) {
  const AxisUses uses(mesh);
  ModelLayout layout(parameters.size());
  for (size_t i = 0; i < parameters.size(); ++i) {
    const ModelParameter& parameter = parameters[i];
    if (parameter.annotation) continue;
    if (parameter.experts) {
      layout[i] = layout_of_experts(parameter, mesh, uses);
      continue;
    }
    const bool is_only_stored =
        parameter.role == ModelParameter::Role::Other && parameter.shape.size() > 1;
    layout[i] = split_further(mesh, tensor_parallel_spec(parameter, uses.model), parameter.shape,
                              is_only_stored ? joined(uses.weights, uses.model) : uses.weights, 0);
  }
  return layout;
}

// Each part lies inside its device's shard. Default blocks do not nest, so where no dimension is
// whole, each shard is cut on its own.
Sharding optimizer_state_layout(const Sharding& weight, bool stacks_experts) {
  const Names replica = AxisUses(weight.mesh()).replica;
  if (replica.empty()) return weight;
  Spec spec = weight.spec();
  const auto is_whole = [](const Split& split) { return split.axes.empty(); };
  const int first = stacks_experts && spec.size() > 1 ? 1 : 0;
  if (spec.empty() || std::any_of(spec.begin() + first, spec.end(), is_whole)) {
    return split_further(weight.mesh(), spec, weight.shape(), replica, first);
  }
  const auto shard_length = [&](int dim) { return std::ranges::max(weight.sizes(dim)); };
  int longest = first;
  for (int dim = first + 1; dim < std::ssize(spec); ++dim) {
    if (shard_length(dim) > shard_length(longest)) longest = dim;
  }
  Split& split = spec[longest];
  const int64_t replicas = device_count(weight.mesh(), replica);
  Ints sizes;
  for (const int64_t size : weight.sizes(longest)) {
    const int64_t block = ceil_div(size, replicas);
    for (int64_t i = 0; i < replicas; ++i)
      sizes.push_back(std::clamp<int64_t>(size - i * block, 0, block));
  }
  split = {.axes = joined(split.axes, replica), .sizes = std::move(sizes)};
  return {weight.mesh(), plain_spec({weight.mesh(), spec, weight.shape()}), weight.shape()};
}

std::vector<std::pair<std::string, Spec>> patterns_of(const ModelParameters& parameters) {
  Group annotated;
  for (const ModelParameter& parameter : parameters) {
    if (!parameter.annotation) continue;
    annotated.names.push_back(parameter.names.at(0));
    annotated.specs.push_back(plain_spec(*parameter.annotation));
  }
  // If the members of a group differ, later numbers may tell apart the parts of one layer.
  std::vector<Group> groups;
  for (const Group& group : subgroups(annotated, std::string::npos)) {
    const bool is_uniform = group.count(group.specs.front()) == std::ssize(group.specs);
    append(groups, is_uniform ? std::vector{group} : subgroups(group, 1));
  }

  const NameIndex index(parameters);
  std::vector<std::pair<std::string, Spec>> patterns;
  for (const Group& group : groups) {
    std::vector<Spec> distinct;
    for (const Spec& spec : group.specs) add_once(distinct, spec);
    const Spec usual =
        std::ranges::max(distinct, {}, [&](const Spec& spec) { return group.count(spec); });
    // A shared pattern must match the group and nothing else.
    Names matched;
    for (const size_t match : matches_of(group.pattern, index.names)) {
      matched.push_back(index.names[match]);
    }
    const bool can_share = group.count(usual) > 1 && matched == group.names;
    for (size_t i = 0; i < group.names.size(); ++i) {
      if (can_share && group.specs[i] == usual) continue;
      patterns.emplace_back(group.names[i], group.specs[i]);
    }
    if (can_share) patterns.emplace_back(group.pattern, usual);
  }
  return patterns;
}

}  // namespace shardwise
