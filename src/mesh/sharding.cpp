#include "shardwise/sharding.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/error.h"
#include "base/hash.h"
#include "mesh/layout.h"

namespace shardwise {
namespace {

// Spells one entry of a spec as it is written in Python.
std::string describe(const Split& split) {
  if (split.any) return "ANY";
  std::string axes = fmt::format("\"{}\"", fmt::join(split.axes, "\", \""));
  if (split.axes.size() != 1) axes = split.axes.empty() ? "None" : "(" + axes + ")";
  if (split.sizes) return fmt::format("Split({}, sizes=[{}])", axes, fmt::join(*split.sizes, ", "));
  if (split.weights) {
    return fmt::format("Split({}, weights=[{}])", axes, fmt::join(*split.weights, ", "));
  }
  return axes;
}

std::string describe(const Spec& spec) {
  std::vector<std::string> entries;
  for (const Split& split : spec) entries.push_back(describe(split));
  return fmt::format("({}{})", fmt::join(entries, ", "), spec.size() == 1 ? "," : "");
}

// Rounds each share down, and gives what is left to the largest remainders, earlier parts first.
Ints in_proportion(int64_t length, const std::vector<double>& weights) {
  const long double total = std::accumulate(weights.begin(), weights.end(), 0.0L);
  Ints sizes(weights.size());
  std::vector<long double> remainders(weights.size());
  int64_t left = length;
  for (size_t part = 0; part < weights.size(); ++part) {
    const long double scaled = static_cast<long double>(length) * weights[part];
    sizes[part] = std::min(left, static_cast<int64_t>(scaled / total));
    remainders[part] = scaled - static_cast<long double>(sizes[part]) * total;
    left -= sizes[part];
  }
  Ints order = sequence(static_cast<int64_t>(weights.size()));
  std::stable_sort(order.begin(), order.end(),
                   [&](int64_t a, int64_t b) { return remainders[a] > remainders[b]; });
  for (int64_t i = 0; i < left; ++i) ++sizes[order[i % order.size()]];
  return sizes;
}

bool add_up_to(const Ints& sizes, int64_t length) {
  for (int64_t size : sizes) {
    if (size < 0 || size > length) return false;
    length -= size;
  }
  return length == 0;
}

class Resolver {
 public:
  Resolver(const Mesh& mesh, const Spec& spec, const Shape& shape, const std::string& op)
      : mesh_(mesh), spec_(spec), shape_(shape), op_(op) {}

  Layout resolve() {
    if (spec_.size() != shape_.size()) {
      fail<ShardingError>(
          "{}: spec {} has {} {}, but the tensor has shape {}. Give one entry per dimension.", op_,
          describe(spec_), spec_.size(), spec_.size() == 1 ? "entry" : "entries",
          to_string(shape_));
    }
    Layout layout{mesh_, {}};
    for (size_t dim = 0; dim < shape_.size(); ++dim) {
      layout.dims.push_back(cuts_of(spec_[dim], shape_[dim]));
    }
    return layout;
  }

 private:
  [[noreturn]] void refuse(const std::string& fault, const std::string& way_out) const {
    fail<ShardingError>("{}: spec {} for shape {} {}. {}.", op_, describe(spec_), to_string(shape_),
                        fault, way_out);
  }

  int take_axis(const std::string& name) {
    const auto has_name = [&](const Mesh::Axis& axis) { return axis.name == name; };
    if (std::none_of(mesh_.shape().begin(), mesh_.shape().end(), has_name)) {
      refuse(fmt::format("names the axis \"{}\"", name), "Use the axes of " + mesh_.to_string());
    }
    if (name == mesh_.stages()) {
      refuse(fmt::format("names \"{}\", the axis of the stages", name),
             "A tensor lives on one stage, so leave that axis out, or choose the stage with "
             "mesh.submesh");
    }
    const int axis = mesh_.axis_index(name);
    if (used_ & (AxisSet{1} << axis)) {
      refuse(fmt::format("uses the axis \"{}\" twice", name), "Let it split one dimension");
    }
    used_ |= AxisSet{1} << axis;
    return axis;
  }

