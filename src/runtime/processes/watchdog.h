#pragma once

#include <cstdint>
#include <vector>

namespace shardwise {

// Bounds a wait for other processes that can be neither polled nor cancelled, such as one inside a
// plugin. If this object lives for SHARDWISE_TIMEOUT, the job ends with a PeerError that starts
// with `op`, which must be a literal. One that is not armed does nothing.
class Watchdog {
 public:
  Watchdog(const char* op, bool is_armed);

  // For a wait in a pipeline of these processes, if there are any. The error names those that are
  // not waiting themselves.
  explicit Watchdog(const std::vector<int>& processes);

  ~Watchdog();
  Watchdog(const Watchdog&) = delete;
  Watchdog& operator=(const Watchdog&) = delete;

 private:
  int64_t ticket_ = 0;  // 0 if it is not armed
};

}  // namespace shardwise
