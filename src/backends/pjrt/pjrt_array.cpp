#include "backends/pjrt/pjrt_array.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "backends/pjrt/module/padding.h"
#include "base/error.h"
#include "runtime/counters.h"
#include "runtime/strided_copy.h"

namespace shardwise::pjrt {
namespace {

HostBlock host_block(std::string_view op, int64_t bytes) {
  try {
    return HostBlock(std::max<int64_t>(bytes, 1));
  } catch (const std::bad_alloc&) {
    fail<MemoryLimitError>("{}: the host has no room for a shard of {}. Split the tensor further.",
                           op, bytes_to_string(bytes));
  }
}

// Whether a block of that shape lies in memory in the same way under both strides.
bool lie_alike(const Shape& shape, const Ints& a, const Ints& b) {
  for (size_t dim = 0; dim < shape.size(); ++dim) {
    if (shape[dim] > 1 && a[dim] != b[dim]) return false;
  }
  return true;
}

}  // namespace

std::vector<std::vector<int>> holders_of(const Layout& layout) {
  const std::vector<int> axes = axes_in(layout.axis_set());
  std::vector<std::vector<int>> holders(part_count(layout.mesh, axes));
  for (int position = 0; position < layout.mesh.size(); ++position) {
    holders[part_at(layout.mesh, axes, position)].push_back(position);
  }
  return holders;
}

ArrayPtr counted_array(const TensorType& type, const Layout& layout, const Client& client,
                       WorkQueue& queue) {
  auto array = std::make_shared<PjrtArray>(type, layout, client, queue);
  const int64_t shards = std::ranges::count_if(layout.mesh.devices(), is_own_device);
  counters().allocations += shards;
  counters().bytes_allocated += shards * array->block_type().bytes();
  return array;
}

PjrtArray::PjrtArray(TensorType type, Layout layout, const Client& client, WorkQueue& queue)
    : type_(std::move(type)),
      layout_(std::move(layout)),
      block_{type_.dtype, padded_shape(layout_)},
      client_(client),
      queue_(queue),
      buffers_(layout_.mesh.size()) {}

PjrtArray::~PjrtArray() {
  buffers_.clear();
  for (const Completion& event : returns_) {
    try {
      await("upload", event);
    } catch (const Error&) {
      // The run that read the buffer has reported it.
    }
  }
}

void PjrtArray::wait() const {
  begin_device_use();
  queue_.wait(written_);
  if (const std::exception_ptr error = failure()) std::rethrow_exception(error);
}

Buffer* PjrtArray::buffer_on(int device) {
  const std::vector<int>& devices = layout_.mesh.devices();
  const auto found = std::find(devices.begin(), devices.end(), device);
  return found == devices.end() ? nullptr : &buffers_[found - devices.begin()];
}

const Buffer& PjrtArray::written_on(int device) {
  const Buffer& buffer = *buffer_on(device);
  if (const std::exception_ptr error = buffer ? nullptr : failure()) std::rethrow_exception(error);
  ensure(buffer != nullptr, "a run reads a buffer that nothing has written");
  return buffer;
}

void PjrtArray::write_until(Event end) {
  written_ = end;
  const std::lock_guard lock(copies_mutex_);
  copies_.clear();
}

std::exception_ptr PjrtArray::failure() const {
  const std::lock_guard lock(failure_mutex_);
  return failure_;
}

void PjrtArray::set_failure(std::exception_ptr failure) {
  const std::lock_guard lock(failure_mutex_);
  failure_ = std::move(failure);
}

HostBlock PjrtArray::read_block(const HostSource& source, const Box& box) const {
  const int64_t size = size_of(type_.dtype);
  const Shape shape = extents(box);
  HostBlock block = host_block("upload", block_.bytes());
  // NaN, or -1, so that a value that padding has leaked into is wrong in plain sight.
  if (shape != block_.shape) {
    std::memset(block.data(), type_.dtype == DType::Bool ? 1 : 0xff, block_.bytes());
  }
  if (element_count(shape) == 0) return block;
  const Ints dense = dense_strides(shape, size);
  const Ints padded = dense_strides(block_.shape, size);
  if (lie_alike(shape, dense, padded)) {
    source.read(box, block.data());
  } else {
    const HostBlock rows = host_block("upload", element_count(shape) * size);
    source.read(box, rows.data());
    copy_strided(block.data(), padded, rows.data(), dense, shape, size);
  }
  return block;
}

int64_t PjrtArray::upload(const HostSource& source, bool lends) {
  const std::vector<int>& devices = layout_.mesh.devices();
  int64_t bytes = 0;
  for (std::vector<int>& holders : holders_of(layout_)) {
    std::erase_if(holders, [&](int position) { return !is_own_device(devices[position]); });
    if (holders.empty()) continue;
    const Box box = layout_.box(holders[0]);
    HostBlock block = read_block(source, box);
    const std::byte* data = block.data();
    if (lends) lent_.push_back(std::move(block));
    for (int position : holders) {
      buffers_[position] = client_.upload("upload", devices[position], block_, data,
                                          lends ? &returns_.emplace_back() : nullptr);
      bytes += element_count(box) * size_of(type_.dtype);
    }
  }
  return bytes;
}

void PjrtArray::download(const Box& box, std::byte* out, const Ints& byte_strides) const {
  for (const std::vector<int>& holders : holders_of(layout_)) {
    const auto own = std::find_if(holders.begin(), holders.end(),
                                  [&](int position) { return buffers_[position] != nullptr; });
    download_from(own != holders.end() ? *own : holders[0], box, out, byte_strides);
  }
}

std::shared_ptr<const HostBlock> PjrtArray::host_copy(int position, int64_t elements) const {
  const std::lock_guard lock(copies_mutex_);
  HostCopy& copy = copies_[position];
  if (!copy.block) {
    auto block = std::make_shared<const HostBlock>(host_block("read", block_.bytes()));
    client_.download("read", buffers_[position], block_, 0, block_.bytes(), block->data());
    copy = {std::move(block), element_count(layout_.box(position))};
  }
  copy.unread -= elements;
  return copy.unread > 0 ? copy.block : std::exchange(copy.block, nullptr);
}

void PjrtArray::download_from(int position, const Box& box, std::byte* out,
                              const Ints& byte_strides) const {
  const Box held = layout_.box(position);
  const Box wanted = intersect(held, box);
  const Shape shape = extents(wanted);
  if (element_count(shape) == 0) return;
  ensure(buffers_[position] != nullptr, "a shard of another process is read");
  const int64_t size = size_of(type_.dtype);
  const Ints strides = dense_strides(block_.shape, size);
  const int64_t first = offset_within(held, strides, wanted);
  int64_t bytes = size;
  for (size_t dim = 0; dim < shape.size(); ++dim) bytes += (shape[dim] - 1) * strides[dim];

  out += offset_within(box, byte_strides, wanted);
  if (bytes < block_.bytes() && !client_.can_read_parts()) {
    const auto whole = host_copy(position, element_count(shape));
    return copy_strided(out, byte_strides, whole->data() + first, strides, shape, size);
  }
  if (bytes == element_count(shape) * size && lie_alike(shape, strides, byte_strides)) {
    return client_.download("read", buffers_[position], block_, first, bytes, out);
  }
  const HostBlock stretch = host_block("read", bytes);
  client_.download("read", buffers_[position], block_, first, bytes, stretch.data());
  copy_strided(out, byte_strides, stretch.data(), strides, shape, size);
}

}  // namespace shardwise::pjrt
