#include "compiler/routing/stacks.h"

#include <algorithm>
#include <utility>

#include "base/lists.h"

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

// A shape and its cuts, built a dimension at a time.
struct Form {
  void add(const std::vector<int>& axes, int64_t length) {
    shape.push_back(length);
    layout.dims.push_back(cuts_over(layout.mesh, axes, length));
  }

  Layout layout;
  Shape shape;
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
  Ints sizes = arrangement_.parts.sizes();
  if (arrangement_.entries) {
    const int64_t entries = std::exchange(blocks_[0], 1);
    if (arrangement_.own_parts) {
      sizes = Ints(entries, sizes[0] / entries);
    } else {
      copies_ = entries;
    }
  }
  for (int64_t size : sizes) part_starts_.push_back(part_starts_.back() + size);
  longest_part_ = std::ranges::max(sizes);
}

// The forms on the way from tokens to stacks. With both of its sides constrained, no reshape moves
// anything.
struct Stacks::Forms {
  Forms(const Stacks& stacks, int64_t width, bool cuts_width)
      : padded{{stacks.arrangement_.mesh}}, by_dim(padded), by_axis(padded) {
    const Arrangement& arrangement = stacks.arrangement_;
    const Mesh& mesh = arrangement.mesh;
    Ints dim_of_axis(mesh.shape().size());
    Ints local_dims;
    const auto add = [&](const std::vector<int>& axes, int64_t block) {
      padded.add(axes, block * part_count(mesh, axes));
      for (int axis : axes) {
        dim_of_axis[axis] = std::ssize(by_dim.shape);
        by_dim.add({axis}, mesh.shape()[axis].size);
      }
      local_dims.push_back(std::ssize(by_dim.shape));
      by_dim.add({}, block);
    };
    for (size_t dim = 0; dim < stacks.blocks_.size(); ++dim) {
      add(arrangement.token_axes[dim], stacks.blocks_[dim]);
    }
    local_dims.push_back(std::ssize(by_dim.shape));
    for (Form* form : {&padded, &by_dim}) {
      form->add(cuts_width ? stacks.axes_of_width(width) : std::vector<int>(), width);
    }

    for (int axis : joined(stacks.copy_axes_, arrangement.parts.axes())) {
      order.push_back(dim_of_axis[axis]);
    }
    append(order, local_dims);
    for (int64_t dim : order) by_axis.add(by_dim.layout.dims[dim].axes(), by_dim.shape[dim]);
  }

  Form padded;   // to equal blocks
  Form by_dim;   // each dimension as its axes, and then its block
  Form by_axis;  // all axes first
  Ints order;    // of by_dim's dimensions in by_axis
};

Val Stacks::stack(Val x, double filler, bool cuts_width) const {
  const Shape shape = {copies_, parts(), tokens(), x.shape().back()};
  if (arrangement_.entries) return pin(reshape(x, shape));
  const Forms forms(*this, shape.back(), cuts_width);
  if (forms.padded.shape != x.shape()) {
    Builder& builder = x.builder();
    x = builder.emit(ops::update_slice, {builder.full({x.dtype(), forms.padded.shape}, filler), x},
                     {{"starts", Ints(x.rank())}, {"steps", Ints(x.rank(), 1)}});
  }
  x = reshape(constrained(x, forms.padded.layout), forms.by_dim.shape);
  x = transpose(constrained(x, forms.by_dim.layout), forms.order);
  x = reshape(constrained(x, forms.by_axis.layout), shape);
  return cuts_width ? pin_rows(x) : pin(x);
}

Val Stacks::unstack(Val stacked, bool cuts_width) const {
  const Shape shape = joined(arrangement_.tokens, {stacked.shape().back()});
  if (arrangement_.entries) return reshape(pin(stacked), shape);
  const Forms forms(*this, shape.back(), cuts_width);
  Val x = reshape(cuts_width ? pin_rows(stacked) : pin(stacked), forms.by_axis.shape);
  x = transpose(constrained(x, forms.by_axis.layout), inverse_of(forms.order));
  x = reshape(constrained(x, forms.by_dim.layout), forms.padded.shape);
  return x.builder().emit(
      ops::slice, {constrained(x, forms.padded.layout)},
      {{"starts", Ints(shape.size())}, {"steps", Ints(shape.size(), 1)}, {"shape", shape}});
}

// A width that they do not divide, such as that of an index, stays whole.
std::vector<int> Stacks::axes_of_width(int64_t width) const {
  const std::vector<int>& axes = arrangement_.width_axes;
  return width % part_count(arrangement_.mesh, axes) == 0 ? axes : std::vector<int>();
}

Sharding Stacks::sharding_of_rows(const Shape& shape) const {
  Layout layout = layout_of(shape);
  layout.dims.back() = cuts_over(layout.mesh, axes_of_width(shape.back()), shape.back());
  return Sharding(std::move(layout));
}

Layout Stacks::layout_of(const Shape& shape) const {
  const Mesh& mesh = arrangement_.mesh;
  Layout layout = Layout::replicated(mesh, shape);
  layout.dims[0] = cuts_over(mesh, copy_axes_, shape[0]);
  layout.dims[1] = cuts_over(mesh, arrangement_.parts.axes(), shape[1]);
  if (arrangement_.entries) layout.dims[arrangement_.own_parts ? 1 : 0] = *arrangement_.entries;
  return layout;
}

Val Stacks::pin(Val x) const { return constrained(x, layout_of(x.shape())); }

Val Stacks::pin_rows(Val x) const { return constrained(x, sharding_of_rows(x.shape()).layout()); }

Val Stacks::all_gather(Val stacked) const {
  Shape shape = stacked.shape();
  shape.erase(shape.begin() + 1);
  shape[1] *= parts();
  Layout layout = layout_of(shape);
  const Val rows = constrained(reshape(pin(stacked), shape), layout);
  layout.dims[1] = Cuts::whole(shape[1]);
  return constrained(rows, layout);
}

Val Stacks::reduce_scatter(Val rows) const {
  Shape shape = rows.shape();
  shape[1] /= parts();
  shape.insert(shape.begin() + 1, parts());
  return pin(reshape(pin(rows), shape));
}

Layout Stacks::layout_of_terms(const Layout& layout, const Shape& shape) const {
  return layout.mesh == arrangement_.mesh ? without_axes(layout, shape, set_of(copy_axes_))
                                          : layout;
}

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
