#include "backends/cpu/timings.h"

#include <fmt/core.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <mutex>
#include <string_view>
#include <utility>

#include "ir/op.h"
#include "runtime/process.h"

namespace shardwise::cpu {
namespace {

struct Total {
  std::atomic<int64_t> nanoseconds = 0;
  std::atomic<int64_t> calls = 0;
};

struct Totals {
  std::mutex mutex;
  std::map<std::string, Total> by_label;
};

Totals& totals() {
  static auto& instance = *new Totals;  // outlives threads at exit
  return instance;
}

void print_totals() {
  if (devices_lost_in_fork()) return;
  const std::lock_guard lock(totals().mutex);
  std::multimap<int64_t, const std::pair<const std::string, Total>*, std::greater<>> ranked;
  double all = 0;
  for (const auto& entry : totals().by_label) {
    ranked.emplace(entry.second.nanoseconds, &entry);
    all += static_cast<double>(entry.second.nanoseconds);
  }
  fmt::print(stderr, "Shardwise timings, summed over devices: {:.3f} ms\n", all / 1e6);
  fmt::print(stderr, "{:>12} {:>6} {:>9} {:>11}  work\n", "ms", "%", "calls", "us a call");
  for (const auto& [nanoseconds, entry] : ranked) {
    const auto time = static_cast<double>(nanoseconds);
    const int64_t calls = entry->second.calls;
    if (calls == 0) continue;
    fmt::print(stderr, "{:12.3f} {:6.2f} {:9} {:11.2f}  {}\n", time / 1e6, 100 * time / all, calls,
               time / 1e3 / static_cast<double>(calls), entry->first);
  }
}

Total& total_for(const std::string& label) {
  const std::lock_guard lock(totals().mutex);
  if (totals().by_label.empty()) std::atexit(print_totals);
  return totals().by_label[label];
}

// A team's time is that of its first thread, until all have finished.
class TimedTask final : public Task {
 public:
  TimedTask(TaskPtr task, Total& total) : task_(std::move(task)), total_(total) {}

  void run(Worker& worker) const override {
    const auto start = std::chrono::steady_clock::now();
    task_->run(worker);
    worker.barrier();
    if (worker.thread != 0) return;
    const std::chrono::nanoseconds time = std::chrono::steady_clock::now() - start;
    total_.nanoseconds += time.count();
    ++total_.calls;
  }

 private:
  TaskPtr task_;
  Total& total_;
};

std::string local_type(const LocalView& view) {
  return to_string(TensorType{view.dtype, extents(view.box)});
}

}  // namespace

bool timings_are_on() {
  static const bool on = [] {
    const char* value = std::getenv("SHARDWISE_TIMINGS");
    return value != nullptr && std::string_view(value) == "1";
  }();
  return on;
}

TaskPtr timed(TaskPtr task, const std::string& label) {
  return std::make_unique<TimedTask>(std::move(task), total_for(label));
}

std::string label_of(const Binding& binding) {
  if (binding.instruction.kind == Instruction::Kind::Loop) {
    std::string label = "loop";
    for (ir::NodeId node : binding.instruction.nodes) {
      label.append(" ").append(binding.graph.node(node).op->name);
    }
    return label;
  }
  const ir::Op& op = *binding.node().op;
  if (!op.has(ir::kHeavy) || binding.operands.size() < 2) return std::string(op.name);
  return fmt::format("{} {} x {} -> {}", op.name, local_type(binding.operands[0]),
                     local_type(binding.operands[1]), local_type(binding.results[0]));
}

}  // namespace shardwise::cpu
