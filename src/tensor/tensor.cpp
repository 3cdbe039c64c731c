#include "shardwise/tensor.h"

#include <array>

#include "base/dtype.h"
#include "base/error.h"
#include "execution/consensus.h"
#include "execution/evaluate.h"
#include "execution/program_cache.h"
#include "lazy/handle.h"
#include "mesh/residence.h"
#include "tensor/host_arrays.h"
#include "tensor/record.h"

namespace shardwise {
namespace {

const char* name_or(const char* fallback) {
  return OpScope::current_name() != nullptr ? OpScope::current_name() : fallback;
}

}  // namespace

const Shape& Tensor::shape() const { return impl_->type->shape; }
DType Tensor::dtype() const { return impl_->type->dtype; }
int Tensor::ndim() const { return impl_->type->rank(); }
int64_t Tensor::size() const { return element_count(shape()); }
int64_t Tensor::nbytes() const { return impl_->type->bytes(); }

TensorState Tensor::state() const {
  const lazy::ValuePtr value = lazy::value_of(*this);
  if (value->is_donated) return TensorState::Donated;
  if (value->lineage.is_placeholder) return TensorState::Placeholder;
  const lazy::ResidentPtr resident = lazy::contents_of(value).resident;
  if (!resident) return TensorState::Pending;
  return resident->array->has_failed() ? TensorState::Failed : TensorState::Ready;
}

std::optional<Sharding> Tensor::annotation() const { return lazy::binding_of(*this).annotation; }

std::optional<Sharding> Tensor::sharding() const {
  const lazy::Binding binding = lazy::binding_of(*this);
  const lazy::ResidentPtr resident = lazy::contents_of(binding.value).resident;
  // The annotation remembers weights, and so carries over to other shapes.
  if (!resident || resident->sharding == binding.annotation) return binding.annotation;
  return resident->sharding;
}

void Tensor::read(void* out, const std::vector<int64_t>& byte_strides) const {
  const char* name = name_or("read");
  checked_type(name, {out, dtype(), shape(), byte_strides});
  const Ints dense = dense_strides(shape(), size_of(dtype()));
  const Ints& strides = byte_strides.empty() ? dense : byte_strides;
  auto* bytes = static_cast<std::byte*>(out);

  // Looking at a host array does not decide its layout.
  const lazy::ValuePtr value = lazy::value_of(*this);
  execution::check_has_value(name, *value);
  const auto source = lazy::contents_of(value).source;
  const std::optional<Mesh>& mesh = value->lineage.mesh;
  if (source && (!mesh || execution::awaits_its_stage(value)) && strides == dense) {
    if (size() > 0) source->read(whole_box(shape()), bytes);
    return;
  }
  const lazy::ResidentPtr resident = execution::resident_of(name, value);
  Backend& backend = execution::backend_of(resident->sharding.mesh());
  if (is_whole_in_every_process(resident->sharding.layout(), shape())) {
    return backend.download(resident->array, whole_box(shape()), bytes, strides);
  }
  const execution::Turn turn;
  execution::agree_on("read", resident->sharding.hash(), {{.resident = resident}});
  backend.gather(resident->array, bytes, strides);
}

Scalar Tensor::item() const {
  const OpScope scope("item");
  if (size() != 1) {
    fail<ShapeError>(
        "{}: the tensor has shape {}, and so {} elements. Index it, or reduce it, to one first.",
        OpScope::current_name(), shardwise::to_string(shape()), size());
  }
  return dispatch(dtype(), [&]<class T>(T element) {
    read(&element);
    if constexpr (std::is_class_v<T>) {
      return Scalar(static_cast<float>(element));
    } else {
      return Scalar(element);
    }
  });
}

std::vector<Shard> Tensor::shards() const {
  const lazy::ResidentPtr resident = execution::resident_of("shards", lazy::value_of(*this));
  const Layout& layout = resident->sharding.layout();
  const std::vector<int> positions = local_positions(layout.mesh);
  int64_t elements = 0;
  for (int position : positions) elements += layout.element_count(position);
  check_copy_fits("shards", *this, elements * size_of(dtype()));

  std::vector<Shard> result;
  for (int position : positions) {
    const Box box = layout.box(position);
    Shard& shard = result.emplace_back();
    shard.coordinate = layout.mesh.coordinate(position);
    for (const Range& range : box) shard.offset.push_back(range.begin);
    shard.shape = extents(box);
    shard.data = host_buffer("shards", {dtype(), shard.shape});
    execution::backend_of(resident->sharding.mesh())
        .download_shard(resident->array, position, shard.data.data());
  }
  return result;
}

Tensor Tensor::clone() const { return lazy::make_tensor(lazy::binding_of(*this)); }

std::string Tensor::to_string() const {
  const bool is_traced = lazy::value_of(*this)->lineage.trace != nullptr;
  const std::optional<Sharding> layout = sharding();
  return fmt::format("Tensor(shape={}, dtype={}, state={}{})", shardwise::to_string(shape()),
                     name_of(dtype()), is_traced ? "traced" : name_of(state()),
                     layout ? ", sharding=" + layout->to_string() : "");
}

std::string_view name_of(TensorState state) {
  constexpr std::array<std::string_view, 5> kNames = {"placeholder", "pending", "ready", "donated",
                                                      "failed"};
  return kNames.at(static_cast<size_t>(state));
}

}  // namespace shardwise
