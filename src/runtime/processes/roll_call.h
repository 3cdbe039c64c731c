#pragma once

#include <string>
#include <vector>

#include "runtime/processes/rendezvous.h"

namespace shardwise {

// Finds out who holds a job up. A process cannot tell whether the one that it waits for is missing,
// or is waiting too. So the first to time out calls the roll: it sends to all, and each that is
// waiting on that channel does the same. The job ends after that, so nobody ever receives these
// messages.
//
// If the transport fails, these break the job with a message that starts with `place`.
class RollCall {
 public:
  RollCall(std::vector<int> processes, Channel channel, std::string place);

  // A process that is waiting calls this now and then.
  void answer_if_called();

  // Returns the processes that have not answered within two seconds.
  std::vector<int> call();

 private:
  template <class Action>
  void for_each_other(Action action) const;
  void answer();
  std::vector<int> silent_processes() const;

  std::vector<int> processes_;
  int tag_;
  std::string place_;
  bool has_answered_ = false;
};

// Breaks the job, since the transport has failed between this process and that one.
[[noreturn]] void lose_touch(const std::string& place, int process, const std::exception& error);

}  // namespace shardwise
