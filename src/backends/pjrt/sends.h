#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <unordered_map>
#include <vector>

#include "backends/pjrt/client.h"
#include "base/hash.h"
#include "runtime/loaded_pipeline.h"

namespace shardwise::pjrt {

// Takes buffers from one stage of a pipeline to another, never by way of the host.
//
// Inside a process, that is the plugin's own copy from device to device, which goes on beside the
// work of both. Between processes, or if the plugin has no such copy, it is a collective permute,
// which each of the two stages runs in its turn.
class Sender {
 public:
  explicit Sender(const Client& client) : client_(client) {}

  // Compiles what this transfer will need. Any thread may call it.
  void prepare(const LoadedPipeline& loaded, const Pipeline::Transfer& transfer);

  // A permute that has started, and the executables that it needs until it ends.
  struct Started {
    std::vector<Completion> ends;
    std::shared_ptr<const void> code;
  };

  // As StageDevices::send. It returns nothing for copies, which the plugin orders by itself.
  std::optional<Started> send(const LoadedPipeline& loaded, const Pipeline::Transfer& transfer,
                              const std::vector<ArrayPtr>& sources,
                              const std::vector<ArrayPtr>& results);

 private:
  struct Permute {
    Loaded permute;
    Loaded blanks;  // the arguments of the devices that receive
  };

  bool copies(const Mesh& from, const Mesh& to) const;
  bool try_to_copy(const Mesh& from, const Mesh& to, const std::vector<ArrayPtr>& sources,
                   const std::vector<ArrayPtr>& results);
  std::shared_ptr<const Permute> permute_for(const LoadedPipeline& loaded,
                                             const Pipeline::Transfer& transfer);

  const Client& client_;
  std::atomic<bool> has_copies_ = true;  // until the plugin refuses one
  std::mutex mutex_;
  std::unordered_map<Digest, std::shared_ptr<const Permute>, DigestHash> permutes_;
};

}  // namespace shardwise::pjrt
