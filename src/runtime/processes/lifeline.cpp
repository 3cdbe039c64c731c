#include "runtime/processes/lifeline.h"

#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cerrno>
#include <fstream>
#include <sstream>
#include <thread>

#include "base/error.h"
#include "base/job.h"
#include "runtime/processes/peers.h"
#include "runtime/processes/rendezvous.h"

namespace shardwise {
namespace {

// A launcher that ends the job signals all processes, so within this time the watcher goes too.
constexpr std::chrono::milliseconds kTimeToDieTogether{100};

std::atomic<int> own_end = -1;

// Where the processes of the same host find a pipe.
struct Address {
  std::string host;
  std::string path;
  ino_t inode = 0;

  std::string encode() const { return fmt::format("{} {} {}", host, path, inode); }

  static Address decode(const std::string& text) {
    Address address;
    std::istringstream(text) >> address.host >> address.path >> address.inode;
    return address;
  }
};

bool is_at(const Address& address) {
  struct stat status {};
  return stat(address.path.c_str(), &status) == 0 && S_ISFIFO(status.st_mode) &&
         status.st_ino == address.inode;
}

// An empty text if the system has no pipe to give.
std::string open_own() {
  Address address;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> address.host;
  std::array<int, 2> ends{};
  struct stat status {};
  if (address.host.empty() || pipe2(ends.data(), O_CLOEXEC | O_NONBLOCK) != 0) return {};
  fstat(ends[0], &status);
  own_end = ends[1];
  // A data loader's workers would keep the pipe open.
  pthread_atfork(nullptr, nullptr, [] {
    if (const int end = own_end.exchange(-1); end >= 0) close(end);
  });
  address.path = fmt::format("/proc/{}/fd/{}", getpid(), ends[0]);
  address.inode = status.st_ino;
  return address.encode();
}

void watch(int pipe, int process) {
  pollfd request{.fd = pipe, .events = POLLIN};
  while (poll(&request, 1, -1) < 0 && errno == EINTR) {
  }
  if (request.revents != POLLHUP) return;
  std::this_thread::sleep_for(kTimeToDieTogether);
  end_job(PeerError(
      fmt::format("{} has died. If it gave no reason, see whether its host ran out of memory.",
                  name_processes({process}))));
}

}  // namespace

void watch_lifelines() {
  static std::atomic<bool> has_begun = false;
  if (has_begun.exchange(true)) return;
  const std::vector<std::string> all =
      rendezvous(Channel::Main, "the first pipeline", open_own(), callers_line());
  const std::string host = Address::decode(all[process_index()]).host;
  for (int distance = 1; distance < process_count(); ++distance) {
    const int process = (process_index() + process_count() - distance) % process_count();
    const Address address = Address::decode(all[process]);
    if (address.host != host || !is_at(address)) continue;
    const int pipe = open(address.path.c_str(), O_RDONLY | O_NONBLOCK | O_CLOEXEC);
    if (pipe >= 0) std::thread(watch, pipe, process).detach();
    return;
  }
}

void release_lifeline() {
  if (const int end = own_end; end >= 0) std::ignore = write(end, "", 1);
}

}  // namespace shardwise
