#include "runtime/processes/peers.h"

#include <dlfcn.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <future>
#include <memory>
#include <thread>

#include "base/error.h"
#include "base/job.h"
#include "runtime/interrupt.h"
#include "runtime/processes/lifeline.h"
#include "runtime/processes/process.h"
#include "runtime/processes/rendezvous.h"
#include "runtime/processes/stage_names.h"

namespace shardwise {
namespace {

using namespace std::chrono_literals;
using Seconds = std::chrono::duration<double>;

constexpr const char* kModuleName = "libshardwise_mpi.so";
constexpr Seconds kDefaultTimeout = 600s;
constexpr Seconds kLongestTimeout = 1e9s;  // so that it fits in a clock's duration
constexpr Seconds kTimeToReport = 15s;
constexpr Seconds kTimeToAbort = 5s;
constexpr Seconds kLongestPause = 2ms;
constexpr int kWaitPerPause = 16;
constexpr size_t kProcessesNamed = 4;

std::atomic<Transport*> opened = nullptr;
std::atomic<const std::string*> breakage = nullptr;

Seconds read_timeout() {
  const char* text = std::getenv("SHARDWISE_TIMEOUT");
  if (text == nullptr || *text == '\0') return kDefaultTimeout;
  char* end = nullptr;
  const double seconds = std::strtod(text, &end);
  if (*end != '\0' || !(seconds > 0)) {
    fail<StateError>("SHARDWISE_TIMEOUT is \"{}\". Give a number of seconds above 0.", text);
  }
  return std::min(Seconds(seconds), kLongestTimeout);
}

Seconds timeout() {
  static const Seconds seconds = read_timeout();
  return seconds;
}

std::string module_path() {
  Dl_info library{};
  dladdr(reinterpret_cast<void*>(&module_path), &library);
  const std::string path = library.dli_fname != nullptr ? library.dli_fname : "";
  return path.substr(0, path.rfind('/') + 1) + kModuleName;
}

OpenTransport load_module() {
  // Open MPI's own modules look for its symbols in the global scope.
  void* module = dlopen(module_path().c_str(), RTLD_NOW | RTLD_GLOBAL);
  void* entry = module != nullptr ? dlsym(module, kOpenTransport) : nullptr;
  if (entry == nullptr) {
    fail<StateError>(
        "this is process {} of {}, but the MPI module did not load: {}. Install MPI with its "
        "headers, and build Shardwise again.",
        process_index(), process_count(), dlerror());
  }
  return reinterpret_cast<OpenTransport>(entry);
}

// MPI's start has no time limit, and cannot be cancelled.
Transport* open_in_time(OpenTransport open) {
  std::promise<void> ended;
  std::thread([has_ended = ended.get_future(), limit = timeout()] {
    if (has_ended.wait_for(limit) != std::future_status::timeout) return;
    end_job(
        PeerError(fmt::format("process {} has waited {} for the others to start. See that all {} "
                              "get as far as using shardwise, and "
                              "that their hosts can reach each other.",
                              process_index(), Patience::describe_limit(), process_count())));
  }).detach();
  try {
    return open();
  } catch (const std::runtime_error& error) {
    fail<StateError>("process {} could not start MPI: {}.", process_index(), error.what());
  }
}

[[noreturn]] void abort_job() {
  std::fflush(stdout);
  if (opened != nullptr && !devices_lost_in_fork()) {
    // The launcher may be out of reach.
    std::thread([] {
      std::this_thread::sleep_for(kTimeToAbort);
      std::_Exit(EXIT_FAILURE);
    }).detach();
    opened.load()->abort();
  }
  std::_Exit(EXIT_FAILURE);
}

void leave() {
  static std::atomic<bool> has_left = false;
  if (has_left.exchange(true)) return;
  if (breakage != nullptr) end_job(PeerError(*breakage));
  try {
    const InterruptPause pause;
    rendezvous(Channel::Main, "the end of the script");
    release_lifeline();
    opened.load()->close();
  } catch (const std::exception& error) {
    end_job(error);
  }
}

// Without a process manager, MPI either aborts or makes each task a job of its own.
void check_has_process_manager() {
  if (launcher() != Launcher::Srun) return;
  for (char** variable = environ; *variable != nullptr; ++variable) {
    const std::string_view text = *variable;
    if (text.starts_with("PMI_") || text.starts_with("PMIX_RANK=")) return;
  }
  fail<StateError>(
      "this is task {} of {} in a Slurm step that was started without MPI, so the tasks cannot "
      "join each other. Use srun --mpi=pmix. If they are meant to be independent, set "
      "SHARDWISE_STANDALONE=1.",
      process_index(), process_count());
}

Transport& join() {
  ensure(is_in_job(), "a process with no launcher asks for its peers");
  check_has_process_manager();
  claim_place_in_job();
  Transport* joined = open_in_time(load_module());
  if (joined->index() != process_index() || joined->count() != process_count()) {
    fail<StateError>(
        "the launcher made this process {} of {}, but to MPI it is {} of {}. Use the mpirun of the "
        "MPI that Shardwise was built with, or srun --mpi=pmix.",
        process_index(), process_count(), joined->index(), joined->count());
  }
  opened = joined;
  leave_at_exit(leave);
  joined->on_shutdown(run_exit_actions);
  return *joined;
}

}  // namespace

bool claim_place_in_job() {
  if (launcher() != Launcher::Mpirun && launcher() != Launcher::Srun) return false;
  begin_device_use();
  setenv(kJobMemberVariable, std::to_string(getpid()).c_str(), 1);
  return launcher() == Launcher::Mpirun;
}

Transport& transport() {
  check_not_forked();
  static Transport& joined = join();
  if (breakage != nullptr) throw PeerError(*breakage);
  return joined;
}

Transport::Buffer buffer_of(std::string& bytes) {
  return {reinterpret_cast<std::byte*>(bytes.data()), std::ssize(bytes)};
}

std::string name_processes(const std::vector<int>& processes) {
  const size_t named = std::min(processes.size(), kProcessesNamed);
  std::string text;
  for (size_t i = 0; i < named; ++i) {
    if (i > 0) text += i + 1 == processes.size() ? " and " : ", ";
    text += fmt::format("process {}{}", processes[i], stages_note(processes[i]));
  }
  if (named < processes.size()) text += fmt::format(" and {} more", processes.size() - named);
  return text;
}

void mark_job_broken(const std::string& message) {
  auto first = std::make_unique<const std::string>(message);
  const std::string* none = nullptr;
  if (!breakage.compare_exchange_strong(none, first.get())) return;
  release_lifeline();
  std::thread([kept = std::move(first)] {
    std::this_thread::sleep_for(kTimeToReport);
    end_job(PeerError(*kept));
  }).detach();
}

void break_job(const std::string& message) {
  mark_job_broken(message);
  throw PeerError(message);
}

void end_job(const std::exception& reason) {
  const bool is_about_peers = dynamic_cast<const PeerError*>(&reason) != nullptr;
  const std::string start = is_about_peers
                                ? "shardwise.PeerError"
                                : "shardwise.Error in " + name_processes({process_index()});
  if (is_about_peers) release_lifeline();
  std::fputs(fmt::format("{}: {}\n", start, reason.what()).c_str(), stderr);
  abort_job();
}

void end_job() {
  if (breakage == nullptr && !stages_note(process_index()).empty()) {
    end_job(PeerError(fmt::format("{} has failed, as it says above, so the pipeline cannot go on.",
                                  name_processes({process_index()}))));
  }
  abort_job();
}

bool Patience::pause() {
  const Seconds waited = std::chrono::steady_clock::now() - since_;
  if (waited > spin_) std::this_thread::sleep_for(std::min(waited / kWaitPerPause, kLongestPause));
  return waited < timeout();
}

std::chrono::steady_clock::duration Patience::limit() {
  return std::chrono::duration_cast<std::chrono::steady_clock::duration>(timeout());
}

std::string Patience::describe_limit() {
  return fmt::format("for {:g} s (SHARDWISE_TIMEOUT)", timeout().count());
}

}  // namespace shardwise
