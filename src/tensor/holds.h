#pragma once

#include <cstdint>

#include "tensor/value.h"

// Device memory that a background save keeps from being reused, and will let go of without any
// help. So a launch that does not fit beside it can wait, where it would otherwise be refused.
namespace shardwise::lazy {

// Must outlive the holder's reference to `resident`.
class Hold {
 public:
  explicit Hold(const Resident& resident);
  ~Hold();
  Hold(const Hold&) = delete;
  Hold& operator=(const Hold&) = delete;

 private:
  const Resident* resident_;
};

bool has_holds();

// Blocks until they take at most `bytes` of any device, not counting the memory of `in_use`.
void wait_for_holds(int64_t bytes = 0, const Values& in_use = {});

}  // namespace shardwise::lazy
