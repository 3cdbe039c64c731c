#pragma once

#include <mutex>
#include <unordered_map>

#include "backends/pjrt/pjrt_array.h"
#include "backends/pjrt/sends.h"

namespace shardwise::pjrt {

// Hands each run to the plugin on the calling thread, without waiting, so that devices are never
// idle between runs. The queue's thread then waits for the runs in turn, and marks their results.
//
// A pipeline is many runs, which the queue's thread hands over itself. Only another pipeline can be
// queued behind it; any other run waits until it has ended.
class PluginBackend final : public Backend {
 public:
  PluginBackend(const std::string& path, const PjrtBackend::Options& options, int number);

  int device_count() const { return client_.device_count(); }

  const Target& target() const override { return target_; }
  ArrayPtr upload(const HostSource& source, const Layout& layout) override;
  void upload_into(const HostSource& source, const ArrayPtr& destination) override;
  void download(const ArrayPtr& array, const Box& box, std::byte* out,
                const Ints& byte_strides) override;
  void gather(const ArrayPtr& array, std::byte* out, const Ints& byte_strides) override;
  void download_shard(const ArrayPtr& array, int position, std::byte* out) override;
  ArrayPtr transfer(const ArrayPtr& source, const Layout& layout) override;
  void transfer_into(const ArrayPtr& source, const ArrayPtr& destination) override;
  std::shared_ptr<Executable> load(std::shared_ptr<const Program> program) override;
  void compile(Executable& executable) override;
  std::vector<ArrayPtr> launch(const std::shared_ptr<Executable>& executable,
                               std::vector<ArrayPtr> inputs,
                               std::vector<std::byte> packed) override;
  void wait_for_turn(Executable& executable) override;
  std::vector<ArrayPtr> launch(const std::shared_ptr<const LoadedPipeline>& loaded,
                               std::vector<ArrayPtr> inputs,
                               std::vector<std::byte> packed) override;
  void wait_for_turn(const LoadedPipeline& loaded) override;
  void wait_for_queue(int unfinished) override;

  // `load`, for a Program that the plugin is to schedule within that many bytes on a device.
  std::shared_ptr<Executable> load_within(std::shared_ptr<const Program> program,
                                          std::optional<int64_t> memory_limit);

 private:
  struct Transfer;
  struct TransferSlot;
  class Ending;

  ArrayPtr new_array(const TensorType& type, const Layout& layout);
  void move(const ArrayPtr& source, const ArrayPtr& destination, bool reuses);
  std::shared_ptr<const Transfer> transfer_for(const Array& source, const Array& destination,
                                               bool reuses);
  std::shared_ptr<TransferSlot> slot_for(const Digest& key);

  // Waits while too many runs, or any pipeline, are unfinished.
  std::unique_lock<std::mutex> lock_for_dispatch();

  // Under that lock, runs `loaded`, and gives its first results to the outputs of `ending`.
  void dispatch(const Loaded& loaded, const std::vector<std::vector<abi::Buffer*>>& arguments,
                std::unique_ptr<Ending> ending);

  Client client_;
  Target target_;
  Sender sender_{client_};
  WorkQueue queue_;

  std::mutex dispatch_mutex_;  // gives the plugin and the queue one order
  std::atomic<Event> dispatched_ = 0;
  std::atomic<Event> last_pipeline_ = 0;

  std::mutex transfers_mutex_;
  std::unordered_map<Digest, std::shared_ptr<TransferSlot>, DigestHash> transfers_;
};

}  // namespace shardwise::pjrt
