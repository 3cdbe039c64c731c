#pragma once

#include <atomic>
#include <condition_variable>
#include <mutex>
#include <vector>

#include "backends/cpu/exchange/remote.h"

namespace shardwise::cpu {

// Keeps the remote exchanges of a process moving. A thread that waits for an exchange polls the
// transport itself. While all workers are busy with kernels, a background thread polls it.
//
// The transport may write to a remote exchange's memory at any time, so one that fails or times out
// cannot be unwound: it ends the job with a PeerError.
class ProgressThread {
 public:
  // While one exists, a wait that times out blames those of these processes that are not waiting
  // themselves. In a pipeline, a stage's neighbour may only be passing the delay on.
  class Group {
   public:
    explicit Group(const std::vector<int>& processes) { instance().group_ = &processes; }
    ~Group() { instance().group_ = nullptr; }
    Group(const Group&) = delete;
    Group& operator=(const Group&) = delete;
  };

  // The first call starts its thread, which inherits the caller's cores.
  static ProgressThread& instance();

  // Starts one run of `remote`. `frame` must outlive that run.
  void start(RemoteTransfer& remote, const Frame& frame);

  // Blocks until `remote` has finished `runs` runs. Another thread may have yet to start the last.
  void wait(RemoteTransfer& remote, int64_t runs);

 private:
  ProgressThread();
  [[noreturn]] void serve();
  bool advance_all();

  std::mutex mutex_;
  std::condition_variable has_work_;
  std::vector<RemoteTransfer*> active_;
  Staging staging_;
  std::atomic<int> waiters_ = 0;
  std::atomic<const std::vector<int>*> group_ = nullptr;
};

}  // namespace shardwise::cpu
