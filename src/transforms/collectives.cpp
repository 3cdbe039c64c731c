#include <algorithm>

#include "lazy/scopes.h"
#include "mesh/layout.h"
#include "shardwise/manual.h"
#include "tensor/ops/arguments.h"
#include "transforms/shard_map.h"

namespace shardwise {
namespace {

// The devices that a collective spans.
class Group {
 public:
  Group(const char* op, const AxisNames& names) : name_(op), scope_(lazy::ShardScope::current()) {
    if (scope_ == nullptr) {
      refuse<ShardingError>(
          "there are no devices to name outside shard_map. Call it in the function that shard_map "
          "runs.");
    }
    const Mesh& mesh = scope_->mesh;
    for (const std::string& name : names) {
      const auto has_name = [&](const Mesh::Axis& axis) { return axis.name == name; };
      if (std::none_of(mesh.shape().begin(), mesh.shape().end(), has_name)) {
        refuse<ShardingError>("there is no axis \"{}\". Use the axes of {}.", name,
                              mesh.to_string());
      }
      if (name == mesh.stages()) {
        refuse<ShardingError>(
            "\"{}\" is the axis of the stages, and the function runs on one. Use another axis.",
            name);
      }
      const int axis = mesh.axis_index(name);
      if (contains(axes_, axis)) {
        refuse<ShardingError>("the axis \"{}\" is named twice. Name it once.", name);
      }
      axes_.push_back(axis);
      size_ *= mesh.shape()[axis].size;
    }
  }

  int64_t size() const { return size_; }

  Tensor run(const ir::Op& op, std::vector<Tensor> operands, const ir::Attrs& attrs = {}) const {
    operands.push_back(scope_->device);
    return record(op, operands, attrs.with("axes", axes_).with("parts", size_));
  }

 private:
  OpScope name_;
  const lazy::ShardScope* scope_;
  Ints axes_;
  int64_t size_ = 1;
};

}  // namespace

Tensor all_reduce(const Tensor& x, const AxisNames& axis_name) {
  return Group("all_reduce", axis_name).run(ir::ops::all_reduce, {x});
}

Tensor all_gather(const Tensor& x, const AxisNames& axis_name, int64_t axis) {
  const Group group("all_gather", axis_name);
  return group.run(ir::ops::all_gather, {x}, {{"axis", resolve_axis(axis, x.shape())}});
}

Tensor reduce_scatter(const Tensor& x, const AxisNames& axis_name, int64_t axis) {
  const Group group("reduce_scatter", axis_name);
  return group.run(ir::ops::reduce_scatter, {x}, {{"axis", resolve_axis(axis, x.shape())}});
}

Tensor all_to_all(const Tensor& x, const AxisNames& axis_name, int64_t split_axis,
                  int64_t concat_axis) {
  const Group group("all_to_all", axis_name);
  return group.run(ir::ops::all_to_all, {x},
                   {{"split", resolve_axis(split_axis, x.shape())},
                    {"concat", resolve_axis(concat_axis, x.shape())}});
}

Tensor collective_permute(const Tensor& x, const AxisNames& axis_name,
                          const std::vector<std::pair<int64_t, int64_t>>& pairs) {
  const Group group("collective_permute", axis_name);
  Ints sources(group.size(), -1);
  std::vector<bool> sends(group.size());
  for (const auto& [source, destination] : pairs) {
    if (std::min(source, destination) < 0 || std::max(source, destination) >= group.size()) {
      refuse<ShardingError>("the pair ({}, {}) names no device. Give numbers from 0 to {}.", source,
                            destination, group.size() - 1);
    }
    if (sends[source] || sources[destination] >= 0) {
      refuse<ShardingError>(
          "the pair ({}, {}) repeats a source or a destination. Let each device send and receive "
          "at most once.",
          source, destination);
    }
    sends[source] = true;
    sources[destination] = source;
  }
  return group.run(ir::ops::collective_permute, {x}, {{"sources", sources}});
}

Tensor axis_index(const AxisNames& axis_name) {
  return Group("axis_index", axis_name).run(ir::ops::axis_index, {});
}

}  // namespace shardwise
