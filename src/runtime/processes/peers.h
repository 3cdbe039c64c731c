#pragma once

#include <chrono>
#include <exception>
#include <string>
#include <vector>

#include "runtime/processes/transport.h"

// How this process joins the others of its job, and how the job ends.
namespace shardwise {

// The transport's tags. Those below kStageTag belong to rendezvous and roll calls.
constexpr int kStageTag = 14;
constexpr int kStoreTag = 15;
constexpr int kFirstExchangeTag = 16;

// The job's transport; only a process in a job may ask for it. The first call loads the MPI module
// and waits for all processes to do so. Throws PeerError once the job is broken, and StateError in
// a forked child.
Transport& transport();

// A front end calls this when it is loaded. It claims this process's place in its job, so that its
// children do not. Returns whether to join the job now. Under srun that waits until there is
// something to do together, since a step of several tasks need not be an MPI job.
bool claim_place_in_job();

// The bytes of a string, as a message.
Transport::Buffer buffer_of(std::string& bytes);

// Returns "process 2", "process 1 and process 3" or, after a pipeline, "process 2 (stage 1)". Of
// many processes it names only the first few.
std::string name_processes(const std::vector<int>& processes);

// Throws PeerError, and so does every later use of the transport, since the processes can no longer
// agree on anything. The user's program has a few seconds to report the error and exit, and is then
// ended.
[[noreturn]] void break_job(const std::string& message);

// Breaks the job without throwing, for a thread that is already throwing something else.
void mark_job_broken(const std::string& message);

// Ends all processes now, with a failing status. The second form first prints the reason.
[[noreturn]] void end_job();
[[noreturn]] void end_job(const std::exception& reason);

// Paces a thread that polls for other processes. It spins briefly, and then sleeps for a small
// share of the time that it has waited, so that a long wait costs no core.
class Patience {
 public:
  explicit Patience(std::chrono::microseconds spin) : spin_(spin) {}

  // Call this after a poll that found nothing. Returns false once SHARDWISE_TIMEOUT has passed.
  [[nodiscard]] bool pause();

  // Call this after a poll that found something.
  void renew() { since_ = std::chrono::steady_clock::now(); }

  // SHARDWISE_TIMEOUT, and as text: "for 600 s (SHARDWISE_TIMEOUT)".
  static std::chrono::steady_clock::duration limit();
  static std::string describe_limit();

 private:
  std::chrono::microseconds spin_;
  std::chrono::steady_clock::time_point since_ = std::chrono::steady_clock::now();
};

}  // namespace shardwise
