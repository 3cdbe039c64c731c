#include "runtime/processes/link_speed.h"

#include <fmt/format.h>

#include <chrono>
#include <cstdlib>
#include <string>

#include "base/error.h"
#include "base/job.h"
#include "runtime/interrupt.h"
#include "runtime/notifier.h"
#include "runtime/processes/peers.h"
#include "runtime/processes/rendezvous.h"

namespace shardwise {
namespace {

constexpr int64_t kMessageBytes = int64_t{8} << 20;

void wait_for(Transport::Request request, int other) {
  for (Patience patience(kPeerPatience); !transport().is_done(request);) {
    if (patience.pause()) continue;
    end_job(PeerError(fmt::format(
        "the start of the job: {} has waited for {} {}. Look for a host that is stuck or cut off.",
        name_processes({process_index()}), name_processes({other}), Patience::describe_limit())));
  }
}

// There and back, from the first process.
double round_trip_seconds(std::string& message) {
  const bool is_first = process_index() == 0;
  const int other = is_first ? process_count() - 1 : 0;
  const auto start = std::chrono::steady_clock::now();
  for (const bool sends : {is_first, !is_first}) {
    wait_for(sends ? transport().send(other, kStageTag, buffer_of(message))
                   : transport().receive(other, kStageTag, buffer_of(message)),
             other);
  }
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

}  // namespace

double measure_link_bandwidth() {
  const InterruptPause pause;
  std::string mine;
  if (process_index() == 0 || process_index() == process_count() - 1) {
    std::string message(kMessageBytes, '\0');
    round_trip_seconds(message);  // connects, and opens the window
    mine = std::to_string(static_cast<int64_t>(2 * kMessageBytes / round_trip_seconds(message)));
  }
  return std::stod(rendezvous(Channel::Cores, "the start of the job", mine).front());
}

}  // namespace shardwise
