#pragma once

#include <memory>
#include <string>
#include <vector>

#include "backends/pjrt/api.h"
#include "backends/pjrt/module/module.h"

namespace shardwise::pjrt {

// A module, compiled for its devices.
struct Loaded {
  std::unique_ptr<abi::Executable, Api::Deleter<abi::DestroyExecutable>> executable;
  std::vector<int> devices;  // this process's, in the order of their replicas; there may be none
  size_t results = 0;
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

  Loaded compile(std::string_view op, const Module& module) const;

  // Does not wait. `arguments` has a list for each of the module's own devices.
  Run execute(std::string_view op, const Loaded& loaded,
              const std::vector<std::vector<abi::Buffer*>>& arguments) const;

  // Copies a dense block. Given `returned`, the buffer may instead be that very memory, which must
  // then stay until that event; it happens once the buffer is gone.
  Buffer upload(std::string_view op, int device, const TensorType& type, const std::byte* data,
                Completion* returned = nullptr) const;

  // Waits, then writes `bytes` bytes of the dense block, from `offset` on.
  void download(std::string_view op, const Buffer& buffer, const TensorType& type, int64_t offset,
                int64_t bytes, std::byte* out) const;

 private:
  struct Device {
    abi::Device* handle = nullptr;
    int id = 0;
  };

  void list_devices(const std::string& path);

  const Api& api_;
  std::string store_prefix_;
  std::unique_ptr<abi::Client, Api::Deleter<abi::DestroyClient>> client_;
  std::string platform_;
  std::vector<Device> devices_;
};

bool is_own_device(int device);

}  // namespace shardwise::pjrt
