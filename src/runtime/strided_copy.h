#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "base/shape.h"

namespace shardwise {

// A copy of a block between two strided arrays that do not overlap, prepared once. Strides are in
// bytes and may be negative; those of the input may also be zero. Pointers need no alignment, and
// point at the element whose indices are all zero. Elements have 1, 2, 4 or 8 bytes.
class StridedCopy {
 public:
  struct Dim {
    int64_t extent = 1;
    int64_t out_stride = 0;
    int64_t in_stride = 0;
  };

  StridedCopy() = default;  // copies nothing
  StridedCopy(const Ints& out_byte_strides, const Ints& in_byte_strides, const Shape& extents,
              int64_t element_size);

  // Does share `part` of `parts` of the work, so that threads can divide it. Allocates nothing.
  void run(std::byte* out, const std::byte* in, int part = 0, int parts = 1) const;

 private:
  std::vector<Dim> dims_;  // none, or at least two
  void (*copy_plane_)(std::byte* out, const std::byte* in, Dim rows, Dim columns) = nullptr;
};

void copy_strided(std::byte* out, const Ints& out_byte_strides, const std::byte* in,
                  const Ints& in_byte_strides, const Shape& extents, int64_t element_size);

}  // namespace shardwise
