#pragma once

#include <cstdint>
#include <vector>

#include "backends/cpu/threads/topology.h"

// The processes of a job divide the cores of their machines among themselves, once.
namespace shardwise::cpu {

// What a process tells the others about the cores that it may use.
struct CoreRequest {
  uint64_t cores_id = 0;  // equal for processes that may use the same cores of one machine
  int cores = 1;
  uint64_t quota_id = 0;  // equal for processes that draw on one control group's quota
  int quota = 0;          // how many cores the quota pays for; 0 if there is none
};

// The share of `cores` for process `own`. Processes that may use the same cores divide them, and so
// do those that have one quota. All get as many as the one with the fewest, since replicas must be
// computed by equal teams. Under a quota that pays for fewer cores than the process may use, its
// share runs anywhere, since other groups would choose the same ones.
//
//   8 cores, shared by processes 0 and 1, and 6 for process 2 alone: 0-3, 4-7, and 0-3.
std::vector<Core> share_of(const std::vector<Core>& cores, const std::vector<CoreRequest>& requests,
                           int own);

struct CoreShare {
  std::vector<Core> cores;    // for this process's workers
  int vector_lanes = 0;       // process 0's, so that all compile the same Programs
  double link_bandwidth = 0;  // between processes, if there are several
};

// In a job, the first call waits until every other process has made its own.
const CoreShare& core_share();

}  // namespace shardwise::cpu
