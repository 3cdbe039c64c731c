#include "ir/stacked.h"

namespace shardwise::ir {
namespace {

template <class T>
std::vector<T> operator+(std::vector<T> first, const std::vector<T>& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

Spread one_each(const std::vector<int>& axes) {
  Spread spread;
  for (int axis : axes) spread.push_back({axis});
  return spread;
}

// Dimensions past the end of `spread` are whole.
Sharding sharding_of(const Mesh& mesh, const Shape& shape, const Spread& spread) {
  Layout layout = Layout::replicated(mesh, shape);
  for (size_t dim = 0; dim < spread.size(); ++dim) {
    if (!spread[dim].empty()) layout.dims[dim] = Cuts::even(mesh, spread[dim], shape[dim]);
  }
  return Sharding(std::move(layout));
}

Val constrained(const Mesh& mesh, Val x, const Spread& spread) {
  const Sharding sharding = sharding_of(mesh, x.shape(), spread);
  const Node& producer = x.producer();
  if (producer.is(ops::constrain) && producer.attrs.get<Sharding>("sharding") == sharding) return x;
  return x.builder().emit(ops::constrain, {x}, {{"sharding", sharding}});
}

AxisSet axes_cutting(const Spread& spread) {
  AxisSet set = 0;
  for (const std::vector<int>& axes : spread) set |= set_of(axes);
  return set;
}

// Half way between stacked and folded: each leading dimension that is folded stands right before
// the local one that it joins. With both sides of the reshape constrained, it moves nothing, nor
// does its gradient.
struct Interleaved {
  Interleaved(const Mesh& mesh, AxisSet all, const Shape& local, const Spread& folded)
      : kept(all & ~axes_cutting(folded)),
        order(leading_dims(kept, all)),
        shape(stacked_shape(mesh, kept, {})),
        spread(one_each(axes_in(kept))),
        folded_shape(shape),
        folded_spread(spread + folded) {
    for (size_t dim = 0; dim < local.size(); ++dim) {
      for (int axis : folded[dim]) {
        order.push_back(leading_dims(set_of({axis}), all)[0]);
        shape.push_back(mesh.shape()[axis].size);
        spread.push_back({axis});
      }
      order.push_back(std::popcount(all) + static_cast<int64_t>(dim));
      shape.push_back(local[dim]);
      spread.emplace_back();
      folded_shape.push_back(local[dim] * part_count(mesh, folded[dim]));
    }
  }

  AxisSet kept;
  Ints order;  // of the stacked dimensions
  Shape shape;
  Spread spread;
  Shape folded_shape;
  Spread folded_spread;
};

}  // namespace

Shape stacked_shape(const Mesh& mesh, AxisSet axes, const Shape& local) {
  Shape sizes;
  for (int axis : axes_in(axes)) sizes.push_back(mesh.shape()[axis].size);
  return sizes + local;
}

Ints leading_dims(AxisSet some, AxisSet all) {
  Ints dims;
  for (int axis : axes_in(some)) dims.push_back(std::popcount(all & ((AxisSet{1} << axis) - 1)));
  return dims;
}

Sharding own_entries(const Mesh& mesh, const Stacked& x) {
  return sharding_of(mesh, x.value.shape(), one_each(axes_in(x.axes)));
}

Stacked pin(const Mesh& mesh, const Stacked& x) {
  return {constrained(mesh, x.value, one_each(axes_in(x.axes))), x.axes};
}

Stacked vary(const Mesh& mesh, const Stacked& x, AxisSet axes) {
  const AxisSet all = x.axes | axes;
  const Shape shape = stacked_shape(mesh, all, x.local_shape());
  return {unreduce(x.value, shape, leading_dims(all & ~x.axes, all)), all};
}

Stacked fold(const Mesh& mesh, const Stacked& x, const Spread& spread) {
  const Stacked varied = vary(mesh, x, axes_cutting(spread));
  const Interleaved between(mesh, varied.axes, x.local_shape(), spread);
  const Val ordered = constrained(mesh, transpose(varied.value, between.order), between.spread);
  return {constrained(mesh, reshape(ordered, between.folded_shape), between.folded_spread),
          between.kept};
}

Stacked unfold(const Mesh& mesh, const Stacked& x, const Spread& spread) {
  const AxisSet all = x.axes | axes_cutting(spread);
  Shape local = x.local_shape();
  for (size_t dim = 0; dim < local.size(); ++dim) local[dim] /= part_count(mesh, spread[dim]);
  const Interleaved between(mesh, all, local, spread);
  const Val blocks = reshape(constrained(mesh, x.value, between.folded_spread), between.shape);
  return {transpose(constrained(mesh, blocks, between.spread), inverse_of(between.order)), all};
}

Spread spread_along(const Stacked& x, int64_t dim, const std::vector<int>& axes) {
  Spread spread(x.value.rank() - x.depth());
  spread[dim] = axes;
  return spread;
}

}  // namespace shardwise::ir
