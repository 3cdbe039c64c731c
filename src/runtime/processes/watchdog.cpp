#include "runtime/processes/watchdog.h"

#include <algorithm>
#include <map>
#include <mutex>
#include <optional>
#include <thread>

#include "base/error.h"
#include "base/job.h"
#include "runtime/processes/peers.h"
#include "runtime/processes/roll_call.h"

namespace shardwise {
namespace {

using Clock = std::chrono::steady_clock;

constexpr std::chrono::milliseconds kRollCallPeriod{500};

// All waits have the same limit, so a new wait never expires before the watching thread next wakes,
// and nobody has to wake that thread.
class Waits {
 public:
  Waits() {
    std::thread([this] { watch(); }).detach();
  }

  int64_t add(const char* op, const std::vector<int>* processes = nullptr) {
    const std::lock_guard lock(mutex_);
    waits_[++tickets_] = {op, processes, Clock::now() + limit_};
    return tickets_;
  }

  void remove(int64_t ticket) {
    const std::lock_guard lock(mutex_);
    waits_.erase(ticket);
  }

 private:
  struct Wait {
    const char* op = nullptr;
    const std::vector<int>* processes = nullptr;  // of a pipeline
    Clock::time_point deadline;
  };

  [[noreturn]] void watch() try {
    while (true) {
      std::this_thread::sleep_until(std::min(next_deadline(), Clock::now() + kRollCallPeriod));
    }
  } catch (const PeerError& error) {
    end_job(error);
  }

  Clock::time_point next_deadline() {
    const std::lock_guard lock(mutex_);
    if (waits_.empty()) return Clock::now() + limit_;
    const Wait& oldest = waits_.begin()->second;
    std::optional<RollCall> roll_call;
    if (oldest.processes != nullptr) {
      roll_call.emplace(*oldest.processes, Channel::Plugins, oldest.op).answer_if_called();
    }
    if (oldest.deadline > Clock::now()) return oldest.deadline;
    if (const std::vector<int> missing = roll_call ? roll_call->call() : std::vector<int>();
        !missing.empty()) {
      end_job(PeerError(fmt::format(
          "{}: {} has waited for {} {}. Look for a host that is stuck or cut off, or raise the "
          "limit.",
          oldest.op, name_processes({process_index()}), name_processes(missing),
          Patience::describe_limit())));
    }
    end_job(PeerError(fmt::format(
        "{}: {} has waited {} for a run that it shares with other processes. Look for one "
        "that is stuck or cut off; or raise the limit, if one run takes that long.",
        oldest.op, name_processes({process_index()}), Patience::describe_limit())));
  }

  const Clock::duration limit_ = Patience::limit();
  std::mutex mutex_;
  std::map<int64_t, Wait> waits_;  // by ticket, and so by deadline
  int64_t tickets_ = 0;
};

Waits& waits() {
  static auto& instance = *new Waits;  // outlives threads at exit
  return instance;
}

}  // namespace

Watchdog::Watchdog(const char* op, bool is_armed) : ticket_(is_armed ? waits().add(op) : 0) {}

Watchdog::Watchdog(const std::vector<int>& processes)
    : ticket_(processes.empty() ? 0 : waits().add("pipeline", &processes)) {}

Watchdog::~Watchdog() {
  if (ticket_ != 0) waits().remove(ticket_);
}

}  // namespace shardwise
