#include "backends/cpu/exchange/progress_thread.h"

#include <algorithm>
#include <optional>
#include <thread>

#include "base/error.h"
#include "runtime/notifier.h"
#include "runtime/processes/peers.h"
#include "runtime/processes/roll_call.h"

namespace shardwise::cpu {
namespace {

// A fast network takes about this long to empty a socket's buffer.
constexpr std::chrono::microseconds kPollPeriod{500};

}  // namespace

ProgressThread& ProgressThread::instance() {
  static auto& progress_thread = *new ProgressThread;  // its thread outlives main
  return progress_thread;
}

ProgressThread::ProgressThread() {
  std::thread([this] { serve(); }).detach();
}

void ProgressThread::start(RemoteTransfer& remote, const Frame& frame) {
  const std::lock_guard lock(mutex_);
  remote.begin(frame);
  ++remote.runs_begun;
  active_.push_back(&remote);
  advance_all();
  has_work_.notify_one();
}

void ProgressThread::wait(RemoteTransfer& remote, int64_t runs) try {
  ++waiters_;
  Patience patience(kPeerPatience);
  std::optional<RollCall> roll_call;
  auto checked = std::chrono::steady_clock::now();
  for (int64_t seen = -1; remote.runs_finished < runs;) {
    if (const std::unique_lock lock(mutex_, std::try_to_lock); lock && advance_all()) continue;
    if (const int64_t now = remote.advances; now != seen) {
      seen = now;
      patience.renew();
    }
    if (group_ != nullptr && std::chrono::steady_clock::now() - checked > kInterruptPeriod) {
      if (!roll_call) roll_call.emplace(*group_, Channel::Queue, "pipeline");
      roll_call->answer_if_called();
      checked = std::chrono::steady_clock::now();
    }
    if (patience.pause() || remote.runs_begun < runs || remote.advances != seen) continue;
    const std::lock_guard lock(mutex_);
    if (remote.runs_finished >= runs) break;
    std::vector<int> missing = roll_call ? roll_call->call() : std::vector<int>();
    if (missing.empty()) missing = remote.awaited_processes();
    end_job(PeerError(fmt::format(
        "{} has waited for {} {}. Look for a host that is stuck or cut off, or raise the limit.",
        remote.subject(), name_processes(missing), Patience::describe_limit())));
  }
  --waiters_;
} catch (const PeerError& error) {
  end_job(error);
}

void ProgressThread::serve() {
  std::unique_lock lock(mutex_);
  for (bool has_moved = false;;) {
    has_work_.wait(lock, [&] { return !active_.empty(); });
    // A receive of a pipeline is open for most of a step, and each poll takes time from a task.
    const bool is_urgent = std::ranges::any_of(active_, &RemoteTransfer::is_urgent);
    lock.unlock();
    if (!has_moved) std::this_thread::sleep_for(is_urgent ? kPollPeriod : 4 * kPollPeriod);
    while (waiters_ > 0) std::this_thread::sleep_for(4 * kPollPeriod);
    lock.lock();
    has_moved = advance_all();
  }
}

bool ProgressThread::advance_all() {
  bool has_moved = false;
  std::erase_if(active_, [&](RemoteTransfer* remote) {
    try {
      if (!remote->advance(staging_)) return false;
    } catch (const PeerError& error) {
      end_job(error);
    } catch (const std::exception& error) {
      end_job(PeerError(fmt::format("{} lost touch with {}: {}. See that host's log.",
                                    remote->subject(), name_processes(remote->awaited_processes()),
                                    error.what())));
    }
    has_moved = true;
    ++remote->advances;
    if (!remote->is_finished()) return false;
    ++remote->runs_finished;  // from here on, its owner may destroy it
    return true;
  });
  return has_moved;
}

}  // namespace shardwise::cpu
