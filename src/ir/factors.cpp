#include "ir/factors.h"

#include <algorithm>

namespace shardwise::ir {

Range Window::image(const Range& range, int64_t length) const {
  if (!starts.empty()) return {starts[range.begin], starts[range.end]};
  const auto index_at = [&](int64_t scaled) {
    return std::clamp<int64_t>(ceil_div(scaled, divisor), 0, length);
  };
  const int64_t begin = index_at(range.begin * stride + offset);
  const int64_t end = range.empty() ? begin : index_at((range.end - 1) * stride + offset + extent);
  return mirrored ? Range{length - end, length - begin} : Range{begin, end};
}

int64_t Window::nearest_boundary(int64_t boundary) const {
  if (!starts.empty()) return std::ranges::lower_bound(starts, boundary) - starts.begin();
  // A window that only shares an index among `divisor` neighbours has no centre to correct for.
  const int64_t centre = extent == divisor ? extent - 1 : (extent - 1) / 2;
  return ceil_div(boundary * divisor - offset - centre, stride);
}

FactorRule FactorRule::over(const Shape& shape) {
  FactorRule rule;
  rule.factors.reserve(shape.size());
  for (int64_t length : shape) rule.add_factor(length);
  return rule;
}

int FactorRule::add_factor(int64_t size, Factor::Kind kind, Reducer reducer) {
  factors.push_back({size, kind, reducer});
  return static_cast<int>(factors.size()) - 1;
}

TensorRule dims_of(const Ints& factors) {
  TensorRule tensor(factors.size());
  for (size_t dim = 0; dim < factors.size(); ++dim) {
    tensor[dim].factor = static_cast<int>(factors[dim]);
  }
  return tensor;
}

bool has_factor(const TensorRule& tensor, int factor) {
  return std::any_of(tensor.begin(), tensor.end(),
                     [&](const DimRule& dim) { return dim.factor == factor; });
}

FactorRule aligned_factors(const Graph& graph, const Node& node) {
  const TensorType& type = graph.type(node.results[0]);
  FactorRule rule = FactorRule::over(type.shape);
  const TensorRule tensor = dims_of(sequence(type.rank()));
  rule.operands.assign(node.operands.size(), tensor);
  rule.results.assign(node.results.size(), tensor);
  return rule;
}

}  // namespace shardwise::ir
