#include "transforms/shard_map.h"

#include "base/error.h"
#include "ir/lift.h"
#include "lazy/handle.h"
#include "lazy/scopes.h"
#include "shardwise/manual.h"
#include "tensor/annotation.h"
#include "tensor/ops/arguments.h"
#include "tensor/record.h"
#include "transforms/trace_body.h"

namespace shardwise {

using namespace lazy;

namespace {

using Tensors = std::vector<Tensor>;

constexpr const char* kName = "shard_map";
const TensorType kDeviceType{DType::Int32, {}};

void check_count(const char* specs, size_t given, const char* tensors, size_t count) {
  if (given == count) return;
  fail<ShardingError>("shard_map: the number of {} is {}, but that of {} is {}. Give one for each.",
                      specs, given, tensors, count);
}

ir::Spread spread_of(const Sharding& sharding) {
  ir::Spread spread;
  for (const Cuts& cuts : sharding.layout().dims) spread.push_back(cuts.axes());
  return spread;
}

// The sharding that `spec` gives a global shape, if its shards are equal.
Sharding equal_shards(const Mesh& mesh, const Spec& spec, const Shape& shape) {
  Sharding sharding(mesh, spec, shape, kName);
  for (size_t dim = 0; dim < shape.size(); ++dim) {
    if (sharding.spec()[dim].any) {
      fail<ShardingError>(
          "shard_map: ANY leaves open what a device sees of shape {}. Give axis names or None.",
          to_string(shape));
    }
    const Cuts& cuts = sharding.layout().dims[dim];
    if (cuts.largest_part() * std::ssize(cuts.parts()) != shape[dim]) {
      fail<ShardingError>(
          "shard_map: {} cuts dimension {} of shape {} into unequal shards. Pad it to a multiple "
          "of {} and cut it evenly, or use shard, which takes any cuts.",
          sharding.to_string(), dim, to_string(shape), cuts.parts().size());
    }
  }
  return sharding;
}

Sharding result_sharding(const Mesh& mesh, const Spec& spec, const Shape& local) {
  Spec axes_only;
  for (const Split& split : spec) axes_only.push_back({.axes = split.axes});
  const ir::Spread spread = spread_of(Sharding(mesh, axes_only, local, kName));
  Shape shape = local;
  for (size_t dim = 0; dim < shape.size(); ++dim) {
    shape[dim] = length_product(shape[dim], part_count(mesh, spread[dim]));
  }
  return equal_shards(mesh, spec, shape);
}

void check_covered(size_t index, const ir::Stacked& result, const Sharding& sharding) {
  const AxisSet omitted = result.axes & ~sharding.layout().axis_set();
  if (omitted == 0) return;
  fail<ShardingError>(
      "shard_map: result {}, of shape {} on each device, varies over the axis \"{}\", which its "
      "spec omits. Name that axis in the spec, or all_reduce or all_gather over it.",
      index, to_string(result.local_shape()), sharding.mesh().shape()[axes_in(omitted)[0]].name);
}

// `x` as the first device has it, along each axis that is not among `kept`.
ir::Stacked first_entries(const ir::Stacking& devices, const ir::Stacked& x, AxisSet kept) {
  if ((x.axes & ~kept) == 0) return x;
  Shape shape = x.value.shape();
  for (int64_t dim : ir::leading_dims(x.axes & ~kept, x.axes)) shape[dim] = 1;
  const ir::Val first = x.value.builder().emit(
      ir::ops::slice, {x.value},
      {{"starts", Ints(shape.size(), 0)}, {"steps", Ints(shape.size(), 1)}, {"shape", shape}});
  const AxisSet axes = x.axes & kept;
  return ir::pin(devices,
                 {ir::reshape(first, ir::stacked_shape(devices, axes, x.local_shape())), axes});
}

// The traced graph takes the shards, and then the stand-in for the device.
TracedBody trace_one_device(const TensorFunction& f, const Mesh& mesh, const Tensors& arguments,
                            const std::vector<Sharding>& shardings) {
  std::vector<StandIn> stand_ins;
  stand_ins.reserve(arguments.size());
  for (size_t i = 0; i < arguments.size(); ++i) {
    stand_ins.push_back({{arguments[i].dtype(), extents(shardings[i].layout().box(0))}});
  }
  stand_ins.push_back({kDeviceType});
  const auto on_device = [&](Tensors shards) {
    const ShardScope scope(mesh, shards.back());
    shards.pop_back();
    return f(shards);
  };
  return trace_body(kName, on_device, stand_ins);
}

// Adds a global input for each argument and captured value, and returns the local graph's inputs.
ir::Stack enter(ir::Builder& builder, const ir::Stacking& devices, const Values& inputs,
                const std::vector<Sharding>& shardings) {
  ir::Stack entered;
  for (const ValuePtr& input : inputs) {
    const size_t i = entered.size();
    ir::Stacked x{ir::Val(builder, builder.graph().add_input(*input->type))};
    if (i < shardings.size()) {
      x = ir::unfold(devices, x, spread_of(shardings[i]));
    } else {
      x.value = builder.emit(ir::ops::constrain_value, {x.value},
                             {{"sharding", ir::own_entries(devices.mesh.value(), x)}});
    }
    entered.push_back(x);
  }
  entered.insert(entered.begin() + std::ssize(shardings), {builder.full(kDeviceType, 0)});
  return entered;
}

}  // namespace

Tensors call_on_shards(const TensorFunction& f, const Mesh& mesh, const std::vector<Spec>& in_specs,
                       const std::vector<Spec>& out_specs, const Tensors& arguments,
                       bool trusts_specs) {
  check_outside_shard_map(kName);
  check_count("in_specs", in_specs.size(), "arguments", arguments.size());
  std::vector<Sharding> shardings;
  shardings.reserve(arguments.size());
  for (size_t i = 0; i < arguments.size(); ++i) {
    shardings.push_back(equal_shards(mesh, in_specs[i], arguments[i].shape()));
  }
  Values inputs = values_of(arguments);
  const TracedBody body = trace_one_device(f, mesh, arguments, shardings);
  check_count("out_specs", out_specs.size(), "results", body.graph.outputs().size());
  inputs.insert(inputs.end(), body.captured.begin(), body.captured.end());

  const OpScope scope(kName);
  ir::Graph graph;
  ir::Builder builder(graph);
  builder.set_source(current_source());
  ir::Stacking devices = ir::Stacking::of_devices(mesh);
  devices.may_overstate_axes = trusts_specs;
  std::vector<Sharding> annotations;
  ir::Values outputs;
  for (ir::Stacked result :
       ir::lift(builder, devices, body.graph, enter(builder, devices, inputs, shardings))) {
    const size_t i = outputs.size();
    annotations.push_back(result_sharding(mesh, out_specs[i], result.local_shape()));
    if (trusts_specs) result = first_entries(devices, result, annotations[i].layout().axis_set());
    check_covered(i, result, annotations[i]);
    outputs.push_back(ir::fold(devices, result, spread_of(annotations[i])).value.id());
  }
  graph.set_outputs(std::move(outputs));

  for (size_t i = 0; i < shardings.size(); ++i) inputs[i] = place(inputs[i], shardings[i]);
  Tensors results;
  for (ValuePtr& value : record_graph(kName, graph, inputs)) {
    results.push_back(make_tensor({std::move(value), annotations[results.size()]}));
  }
  flush_outside_transforms();
  return results;
}

TensorFunction shard_map(TensorFunction f, Mesh mesh, std::vector<Spec> in_specs,
                         std::vector<Spec> out_specs) {
  return [f = std::move(f), mesh = std::move(mesh), in_specs = std::move(in_specs),
          out_specs = std::move(out_specs)](const std::vector<Tensor>& arguments) {
    return call_on_shards(f, mesh, in_specs, out_specs, arguments);
  };
}

}  // namespace shardwise
