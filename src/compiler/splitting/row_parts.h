#pragma once

#include <cstdint>
#include <vector>

#include "compiler/splitting/time_split.h"
#include "ir/builder.h"

// Which rows each part has. Every device deals out its own rows, in order, and its first parts get
// one more if they do not divide. Nothing is padded: parts of another size are another loop.
//
//   7 rows, cut 4,3, in 3 parts:   one trip has rows 0, 1 and 4; two more have 2 and 5, 3 and 6.
namespace shardwise::compiler {

// Neighbouring devices that have equally many rows, and what they do in one loop.
struct Stretch {
  int64_t first_row = 0;
  int64_t devices = 0;
  int64_t held = 0;    // rows, on each of them
  int64_t offset = 0;  // among those, of the loop's first
  int64_t size = 0;    // of a device's part
};

// The parts of one size, which are the trips of one loop.
class PartRun {
 public:
  // The runs of `parts` parts, of rows that are cut so.
  static std::vector<PartRun> of(const Mesh& mesh, const Cuts& cuts, int64_t parts);

  int64_t first_part() const { return first_part_; }
  int64_t trips() const { return trips_; }
  int64_t all_rows() const { return cuts_.parts().back().end; }
  int64_t part_rows() const;
  const std::vector<Stretch>& stretches() const { return stretches_; }

  // For a part's share of a value that has this shape or sharding.
  Shape shape_of(Shape whole, const Share& share) const;
  Sharding sharding_of(const Sharding& whole, const Share& share) const;

  // A *table* holds the rows of one stretch for all trips. Its dimension of rows is viewed as
  // (outer, devices, trips, size * inner), so a trip finds its part on its own device.
  Shape table_shape(const Shape& whole, const Share& rows, const Stretch& stretch) const;
  ir::Vals tables_of(ir::Val whole, const Share& rows) const;
  ir::Val take_part(const ir::Vals& tables, const Share& rows, ir::Val trip) const;
  ir::Vals put_part(const ir::Vals& tables, const Share& rows, ir::Val trip, ir::Val part) const;

  // The value whose rows are in these tables, which are given for each run.
  static ir::Val join(const std::vector<PartRun>& runs, const std::vector<ir::Vals>& tables,
                      const Share& rows);

 private:
  PartRun(Mesh mesh, Cuts cuts, int64_t parts, int64_t first, int64_t trips);

  // `x`, with that dimension cut in proportion to `shares`, or over the devices of one stretch.
  // Unless all devices are alike, propagation would even such cuts out, and so move rows.
  ir::Val cut_as(ir::Val x, int64_t dim, const Ints& shares) const;
  ir::Val on_own_devices(ir::Val x, int64_t dim, const Stretch& stretch) const;

  Mesh mesh_;
  Cuts cuts_;
  int64_t first_part_;
  int64_t trips_;
  Ints sizes_;                      // of a part, for each of the cuts
  std::vector<Stretch> stretches_;  // those that have any rows in these parts
};

ir::Val constrained_to(ir::Val x, const Sharding& sharding);

// That dimension is cut as in `layout`, and the others are left open.
Sharding only_along(const Layout& layout, int64_t dim);

}  // namespace shardwise::compiler
