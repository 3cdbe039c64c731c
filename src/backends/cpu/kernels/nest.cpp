#include "backends/cpu/kernels/nest.h"

#include <utility>

namespace shardwise::cpu {
namespace {

bool continues(const Axis& outer, const Axis& inner) {
  for (size_t i = 0; i < inner.strides.size(); ++i) {
    if (outer.strides[i] != inner.strides[i] * inner.extent) return false;
  }
  return true;
}

}  // namespace

Nest merged(const Nest& nest) {
  Nest result;
  for (const Axis& axis : nest) {
    if (axis.extent == 1) continue;
    if (!result.empty() && continues(result.back(), axis)) {
      result.back() = {result.back().extent * axis.extent, axis.strides};
    } else {
      result.push_back(axis);
    }
  }
  return result;
}

Axis take_innermost(Nest& nest, size_t arrays) {
  if (nest.empty()) return {1, Ints(arrays, 0)};
  Axis innermost = std::move(nest.back());
  nest.pop_back();
  return innermost;
}

int64_t step_count(const Nest& nest) {
  int64_t count = 1;
  for (const Axis& axis : nest) count *= axis.extent;
  return count;
}

Box share_of(const Box& box, size_t dims, int part, int parts) {
  const auto busy_fraction = [&](size_t dim) {
    const int64_t extent = std::max<int64_t>(box[dim].size(), 1);
    return static_cast<double>(extent) / static_cast<double>(ceil_div(extent, parts) * parts);
  };
  constexpr double kWorthAnInnerCut = 1.15;
  size_t best = 0;
  for (size_t dim = 1; dim < dims; ++dim) {
    if (busy_fraction(dim) > kWorthAnInnerCut * busy_fraction(best)) best = dim;
  }
  Box share = box;
  share[best] = fair_share(box[best], part, parts);
  return share;
}

Ints in_bytes(Ints strides, DType dtype) {
  for (int64_t& stride : strides) stride *= size_of(dtype);
  return strides;
}

}  // namespace shardwise::cpu
