#include "mesh/slabs.h"

#include <algorithm>
#include <utility>

namespace shardwise {
namespace {

// The dimensions of `box` before `dim` have one index each.
void add_slabs(Box box, size_t dim, int64_t max_elements, std::vector<Box>& slabs) {
  const int64_t elements = element_count(box);
  if (elements <= max_elements) {
    slabs.push_back(std::move(box));
    return;
  }
  const Range rows = box[dim];
  const int64_t step = std::max<int64_t>(1, max_elements / (elements / rows.size()));
  for (int64_t row = rows.begin; row < rows.end; row += step) {
    box[dim] = {row, std::min(row + step, rows.end)};
    add_slabs(box, dim + 1, max_elements, slabs);
  }
}

}  // namespace

std::vector<Box> slabs_of(const Box& box, int64_t max_elements) {
  std::vector<Box> slabs;
  if (element_count(box) > 0) add_slabs(box, 0, max_elements, slabs);
  return slabs;
}

}  // namespace shardwise
