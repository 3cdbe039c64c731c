#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

namespace shardwise {

// A machine that is not here. A mesh on it can be planned for, but runs nothing. Rates are per
// device and second, and in bytes where they are not flops.
struct Hardware {
  double flops = 0;
  double memory_bandwidth = 0;
  int64_t devices_per_host = 0;
  double intra_host = 0;  // received from devices of the same host
  double inter_host = 0;

  // Of named hardware: its name, and the bytes that a program may use on one device.
  std::string name;
  int64_t memory = 0;

  // Hosts of eight NVIDIA GPUs: "a100", "a100-40gb", "h100", "h200" or "b200". Programs for them
  // are those that the CUDA plugin would get. ShardingError for any other name.
  static Hardware named(std::string_view name);

  std::string to_string() const;
  bool operator==(const Hardware&) const = default;
};

// The devices of a PJRT plugin, such as GPUs. A cheap handle: copies are the same backend.
class PjrtBackend {
 public:
  using Options = std::map<std::string, std::variant<bool, int64_t, double, std::string>>;

  // The path of a plugin's library, or the name of an installed one: "cpu", "cuda". `options` are
  // the plugin's own.
  explicit PjrtBackend(const std::string& path_or_name, const Options& options = {});

  const std::string& to_string() const { return description_; }
  bool operator==(const PjrtBackend& other) const { return impl_ == other.impl_; }

  // Not part of the stable interface.
  struct Impl;
  const std::shared_ptr<Impl>& impl() const { return impl_; }

 private:
  std::shared_ptr<Impl> impl_;
  std::string description_;  // differs between backends that differ
};

// A grid of devices with named axes. A cheap value: it starts no thread and allocates no device
// memory. A device's *position* is its row-major place in the grid, which is its index in
// devices().
//
//   Mesh mesh({{"data", 2}, {"model", 3}});   // position 4 has the coordinate (1, 1)
class Mesh {
 public:
  struct Axis {
    std::string name;
    int64_t size = 1;
    bool operator==(const Axis&) const = default;
  };

  // The part [begin, end) of one axis.
  struct AxisRange {
    std::string name;
    int64_t begin = 0;
    int64_t end = 0;
  };

  // No axes, and device 0 alone.
  Mesh();

  // `devices` are distinct ids in row-major order; the default is 0, 1, 2, ... They are this
  // machine's, unless there is a `backend`.
  explicit Mesh(std::vector<Axis> axes, std::optional<std::vector<int>> devices = std::nullopt,
                const std::optional<Hardware>& backend = std::nullopt);
  Mesh(std::vector<Axis> axes, std::optional<std::vector<int>> devices, const PjrtBackend& backend);

  const std::vector<Axis>& shape() const;
  int size() const;
  const std::vector<int>& devices() const;
  const std::optional<Hardware>& backend() const;
  const std::optional<PjrtBackend>& plugin() const;

  // The same mesh as a pipeline, whose *stages* lie along that axis. A tensor on it lives on one
  // stage, which the compiler picks, and work runs where its weights are. Python's `stages`.
  Mesh with_stages(const std::string& axis) const;

  // The name of that axis, or an empty string.
  const std::string& stages() const;

  // For one stage of a pipeline: its index. A `submesh` of one stage is that stage.
  std::optional<int> stage() const;

  // The pipeline that this mesh is one stage of, or else the mesh itself.
  const Mesh& all_stages() const;

  // The index of the axis of that name; ShardingError if there is none.
  int axis_index(const std::string& name) const;

  std::vector<int> coordinate(int position) const;
  std::vector<std::vector<int>> coordinates() const;

  // The same axes over fewer devices. Axes that are not named stay whole.
  Mesh submesh(const std::vector<AxisRange>& ranges) const;

  // The same devices, in the same order, under other axes, of which none has stages.
  Mesh reshape(std::vector<Axis> axes) const;

  // Whether one Program can span both meshes: the same devices of one backend, in the same order.
  // A whole pipeline has the same devices as no other mesh.
  bool has_same_devices(const Mesh& other) const;

  uint64_t hash() const;
  std::string to_string() const;
  bool operator==(const Mesh& other) const;

 private:
  struct Data;
  explicit Mesh(Data data);

  std::shared_ptr<const Data> data_;
};

// How many devices the hardware suggests. Any mesh runs on the CPU, whatever this says.
int device_count();

}  // namespace shardwise
