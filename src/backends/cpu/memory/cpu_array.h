#pragma once

#include <atomic>
#include <exception>
#include <mutex>
#include <optional>
#include <vector>

#include "backends/cpu/memory/allocator.h"
#include "runtime/backend.h"
#include "runtime/work_queue.h"

namespace shardwise::cpu {

// The total bytes of this process's shards, saturating at the largest int64_t.
int64_t total_bytes(DType dtype, const Layout& layout);

// Whether the same devices hold the same boxes under both layouts.
bool has_same_boxes(const Layout& a, const Layout& b);

// One dense, row-major shard per device of this process. Until the work that writes it starts, its
// memory is only promised, so that a queue of steps holds no more than the running one needs.
class CpuArray final : public Array {
 public:
  // The caller has made sure that it fits in the machine.
  CpuArray(TensorType type, Layout layout, Allocator& allocator, WorkQueue& queue);
  ~CpuArray() override;

  const TensorType& type() const override { return type_; }
  const Layout& layout() const override { return layout_; }
  bool is_done() const override { return queue_.has_happened(written_); }
  bool has_failed() const override { return is_done() && holds_failure_; }
  void wait() const override;

  // Takes the array's memory, unless it already has it. Throws std::bad_alloc.
  void allocate();
  void deallocate();
  std::byte* shard(int position) const { return shards_[position].data(); }
  int64_t shard_bytes(int position) const { return shards_[position].bytes; }
  int64_t bytes() const { return bytes_; }

  // A work item calls these as it is queued, with the event of its own end.
  void read_until(Event end) { used_ = end; }
  void write_until(Event end) { used_ = written_ = end; }
  void wait_until_unused() const { queue_.wait(used_); }

  // The error of the last write, or null if that went well.
  std::exception_ptr failure() const;
  void set_failure(std::exception_ptr failure);

 private:
  TensorType type_;
  Layout layout_;
  Allocator& allocator_;
  WorkQueue& queue_;

  std::vector<Allocation> shards_;  // by position
  int64_t bytes_ = 0;
  std::optional<Lease> lease_;

  std::atomic<Event> written_ = 0;
  std::atomic<Event> used_ = 0;

  std::atomic<bool> holds_failure_ = false;
  mutable std::mutex failure_mutex_;
  std::exception_ptr failure_;
};

inline CpuArray& as_cpu(const ArrayPtr& array) { return static_cast<CpuArray&>(*array); }

}  // namespace shardwise::cpu
