#include "backends/cpu/threads/core_sharing.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <fstream>
#include <map>
#include <sstream>
#include <string>

#include "base/error.h"
#include "base/hash.h"
#include "base/job.h"
#include "base/shape.h"
#include "runtime/machine.h"
#include "runtime/processes/link_speed.h"
#include "runtime/processes/rendezvous.h"
#include "shardwise/mesh.h"

namespace shardwise {
namespace cpu {
namespace {

// Containers on one machine have host names of their own, but share the kernel's boot id.
std::string machine_id() {
  std::string id;
  if (std::ifstream("/proc/sys/kernel/random/boot_id") >> id) return id;
  std::array<char, 256> name{};
  gethostname(name.data(), name.size() - 1);
  return name.data();
}

uint64_t id_of(const std::vector<Core>& cores) {
  Hasher hasher;
  hasher.add(machine_id());
  for (const Core& core : cores) hasher.add(Ints(core.cpus.begin(), core.cpus.end()));
  return hasher.hash();
}

CoreShare settle() {
  const std::vector<Core>& cores = machine_cores();
  const CgroupLimits limits = read_cgroup_limits();
  const std::string mine = fmt::format("{} {} {} {} {}", id_of(cores), cores.size(),
                                       Hasher().add(machine_id()).add(limits.cpus_group).hash(),
                                       limits.cpus.value_or(0), vector_lanes());
  std::vector<CoreRequest> requests;
  std::vector<int> lanes;
  for (const std::string& answer : rendezvous(Channel::Cores, "the start of the job", mine)) {
    CoreRequest& request = requests.emplace_back();
    std::istringstream(answer) >> request.cores_id >> request.cores >> request.quota_id >>
        request.quota >> lanes.emplace_back();
  }
  return {share_of(cores, requests, process_index()), lanes.front(),
          process_count() > 1 ? measure_link_bandwidth() : 0};
}

[[maybe_unused]] const bool kSettledAtStart = (set_job_start([] { core_share(); }), true);

}  // namespace

std::vector<Core> share_of(const std::vector<Core>& cores, const std::vector<CoreRequest>& requests,
                           int own) {
  std::map<uint64_t, int> sharers;
  std::map<uint64_t, int> payers;
  int before_own = 0;
  for (int process = 0; process < std::ssize(requests); ++process) {
    if (process == own) before_own = sharers[requests[own].cores_id];
    ++sharers[requests[process].cores_id];
    ++payers[requests[process].quota_id];
  }
  const CoreRequest& mine = requests[own];
  int count = mine.cores;
  for (const CoreRequest& request : requests) {
    count = std::min(count, request.cores / sharers[request.cores_id]);
    if (request.quota > 0) count = std::min(count, request.quota / payers[request.quota_id]);
  }
  count = std::max(count, 1);
  const int each = mine.cores / sharers[mine.cores_id];
  if (each == 0 || (mine.quota > 0 && mine.quota < mine.cores)) return std::vector<Core>(count);
  const auto first = cores.begin() + int64_t{before_own} * each;
  return {first, first + count};
}

const CoreShare& core_share() {
  static const auto& settled = *new CoreShare(settle());  // outlives threads at exit
  return settled;
}

}  // namespace cpu

int device_count() { return static_cast<int>(cpu::core_share().cores.size()) * process_count(); }

}  // namespace shardwise
