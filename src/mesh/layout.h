#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "mesh/box.h"
#include "shardwise/mesh.h"

namespace shardwise {

// A set of a mesh's axes: bit i stands for axis i.
using AxisSet = uint32_t;

AxisSet set_of(const std::vector<int>& axes);
std::vector<int> axes_in(AxisSet set);

// The product of the sizes of these axes.
int64_t part_count(const Mesh& mesh, const std::vector<int>& axes);

// The coordinates of `position` along `axes` as one row-major number; and the position that differs
// from it only along those axes, and has the number `part`.
int64_t part_at(const Mesh& mesh, const std::vector<int>& axes, int position);
int position_with_part(const Mesh& mesh, const std::vector<int>& axes, int position, int64_t part);

// How one dimension is spread: mesh axes (the first is major), and the range that each combination
// of their coordinates holds. Immutable and cheap to copy.
//
// The parts of a tensor that users see tile the dimension in order. Inside a Program, what an op
// reads may overlap (a halo), leave gaps (a slice) or run backwards (a flip).
class Cuts {
 public:
  Cuts(std::vector<int> axes, std::vector<Range> parts);

  static Cuts whole(int64_t length);
  static Cuts of_sizes(std::vector<int> axes, const Ints& sizes);

  // Blocks of ceil(length / parts): 5 over 4 is 2, 2, 1, 0.
  static Cuts even(const Mesh& mesh, std::vector<int> axes, int64_t length);

  const std::vector<int>& axes() const { return data_->axes; }
  AxisSet axis_set() const { return data_->axis_set; }
  const std::vector<Range>& parts() const { return data_->parts; }
  bool is_split() const { return data_->parts.size() > 1; }
  int64_t largest_part() const { return data_->largest_part; }
  double mean_part() const { return data_->mean_part; }
  Ints sizes() const;
  bool tiles(int64_t length) const;

  // Which part the device at `position` holds.
  int64_t part_at(const Mesh& mesh, int position) const;

  uint64_t hash() const { return data_->hash; }
  bool operator==(const Cuts& other) const;

 private:
  struct Data {
    std::vector<int> axes;
    std::vector<Range> parts;
    AxisSet axis_set = 0;
    int64_t largest_part = 0;
    double mean_part = 0;
    uint64_t hash = 0;
  };
  std::shared_ptr<const Data> data_;
};

// Which box each device of a mesh holds. No axis cuts two dimensions; devices that differ only in
// axes that cut none hold the same box.
struct Layout {
  Mesh mesh;
  std::vector<Cuts> dims;

  static Layout replicated(const Mesh& mesh, const Shape& shape);

  Box box(int position) const;
  int64_t element_count(int position) const;
  int64_t largest_box() const;  // in elements
  AxisSet axis_set() const;

  // The same boxes, without mention of axes of size one.
  Layout without_unit_axes() const;

  uint64_t hash() const;
  bool operator==(const Layout&) const = default;
};

// Whether every device holds under `outer` all that it holds under `inner`. Their meshes have the
// same devices.
bool covers(const Layout& outer, const Layout& inner);

// The layout of a tensor of `shape` once it is gathered along `axes`. A dimension that loses an
// axis is cut evenly by its others.
Layout without_axes(Layout layout, const Shape& shape, AxisSet axes);

// "<x, _, x*y(3,0,1,1)>": sizes are shown unless they are the even ones, and ranges, as in
// "x(0:4,2:6)", if the parts do not tile the dimension.
std::string to_string(const Layout& layout, const Shape& shape);
std::string to_string(const Cuts& cuts, const Mesh& mesh, int64_t length);

}  // namespace shardwise
