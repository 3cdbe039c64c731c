#pragma once

#include <optional>
#include <vector>

#include "ir/builder.h"

namespace shardwise::compiler {

// How the devices divide work in which each token goes to the part of a tensor that it names.
struct Arrangement {
  Mesh mesh;
  Shape tokens;
  std::vector<std::vector<int>> token_axes;  // by dimension of `tokens`; they include `parts`' axes

  // The cuts of the experts, or of a table's rows. Tokens travel along these axes.
  Cuts parts = Cuts::whole(0);

  // Devices along these axes have the same tokens, and each sends its share of a row.
  std::vector<int> width_axes;

  // If no token travels, each index of the tokens' dimension 0 may be a stack instead. These are
  // then its cuts, and no other axis cuts tokens. With `own_parts` each has a part to itself.
  std::optional<Cuts> entries;
  bool own_parts = false;

  // Whether each stack sees all tokens of its copy and picks its own, so that none is sent alone.
  bool gathers_tokens = false;
};

// Views tensors of shape (tokens..., width) as the stacks of ir/grouped.h, one for each device:
// (copies, parts, tokens of a device, width). Evenly cut tokens stay where they are.
//
//   (6, 10, w), cut by data and by expert on {data: 2, expert: 3}, is (2, 3, 3 * 4, w).
class Stacks {
 public:
  explicit Stacks(Arrangement arrangement);

  int64_t copies() const { return copies_; }
  int64_t parts() const { return std::ssize(part_starts_) - 1; }
  bool gathers_tokens() const { return arrangement_.gathers_tokens; }

  // The parts to which the items of one stack may go.
  int64_t destinations() const { return arrangement_.own_parts || gathers_tokens() ? 1 : parts(); }

  int64_t tokens() const { return element_count(blocks_); }  // of one stack, with padding
  int64_t all_tokens() const { return element_count(arrangement_.tokens); }

  // Where each part begins, and then where the last one ends.
  const Ints& part_starts() const { return part_starts_; }
  int64_t longest_part() const { return longest_part_; }

  // Devices with fewer tokens than others get rows of `filler`, which `unstack` drops. With
  // `cuts_width`, the stacks lie as `pin_rows` has them.
  ir::Val stack(ir::Val x, double filler, bool cuts_width) const;
  ir::Val unstack(ir::Val stacked, bool cuts_width) const;

  // `x`, with each stack whole on its device; and with its last dimension cut by the width axes.
  ir::Val pin(ir::Val x) const;
  ir::Val pin_rows(ir::Val x) const;
  Layout layout_of(const Shape& shape) const;
  Sharding sharding_of_rows(const Shape& shape) const;

  // (copies, parts * rows, ...), from stacks: each device has all rows of its copy.
  ir::Val all_gather(ir::Val stacked) const;

  // The way back, from a sum over the parts: each stack gets its own rows.
  ir::Val reduce_scatter(ir::Val rows) const;

  // The layout in which each copy holds its own term of a sum that is to lie as `layout` says.
  Layout layout_of_terms(const Layout& layout, const Shape& shape) const;

  // An index's *place* is its part times the longest part's length, plus its offset in that part.
  ir::Val place_of(ir::Val index) const;

  // For the stacks of `shape`, the first index of each one's part.
  ir::Val first_indices(ir::Builder& builder, const Shape& shape) const;

 private:
  struct Forms;

  std::vector<int> axes_of_width(int64_t width) const;

  Arrangement arrangement_;
  std::vector<int> copy_axes_;
  int64_t copies_;
  Ints part_starts_;
  int64_t longest_part_;
  Shape blocks_;  // of the tokens, by dimension
};

// `x` in exactly this layout.
ir::Val constrained(ir::Val x, const Layout& layout);

}  // namespace shardwise::compiler
