#pragma once

#include <cstdint>
#include <vector>

#include "base/reducer.h"
#include "ir/graph.h"
#include "mesh/box.h"

namespace shardwise::ir {

// Which indices of a dimension belong to index i of a factor: those j for which j * divisor lies in
// [i * stride + offset, i * stride + offset + extent).
//
//   x[2::3]              stride 3, offset 2       a 5-tap filter, padded by 2   offset -2, extent 5
//   (12, 64) as (768)    stride 64, extent 64     a piece written at [4::2]     offset -4, divisor
//   2
struct Window {
  int64_t stride = 1;
  int64_t offset = 0;
  int64_t extent = 1;
  int64_t divisor = 1;
  bool mirrored = false;  // then counted from the dimension's end

  // If there are any, they replace all the above: index i has [starts[i], starts[i + 1]).
  Ints starts;

  // What a range of the factor needs of a dimension of that length.
  Range image(const Range& range, int64_t length) const;

  // The boundary of the factor that lies nearest to a boundary of the dimension.
  int64_t nearest_boundary(int64_t boundary) const;

  bool operator==(const Window&) const = default;
};

// An index that an op loops over, like a letter of an einsum. A result that has no dimension for a
// factor is reduced over it.
struct Factor {
  enum class Kind : uint8_t {
    Free,        // each device runs the op on its own range
    Decomposed,  // the composite's kernel needs it whole: split, the op is decomposed
    Combined,    // split, devices do what Op::combine says
  };

  int64_t size = 0;
  Kind kind = Kind::Free;
  Reducer reducer = Reducer::Sum;
};

// No factor: the op needs this dimension whole.
constexpr int kWhole = -1;

struct DimRule {
  int factor = kWhole;
  Window window;
};

using TensorRule = std::vector<DimRule>;

// How the dimensions of an op's tensors go together. A matmul has the factors i, j and k, with
// operands {i, k} and {k, j} and the result {i, j}.
struct FactorRule {
  std::vector<Factor> factors;
  std::vector<TensorRule> operands;
  std::vector<TensorRule> results;
  int lead = 0;  // the operand that carries the batch, if nothing else tells

  // One factor per dimension of `shape`, and no tensors yet.
  static FactorRule over(const Shape& shape);

  int add_factor(int64_t size, Factor::Kind kind = Factor::Kind::Free,
                 Reducer reducer = Reducer::Sum);
};

// Dimension i is the factor factors[i], index for index.
TensorRule dims_of(const Ints& factors);

bool has_factor(const TensorRule& tensor, int factor);

// The rule of an op whose tensors all have one shape.
FactorRule aligned_factors(const Graph& graph, const Node& node);

}  // namespace shardwise::ir
