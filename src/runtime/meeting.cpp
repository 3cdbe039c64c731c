#include "runtime/meeting.h"

#include <algorithm>
#include <map>
#include <memory>
#include <numeric>
#include <optional>

#include "base/error.h"
#include "base/job.h"
#include "runtime/interrupt.h"
#include "runtime/peers.h"

namespace shardwise {
namespace {

// Short, since the caller's thread takes its core from a worker.
constexpr std::chrono::microseconds kSpin{50};

// What a process brings.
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

// Every process sends to every other, so that each can tell who is missing.
class Meeting {
 public:
  Meeting(const std::vector<int>& processes, Room room, std::string mine)
      : transport_(transport()), tag_(static_cast<int>(room)), mine_(std::move(mine)) {
    for (int process : processes) guests_.push_back({process});
  }

  std::vector<std::string> hold() {
    for (Guest& guest : guests_) {
      guest.is_heard = guest.process == process_index();
      if (guest.is_heard) {
        guest.note = mine_;
      } else {
        attend(guest,
               [&] { guest.sending = transport_.send(guest.process, tag_, region_of(mine_)); });
      }
    }
    Patience patience(kSpin);
    auto checked = std::chrono::steady_clock::now();
    while (!poll()) {
      if (!patience.pause()) give_up();
      if (std::chrono::steady_clock::now() - checked < kInterruptPeriod) continue;
      transport();  // throws if another thread has broken the job
      check_interrupt();
      checked = std::chrono::steady_clock::now();
    }
    std::vector<std::string> notes;
    notes.reserve(guests_.size());
    for (Guest& guest : guests_) notes.push_back(std::move(guest.note));
    return notes;
  }

 private:
  struct Guest {
    int process = 0;
    std::optional<Transport::Request> sending;
    std::optional<Transport::Request> receiving;
    std::string note;
    bool is_heard = false;

    bool is_done() const { return is_heard && !sending; }
  };

  template <class Action>
  void attend(const Guest& guest, Action action) {
    try {
      action();
    } catch (const std::runtime_error& error) {
      break_job(fmt::format("{}: process {} lost touch with process {}: {}. See that host's log.",
                            Note::decode(mine_).place(), process_index(), guest.process,
                            error.what()));
    }
  }

  void poll(Guest& guest) {
    if (guest.sending && transport_.is_done(*guest.sending)) guest.sending.reset();
    if (guest.is_heard) return;
    if (!guest.receiving) {
      const std::optional<int64_t> bytes = transport_.peek(guest.process, tag_);
      if (!bytes) return;
      guest.note.resize(*bytes);
      guest.receiving = transport_.receive(guest.process, tag_, region_of(guest.note));
    }
    guest.is_heard = transport_.is_done(*guest.receiving);
  }

  bool poll() {
    bool is_over = true;
    for (Guest& guest : guests_) {
      attend(guest, [&] { poll(guest); });
      is_over &= guest.is_done();
    }
    return is_over;
  }

  [[noreturn]] void give_up() const {
    std::vector<int> missing;
    for (const Guest& guest : guests_) {
      if (!guest.is_done()) missing.push_back(guest.process);
    }
    break_job(fmt::format(
        "{}: process {} has waited for {} {}. Every process must get to this line, so look for one "
        "that is stuck, cut off or on another branch; or raise the limit.",
        Note::decode(mine_).place(), process_index(), name_processes(missing),
        Patience::describe_limit()));
  }

  Transport& transport_;
  int tag_;
  std::string mine_;
  std::vector<Guest> guests_;
};

void check_purposes(const std::vector<int>& processes, const std::vector<Note>& notes) {
  std::vector<std::string_view> purposes;
  purposes.reserve(notes.size());
  for (const Note& note : notes) purposes.push_back(note.purpose);
  const std::vector<int> odd = odd_ones_out(purposes);
  if (odd.empty()) return;
  int usual = 0;
  while (std::binary_search(odd.begin(), odd.end(), usual)) ++usual;
  break_job(fmt::format(
      "process {} is at {}, but process {} is at {}. Computing, reading and saving are collective: "
      "every process must do the same, in the same order (sort any set) and with the same seeds.",
      processes[odd.front()], notes[odd.front()].place(), processes[usual], notes[usual].place()));
}

}  // namespace

std::vector<std::string> meet(Room room, std::string_view purpose, std::string mine, Source where) {
  std::vector<int> everyone(process_count());
  std::iota(everyone.begin(), everyone.end(), 0);
  return meet_among(everyone, room, purpose, std::move(mine), where);
}

std::vector<std::string> meet_among(const std::vector<int>& processes, Room room,
                                    std::string_view purpose, std::string mine, Source where) {
  if (processes.size() == 1) return {std::move(mine)};
  callers_line() = where;
  const std::string line = where.to_string();
  const Note own{purpose, line, mine};
  auto meeting = std::make_unique<Meeting>(processes, room, own.encode());
  std::vector<std::string> encoded;
  try {
    encoded = meeting->hold();
  } catch (...) {
    [[maybe_unused]] const Meeting* in_use_by_the_transport = meeting.release();
    mark_job_broken(fmt::format("{}: process {} was interrupted while it waited for the others.",
                                own.place(), process_index()));
    throw;
  }

  std::vector<Note> notes;
  notes.reserve(encoded.size());
  for (const std::string& bytes : encoded) notes.push_back(Note::decode(bytes));
  check_purposes(processes, notes);
  std::vector<std::string> answers;
  answers.reserve(notes.size());
  for (const Note& note : notes) answers.emplace_back(note.body);
  return answers;
}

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
