#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "base/source.h"

namespace shardwise {

// The rendezvous of one channel happen in the same order in every process. Those of different
// channels may happen at the same time, on different threads.
enum class Channel : uint8_t {
  Main,     // the program's own thread
  Saves,    // a background save
  Queue,    // the CPU backend's work queue
  Plugins,  // the work queues of PJRT backends, one at a time
  Cores,    // used once, to divide the machines' cores
};

// An all-gather of strings: gives `mine` to every process, and returns what each gave, by process
// index. Throws PeerError if a process does not come within SHARDWISE_TIMEOUT, or comes with
// another `purpose`. The error names the lines that the processes give as `where`. It takes two
// messages for each process, in which equal answers travel as one.
std::vector<std::string> rendezvous(Channel channel, std::string_view purpose,
                                    std::string mine = {}, Source where = {});

// A rendezvous among some processes, this one included. The answers are in their order.
std::vector<std::string> rendezvous_among(const std::vector<int>& processes, Channel channel,
                                          std::string_view purpose, std::string mine, Source where);

// Has `start` called before every rendezvous outside Channel::Cores. A process may need its share
// of the cores for work that it does alone, so the others settle the shares at their first
// rendezvous of any kind.
void set_job_start(void (*start)());

// The line that asked for the work which this thread now gives to a backend. Finding it takes time,
// so it is set only by a rendezvous, to its `where`, and while a profile is recorded.
Source& callers_line();

// The indices of the answers that differ from the most common one, or on a tie from the earliest.
std::vector<int> odd_ones_out(const std::vector<std::string_view>& answers);

}  // namespace shardwise
