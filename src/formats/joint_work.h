#pragma once

#include <exception>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "runtime/meeting.h"

namespace shardwise::formats {

// Work of all the job's processes that fails in all of them, with the same kind of error, if it
// fails in one. So a full disk on one host leaves nobody waiting, and every `except` runs.
class JointWork {
 public:
  explicit JointWork(Room room) : room_(room) {}

  // Calls `step`, unless an earlier one has failed. Its failure is kept for the next meeting.
  void attempt(const std::function<void()>& step);

  // The same in process 0, and nothing in the others.
  void attempt_in_first(const std::function<void()>& step);

  // Throws this process's failure, or else another's. Returns what each process gave.
  std::vector<std::string> meet(std::string_view purpose, std::string mine = {});

 private:
  Room room_;
  std::exception_ptr failure_;
  std::string report_;
};

// PeerError unless every process gave the same summary of what it is about to save.
void check_all_agree(const std::vector<std::string>& outlines);
[[noreturn]] void fail_to_agree(int process);

}  // namespace shardwise::formats
