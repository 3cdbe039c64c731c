#include "mesh/box.h"

namespace shardwise {

Box whole_box(const Shape& shape) {
  Box box;
  box.reserve(shape.size());
  for (int64_t length : shape) box.push_back({0, length});
  return box;
}

Box intersect(const Box& a, const Box& b) {
  Box box(a.size());
  for (size_t dim = 0; dim < a.size(); ++dim) box[dim] = intersect(a[dim], b[dim]);
  return box;
}

Shape extents(const Box& box) {
  Shape shape;
  shape.reserve(box.size());
  for (const Range& range : box) shape.push_back(range.size());
  return shape;
}

int64_t element_count(const Box& box) {
  int64_t count = 1;
  for (const Range& range : box) count *= range.size();
  return count;
}

int64_t offset_within(const Box& outer, const Ints& strides, const Box& inner) {
  int64_t offset = 0;
  for (size_t dim = 0; dim < outer.size(); ++dim) {
    offset += (inner[dim].begin - outer[dim].begin) * strides[dim];
  }
  return offset;
}

}  // namespace shardwise
