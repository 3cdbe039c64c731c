#include "backends/cpu/memory/cpu_array.h"

#include <utility>

#include "mesh/residence.h"
#include "runtime/processes/process.h"

namespace shardwise::cpu {

int64_t total_bytes(DType dtype, const Layout& layout) {
  int64_t total = 0;
  for (int position : local_positions(layout.mesh)) {
    total = saturating_add(total, layout.element_count(position) * size_of(dtype));
  }
  return total;
}

bool has_same_boxes(const Layout& a, const Layout& b) {
  return a == b || (a.mesh.has_same_devices(b.mesh) && covers(a, b) && covers(b, a));
}

CpuArray::CpuArray(TensorType type, Layout layout, Allocator& allocator, WorkQueue& queue)
    : type_(std::move(type)), layout_(std::move(layout)), allocator_(allocator), queue_(queue) {
  const std::vector<int>& devices = layout_.mesh.devices();
  shards_.reserve(devices.size());
  for (int position = 0; position < devices.size(); ++position) {
    const int64_t elements = is_local(layout_.mesh, position) ? layout_.element_count(position) : 0;
    shards_.push_back({devices[position], elements * size_of(type_.dtype)});
    bytes_ += shards_.back().bytes;
  }
  allocator_.promise(bytes_);
}

CpuArray::~CpuArray() {
  if (!lease_ && !devices_lost_in_fork()) allocator_.promise(-bytes_);
}

void CpuArray::wait() const {
  begin_device_use();
  queue_.wait(written_);
  if (const std::exception_ptr error = failure()) std::rethrow_exception(error);
}

void CpuArray::allocate() {
  if (lease_) return;
  lease_.emplace(allocator_, shards_, Allocator::Use::Shard);
  allocator_.promise(-bytes_);
}

void CpuArray::deallocate() {
  if (!lease_) return;
  lease_.reset();
  allocator_.promise(bytes_);
}

std::exception_ptr CpuArray::failure() const {
  if (!holds_failure_) return nullptr;
  const std::lock_guard lock(failure_mutex_);
  return failure_;
}

void CpuArray::set_failure(std::exception_ptr failure) {
  if (!failure && !holds_failure_) return;
  const std::lock_guard lock(failure_mutex_);
  failure_ = std::move(failure);
  holds_failure_ = failure_ != nullptr;
}

}  // namespace shardwise::cpu
