#pragma once

#include <atomic>
#include <cstdint>
#include <future>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "formats/checkpoint_writer.h"

namespace shardwise::formats {

// A background save, or none. For any thread.
class RunningSave {
 public:
  void set(std::shared_future<void> end);

  // Blocks until it has ended, and gives its outcome. A forked child has none to wait for.
  std::shared_future<void> wait() const;

 private:
  mutable std::mutex mutex_;
  std::shared_future<void> end_;
  std::atomic<int> process_id_ = 0;
};

// The checkpoints of one run, by step: what CheckpointManager is, in C++ and in Python.
class CheckpointSeries {
 public:
  CheckpointSeries(const std::string& folder, std::optional<int64_t> keep);
  ~CheckpointSeries();
  CheckpointSeries(const CheckpointSeries&) = delete;
  CheckpointSeries& operator=(const CheckpointSeries&) = delete;

  void save(int64_t step, Contents contents);
  void wait();
  std::vector<int64_t> steps() const;
  Stored open(std::optional<int64_t> step) const;

 private:
  fs::path folder_;
  std::optional<int64_t> keep_;
  RunningSave running_;  // until wait() has seen it end
};

}  // namespace shardwise::formats
