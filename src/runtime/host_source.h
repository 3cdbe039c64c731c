#pragma once

#include <cstddef>
#include <memory>

#include "base/shape.h"
#include "mesh/box.h"

namespace shardwise {

// A tensor outside the devices, in memory or in a file, that can be read a box at a time.
class HostSource {
 public:
  virtual ~HostSource() = default;

  virtual const TensorType& type() const = 0;

  // Writes the elements of `box`, dense and row-major. May run on several threads at once. Throws
  // FormatError if a file turns out to be damaged.
  virtual void read(const Box& box, std::byte* out) const = 0;

  // Of the elements, for processes to compare. Zero for what they all read from one file.
  virtual uint64_t checksum() const { return 0; }
};

// Reads the caller's memory, which must outlive it. No strides means row-major.
std::shared_ptr<const HostSource> borrow_host_array(const TensorType& type, const void* data,
                                                    const Ints& byte_strides);

// Holds a copy. MemoryLimitError if there is no room for one.
std::shared_ptr<const HostSource> snapshot_host_array(const TensorType& type, const void* data,
                                                      const Ints& byte_strides);

}  // namespace shardwise
