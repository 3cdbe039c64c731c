#include "mesh/layout.h"

#include <fmt/format.h>

#include "base/hash.h"

namespace shardwise {
namespace {

int64_t axis_stride(const Mesh& mesh, int axis) {
  int64_t stride = 1;
  for (size_t later = axis + 1; later < mesh.shape().size(); ++later) {
    stride *= mesh.shape()[later].size;
  }
  return stride;
}

}  // namespace

int64_t part_count(const Mesh& mesh, const std::vector<int>& axes) {
  int64_t count = 1;
  for (int axis : axes) count *= mesh.shape()[axis].size;
  return count;
}

AxisSet set_of(const std::vector<int>& axes) {
  AxisSet set = 0;
  for (int axis : axes) set |= AxisSet{1} << axis;
  return set;
}

std::vector<int> axes_in(AxisSet set) {
  std::vector<int> axes;
  for (int axis = 0; set != 0; ++axis, set >>= 1) {
    if (set & 1U) axes.push_back(axis);
  }
  return axes;
}

int64_t part_at(const Mesh& mesh, const std::vector<int>& axes, int position) {
  int64_t part = 0;
  for (int axis : axes) {
    const int64_t size = mesh.shape()[axis].size;
    part = part * size + position / axis_stride(mesh, axis) % size;
  }
  return part;
}

int position_with_part(const Mesh& mesh, const std::vector<int>& axes, int position, int64_t part) {
  int64_t moved = position;
  for (size_t i = axes.size(); i-- > 0;) {
    const int64_t size = mesh.shape()[axes[i]].size;
    const int64_t stride = axis_stride(mesh, axes[i]);
    moved += (part % size - position / stride % size) * stride;
    part /= size;
  }
  return static_cast<int>(moved);
}

Cuts::Cuts(std::vector<int> axes, std::vector<Range> parts) {
  Data data{std::move(axes), std::move(parts)};
  for (int axis : data.axes) {
    data.axis_set |= AxisSet{1} << axis;
    data.hash = hash_combine(data.hash, axis + 1);
  }
  for (const Range& part : data.parts) {
    data.largest_part = std::max(data.largest_part, part.size());
    data.mean_part += static_cast<double>(part.size());
    data.hash = hash_combine(hash_combine(data.hash, part.begin), part.end);
  }
  data.mean_part /= static_cast<double>(data.parts.size());
  data_ = std::make_shared<const Data>(std::move(data));
}

namespace {

// A compile asks for the same few of these millions of times. Shared, they cost no allocation, and
// compare at once.
Cuts equal_blocks(std::vector<int> axes, int64_t parts, int64_t length) {
  constexpr size_t kSlots = 251;
  thread_local std::vector<std::optional<Cuts>> recent(kSlots);
  std::optional<Cuts>& slot =
      recent[hash_combine(hash_combine(length, parts), set_of(axes)) % kSlots];
  if (!slot || std::ssize(slot->parts()) != parts || slot->parts().back().end != length ||
      slot->axes() != axes) {
    Ints sizes(parts);
    const int64_t block = ceil_div(length, parts);
    for (int64_t& size : sizes) {
      size = std::min(block, length);
      length -= size;
    }
    slot = Cuts::of_sizes(std::move(axes), sizes);
  }
  return *slot;
}

}  // namespace

Cuts Cuts::whole(int64_t length) { return equal_blocks({}, 1, length); }

Cuts Cuts::of_sizes(std::vector<int> axes, const Ints& sizes) {
  std::vector<Range> parts;
  parts.reserve(sizes.size());
  int64_t begin = 0;
  for (int64_t size : sizes) {
    parts.push_back({begin, begin + size});
    begin += size;
  }
  return {std::move(axes), std::move(parts)};
}

Cuts Cuts::even(const Mesh& mesh, std::vector<int> axes, int64_t length) {
  const int64_t parts = part_count(mesh, axes);
  return equal_blocks(std::move(axes), parts, length);
}

Ints Cuts::sizes() const { return extents(parts()); }

int64_t Cuts::part_at(const Mesh& mesh, int position) const {
  return shardwise::part_at(mesh, axes(), position);
}

bool Cuts::tiles(int64_t length) const {
  int64_t next = 0;
  for (const Range& part : parts()) {
    if (part.begin != next) return false;
    next = part.end;
  }
  return next == length;
}

bool Cuts::operator==(const Cuts& other) const {
  return data_ == other.data_ ||
         (hash() == other.hash() && axes() == other.axes() && parts() == other.parts());
}

Layout Layout::replicated(const Mesh& mesh, const Shape& shape) {
  Layout layout{mesh, {}};
  layout.dims.reserve(shape.size());
  for (int64_t length : shape) layout.dims.push_back(Cuts::whole(length));
  return layout;
}

Box Layout::box(int position) const {
  Box box;
  box.reserve(dims.size());
  for (const Cuts& cuts : dims) box.push_back(cuts.parts()[cuts.part_at(mesh, position)]);
  return box;
}

int64_t Layout::element_count(int position) const {
  int64_t count = 1;
  for (const Cuts& cuts : dims) count *= cuts.parts()[cuts.part_at(mesh, position)].size();
  return count;
}

int64_t Layout::largest_box() const {
  int64_t count = 1;
  for (const Cuts& cuts : dims) count *= cuts.largest_part();
  return count;
}

AxisSet Layout::axis_set() const {
  AxisSet set = 0;
  for (const Cuts& cuts : dims) set |= cuts.axis_set();
  return set;
}

Layout Layout::without_unit_axes() const {
  Layout layout = *this;
  for (Cuts& cuts : layout.dims) {
    std::vector<int> axes = cuts.axes();
    const auto is_unit = [&](int axis) { return mesh.shape()[axis].size == 1; };
    if (std::erase_if(axes, is_unit) > 0) cuts = Cuts(std::move(axes), cuts.parts());
  }
  return layout;
}

uint64_t Layout::hash() const {
  uint64_t hash = mesh.hash();
  for (const Cuts& cuts : dims) hash = hash_combine(hash, cuts.hash());
  return hash;
}

Layout without_axes(Layout layout, const Shape& shape, AxisSet axes) {
  for (size_t dim = 0; dim < shape.size(); ++dim) {
    const Cuts& cuts = layout.dims[dim];
    if ((cuts.axis_set() & axes) == 0) continue;
    std::vector<int> kept = cuts.axes();
    std::erase_if(kept, [&](int axis) { return (set_of({axis}) & axes) != 0; });
    layout.dims[dim] =
        kept.empty() ? Cuts::whole(shape[dim]) : Cuts::even(layout.mesh, kept, shape[dim]);
  }
  return layout;
}

bool covers(const Layout& outer, const Layout& inner) {
  bool is_plain = true;  // the common cases, whatever the number of devices
  for (size_t dim = 0; is_plain && dim < inner.dims.size(); ++dim) {
    const Cuts& held = outer.dims[dim];
    const auto is_held = [&](const Range& part) { return held.parts()[0].contains(part); };
    const std::vector<Range>& needed = inner.dims[dim].parts();
    is_plain = held.is_split() ? outer.mesh == inner.mesh && held == inner.dims[dim]
                               : std::all_of(needed.begin(), needed.end(), is_held);
  }
  if (is_plain) return true;
  for (int position = 0; position < inner.mesh.size(); ++position) {
    if (inner.element_count(position) == 0) continue;
    for (size_t dim = 0; dim < inner.dims.size(); ++dim) {
      const Cuts& held = outer.dims[dim];
      const Cuts& needed = inner.dims[dim];
      if (!held.parts()[held.part_at(outer.mesh, position)].contains(
              needed.parts()[needed.part_at(inner.mesh, position)])) {
        return false;
      }
    }
  }
  return true;
}

std::string to_string(const Cuts& cuts, const Mesh& mesh, int64_t length) {
  std::vector<std::string> names;
  for (int axis : cuts.axes()) names.push_back(mesh.shape()[axis].name);
  std::string axes = names.empty() ? "_" : fmt::format("{}", fmt::join(names, "*"));
  if (cuts == Cuts::even(mesh, cuts.axes(), length)) return axes;
  if (cuts.tiles(length)) return fmt::format("{}({})", axes, fmt::join(cuts.sizes(), ","));
  std::vector<std::string> ranges;
  for (const Range& part : cuts.parts()) {
    ranges.push_back(fmt::format("{}:{}", part.begin, part.end));
  }
  return fmt::format("{}({})", axes, fmt::join(ranges, ","));
}

std::string to_string(const Layout& layout, const Shape& shape) {
  std::vector<std::string> entries;
  entries.reserve(layout.dims.size());
  for (size_t dim = 0; dim < layout.dims.size(); ++dim) {
    entries.push_back(to_string(layout.dims[dim], layout.mesh, shape[dim]));
  }
  return fmt::format("<{}>", fmt::join(entries, ", "));
}

}  // namespace shardwise
