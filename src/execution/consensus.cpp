#include "execution/consensus.h"

#include <algorithm>
#include <cstring>
#include <mutex>
#include <string>
#include <unordered_map>

#include "base/error.h"
#include "base/hash.h"
#include "base/job.h"
#include "lazy/cross_process_id.h"
#include "lazy/pending.h"
#include "lazy/scopes.h"
#include "runtime/processes/peers.h"
#include "runtime/processes/process.h"
#include "runtime/processes/rendezvous.h"
#include "runtime/spans.h"

namespace shardwise::execution {
namespace {

std::recursive_mutex turn_mutex;
thread_local LeafOrder::Hashes leaf_order;

// What each process puts before its own words in a round.
enum Field : uint8_t { kContentIds, kIsFull, kLeafNames, kLeafOrder, kFields };

std::vector<Words> swap_words(std::string_view purpose, const Words& mine, Source where) {
  const std::string bytes(reinterpret_cast<const char*>(mine.data()),
                          mine.size() * sizeof(uint64_t));
  std::vector<Words> answers;
  for (const std::string& answer : rendezvous(Channel::Main, purpose, bytes, where)) {
    Words& words = answers.emplace_back(answer.size() / sizeof(uint64_t));
    if (!words.empty()) std::memcpy(words.data(), answer.data(), answer.size());
  }
  return answers;
}

bool are_all_equal(const std::vector<Words>& answers, size_t place) {
  return std::all_of(answers.begin(), answers.end(),
                     [&](const Words& answer) { return answer[place] == answers[0][place]; });
}

// The processes whose word differs from the most common one.
std::vector<int> odd_processes(const Words& words) {
  std::vector<std::string_view> views;
  views.reserve(words.size());
  for (const uint64_t& word : words) {
    views.emplace_back(reinterpret_cast<const char*>(&word), sizeof word);
  }
  return odd_ones_out(views);
}

Words column_of(const std::vector<Words>& answers, size_t place) {
  Words column;
  column.reserve(answers.size());
  for (const Words& answer : answers) column.push_back(answer[place]);
  return column;
}

Words content_ids_of(const std::vector<Contents>& inputs) {
  Words content_ids;
  content_ids.reserve(inputs.size());
  for (const Contents& contents : inputs) content_ids.push_back(content_id_of(contents));
  return content_ids;
}

std::string placed(std::string_view what, Source where) {
  return fmt::format("{}{}", what, where.is_known() ? " (" + where.to_string() + ")" : "");
}

// Keys that differ, such as one with the process's index in it, say nothing about order.
void check_leaf_order(std::string_view what, const std::vector<Words>& answers, Source where) {
  if (!are_all_equal(answers, kLeafNames) || are_all_equal(answers, kLeafOrder)) return;
  break_job(fmt::format(
      "{}: the keys of a dict are not in the same order in {} as in the rest of the job, so "
      "tensors of different names would be combined. Sort the keys, and any set that they come "
      "from.",
      placed(what, where), name_processes(odd_processes(column_of(answers, kLeafOrder)))));
}

[[noreturn]] void refuse_input(std::string_view what, const Contents& contents,
                               const Words& content_ids, Source where) {
  const TensorType& type =
      contents.source ? contents.source->type() : contents.resident->array->type();
  const std::string start =
      fmt::format("{}: a {} tensor of shape {} is not the same in {} as in the rest of the job.",
                  placed(what, where), name_of(type.dtype), to_string(type.shape),
                  name_processes(odd_processes(content_ids)));
  if (std::all_of(content_ids.begin(), content_ids.end(), is_host_content_id)) {
    break_job(start +
              " Host arrays, numbers and files are global, so seed the weights and the loader "
              "alike in all processes, load the same files and steps, and sort any set. If each is "
              "meant to bring its own rows, use prefetch(local=True) or from_shards.");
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

LeafOrder::LeafOrder(const std::vector<std::string>& names) : outer_(leaf_order) {
  leaf_order = {};
  for (const std::string& name : names) {
    const uint64_t hash = Hasher().add(name).hash();
    leaf_order.names += hash;
    leaf_order.order = hash_combine(leaf_order.order, hash);
  }
}

LeafOrder::~LeafOrder() { leaf_order = outer_; }

std::optional<Difference> reconcile_content_ids(const std::vector<Contents>& inputs) {
  const Source where = current_source();
  const std::vector<Words> answers = swap_words("comparing inputs", content_ids_of(inputs), where);
  const auto is_other_length = [&](const Words& content_ids) {
    return content_ids.size() != inputs.size();
  };
  if (std::any_of(answers.begin(), answers.end(), is_other_length)) return std::nullopt;
  for (size_t input = 0; input < inputs.size(); ++input) {
    if (are_all_equal(answers, input)) continue;
    if (!inputs[input].resident) inputs[input].source->checksum();
    const std::vector<Words> content_ids =
        swap_words("comparing the elements of an input", {content_id_of(inputs[input])}, where);
    if (!are_all_equal(content_ids, 0)) return Difference{input, column_of(content_ids, 0)};
  }
  return std::nullopt;
}

std::vector<Words> agree_on(std::string_view what, uint64_t details,
                            const std::vector<Contents>& inputs, const Words& mine) {
  const Turn turn;
  const Source where = current_source();
  Hasher all_ids;
  for (const uint64_t content_id : content_ids_of(inputs)) all_ids.add(content_id);

  // Pending graphs differ in size between processes, so one that is full makes all of them flush.
  Words words = {all_ids.hash(), uint64_t{take_flush_request()}, leaf_order.names,
                 leaf_order.order};
  words.insert(words.end(), mine.begin(), mine.end());
  const uint64_t hash = hash_combine(details, inputs.size());
  std::vector<Words> answers = swap_words(fmt::format("{} #{:016x}", what, hash), words, where);
  check_leaf_order(what, answers, where);
  if (!are_all_equal(answers, kContentIds)) {
    if (const std::optional<Difference> difference = reconcile_content_ids(inputs)) {
      refuse_input(what, inputs[difference->input], difference->content_ids, where);
    }
  }

  bool is_any_full = false;
  for (Words& answer : answers) {
    is_any_full |= answer[kIsFull] != 0;
    answer.erase(answer.begin(), answer.begin() + kFields);
  }
  begin_epoch(is_any_full);
  return answers;
}

bool all_agree(std::string_view what, const std::vector<Contents>& inputs, bool is_so) {
  const std::vector<Words> answers = agree_on(what, 0, inputs, {uint64_t{is_so}});
  return std::all_of(answers.begin(), answers.end(),
                     [](const Words& answer) { return answer.front() != 0; });
}

uint64_t content_id_of(const Contents& contents) {
  if (!is_in_job()) return 0;
  return contents.resident ? contents.resident->content_id
                           : host_content_id(contents.source->fingerprint());
}

uint64_t new_content_id(size_t index) { return computed_content_id(hash_combine(epoch(), index)); }

uint64_t hash_of(const Program& program) {
  Hasher hasher;
  add_program(program, hasher.add(program.mesh.hash()));
  return hasher.hash();
}

uint64_t hash_of(const Pipeline& pipeline) {
  Hasher hasher;
  hasher.add(pipeline.mesh.hash());
  for (const Pipeline::Task& task : pipeline.tasks)
    add_program(*task.program, hasher.add(task.stage));
  for (const Pipeline::Transfer& transfer : pipeline.transfers) {
    hasher.add(transfer.from_stage).add(transfer.to_stage);
    for (const int buffer : transfer.reads) hasher.add(buffer);
  }
  for (const Pipeline::Step& step : pipeline.steps) {
    hasher.add(static_cast<int>(step.kind)).add(step.index).add(step.microbatch);
  }
  return hasher.hash();
}

Values common_to_all(std::string_view what, const Values& values) {
  Words ids;
  for (const ValuePtr& value : values) {
    if (value->cross_process_id != 0) ids.push_back(value->cross_process_id);
  }
  std::unordered_map<uint64_t, int> holders;
  for (const Words& answer : agree_on(what, 0, {}, ids)) {
    for (uint64_t id : answer) ++holders[id];
  }
  Values common;
  for (const ValuePtr& value : values) {
    if (holders[value->cross_process_id] == process_count()) common.push_back(value);
  }
  return common;
}

}  // namespace shardwise::execution
