#include "formats/checkpoint_series.h"

#include <unistd.h>

#include <algorithm>
#include <charconv>
#include <cstdio>
#include <sstream>
#include <thread>

#include "base/error.h"
#include "base/job.h"
#include "formats/checkpoint_reader.h"
#include "runtime/interrupt.h"
#include "runtime/machine.h"

namespace shardwise::formats {
namespace {

constexpr int64_t kSpareBytes = 256 << 20;

std::string name_of_step(int64_t step) { return fmt::format("step-{:08}", step); }

// Whether they are complete or not, in order.
Ints steps_begun(const fs::path& folder) {
  Ints steps;
  if (!fs::is_directory(folder)) return steps;
  for (const std::string& name : names_in(folder)) {
    int64_t step = -1;
    std::from_chars(name.data() + name.find('-') + 1, name.data() + name.size(), step);
    if (step >= 0 && name == name_of_step(step)) steps.push_back(step);
  }
  std::sort(steps.begin(), steps.end());
  return steps;
}

bool opens(const fs::path& path) {
  try {
    open_checkpoint(path);
    return true;
  } catch (const FormatError&) {
    return false;
  } catch (const fs::filesystem_error&) {
    return false;
  }
}

// Removes unfinished checkpoints, and those past `keep`, for which a damaged one does not count.
// What cannot be removed now is no reason to fail the save of `newest`.
void rotate(const fs::path& folder, int64_t newest, std::optional<int64_t> keep) {
  const auto try_to = [](const auto& action) {
    try {
      action();
    } catch (const fs::filesystem_error& error) {
      fmt::print(stderr, "shardwise: an old checkpoint could not be removed: {}\n", error.what());
    }
  };
  Ints steps;
  try_to([&] { steps = steps_begun(folder); });
  int64_t kept = 1;
  for (auto step = steps.rbegin(); step != steps.rend(); ++step) {
    const fs::path path = folder / name_of_step(*step);
    if (*step == newest) continue;
    try_to([&] {
      // Unlike is_checkpoint, this does not take a failure of the disk for a missing index.
      const bool is_finished = fs::exists(fs::symlink_status(path / kCheckpointIndex));
      if (is_finished && (!keep || kept < *keep)) {
        if (keep && opens(path)) ++kept;
      } else if (fs::is_directory(fs::symlink_status(path))) {
        remove_checkpoint(path);
      }
    });
  }
}

// Whether this host has room for a second copy of all that its processes' saves hold. The system
// would promise the memory in any case, and kill the job for using it. Collective.
bool has_room_to_copy(int64_t held) {
  std::string host(256, '\0');
  ::gethostname(host.data(), host.size() - 1);
  const std::string here = std::to_string(std::hash<std::string>()(host));
  const MemoryUse mine = memory_use();
  int64_t wanted = kSpareBytes;
  int64_t unused = machine_memory_bytes();
  for (const std::string& report : meet(Room::Main, "make room for a save",
                                        fmt::format("{} {} {}", here, held, mine.resident))) {
    std::string there;
    int64_t bytes = 0;
    int64_t resident = 0;
    std::istringstream(report) >> there >> bytes >> resident;
    if (there != here) continue;
    wanted += bytes;
    unused -= resident;
  }
  return held == 0 ||
         (wanted <= std::min(unused, mine.available) && held + kSpareBytes <= mine.addressable);
}

// A process runs one background save at a time, whichever series it is of. That bounds the memory
// that they hold, and gives their meetings the same order in every process.
RunningSave& latest_save() {
  static auto& instance = *new RunningSave;  // outlives threads at exit
  return instance;
}

}  // namespace

void RunningSave::set(std::shared_future<void> end) {
  const std::lock_guard lock(mutex_);
  end_ = std::move(end);
  process_id_ = getpid();
}

std::shared_future<void> RunningSave::wait() const {
  if (process_id_ != getpid()) return {};
  std::unique_lock lock(mutex_);
  std::shared_future<void> end = end_;
  lock.unlock();
  while (end.valid() && end.wait_for(kInterruptPeriod) != std::future_status::ready) {
    check_interrupt();
  }
  return end;
}

CheckpointSeries::CheckpointSeries(const std::string& folder, std::optional<int64_t> keep)
    : folder_(path_to_write(folder)), keep_(keep) {
  if (keep && *keep < 1) {
    fail<ShapeError>("CheckpointManager: keep is {}. Give 1 or more, or None to keep all.", *keep);
  }
}

CheckpointSeries::~CheckpointSeries() {
  const InterruptPause pause;
  try {
    wait();
  } catch (const std::exception& error) {
    std::fprintf(stderr, "shardwise: a checkpoint was not saved: %s\n", error.what());
  }
}

void CheckpointSeries::save(int64_t step, Contents contents) {
  if (step < 0) fail<ShapeError>("save: the step is {}. Give 0 or more.", step);
  wait();
  latest_save().wait();
  if (process_index() == 0) rotate(folder_, step, std::nullopt);  // frees what kills have left
  auto writer =
      std::make_unique<CheckpointWriter>(folder_ / name_of_step(step), std::move(contents));
  const bool has_room = has_room_to_copy(writer->held_bytes());
  writer->announce_holds();

  std::packaged_task<void()> task(
      [writer = std::move(writer), folder = folder_, keep = keep_, step]() mutable {
        const auto mine = std::move(writer);  // is gone before anyone hears of the end
        mine->finish(Room::Saves, [&] { rotate(folder, step, keep); });
      });
  const std::shared_future<void> ended = task.get_future();
  std::thread(std::move(task)).detach();
  latest_save().set(ended);
  running_.set(ended);
  if (!has_room) running_.wait();
}

void CheckpointSeries::wait() {
  const std::shared_future<void> ended = running_.wait();
  if (!ended.valid()) return;
  running_.set({});
  ended.get();
}

Ints CheckpointSeries::steps() const {
  Ints steps = steps_begun(folder_);
  std::erase_if(steps, [&](int64_t step) { return !is_checkpoint(folder_ / name_of_step(step)); });
  return steps;
}

Stored CheckpointSeries::open(std::optional<int64_t> step) const {
  running_.wait();
  const Ints found = steps();
  if (found.empty()) {
    reject(folder_.native(), "it holds no complete checkpoint", "Look at steps() before restoring");
  }
  if (step && !contains(found, *step)) {
    reject(folder_.native(), fmt::format("it holds no checkpoint of step {}", *step),
           fmt::format("Give one of {}", to_string(found)));
  }
  return open_checkpoint(folder_ / name_of_step(step.value_or(found.back())));
}

}  // namespace shardwise::formats
