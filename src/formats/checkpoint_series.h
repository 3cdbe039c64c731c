#pragma once

#include <cstdint>
#include <future>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "formats/checkpoint_writer.h"

namespace shardwise::formats {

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
  // Waits until this series has no save running, and leaves a failure for wait().
  std::shared_future<void> settle() const;

  fs::path folder_;
  std::optional<int64_t> keep_;

  mutable std::mutex mutex_;
  std::shared_future<void> running_;  // until wait() has seen it end
  int process_id_ = 0;                // that started it: a forked child has no such thread
};

}  // namespace shardwise::formats