  Cuts cuts_of(const Split& split, int64_t length) {
    if (split.any && (!split.axes.empty() || split.sizes || split.weights)) {
      refuse("says how to cut a dimension that it leaves open", "Give ANY alone");
    }
    if (split.sizes && split.weights) refuse("has both sizes and weights", "Give one of them");
    std::vector<int> axes;
    axes.reserve(split.axes.size());
    for (const std::string& name : split.axes) axes.push_back(take_axis(name));
    if (!split.sizes && !split.weights) return Cuts::even(mesh_, std::move(axes), length);

    const size_t given = split.sizes ? split.sizes->size() : split.weights->size();
    if (const int64_t parts = part_count(mesh_, axes); given != parts) {
      refuse(
          fmt::format("gives {} {} for {} parts", given, split.sizes ? "sizes" : "weights", parts),
          "Give one per part");
    }
    if (split.sizes) {
      if (!add_up_to(*split.sizes, length)) {
        refuse(fmt::format("has sizes that do not make up the length {}", length),
               "Give sizes of 0 or more that add up to it");
      }
      return Cuts::of_sizes(std::move(axes), *split.sizes);
    }
    const std::vector<double>& weights = *split.weights;
    const auto is_valid = [](double weight) { return std::isfinite(weight) && weight >= 0; };
    if (!std::all_of(weights.begin(), weights.end(), is_valid) ||
        *std::max_element(weights.begin(), weights.end()) == 0) {
      refuse("has weights that give no proportion", "Give finite weights of 0 or more, not all 0");
    }
    return Cuts::of_sizes(std::move(axes), in_proportion(length, weights));
  }

  const Mesh& mesh_;
  const Spec& spec_;
  const Shape& shape_;
  const std::string& op_;
  AxisSet used_ = 0;
};

}  // namespace

struct Sharding::Data {
  Data(Layout resolved, Spec entries) : layout(std::move(resolved)), spec(std::move(entries)) {
    for (size_t dim = 0; dim < spec.size(); ++dim) {
      shape.push_back(layout.dims[dim].parts().back().end);
      if (spec[dim].any) open_dims |= uint64_t{1} << dim;
    }
    hash = hash_combine(layout.hash(), open_dims);
  }

  Layout layout;
  Spec spec;
  Shape shape;
  uint64_t open_dims = 0;
  uint64_t hash = 0;
};

Sharding::Sharding(const Mesh& mesh, const Spec& spec, const Shape& shape, const std::string& op) {
  check_shape(op, shape);
  Spec entries = spec.empty() ? Spec(shape.size()) : spec;
  Layout layout = Resolver(mesh, entries, shape, op).resolve();
  data_ = std::make_shared<const Data>(std::move(layout), std::move(entries));
}

Sharding::Sharding(Layout layout) {
  Spec spec;
  for (const Cuts& cuts : layout.dims) {
    Split& split = spec.emplace_back();
    for (int axis : cuts.axes()) split.axes.push_back(layout.mesh.shape()[axis].name);
    if (cuts.is_split() && cuts != Cuts::even(layout.mesh, cuts.axes(), cuts.parts().back().end)) {
      split.sizes = cuts.sizes();
    }
  }
  data_ = std::make_shared<const Data>(std::move(layout), std::move(spec));
}

const Mesh& Sharding::mesh() const { return data_->layout.mesh; }
const Shape& Sharding::shape() const { return data_->shape; }
const Spec& Sharding::spec() const { return data_->spec; }
const Layout& Sharding::layout() const { return data_->layout; }
uint64_t Sharding::hash() const { return data_->hash; }

std::vector<int64_t> Sharding::sizes(int dim) const {
  const int rank = static_cast<int>(shape().size());
  if (dim < -rank || dim >= rank) {
    fail<ShapeError>("sizes: shape {} has no dimension {}. Give one that it has.",
                     shardwise::to_string(shape()), dim);
  }
  return layout().dims[dim < 0 ? dim + rank : dim].sizes();
}

std::string Sharding::to_string() const {
  return fmt::format("Sharding({}, {})", mesh().to_string(), describe(spec()));
}

bool Sharding::operator==(const Sharding& other) const {
  return data_ == other.data_ || (hash() == other.hash() && layout() == other.layout() &&
                                  data_->open_dims == other.data_->open_dims);
}

}  // namespace shardwise
