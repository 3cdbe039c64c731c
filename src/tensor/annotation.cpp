#include "tensor/annotation.h"

#include <algorithm>
#include <atomic>

#include "base/error.h"
#include "base/hash.h"
#include "base/job.h"
#include "execution/backends.h"
#include "execution/consensus.h"
#include "execution/evaluate.h"
#include "execution/launch.h"
#include "execution/program_cache.h"
#include "lazy/handle.h"
#include "lazy/placeholder.h"
#include "lazy/scopes.h"
#include "mesh/stages.h"
#include "tensor/record.h"

namespace shardwise {

using namespace lazy;
using namespace execution;

namespace {

bool is_bound_elsewhere(const Value& value, const Mesh& mesh) {
  return value.lineage.mesh && !can_meet(*value.lineage.mesh, mesh);
}

void check_may_leave_devices(const Value& value, const Mesh& mesh) {
  if (!TransformScope::is_active() && !value.lineage.is_transformed()) return;
  fail<ShardingError>(
      "{}: a tensor of shape {} cannot move from {} to {} inside jit, grad or scan, where only its "
      "layout may change. Call shard outside, or use a mesh over the same devices.",
      OpScope::current_name(), to_string(value.type->shape), value.lineage.mesh->to_string(),
      mesh.to_string());
}

ValuePtr move_to_devices(const ValuePtr& value, const Sharding& sharding) {
  check_may_leave_devices(*value, sharding.mesh());
  if (value->lineage.is_placeholder) return placeholder_value(*value->type, sharding);
  const Contents from{.resident = resident_of(OpScope::current_name(), value)};
  const Turn turn;
  if (is_in_job()) {
    agree_on("shard", hash_combine(from.resident->sharding.hash(), sharding.hash()), {from});
  }
  // The weights of a model that moves to a pipeline must not all wait on one stage.
  static std::atomic<int64_t> moves = 0;
  const int64_t move = is_pipeline(sharding.mesh()) ? moves++ : 0;
  return resident_value(resident_copy(from, Sharding(sharding.layout()), move), sharding.mesh());
}

ValuePtr constrain(const ValuePtr& value, const Sharding& sharding) {
  return record_values(ir::ops::constrain, {value}, {{"sharding", sharding}}).front();
}

// `value` without the layout that an annotation asked for, if it has not taken it yet.
ValuePtr unplace(const ValuePtr& value) {
  if (value->original) return value;
  const auto lock = lock_graph();
  const Contents& contents = value->contents;
  if (!promised_layout(*value, contents) || value->is_launching) return value;
  if (contents.source) return virtual_value(contents.source);
  // The constraint at the end of a call stays, as if it had been launched.
  const Node& node = *contents.producer;
  return node.op == &ir::ops::constrain ? node.operands.front() : value;
}

// What is made like a placeholder is one too, even if, like zeros, it does not depend on it.
ValuePtr absent_like(const ValuePtr& value, const ValuePtr& model) {
  if (!model->lineage.is_placeholder) return value;
  if (!value->lineage.is_transformed()) {
    check_not_escaped(OpScope::current_name(), *value);
    return placeholder_value(*value->type);
  }
  if (value->lineage.is_placeholder) return value;
  return record_values(ir::ops::shard_like, {value, model}).front();
}

Sharding fit(const Sharding& sharding, const Shape& shape) {
  if (sharding.shape() == shape) return sharding;
  const bool is_replicated = std::all_of(sharding.spec().begin(), sharding.spec().end(),
                                         [](const Split& split) { return split == Split{}; });
  return {sharding.mesh(), is_replicated ? Spec{} : sharding.spec(), shape,
          OpScope::current_name()};
}

}  // namespace

ValuePtr place(const ValuePtr& value, const Sharding& sharding) {
  check_not_escaped(OpScope::current_name(), *value);
  const Contents contents = contents_of(value);
  const bool is_promised = promised_layout(*resolve(value), contents) == sharding;

  // Under jit and grad the constraint must be a node, which the trace or the gradient can follow.
  if (value->lineage.is_transformed()) {
    if (is_promised && !value->original) return value;
  } else if (is_promised) {
    return value;
  } else if (contents.source) {
    return virtual_value(contents.source, sharding);
  } else if (contents.resident && satisfies(settled_layout(*contents.resident), sharding)) {
    if (value->lineage.mesh == sharding.mesh().all_stages()) return value;
    return resident_value(contents.resident, sharding.mesh());
  }
  return is_bound_elsewhere(*value, sharding.mesh()) ? move_to_devices(value, sharding)
                                                     : constrain(value, sharding);
}

ValuePtr place_like(const ValuePtr& given, const ValuePtr& model) {
  check_not_escaped(OpScope::current_name(), *model);
  const ValuePtr value = absent_like(given, model);
  if (const std::optional<Sharding> layout = final_layout(model)) return place(value, *layout);
  const std::optional<Mesh>& mesh = model->lineage.mesh;
  if (!mesh || !is_bound_elsewhere(*value, *mesh)) {
    return record_values(ir::ops::shard_like, {value, model}).front();
  }
  check_may_leave_devices(*value, *mesh);
  return place(value, resident_of(OpScope::current_name(), model)->sharding);
}

Tensor placeholder(const Shape& shape, DType dtype) {
  check_shape("placeholder", shape);
  return make_tensor({.value = placeholder_value({dtype, shape})});
}

Tensor placeholder(const Shape& shape, DType dtype, const Mesh& mesh, const Spec& spec) {
  return placeholder(shape, dtype, Sharding(mesh, spec, shape, "placeholder"));
}

Tensor placeholder(const Shape& shape, DType dtype, const Sharding& sharding) {
  const OpScope scope("placeholder");
  return shard(placeholder(shape, dtype), sharding);
}

Tensor mark_sharding(const Tensor& x, const Mesh& mesh, const Spec& spec) {
  return mark_sharding(x, Sharding(mesh, spec, x.shape(), "mark_sharding"));
}

Tensor mark_sharding(const Tensor& x, const Sharding& sharding) {
  const OpScope scope("mark_sharding");
  check_outside_shard_map("mark_sharding");
  const Sharding wanted = fit(sharding, x.shape());
  const Binding old = binding_of(x);
  if (old.annotation == wanted) return x;
  if (old.annotation) {
    fail<ShardingError>(
        "mark_sharding: the tensor of shape {} is already marked {}, and cannot also be {}. Use "
        "shard for a new tensor in that layout, or call clear_sharding first.",
        to_string(x.shape()), old.annotation->to_string(), wanted.to_string());
  }
  rebind(x, {place(old.value, wanted), wanted});
  return x;
}

Tensor clear_sharding(const Tensor& x) {
  const Binding old = binding_of(x);
  if (old.annotation) rebind(x, {.value = unplace(old.value)});
  return x;
}

Tensor shard(const Tensor& x, const Mesh& mesh, const Spec& spec) {
  return shard(x, Sharding(mesh, spec, x.shape(), "shard"));
}

Tensor shard(const Tensor& x, const Sharding& sharding) {
  const OpScope scope("shard");
  check_outside_shard_map("shard");
  const Sharding wanted = fit(sharding, x.shape());
  return make_tensor({place(value_of(x), wanted), wanted});
}

Tensor shard_like(const Tensor& a, const Tensor& b) {
  const OpScope scope("shard_like");
  if (a.shape() != b.shape()) {
    fail<ShapeError>("shard_like: the shapes {} and {} differ. Give tensors of one shape.",
                     to_string(a.shape()), to_string(b.shape()));
  }
  return make_tensor({.value = place_like(value_of(a), value_of(b))});
}

Tensor laid_out_like(const Tensor& value, const Tensor& model) {
  const OpScope scope("shard_like");
  const Binding like = binding_of(model);
  const ValuePtr given = value_of(value);
  const bool is_settled = like.annotation && is_exact(*like.annotation);
  return make_tensor({is_settled ? place(absent_like(given, like.value), *like.annotation)
                                 : place_like(given, like.value),
                      like.annotation});
}

void assign(Tensor& target, const Tensor& value) {
  const OpScope scope("assign");
  const std::optional<Sharding> annotation = target.annotation();
  ValuePtr fresh = value_of(value);
  if (annotation) fresh = place(fresh, *annotation);
  rebind(target, {std::move(fresh), annotation});
}

std::optional<Mesh> mesh_of(const Tensor& x) { return value_of(x)->lineage.mesh; }

Tensor to_mesh(const Tensor& x, const Mesh& mesh) {
  const OpScope scope("to_device");
  const ValuePtr value = value_of(x);
  if (value->lineage.mesh.value_or(Mesh()) == mesh) return make_tensor({.value = value});
  const Sharding open(mesh, Spec(x.ndim(), Split{.any = true}), x.shape(), "to_device");
  return make_tensor({.value = place(value, open)});
}

}  // namespace shardwise
