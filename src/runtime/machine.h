#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace shardwise {

// The tightest limits of a process's control groups and their ancestors, version 1 or 2.
struct CgroupLimits {
  std::optional<int64_t> memory_bytes;
  std::optional<int> cpus;  // the quota of processor time, rounded up
};

CgroupLimits read_cgroup_limits(const std::string& membership_file = "/proc/self/cgroup",
                                const std::string& mount = "/sys/fs/cgroup");

// The most memory that this process can have: the machine's, or its control group's limit.
int64_t machine_memory_bytes();

}  // namespace shardwise
