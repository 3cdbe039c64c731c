#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <vector>

#include "program/program.h"
#include "program/target.h"
#include "runtime/host_source.h"

namespace shardwise {

// A finished tensor on devices, or one that work in the queue will finish. Queued work holds a
// reference to each array that it uses.
class Array {
 public:
  virtual ~Array() = default;

  virtual const TensorType& type() const = 0;
  virtual const Layout& layout() const = 0;

  // Whether the work that writes it has ended, well or badly.
  virtual bool is_done() const = 0;
  virtual bool has_failed() const = 0;

  // Blocks until it is done, and throws its failure: IndexError if it depends on a bad index.
  virtual void wait() const = 0;
};

using ArrayPtr = std::shared_ptr<Array>;

// A Program, bound to a backend's kernels.
class Executable {
 public:
  virtual ~Executable() = default;
  virtual const Program& program() const = 0;

  // The peak memory of one device by the figure of a plugin's compiler, once that has compiled it.
  virtual std::optional<int64_t> vendor_peak_bytes() const { return std::nullopt; }
};

class LoadedPipeline;

// Runs work in the order in which it was given, from any thread. What does not fit in the machine
// is refused with MemoryLimitError by the call that asks for it. In a forked child of a process
// that had used devices, every call but target() throws StateError.
//
// In a job, every process makes the same launches, and transfers between layouts, in the same
// order. Each holds and computes only the shards of its own devices.
class Backend {
 public:
  virtual ~Backend() = default;

  // Asking for the Target starts no thread, and touches no device.
  virtual const Target& target() const = 0;

  // Gives each device its box. The source has been read when this returns, and its errors thrown.
  virtual ArrayPtr upload(const HostSource& source, const Layout& layout) = 0;

  // Uploads into an array that exists, once earlier work on it has ended. Clears the array's
  // failure.
  virtual void upload_into(const HostSource& source, const ArrayPtr& destination) = 0;

  // Waits, then writes `box` of the array to `out`, where the box's first element goes. This
  // process's devices hold all of it.
  virtual void download(const ArrayPtr& array, const Box& box, std::byte* out,
                        const Ints& byte_strides) = 0;

  // Downloads the whole of an array that lies in several processes, all of which call this.
  virtual void gather(const ArrayPtr& array, std::byte* out, const Ints& byte_strides) {
    download(array, whole_box(array->type().shape), out, byte_strides);
  }

  // Waits, then writes what the device at `position`, which is this process's, holds, dense.
  virtual void download_shard(const ArrayPtr& array, int position, std::byte* out) = 0;

  // Queues a copy to any layout on any mesh. A failure travels with the value.
  virtual ArrayPtr transfer(const ArrayPtr& source, const Layout& layout) = 0;
  virtual void transfer_into(const ArrayPtr& source, const ArrayPtr& destination) = 0;

  // Loading is cheap, since kernels are bound at the first launch.
  virtual std::shared_ptr<Executable> load(std::shared_ptr<const Program> program) = 0;

  // Does now, and once, what compiling the first launch would do. It takes no device memory.
  virtual void compile(Executable& /*executable*/) {}

  // Queues a run and returns its outputs. `inputs` has an entry for each of the Program's: an array
  // with the same boxes on the same devices or, for one that lies in `packed`, null. An array
  // for a packed input, in any layout, is read in place of those bytes. A donor's old value is gone
  // if this returns, and untouched if it throws; it may be no other input.
  virtual std::vector<ArrayPtr> launch(const std::shared_ptr<Executable>& executable,
                                       std::vector<ArrayPtr> inputs,
                                       std::vector<std::byte> packed) = 0;

  // The same for all the steps of a pipeline, which are one item in the queue.
  virtual std::vector<ArrayPtr> launch(const std::shared_ptr<const LoadedPipeline>& pipeline,
                                       std::vector<ArrayPtr> inputs,
                                       std::vector<std::byte> packed) = 0;

  // Waits as a launch of `executable` would, for a place in the queue and for memory, and throws as
  // the launch would if there is too little memory. So a caller can wait before it gives up its
  // donors.
  virtual void wait_for_turn(Executable& executable) = 0;
  virtual void wait_for_turn(const LoadedPipeline& pipeline) = 0;

  // Blocks until all launches and transfers so far have ended, except the last `unfinished`.
  virtual void wait_for_queue(int unfinished) = 0;

  void drain() { wait_for_queue(0); }
};

}  // namespace shardwise
