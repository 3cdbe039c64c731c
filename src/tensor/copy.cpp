// Tensor::copy_, which writes into existing shards when nothing else can see them.
#include "base/error.h"
#include "shardwise/ops.h"
#include "tensor/backends.h"
#include "tensor/host_view.h"
#include "tensor/impl.h"
#include "tensor/placement.h"
#include "tensor/program_cache.h"
#include "tensor/record.h"
#include "tensor/transform_scope.h"

namespace shardwise {
namespace {

// The memory of `target`, if only that tensor refers to it and it is laid out as `annotation` asks.
lazy::ResidentPtr writable_memory(const Tensor& target, const std::optional<Sharding>& annotation) {
  if (lazy::TransformScope::is_active()) return nullptr;
  const auto lock = lazy::lock_graph();
  const lazy::ValuePtr& value = target.impl()->binding.value;
  const lazy::ResidentPtr& resident = value->contents.resident;
  if (value->lineage.is_placeholder) return nullptr;
  if (value.use_count() != 1 || resident.use_count() != 1) return nullptr;
  if (annotation && !lazy::satisfies(resident->sharding, *annotation)) return nullptr;
  return resident;
}

// `target` now stands for what has been written into `memory`.
void adopt(const Tensor& target, lazy::ResidentPtr memory,
           const std::optional<Sharding>& annotation) {
  std::optional<Mesh> mesh = annotation ? annotation->mesh() : mesh_of(target);
  lazy::rebind(target, {lazy::resident_value(std::move(memory), std::move(mesh)), annotation});
}

bool copy_in_place(const Tensor& target, const lazy::ValuePtr& value,
                   const std::optional<Sharding>& annotation) {
  const lazy::Contents from = lazy::contents_of(value);
  if (value->lineage.is_transformed() || value->lineage.is_placeholder) return false;
  if (!from.source && !from.resident) return false;
  lazy::ResidentPtr memory = writable_memory(target, annotation);
  if (!memory) return false;
  if (from.source) {
    lazy::backend_of(memory->sharding.mesh()).upload_into(*from.source, memory->array);
  } else {
    lazy::transfer_into(from.resident->array, memory->array);
  }
  adopt(target, std::move(memory), annotation);
  return true;
}

}  // namespace

Tensor& Tensor::copy_(const Tensor& source) {
  const OpScope scope("copy_");
  std::optional<Sharding> wanted = annotation();
  if (!wanted && source.shape() == shape()) wanted = source.annotation();

  Tensor fitted = source.dtype() == dtype() ? source : astype(source, dtype());
  if (fitted.shape() != shape()) fitted = broadcast_to(fitted, shape());
  lazy::ValuePtr value = lazy::value_of(fitted);
  lazy::check_not_escaped("copy_", *value);
  if (copy_in_place(*this, value, wanted)) return *this;

  if (wanted) {
    value = lazy::place(value, *wanted);
  } else if (mesh_of(*this) && !lazy::value_of(*this)->is_donated) {
    value = lazy::place_like(value, lazy::value_of(*this));
  }
  lazy::rebind(*this, {std::move(value), wanted});
  return *this;
}

Tensor& Tensor::copy_(const HostView& source) {
  const TensorType type = checked_type("copy_", source);
  if (type == *impl_->type) {
    const auto borrowed = borrow_host_array(type, source.data, source.byte_strides);
    if (copy_in_place(*this, lazy::virtual_value(borrowed), annotation())) return *this;
  }
  return copy_(asarray(source));
}

}  // namespace shardwise
