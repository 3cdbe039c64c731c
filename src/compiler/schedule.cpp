#include "compiler/schedule.h"

#include <algorithm>
#include <queue>

#include "ir/ops.h"
#include "program/views.h"

namespace shardwise::compiler {
namespace {

using namespace ir;

// Results this small cost nothing to hold, and may be all that keeps a larger step waiting.
constexpr int64_t kNegligibleBytes = 64;

class Scheduler {
 public:
  Scheduler(const Graph& graph, std::vector<Instruction> instructions)
      : graph_(graph),
        instructions_(std::move(instructions)),
        reads_(instructions_.size()),
        waiting_for_(instructions_.size()),
        is_done_(instructions_.size()),
        readers_(graph.value_count()),
        readers_left_(graph.value_count()),
        bytes_(graph.value_count()) {
    std::vector<bool> is_written(graph.value_count());
    for (const Instruction& instruction : instructions_) {
      for (ValueId result : instruction.results) {
        is_written[result] = true;
        bytes_[result] = size_of(graph.dtype(result));
        for (const Cuts& cuts : graph.layout(result).dims) bytes_[result] *= cuts.largest_part();
      }
    }
    for (ValueId output : graph.outputs()) bytes_[base_of(graph, output)] = 0;

    for (int i = 0; i < std::ssize(instructions_); ++i) {
      for (ValueId operand : instructions_[i].operands) {
        const ValueId base = base_of(graph, operand);
        if (!is_written[base] || (!readers_[base].empty() && readers_[base].back() == i)) continue;
        reads_[i].push_back(base);
        readers_[base].push_back(i);
        ++readers_left_[base];
        ++waiting_for_[i];
      }
    }
  }

  std::vector<Instruction> run() {
    for (int i = 0; i < std::ssize(instructions_); ++i) offer(i);
    std::vector<Instruction> ordered;
    while (!ready_.empty()) {
      const int next = std::get<int>(ready_.top());
      ready_.pop();
      if (is_done_[next]) continue;
      retire(next);
      ordered.push_back(std::move(instructions_[next]));
      if (ordered.back().kind == Instruction::Kind::ExchangeStart) {
        ordered.push_back(ordered.back());
        ordered.back().kind = Instruction::Kind::ExchangeWait;
      }
    }
    ensure(!contains(is_done_, false), "instructions wait for each other");
    return ordered;
  }

 private:
  bool is_urgent(int i) const {
    int64_t taken = 0;
    int64_t freed = 0;
    for (ValueId result : instructions_[i].results) taken += bytes_[result];
    for (ValueId base : reads_[i]) freed += readers_left_[base] == 1 ? bytes_[base] : 0;
    return taken < freed || (taken > 0 && taken <= kNegligibleBytes);
  }

  // May be called again for the same instruction, when it may have become urgent.
  void offer(int i) {
    if (is_done_[i] || waiting_for_[i] > 0) return;
    const std::vector<NodeId>& nodes = instructions_[i].nodes;
    ready_.emplace(!is_urgent(i), *std::max_element(nodes.begin(), nodes.end()), i);
  }

  void retire(int i) {
    is_done_[i] = true;
    for (ValueId base : reads_[i]) --readers_left_[base];
    for (ValueId base : reads_[i]) {
      if (readers_left_[base] != 1) continue;
      for (int reader : readers_[base]) offer(reader);
    }
    for (ValueId result : instructions_[i].results) {
      for (int reader : readers_[result]) {
        --waiting_for_[reader];
        offer(reader);
      }
    }
  }

  using Entry = std::tuple<bool, int64_t, int>;  // can wait, place in the program, instruction

  const Graph& graph_;
  std::vector<Instruction> instructions_;
  std::vector<Values> reads_;  // by instruction: the distinct results of others
  std::vector<int> waiting_for_;
  std::vector<bool> is_done_;
  std::vector<std::vector<int>> readers_;  // by value
  std::vector<int> readers_left_;
  std::vector<int64_t> bytes_;  // of temporary memory on the fullest device
  std::priority_queue<Entry, std::vector<Entry>, std::greater<>> ready_;
};

}  // namespace

std::vector<Instruction> schedule(const Graph& graph, std::vector<Instruction> instructions) {
  return Scheduler(graph, std::move(instructions)).run();
}

}  // namespace shardwise::compiler
