#include "compiler/routing/stacks.h"

#include <utility>

#include "base/lists.h"
#include "ir/stacked.h"

namespace shardwise::compiler {
namespace {

using namespace ir;

Cuts cuts_over(const Mesh& mesh, const std::vector<int>& axes, int64_t length) {
  return axes.empty() ? Cuts::whole(length) : Cuts::even(mesh, axes, length);
}

// 1 where `x` is at least `bound`, and 0 elsewhere.
Val reaches(Val x, int64_t bound) {
  return convert(apply(ops::less_equal, full_like(x, static_cast<double>(bound)), x), x.dtype());
}

// The form between a dimension for each axis, in the mesh's order, and (copies, parts).
struct ByAxis {
  ByAxis(const Mesh& mesh, const std::vector<int>& axes, const Shape& local)
      : set(set_of(axes)), layout{mesh, {}} {
    for (int axis : axes) {
      order.push_back(leading_dims(set_of({axis}), set)[0]);
      shape.push_back(mesh.shape()[axis].size);
      layout.dims.push_back(Cuts::even(mesh, {axis}, shape.back()));
    }
    for (int64_t length : local) {
      order.push_back(std::ssize(order));
      shape.push_back(length);
      layout.dims.push_back(Cuts::whole(length));
    }
  }

  AxisSet set;
  Ints order;
  Shape shape;
  Layout layout;
};

}  // namespace

Val constrained(Val x, const Layout& layout) {
  if (layout.mesh.size() == 1) return x;
  return x.builder().emit(ops::constrain, {x}, {{"sharding", Sharding(layout)}});
}

Stacks::Stacks(Arrangement arrangement) : arrangement_(std::move(arrangement)), part_starts_{0} {
  for (size_t dim = 0; dim < arrangement_.tokens.size(); ++dim) {
    const std::vector<int>& axes = arrangement_.token_axes[dim];
    blocks_.push_back(ceil_div(arrangement_.tokens[dim], part_count(arrangement_.mesh, axes)));
    for (int axis : axes) {
      if (!contains(arrangement_.parts.axes(), axis)) copy_axes_.push_back(axis);
    }
  }
  copies_ = part_count(arrangement_.mesh, copy_axes_);
  for (int64_t size : arrangement_.parts.sizes())
    part_starts_.push_back(part_starts_.back() + size);
}

Val Stacks::stack(Val x, double filler) const {
  const Mesh& mesh = arrangement_.mesh;
  const int64_t width = x.shape().back();
  const Shape shape = {copies_, parts(), tokens(), width};
  if (copies_ * parts() == 1) return pin(reshape(x, shape));

  Shape padded = joined(blocks_, {width});
  for (size_t dim = 0; dim < blocks_.size(); ++dim) {
    padded[dim] *= part_count(mesh, arrangement_.token_axes[dim]);
  }
  if (padded != x.shape()) {
    x = x.builder().emit(ops::update_slice, {x.builder().full({x.dtype(), padded}, filler), x},
                         {{"starts", Ints(x.rank())}, {"steps", Ints(x.rank(), 1)}});
  }
  const Stacked entries = unfold(Stacking::of_devices(mesh), {x},
                                 joined(arrangement_.token_axes, {std::vector<int>()}));
  const ByAxis between(mesh, joined(copy_axes_, arrangement_.parts.axes()), entries.local_shape());
  return pin(reshape(constrained(transpose(entries.value, between.order), between.layout), shape));
}

Val Stacks::unstack(Val stacked) const {
  const Mesh& mesh = arrangement_.mesh;
  const int64_t width = stacked.shape().back();
  const Shape shape = joined(arrangement_.tokens, {width});
  if (copies_ * parts() == 1) return reshape(pin(stacked), shape);

  const ByAxis between(mesh, joined(copy_axes_, arrangement_.parts.axes()),
                       joined(blocks_, {width}));
  const Val entries = constrained(reshape(pin(stacked), between.shape), between.layout);
  const Val padded =
      fold(Stacking::of_devices(mesh), {transpose(entries, inverse_of(between.order)), between.set},
           joined(arrangement_.token_axes, {std::vector<int>()}))
          .value;
  return padded.builder().emit(
      ops::slice, {padded},
      {{"starts", Ints(shape.size())}, {"steps", Ints(shape.size(), 1)}, {"shape", shape}});
}

Sharding Stacks::sharding_of(const Shape& shape, bool cuts_width) const {
  const Mesh& mesh = arrangement_.mesh;
  Layout layout = Layout::replicated(mesh, shape);
  layout.dims[0] = cuts_over(mesh, copy_axes_, shape[0]);
  layout.dims[1] = cuts_over(mesh, arrangement_.parts.axes(), shape[1]);
  if (cuts_width) layout.dims.back() = cuts_over(mesh, arrangement_.width_axes, shape.back());
  return Sharding(std::move(layout));
}

Val Stacks::pin(Val x) const { return constrained(x, sharding_of(x.shape(), false).layout()); }

Val Stacks::pin_rows(Val x) const { return constrained(x, sharding_of(x.shape(), true).layout()); }

// Default cuts have full parts up to the last, so they add no node.
Val Stacks::place_of(Val index) const {
  Val place = index;
  for (int64_t part = 1; part < parts() && part_starts_[part] < part_starts_.back(); ++part) {
    const int64_t gap = longest_part() - (part_starts_[part] - part_starts_[part - 1]);
    if (gap > 0) place = place + reaches(index, part_starts_[part]) * static_cast<double>(gap);
  }
  return place;
}

Val Stacks::first_indices(Builder& builder, const Shape& shape) const {
  const Val numbers = builder.indices({parts()}, 0);
  Val first = numbers * static_cast<double>(longest_part());
  for (int64_t part = 1; part < parts() && part_starts_[part] < part_starts_.back(); ++part) {
    const int64_t gap = longest_part() - (part_starts_[part] - part_starts_[part - 1]);
    if (gap > 0) first = first - reaches(numbers, part) * static_cast<double>(gap);
  }
  return broadcast(first, shape, {1});
}

}  // namespace shardwise::compiler
