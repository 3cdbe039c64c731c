#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "base/shape.h"

namespace shardwise {

// The indices [begin, end), with begin <= end.
struct Range {
  int64_t begin = 0;
  int64_t end = 0;

  int64_t size() const { return end - begin; }
  bool empty() const { return begin == end; }
  bool contains(const Range& other) const {
    return other.empty() || (begin <= other.begin && other.end <= end);
  }
  bool operator==(const Range&) const = default;
};

inline Range intersect(const Range& a, const Range& b) {
  const int64_t begin = std::max(a.begin, b.begin);
  return {begin, std::max(begin, std::min(a.end, b.end))};
}

// Part `part` of `range`, cut in `parts` pieces that differ by at most one.
inline Range fair_share(const Range& range, int64_t part, int64_t parts) {
  const auto boundary = [&](int64_t i) {
    return range.begin + range.size() / parts * i + std::min(i, range.size() % parts);
  };
  return {boundary(part), boundary(part + 1)};
}

// A block of a tensor in global indices: one range per dimension. A scalar's box has one element.
using Box = std::vector<Range>;

Box whole_box(const Shape& shape);
Box intersect(const Box& a, const Box& b);
Shape extents(const Box& box);
int64_t element_count(const Box& box);

// How far the first element of `inner` lies from that of `outer`, in the unit of `strides`.
int64_t offset_within(const Box& outer, const Ints& strides, const Box& inner);

}  // namespace shardwise
