#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "backends/pjrt/api.h"
#include "backends/pjrt/compilation.h"
#include "backends/pjrt/module/module.h"

namespace shardwise::pjrt {

// A module, compiled for its devices.
struct Loaded {
  std::unique_ptr<abi::Executable, Api::Deleter<abi::DestroyExecutable>> executable;
  std::vector<int> devices;  // this process's, in the order of their replicas; there may be none
  bool spans_processes = false;
  size_t results = 0;
  std::optional<int64_t> peak_bytes;  // on one device, if the plugin gives a figure
};

// What a run gives each of the module's own devices.
struct Run {
  std::vector<std::vector<Buffer>> results;
  std::vector<Completion> ends;
};

// A plugin's devices, under our ids: device d is number d / P of process d % P. Any thread may call
// it. `op` starts error messages.
class Client {
 public:
  // All processes of a job make their clients in one order, and give equal `number`s.
  Client(const std::string& path, const PjrtBackend::Options& options, int number);

  const std::string& platform() const { return platform_; }
  int device_count() const { return static_cast<int>(devices_.size()); }

  // Those of device 0, so that all processes agree. The capability is 0 for any but an NVIDIA GPU.
  const std::string& device_kind() const { return device_kind_; }
  int compute_capability() const { return compute_capability_; }

  // What the plugin's allocator will hand out on a device of this process, if it says.
  std::optional<int64_t> memory_bytes() const { return memory_bytes_; }

  // Takes the executable from the disk cache if it is there, and otherwise leaves it there. It
  // waits for no other process.
  Loaded compile(std::string_view op, const Module& module,
                 std::optional<int64_t> memory_bytes = std::nullopt) const;

  // An executable as bytes, and back again. Each gives nothing if the plugin cannot do it.
  std::optional<std::string> serialize(const Loaded& loaded) const;
  std::optional<Loaded> deserialize(const Module& module, std::string_view bytes) const;

  // Does not wait. `arguments` has a list for each of the module's own devices.
  Run execute(std::string_view op, const Loaded& loaded,
              const std::vector<std::vector<abi::Buffer*>>& arguments) const;

  // Copies a dense block. Given `returned`, the buffer may instead be that very memory, which must
  // then stay until that event; it happens once the buffer is gone.
  Buffer upload(std::string_view op, int device, const TensorType& type, const std::byte* data,
                Completion* returned = nullptr) const;

  // Starts a copy to another device of this process. It is null if the plugin makes no such copies.
  Buffer copy(const Buffer& buffer, int device) const;

  // Happens once the buffer has been written.
  Completion ready(const Buffer& buffer) const;

  // Waits, then writes `bytes` bytes of the dense block, from `offset` on. That must be all of the
  // block unless the client can read parts.
  bool can_read_parts() const;
  void download(std::string_view op, const Buffer& buffer, const TensorType& type, int64_t offset,
                int64_t bytes, std::byte* out) const;

 private:
  struct Device {
    abi::Device* handle = nullptr;
    abi::Description* description = nullptr;
    int id = 0;
  };

  void list_devices(const std::string& path);
  void describe_devices();
  Unloaded unloaded_of(const Loaded& loaded) const;

  const Api& api_;
  std::string store_prefix_;
  std::unique_ptr<abi::Client, Api::Deleter<abi::DestroyClient>> client_;
  std::string platform_;
  std::vector<Device> devices_;
  std::string device_kind_;
  int compute_capability_ = 0;
  std::optional<int64_t> memory_bytes_;
  std::string identity_;  // of the plugin and its devices, for the keys of the disk cache
};

bool is_own_device(int device);

}  // namespace shardwise::pjrt
