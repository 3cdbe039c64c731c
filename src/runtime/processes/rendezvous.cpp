#include "runtime/processes/rendezvous.h"

#include <algorithm>
#include <atomic>
#include <map>
#include <memory>
#include <numeric>
#include <optional>
#include <utility>

#include "base/error.h"
#include "base/job.h"
#include "runtime/interrupt.h"
#include "runtime/processes/peers.h"
#include "runtime/processes/roll_call.h"
#include "runtime/processes/tree_gather.h"

namespace shardwise {
namespace {

// The spin is short, since the caller's thread takes its core from a worker.
constexpr std::chrono::microseconds kSpin{50};

std::atomic<void (*)()> job_start = nullptr;

// What a process brings to a rendezvous.
struct Note {
  std::string_view purpose;
  std::string_view line;
  std::string_view body;

  std::string encode() const { return fmt::format("{}{}{}{}{}", purpose, '\0', line, '\0', body); }

  static Note decode(std::string_view bytes) {
    const size_t line = bytes.find('\0') + 1;
    const size_t body = bytes.find('\0', line) + 1;
    return {bytes.substr(0, line - 1), bytes.substr(line, body - line - 1), bytes.substr(body)};
  }

  std::string place() const {
    return line.empty() ? std::string(purpose) : fmt::format("{} ({})", purpose, line);
  }
};

class Rendezvous {
 public:
  Rendezvous(const std::vector<int>& processes, Channel channel, const Note& own)
      : processes_(processes),
        channel_(channel),
        own_(own),
        gather_(transport(), processes, static_cast<int>(channel), own.encode()) {}

  const std::vector<TreeGather::Run>& run() {
    Patience patience(kSpin);
    auto checked = std::chrono::steady_clock::now();
    while (!poll()) {
      if (!patience.pause()) give_up();
      if (std::chrono::steady_clock::now() - checked < kInterruptPeriod) continue;
      transport();  // throws if another thread has broken the job
      check_interrupt();
      roll_call().answer_if_called();
      checked = std::chrono::steady_clock::now();
    }
    return gather_.runs();
  }

 private:
  bool poll() {
    try {
      return gather_.poll();
    } catch (const std::runtime_error& error) {
      lose_touch(own_.place(), gather_.last_peer(), error);
    }
  }

  RollCall& roll_call() {
    if (!roll_call_) roll_call_.emplace(processes_, channel_, own_.place());
    return *roll_call_;
  }

  [[noreturn]] void give_up() {
    const std::vector<int> missing = roll_call().call();
    break_job(fmt::format(
        "{}: {} has waited for {} {}. Every process must get to this line, so look for one that is "
        "stuck, cut off or on another branch; or raise the limit.",
        own_.place(), name_processes({process_index()}),
        name_processes(missing.empty() ? gather_.awaited() : missing), Patience::describe_limit()));
  }

  const std::vector<int>& processes_;
  Channel channel_;
  Note own_;
  TreeGather gather_;
  std::optional<RollCall> roll_call_;
};

[[noreturn]] void refuse_purposes(const std::vector<int>& processes,
                                  const std::vector<Note>& notes) {
  std::vector<std::string_view> purposes;
  purposes.reserve(notes.size());
  for (const Note& note : notes) purposes.push_back(note.purpose);
  const std::vector<int> odd = odd_ones_out(purposes);
  int usual = 0;
  while (std::binary_search(odd.begin(), odd.end(), usual)) ++usual;
  break_job(fmt::format(
      "{} is at {}, but {} is at {}. Computing, reading and saving are collective: "
      "every process must do the same, in the same order (sort any set) and with the same seeds.",
      name_processes({processes[odd.front()]}), notes[odd.front()].place(),
      name_processes({processes[usual]}), notes[usual].place()));
}

}  // namespace

std::vector<std::string> rendezvous(Channel channel, std::string_view purpose, std::string mine,
                                    Source where) {
  std::vector<int> everyone(process_count());
  std::iota(everyone.begin(), everyone.end(), 0);
  return rendezvous_among(everyone, channel, purpose, std::move(mine), where);
}

std::vector<std::string> rendezvous_among(const std::vector<int>& processes, Channel channel,
                                          std::string_view purpose, std::string mine,
                                          Source where) {
  if (processes.size() == 1) return {std::move(mine)};
  if (const auto start = job_start.load(); start != nullptr && channel != Channel::Cores) start();
  callers_line() = where;
  const std::string line = where.to_string();
  const Note own{purpose, line, mine};
  auto gathering = std::make_unique<Rendezvous>(processes, channel, own);
  std::vector<Note> notes;
  bool is_alike = true;
  try {
    for (const TreeGather::Run& run : gathering->run()) {
      notes.insert(notes.end(), run.count, Note::decode(run.text));
      is_alike &= notes.back().purpose == purpose;
    }
  } catch (...) {
    [[maybe_unused]] const Rendezvous* in_use_by_the_transport = gathering.release();
    mark_job_broken(fmt::format("{}: process {} was interrupted while it waited for the others.",
                                own.place(), process_index()));
    throw;
  }
  if (notes.size() != processes.size()) {
    break_job(fmt::format(
        "{}: process {} met processes that are at other work. Every process must do the same, in "
        "the same order.",
        own.place(), process_index()));
  }
  if (!is_alike) refuse_purposes(processes, notes);
  std::vector<std::string> answers;
  answers.reserve(notes.size());
  for (const Note& note : notes) answers.emplace_back(note.body);
  return answers;
}

void set_job_start(void (*start)()) { job_start = start; }

Source& callers_line() {
  thread_local Source line;
  return line;
}

std::vector<int> odd_ones_out(const std::vector<std::string_view>& answers) {
  std::map<std::string_view, int> votes;
  for (std::string_view answer : answers) ++votes[answer];
  const auto usual =
      std::max_element(answers.begin(), answers.end(),
                       [&](std::string_view a, std::string_view b) { return votes[a] < votes[b]; });
  std::vector<int> odd;
  for (int i = 0; i < std::ssize(answers); ++i) {
    if (answers[i] != *usual) odd.push_back(i);
  }
  return odd;
}

}  // namespace shardwise
