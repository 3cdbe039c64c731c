#include "tensor/pending.h"

#include <algorithm>

namespace shardwise::lazy {
namespace {

constexpr size_t kSweepPeriod = 8192;

struct Registry {
  std::vector<std::weak_ptr<Value>> values;
  size_t since_sweep = 0;
  size_t left_behind = 0;  // by the last flush; they do not count towards the next

  void sweep() {
    std::erase_if(values, [](const std::weak_ptr<Value>& entry) {
      const ValuePtr value = entry.lock();
      return !value || value->contents.resident;
    });
    since_sweep = 0;
    left_behind = std::min(left_behind, values.size());
  }

  bool is_full() const { return values.size() >= left_behind + kFlushCount; }
};

Registry& registry() {
  static auto& instance = *new Registry;  // outlives threads at exit
  return instance;
}

std::atomic<bool> is_flush_due = false;

}  // namespace

void note_pending(const ValuePtr& value) {
  const Lineage& lineage = value->lineage;
  if (lineage.trace || lineage.is_placeholder || (lineage.mesh && lineage.mesh->backend())) return;
  Registry& pending = registry();
  pending.values.push_back(value);
  if (++pending.since_sweep < kSweepPeriod) return;
  pending.sweep();
  if (pending.is_full()) is_flush_due = true;
}

Values pending_values() {
  Values held;
  const auto lock = lock_graph();
  Registry& pending = registry();
  pending.sweep();
  for (const std::weak_ptr<Value>& entry : pending.values) {
    ValuePtr value = entry.lock();
    if (value && value->handles > 0 && !value->was_refused) held.push_back(std::move(value));
  }
  return held;
}

bool take_flush_request() {
  if (!is_flush_due || !is_flush_due.exchange(false)) return false;
  // The request may date from inside a grad, and the graph have been read or dropped since.
  const auto lock = lock_graph();
  registry().sweep();
  return registry().is_full();
}

void note_flushed() {
  const auto lock = lock_graph();
  Registry& pending = registry();
  pending.sweep();
  pending.left_behind = pending.values.size();
}

}  // namespace shardwise::lazy
