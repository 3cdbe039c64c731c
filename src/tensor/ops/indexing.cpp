#include <algorithm>
#include <numeric>
#include <variant>

#include "shardwise/ops.h"
#include "tensor/ops/arguments.h"
#include "tensor/ops/index_values.h"
#include "tensor/ops/primitives.h"
#include "tensor/ops/promotion.h"

namespace shardwise {
namespace {

namespace ops = ir::ops;
using Key = std::vector<Index>;

const Tensor* mask_in(const Index& index) {
  const auto* tensor = std::get_if<Tensor>(&index);
  return tensor != nullptr && tensor->dtype() == DType::Bool ? tensor : nullptr;
}

bool is_tensor(const Index& index) { return std::holds_alternative<Tensor>(index); }
bool is_ellipsis(const Index& index) { return std::holds_alternative<Ellipsis>(index); }

// How many dimensions of the tensor an entry other than the ellipsis stands for.
int64_t dims_taken(const Index& index) {
  if (const Tensor* mask = mask_in(index)) return mask->ndim();
  return is_ellipsis(index) || std::holds_alternative<NewAxis>(index) ? 0 : 1;
}

// How many dimensions the key leaves to its ellipsis, or to the end.
int64_t dims_left(const Key& key, const Tensor& x) {
  if (std::count_if(key.begin(), key.end(), is_ellipsis) > 1) {
    refuse<IndexError>("the index for shape {} has several ellipses. Use at most one.",
                       shape_text(x));
  }
  int64_t taken = 0;
  for (const Index& index : key) taken += dims_taken(index);
  if (taken > x.ndim()) {
    refuse<IndexError>("got {} indices for shape {}. Give at most one per dimension.", taken,
                       shape_text(x));
  }
  return x.ndim() - taken;
}

// What a key selects: a strided window of the tensor, some of whose dimensions are then reversed
// and some looked up. Reading and writing go through the same steps, in opposite orders.
class Selection {
 public:
  Selection(const Tensor& x, const Key& key)
      : whole_(x.shape()),
        // Outside jit an integer is a run-time input, so that a loop over it reuses its Program.
        looks_up_integers_(!is_tracing() || std::any_of(key.begin(), key.end(), is_tensor)) {
    const int64_t left = dims_left(key, x);
    for (size_t entry = 0; entry < key.size(); ++entry) {
      const Index& index = key[entry];
      if (const auto* slice = std::get_if<Slice>(&index)) {
        add_slice(*slice);
      } else if (const auto* integer = std::get_if<int64_t>(&index)) {
        add_integer(*integer, entry);
      } else if (const auto* tensor = std::get_if<Tensor>(&index)) {
        add_lookup(wrapped_indices(*tensor, whole_, axis()), entry);
      } else if (is_ellipsis(index)) {
        for (int64_t i = 0; i < left; ++i) add_slice({});
      } else {
        shape_.push_back(1);
      }
    }
    while (axis() < x.ndim()) add_slice({});
    if (!lookup_.indices.empty()) place_lookups();
  }

  const Shape& shape() const { return shape_; }

  Tensor read(const Tensor& x) const {
    const Tensor window = window_of(x);
    return prim::reshape(lookup_.indices.empty() ? window : prim::gather(window, lookup_), shape_);
  }

  // `x` with `value`, which has shape(), in place of what read() gives.
  Tensor written(const Tensor& x, const Tensor& value) const {
    const Tensor window =
        lookup_.indices.empty()
            ? prim::reshape(value, window_)
            : prim::scatter(window_of(x), prim::reshape(value, gathered_), lookup_, "set");
    Tensor piece = prim::reverse(window, reversed_);
    // Even a whole window goes through update_slice, which keeps the cuts of `x`.
    if (window_ == whole_ && !lookup_.indices.empty()) return piece;
    return record(ops::update_slice, {x, piece}, {{"starts", starts_}, {"steps", steps_}});
  }

 private:
  // The dimension of the tensor that comes next.
  int64_t axis() const { return static_cast<int64_t>(window_.size()); }

  Tensor window_of(const Tensor& x) const {
    return prim::reverse(prim::slice(x, starts_, steps_, window_), reversed_);
  }

  void add_window(int64_t start, int64_t step, int64_t length) {
    starts_.push_back(start);
    steps_.push_back(step);
    window_.push_back(length);
  }

  void add_slice(const Slice& slice) {
    if (slice.step == 0) refuse<ShapeError>("a slice has a step of 0. Give any other step.");
    const int64_t length = whole_[axis()];
    const bool is_forward = slice.step > 0;
    const int64_t lowest = is_forward ? 0 : -1;
    const int64_t highest = lowest + length;
    const auto bound = [&](std::optional<int64_t> given, int64_t otherwise) {
      if (!given) return otherwise;
      return std::clamp(*given < 0 ? *given + length : *given, lowest, highest);
    };
    const int64_t start = bound(slice.start, is_forward ? lowest : highest);
    const int64_t stop = bound(slice.stop, is_forward ? highest : lowest);
    const int64_t stride = std::abs(std::clamp(slice.step, -kMaxElements, kMaxElements));
    const int64_t count =
        std::max<int64_t>(ceil_div(is_forward ? stop - start : start - stop, stride), 0);
    const int64_t first = is_forward ? start : start - (count - 1) * stride;

    if (!is_forward) reversed_.push_back(axis());
    add_window(count == 0 ? 0 : first, count <= 1 ? 1 : stride, count);
    lookup_.table_dims.push_back(static_cast<int64_t>(gathered_.size()));
    gathered_.push_back(count);
    shape_.push_back(count);
  }

