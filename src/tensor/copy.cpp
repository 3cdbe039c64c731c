// Tensor::copy_, which writes into existing shards when nothing else can see them.
#include "tensor/copy.h"

#include "base/error.h"
#include "base/job.h"
#include "execution/backends.h"
#include "execution/consensus.h"
#include "execution/ownership.h"
#include "execution/program_cache.h"
#include "lazy/handle.h"
#include "lazy/layouts.h"
#include "lazy/scopes.h"
#include "shardwise/ops.h"
#include "tensor/annotation.h"
#include "tensor/host_arrays.h"
#include "tensor/record.h"

namespace shardwise {

using namespace lazy;
using namespace execution;

ResidentPtr writable_memory(const Tensor& target, const std::optional<Sharding>& annotation) {
  if (TransformScope::is_active()) return nullptr;
  const auto lock = lock_graph();
  ResidentPtr resident = exclusive_memory(target);
  if (resident && annotation && !satisfies(resident->sharding, *annotation)) return nullptr;
  return resident;
}

void overwrite(const Tensor& target, const Resident& memory, const Contents& from,
               const std::optional<Sharding>& annotation) {
  if (from.source) {
    backend_of(memory.sharding.mesh()).upload_into(*from.source, memory.array);
  } else {
    transfer_into(from.resident->array, memory.array);
  }
  const bool is_provisional = settled_layout(memory) != memory.sharding;
  auto written = std::make_shared<const Resident>(
      Resident{memory.array, memory.sharding, content_id_of(from), is_provisional});
  std::optional<Mesh> mesh = annotation ? annotation->mesh() : mesh_of(target);
  rebind(target, {resident_value(std::move(written), std::move(mesh)), annotation});
}

namespace {

bool copy_in_place(const Tensor& target, const ValuePtr& value,
                   const std::optional<Sharding>& annotation) {
  const Contents from = contents_of(value);
  if (value->lineage.is_transformed() || value->lineage.is_placeholder) return false;
  if (!from.source && !from.resident) return false;
  if (TransformScope::is_active() || target.state() == TensorState::Placeholder ||
      !contents_of(value_of(target)).resident) {
    return false;
  }
  const Turn turn;
  const ResidentPtr memory = writable_memory(target, annotation);
  // Another process may hold a clone, and must then record the same ops as this one.
  if ((is_in_job() && !all_agree("copy_", {from}, memory != nullptr)) || !memory) return false;
  overwrite(target, *memory, from, annotation);
  return true;
}

}  // namespace

Tensor& Tensor::copy_(const Tensor& source) {
  const OpScope scope("copy_");
  std::optional<Sharding> wanted = annotation();
  if (!wanted && source.shape() == shape()) wanted = source.annotation();

  Tensor fitted = source.dtype() == dtype() ? source : astype(source, dtype());
  if (fitted.shape() != shape()) fitted = broadcast_to(fitted, shape());
  ValuePtr value = value_of(fitted);
  check_not_escaped("copy_", *value);
  if (copy_in_place(*this, value, wanted)) return *this;

  if (wanted) {
    value = place(value, *wanted);
  } else if (mesh_of(*this) && !value_of(*this)->is_donated) {
    value = place_like(value, value_of(*this));
  }
  rebind(*this, {std::move(value), wanted});
  return *this;
}

Tensor& Tensor::copy_(const HostView& source) {
  const TensorType type = checked_type("copy_", source);
  if (type == *impl_->type) {
    const auto borrowed = borrow_host_array(type, source.data, source.byte_strides);
    if (copy_in_place(*this, virtual_value(borrowed), annotation())) return *this;
  }
  return copy_(asarray(source));
}

}  // namespace shardwise
