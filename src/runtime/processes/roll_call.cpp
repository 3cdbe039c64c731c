#include "runtime/processes/roll_call.h"

#include <chrono>
#include <thread>
#include <utility>

#include "base/error.h"
#include "base/job.h"
#include "runtime/processes/peers.h"

namespace shardwise {
namespace {

constexpr std::chrono::seconds kTimeToAnswer{2};
constexpr int kFirstTag = 8;  // one for each channel
static_assert(kFirstTag + static_cast<int>(Channel::Cores) < kStageTag);

}  // namespace

void lose_touch(const std::string& place, int process, const std::exception& error) {
  break_job(fmt::format("{}: {} lost touch with {}: {}. See that host's log.", place,
                        name_processes({process_index()}), name_processes({process}),
                        error.what()));
}

RollCall::RollCall(std::vector<int> processes, Channel channel, std::string place)
    : processes_(std::move(processes)),
      tag_(kFirstTag + static_cast<int>(channel)),
      place_(std::move(place)) {}

template <class Action>
void RollCall::for_each_other(Action action) const {
  Transport& peers = transport();
  for (const int process : processes_) {
    try {
      if (process != process_index()) action(peers, process);
    } catch (const std::runtime_error& error) {
      lose_touch(place_, process, error);
    }
  }
}

void RollCall::answer() {
  static auto& present = *new std::string("present");  // outlives the messages
  if (std::exchange(has_answered_, true)) return;
  for_each_other([&](Transport& peers, int to) { peers.send(to, tag_, buffer_of(present)); });
}

std::vector<int> RollCall::silent_processes() const {
  std::vector<int> silent;
  for_each_other([&](Transport& peers, int from) {
    if (!peers.peek(from, tag_)) silent.push_back(from);
  });
  return silent;
}

void RollCall::answer_if_called() {
  if (silent_processes().size() + 1 < processes_.size()) answer();
}

std::vector<int> RollCall::call() {
  answer();
  const auto deadline = std::chrono::steady_clock::now() + kTimeToAnswer;
  std::vector<int> missing = silent_processes();
  while (!missing.empty() && std::chrono::steady_clock::now() < deadline) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
    missing = silent_processes();
  }
  return missing;
}

}  // namespace shardwise