  void add_integer(int64_t index, size_t entry) {
    const int64_t length = whole_[axis()];
    if (index < -length || index >= length) {
      refuse<IndexError>("{} is out of range for axis {} of shape {}. Give an index below {}.",
                         index, axis(), to_string(whole_), length);
    }
    const int64_t wrapped = index < 0 ? index + length : index;
    if (looks_up_integers_) {
      add_lookup(operand_scalar(wrapped, DType::Int64), entry);
    } else {
      add_window(wrapped, 1, 1);
    }
  }

  // The indices' dimensions stand where the lookups do if those are adjacent, and otherwise first.
  void add_lookup(const Tensor& indices, size_t entry) {
    if (lookup_.indices.empty()) {
      place_in_shape_ = static_cast<int64_t>(shape_.size());
      place_in_gathered_ = static_cast<int64_t>(gathered_.size());
    } else if (entry != last_lookup_entry_ + 1) {
      place_in_shape_ = place_in_gathered_ = 0;
    }
    last_lookup_entry_ = entry;
    add_window(0, 1, whole_[axis()]);
    lookup_.table_dims.push_back(-1);
    lookup_.indices.push_back(indices);
  }

  void place_lookups() {
    Shape common;
    for (const Tensor& indices : lookup_.indices) common = common_shape(common, indices.shape());
    for (Tensor& indices : lookup_.indices) indices = prim::broadcast(indices, common);
    for (int64_t& dim : lookup_.table_dims) {
      if (dim >= place_in_gathered_) dim += static_cast<int64_t>(common.size());
    }
    lookup_.index_dims.resize(common.size());
    std::iota(lookup_.index_dims.begin(), lookup_.index_dims.end(), place_in_gathered_);
    gathered_.insert(gathered_.begin() + place_in_gathered_, common.begin(), common.end());
    shape_.insert(shape_.begin() + place_in_shape_, common.begin(), common.end());
  }

  Shape whole_;
  bool looks_up_integers_;

  Ints starts_;
  Ints steps_;
  Shape window_;
  Ints reversed_;

  prim::Lookup lookup_{{}, {}, {}, "fail"};
  size_t last_lookup_entry_ = 0;
  int64_t place_in_gathered_ = 0;
  int64_t place_in_shape_ = 0;
  Shape gathered_;  // shape_ without the new axes
  Shape shape_;
};

// `value` in that dtype and shape. As in NumPy, it may have extra leading dimensions of length 1.
Tensor fitted(const Operand& value, DType dtype, const Shape& shape) {
  Shape own = shape_of(value);
  while (own.size() > shape.size() && own.front() == 1) own.erase(own.begin());
  require_broadcastable("the value", own, shape);
  return prim::broadcast(prim::reshape(typed(value, dtype), own), shape);
}

// x[..., mask, ...] = value, as a select over all that the rest of the key leaves.
Tensor written_under_mask(const Tensor& x, const Key& key, size_t entry, const Operand& value) {
  const Tensor& mask = *mask_in(key[entry]);
  const int64_t left = dims_left(key, x);
  Key open(key.begin(), key.begin() + static_cast<std::ptrdiff_t>(entry));
  int64_t first_dim = 0;
  for (const Index& index : open) {
    if (!std::holds_alternative<int64_t>(index)) first_dim += is_ellipsis(index) ? left : 1;
  }
  open.insert(open.end(), mask.ndim(), Slice{});
  open.insert(open.end(), key.begin() + static_cast<std::ptrdiff_t>(entry) + 1, key.end());
  if (std::any_of(open.begin(), open.end(), is_tensor)) {
    refuse<IndexError>("a boolean mask cannot be combined with another index tensor. Use where.");
  }

  const Selection selection(x, open);
  const Shape& shape = selection.shape();
  const Shape covered(shape.begin() + first_dim, shape.begin() + first_dim + mask.ndim());
  if (covered != mask.shape()) {
    refuse<IndexError>("the mask has shape {}, but covers {} of shape {}. Make them equal.",
                       shape_text(mask), to_string(covered), shape_text(x));
  }
  const Shape rest(shape.begin() + first_dim + mask.ndim(), shape.end());
  Shape own = shape_of(value);
  while (!own.empty() && own.front() == 1) own.erase(own.begin());
  if (own.size() > rest.size()) {
    refuse<ShapeError>(
        "a value of shape {} would have to match the number of True in the mask, which is not "
        "known yet. Assign one value to all of them, or use where.",
        shape_text(value));
  }

  Ints dims(mask.ndim());
  std::iota(dims.begin(), dims.end(), first_dim);
  const Tensor fill = prim::broadcast(fitted(value, x.dtype(), rest), shape);
  return selection.written(
      x, prim::select(prim::broadcast(mask, shape, dims), fill, selection.read(x)));
}

}  // namespace

Tensor getitem(const Tensor& x, const Key& key) {
  const OpScope scope("index");
  if (std::any_of(key.begin(), key.end(), mask_in)) {
    refuse<ShapeError>(
        "reading shape {} through a boolean mask would give a shape that depends on values. Use "
        "where(mask, x, 0) instead.",
        shape_text(x));
  }
  return prim::distinct(Selection(x, key).read(x), x);
}

void setitem(Tensor& x, const Key& key, const Operand& value) {
  const OpScope scope("index assignment");
  const auto mask = std::find_if(key.begin(), key.end(), mask_in);
  if (mask != key.end()) return assign(x, written_under_mask(x, key, mask - key.begin(), value));
  const Selection selection(x, key);
  assign(x, selection.written(x, fitted(value, x.dtype(), selection.shape())));
}

}  // namespace shardwise
