#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "compiler/sharding/balance.h"
#include "ir/factors.h"
#include "ir/graph.h"
#include "mesh/layout.h"

namespace shardwise::compiler {

// A set of a tensor's dimensions: bit i stands for dimension i.
using DimSet = uint64_t;

constexpr DimSet dim_bit(size_t dim) { return DimSet{1} << dim; }

// One way to divide a node's work: the cuts of each of its factors, on one mesh. It is built by
// following tensors in order of precedence; each fills in the factors and axes that are still free.
//
//   ik,kj->ij following <data, _> and then <data, model>:   i = data, j = model, k whole.
//
// Cuts are *weak* if the compiler's arithmetic made them (a slice, a rounding) and not the user.
// Better cuts over the same axes replace weak ones. Any cuts give way to those that split each
// of their parts further, over axes that are still free.
class Placement {
 public:
  // Which factors a tensor may fill in.
  enum class Scope : uint8_t {
    Kept,  // free factors that the first result has
    Free,  // all free factors
    KeptOfAnyKind,
    All,
  };

  Placement(const ir::FactorRule& rule, Mesh mesh);

  // A *factor layout* is a Placement as plain data: a Layout with one dimension for each factor.
  Placement(const ir::FactorRule& rule, const Layout& factor_layout);
  Layout factor_layout() const;

  void follow(const ir::TensorRule& tensor, const Shape& shape, const Layout& layout, Scope scope,
              DimSet weak = 0);

  // Takes exactly these boxes, whatever they are, for a tensor whose dimensions are all factors.
  void match(const ir::TensorRule& tensor, const Layout& layout);

  // Finds other factors of the tensor for the axes that cut a dimension which the op needs whole,
  // so that the tensor is redistributed instead of gathered.
  void rehome_axes(const ir::TensorRule& tensor, const Shape& shape, const Layout& layout);

  // Makes the factor whole again.
  void release(int factor);

  void even_out_weak_cuts(const Balance& balance);

  const Mesh& mesh() const { return mesh_; }
  AxisSet axes() const { return axes_; }
  const std::optional<Cuts>& cuts(int factor) const { return cuts_[factor]; }
  bool is_weak(int factor) const { return is_weak_[factor]; }
  bool splits(ir::Factor::Kind kind) const;

  // Whether both ways give each of these axes to the same factor.
  bool agrees_on(AxisSet axes, const Placement& other) const;

  // The boxes of a tensor that this way of dividing the work reads or writes.
  Layout layout_of(const ir::TensorRule& tensor, const Shape& shape) const;

  // The axes along which devices hold *terms* of a result, which are partial results such as
  // partial sums, and how those combine.
  struct Terms {
    AxisSet axes = 0;
    Reducer reducer = Reducer::Sum;
    bool operator==(const Terms&) const = default;
  };
  Terms terms_of(const ir::TensorRule& result) const;

  // The product of the factors' lengths on the busiest device.
  double largest_share() const;

 private:
  void propose(int factor, Cuts cuts, bool is_weak);

  const ir::FactorRule* rule_;
  Mesh mesh_;
  std::vector<std::optional<Cuts>> cuts_;
  std::vector<bool> is_weak_;
  AxisSet axes_ = 0;
};

}  // namespace shardwise::compiler
