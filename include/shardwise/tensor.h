#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "shardwise/dtype.h"
#include "shardwise/mesh.h"
#include "shardwise/sharding.h"

namespace shardwise {

// A number on the host. In an op it takes the dtype of the tensor that it meets.
class Scalar {
 public:
  using Value = std::variant<bool, int64_t, uint64_t, double>;

  Scalar(bool value) : value_(value) {}
  template <std::signed_integral T>
  Scalar(T value) : value_(static_cast<int64_t>(value)) {}
  template <std::unsigned_integral T>
  Scalar(T value) : value_(static_cast<uint64_t>(value)) {}
  template <std::floating_point T>
  Scalar(T value) : value_(static_cast<double>(value)) {}

  const Value& value() const { return value_; }

  template <class T>
  T as() const {
    return std::visit([](auto held) { return static_cast<T>(held); }, value_);
  }

 private:
  Value value_;
};

// An array in the caller's memory.
struct HostView {
  const void* data = nullptr;
  DType dtype = DType::Float32;
  Shape shape;
  std::vector<int64_t> byte_strides;  // empty for row-major
};

// A copy of what one device holds.
struct Shard {
  std::vector<int> coordinate;
  Shape offset;  // of its first element in the whole tensor
  Shape shape;
  std::vector<std::byte> data;  // row-major
};

enum class TensorState { Placeholder, Pending, Ready, Donated, Failed };

// As in Python: "pending", "ready".
std::string_view name_of(TensorState state);

// A handle to a lazily computed array and its annotation. Copies of a handle are one tensor, as two
// Python names for one object are; clone() makes another. Ops record a graph, and reading a value
// computes what it needs. Distinct tensors may be used from any thread.
class Tensor {
 public:
  struct Impl;
  explicit Tensor(std::shared_ptr<Impl> impl) : impl_(std::move(impl)) {}

  const Shape& shape() const;
  DType dtype() const;
  int ndim() const;
  int64_t size() const;
  int64_t nbytes() const;
  TensorState state() const;

  // What the user asked for.
  std::optional<Sharding> annotation() const;

  // The layout once it is known, else the annotation.
  std::optional<Sharding> sharding() const;

  // Writes the whole value to `out`, which has this shape and dtype; no strides means row-major.
  void read(void* out, const std::vector<int64_t>& byte_strides = {}) const;

  // The value of a tensor with one element.
  Scalar item() const;

  // This process's shards, in the mesh's row-major order.
  std::vector<Shard> shards() const;

  // Another tensor with this value and annotation. Nothing is copied until one of them changes.
  Tensor clone() const;

  // Takes the value of `source`, broadcast and cast, into the existing shards. Keeps its own
  // annotation, or takes the source's if it has none.
  Tensor& copy_(const Tensor& source);
  Tensor& copy_(const HostView& source);

  // Computes nothing.
  std::string to_string() const;

  // Not part of the stable interface.
  const std::shared_ptr<Impl>& impl() const { return impl_; }

 private:
  std::shared_ptr<Impl> impl_;
};

// A snapshot on the virtual device: nothing is uploaded until its layout is known.
Tensor asarray(const HostView& array);

// A tensor with a type, perhaps an annotation, and no memory, to compile with. Each has an identity
// of its own. What is computed from one is a placeholder too, and reading it is a StateError.
Tensor placeholder(const Shape& shape, DType dtype);
Tensor placeholder(const Shape& shape, DType dtype, const Mesh& mesh, const Spec& spec);
Tensor placeholder(const Shape& shape, DType dtype, const Sharding& sharding);

// Annotates `x` in place and returns it. ShardingError if it already has another annotation.
Tensor mark_sharding(const Tensor& x, const Mesh& mesh, const Spec& spec);
Tensor mark_sharding(const Tensor& x, const Sharding& sharding);
Tensor clear_sharding(const Tensor& x);

// A new annotated tensor with the value of `x`, from any layout on any mesh.
Tensor shard(const Tensor& x, const Mesh& mesh, const Spec& spec);
Tensor shard(const Tensor& x, const Sharding& sharding);

// From one array per device, in the mesh's order. Their sizes are the cuts.
Tensor from_shards(const std::vector<HostView>& arrays, const Mesh& mesh, const Spec& spec);

// The value of `a` in the layout of `b`, whatever that will be.
Tensor shard_like(const Tensor& a, const Tensor& b);

// Computes or uploads these tensors, and throws the failure of any. sync_all does so for every live
// pending tensor, but leaves failures for readers, and host arrays with no layout on the host.
void sync(const std::vector<Tensor>& tensors, bool wait = true);
void sync_all(bool wait = true);

// The layout of `x`, drawn as a grid.
std::string visualize(const Tensor& x);

}  // namespace shardwise
