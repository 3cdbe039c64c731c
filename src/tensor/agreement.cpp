#include "tensor/agreement.h"

#include <algorithm>
#include <cstring>
#include <mutex>
#include <string>
#include <unordered_map>

#include "base/error.h"
#include "base/hash.h"
#include "base/job.h"
#include "runtime/meeting.h"
#include "runtime/peers.h"
#include "runtime/process.h"
#include "runtime/spans.h"
#include "tensor/naming.h"
#include "tensor/pending.h"
#include "tensor/recording.h"

namespace shardwise::lazy {
namespace {

std::recursive_mutex turn_mutex;

std::vector<Words> swap_words(std::string_view purpose, const Words& mine, Source where) {
  const std::string bytes(reinterpret_cast<const char*>(mine.data()),
                          mine.size() * sizeof(uint64_t));
  std::vector<Words> answers;
  for (const std::string& answer : meet(Room::Main, purpose, bytes, where)) {
    Words& words = answers.emplace_back(answer.size() / sizeof(uint64_t));
    if (!words.empty()) std::memcpy(words.data(), answer.data(), answer.size());
  }
  return answers;
}

// The processes whose word at that place is not the usual one.
std::vector<int> odd_processes(const std::vector<Words>& answers, size_t place) {
  std::vector<std::string_view> words;
  words.reserve(answers.size());
  for (const Words& answer : answers) {
    words.emplace_back(reinterpret_cast<const char*>(&answer.at(place)), sizeof(uint64_t));
  }
  return odd_ones_out(words);
}

// Every process has seen that the inputs differ, so they can meet again to learn which.
[[noreturn]] void refuse_inputs(std::string_view what, const std::vector<Contents>& inputs,
                                const Words& marks, Source where) {
  const std::vector<Words> answers = swap_words("comparing inputs", marks, where);
  size_t input = 0;
  while (odd_processes(answers, input).empty()) ++input;
  const Contents& contents = inputs[input];
  const TensorType& type =
      contents.source ? contents.source->type() : contents.resident->array->type();
  const std::string start =
      fmt::format("{}{}: a {} tensor of shape {} is not the same in {} as in the rest of the job.",
                  what, where.is_known() ? " (" + where.to_string() + ")" : "", name_of(type.dtype),
                  to_string(type.shape), name_processes(odd_processes(answers, input)));
  const auto is_host_array = [&](const Words& answer) { return is_host_mark(answer[input]); };
  if (std::all_of(answers.begin(), answers.end(), is_host_array)) {
    break_job(start +
              " Host arrays and numbers are global, so seed the weights and the loader alike in "
              "all processes, and sort any set. If each is meant to bring its own rows, use "
              "prefetch(local=True) or "
              "from_shards.");
  }
  break_job(
      start +
      " Every process must do the same to the same tensors, in the same order (sort any set).");
}

void add_program(const Program& program, Hasher& hasher) {
  const ir::Graph& graph = program.graph;
  graph.hash_into(hasher);
  for (ir::ValueId value = 0; value < graph.value_count(); ++value) {
    hasher.add(graph.has_layout(value) ? graph.layout(value).hash() : 0);
  }
  for (const Instruction& instruction : program.instructions) {
    hasher.add(static_cast<uint64_t>(instruction.kind)).add(instruction.nodes.back());
    if (instruction.body) add_program(*instruction.body, hasher);
  }
}

}  // namespace

Turn::Turn() {
  if (is_logging_spans()) callers_line() = current_source();
  if (!is_in_job()) return;
  check_not_forked();
  if (turn_mutex.try_lock()) return;
  fail<StateError>(
      "two threads of process {} compute or read at once, so the processes of the job cannot agree "
      "on an order. Do that on one thread at a time.",
      process_index());
}

Turn::~Turn() {
  if (is_in_job()) turn_mutex.unlock();
}

std::vector<Words> agree_on(std::string_view what, uint64_t details,
                            const std::vector<Contents>& inputs, const Words& mine) {
  const Turn turn;
  const Source where = current_source();
  Words marks;
  marks.reserve(inputs.size());
  Hasher all_marks;
  for (const Contents& contents : inputs) all_marks.add(marks.emplace_back(mark_of(contents)));

  // The pending graph is not equally large in all, so one that is full has them all flush.
  Words words = mine;
  words.insert(words.begin(), {all_marks.hash(), uint64_t{take_flush_request()}});
  const uint64_t hash = hash_combine(details, inputs.size());
  std::vector<Words> answers = swap_words(fmt::format("{} #{:016x}", what, hash), words, where);
  if (!odd_processes(answers, 0).empty()) refuse_inputs(what, inputs, marks, where);

  bool is_any_full = false;
  for (Words& answer : answers) {
    is_any_full |= answer[1] != 0;
    answer.erase(answer.begin(), answer.begin() + 2);
  }
  begin_epoch(is_any_full);
  return answers;
}

bool all_agree(std::string_view what, const std::vector<Contents>& inputs, bool is_so) {
  const std::vector<Words> answers = agree_on(what, 0, inputs, {uint64_t{is_so}});
  return std::all_of(answers.begin(), answers.end(),
                     [](const Words& answer) { return answer.front() != 0; });
}

uint64_t mark_of(const Contents& contents) {
  if (!is_in_job()) return 0;
  return contents.resident ? contents.resident->mark : host_mark(contents.source->checksum());
}

uint64_t new_mark(size_t index) { return computed_mark(hash_combine(epoch(), index)); }

uint64_t hash_of(const Program& program) {
  Hasher hasher;
  add_program(program, hasher.add(program.mesh.hash()));
  return hasher.hash();
}

Values common_to_all(std::string_view what, const Values& values) {
  Words names;
  for (const ValuePtr& value : values) {
    if (value->name != 0) names.push_back(value->name);
  }
  std::unordered_map<uint64_t, int> holders;
  for (const Words& answer : agree_on(what, 0, {}, names)) {
    for (uint64_t name : answer) ++holders[name];
  }
  Values common;
  for (const ValuePtr& value : values) {
    if (holders[value->name] == process_count()) common.push_back(value);
  }
  return common;
}

}  // namespace shardwise::lazy
