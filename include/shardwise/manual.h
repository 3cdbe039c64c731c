#pragma once

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "shardwise/transforms.h"

// Programs written for each device, with their communication spelled out.
namespace shardwise {

// A function of global tensors that runs `f` on each device's shards of them. There is one spec per
// argument and per result, and each cuts equal shards. What `f` closes over is replicated. A result
// that varies over an axis that its spec omits is a ShardingError.
//
//   auto f = [](const std::vector<Tensor>& x) {
//     return std::vector{all_reduce(matmul(x[0], x[1]), {"x"})};
//   };
//   Tensor product = shard_map(f, mesh, {columns, rows}, {Spec{}})({a, b})[0];
TensorFunction shard_map(TensorFunction f, Mesh mesh, std::vector<Spec> in_specs,
                         std::vector<Spec> out_specs);

// The rest works only inside such an `f`, on the *group* of devices that differ only in these mesh
// axes. They are numbered row-major, the first axis being major.
using AxisNames = std::vector<std::string>;

// The sum over the group.
Tensor all_reduce(const Tensor& x, const AxisNames& axis_name);

// The group's tensors, concatenated along `axis`.
Tensor all_gather(const Tensor& x, const AxisNames& axis_name, int64_t axis);

// Device i gets block i, along `axis`, of the sum over the group.
Tensor reduce_scatter(const Tensor& x, const AxisNames& axis_name, int64_t axis);

// Device i gets block i, along `split_axis`, of every device, concatenated along `concat_axis`.
Tensor all_to_all(const Tensor& x, const AxisNames& axis_name, int64_t split_axis,
                  int64_t concat_axis);

// `pairs` are (source, destination). A device that is no destination gets zeros.
Tensor collective_permute(const Tensor& x, const AxisNames& axis_name,
                          const std::vector<std::pair<int64_t, int64_t>>& pairs);

// The device's number in its group, as an int32 scalar.
Tensor axis_index(const AxisNames& axis_name);

}  // namespace shardwise
