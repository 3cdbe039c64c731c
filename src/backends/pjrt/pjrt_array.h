#pragma once

#include <atomic>
#include <exception>
#include <map>
#include <mutex>
#include <vector>

#include "backends/pjrt/client.h"
#include "runtime/backend.h"
#include "runtime/host_block.h"
#include "runtime/work_queue.h"

namespace shardwise::pjrt {

// A padded buffer on each of this process's devices. The plugin orders the work on those; the
// queue only learns how each run has ended.
class PjrtArray final : public Array {
 public:
  PjrtArray(TensorType type, Layout layout, const Client& client, WorkQueue& queue);
  ~PjrtArray() override;

  const TensorType& type() const override { return type_; }
  const Layout& layout() const override { return layout_; }
  bool is_done() const override { return queue_.has_happened(written_); }
  bool has_failed() const override { return is_done() && failure(); }
  void wait() const override;

  // Of each buffer.
  const TensorType& block_type() const { return block_; }

  // Null if the device is not in the mesh.
  Buffer* buffer_on(int device);

  // The buffer of one of this process's devices, to be read. A pipeline that failed halfway leaves
  // outputs without one, and then this throws that failure.
  const Buffer& written_on(int device);

  void write_until(Event end);
  std::exception_ptr failure() const;
  void set_failure(std::exception_ptr failure);

  // Makes the buffers, and returns the bytes of their boxes. If it `lends`, a plugin whose devices
  // can read host memory makes no copy, but the buffers cannot be donated.
  int64_t upload(const HostSource& source, bool lends);

  // Writes `box`, or what the device at `position` holds of it. `out` is where its first element
  // goes. They wait for the plugin, but do not look for a failure of ours.
  void download(const Box& box, std::byte* out, const Ints& byte_strides) const;
  void download_from(int position, const Box& box, std::byte* out, const Ints& byte_strides) const;

 private:
  // A whole buffer on the host, from a plugin that cannot read a part of one.
  struct HostCopy {
    std::shared_ptr<const HostBlock> block;
    int64_t unread = 0;  // elements; the copy goes when as many have been read
  };

  HostBlock read_block(const HostSource& source, const Box& box) const;

  // That copy, for a read of so many elements. Reading a shard part by part downloads it once.
  std::shared_ptr<const HostBlock> host_copy(int position, int64_t elements) const;

  TensorType type_;
  Layout layout_;
  TensorType block_;
  const Client& client_;
  WorkQueue& queue_;
  std::vector<Buffer> buffers_;  // by position
  std::vector<HostBlock> lent_;
  std::vector<Completion> returns_;  // of what is lent
  std::atomic<Event> written_ = 0;
  mutable std::mutex failure_mutex_;
  std::exception_ptr failure_;
  mutable std::mutex copies_mutex_;
  mutable std::map<int, HostCopy> copies_;  // by position
};

inline PjrtArray& as_pjrt(const ArrayPtr& array) { return static_cast<PjrtArray&>(*array); }

// A new array, whose buffers count in the metrics as allocated.
ArrayPtr counted_array(const TensorType& type, const Layout& layout, const Client& client,
                       WorkQueue& queue);

// The positions that hold each distinct box.
std::vector<std::vector<int>> holders_of(const Layout& layout);

}  // namespace shardwise::pjrt
