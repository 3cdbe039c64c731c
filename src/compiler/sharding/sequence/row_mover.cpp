#include "compiler/sharding/sequence/row_mover.h"

#include <algorithm>
#include <set>

#include "base/dtype.h"
#include "base/lists.h"
#include "ir/relabel.h"

namespace shardwise::compiler {
namespace {

using namespace ir;

Layout with_cuts(Layout layout, size_t dim, const Cuts& cuts) {
  layout.dims[dim] = cuts;
  return layout;
}

// Cuts over the same axes, in which part i is `range_of(i)`.
template <class RangeOf>
Cuts cuts_like(const Cuts& model, const RangeOf& range_of) {
  std::vector<Range> parts;
  parts.reserve(model.parts().size());
  for (int64_t part = 0; part < std::ssize(model.parts()); ++part) parts.push_back(range_of(part));
  return {model.axes(), std::move(parts)};
}

// The part at `index`, or nothing if there is none.
Range part_or_none(const Cuts& cuts, int64_t index) {
  return index >= 0 && index < std::ssize(cuts.parts()) ? cuts.parts()[index] : Range{};
}

// How far the parts of `from` lie from the other parts of `to` that they overlap.
std::set<int64_t> distances_between(const Cuts& from, const Cuts& to) {
  std::set<int64_t> distances;
  const std::vector<Range>& owners = to.parts();
  for (int64_t sender = 0; sender < std::ssize(from.parts()); ++sender) {
    const Range& held = from.parts()[sender];
    auto owner = std::partition_point(owners.begin(), owners.end(),
                                      [&](const Range& part) { return part.end <= held.begin; });
    for (; owner != owners.end() && owner->begin < held.end; ++owner) {
      if (!intersect(*owner, held).empty()) distances.insert(sender - (owner - owners.begin()));
    }
  }
  distances.erase(0);
  return distances;
}

}  // namespace

ValueId RowMover::relabeled(ValueId x, const Shape& shape, const Layout& layout) {
  if (shape == graph().shape(x) && layout == graph().layout(x)) return x;
  return emit(ops::relabel, {x}, {}, {{graph().dtype(x), shape}}, {layout})[0];
}

ValueId RowMover::relabeled(ValueId x, size_t dim, int64_t length, const Cuts& cuts) {
  Shape shape = graph().shape(x);
  shape[dim] = length;
  return relabeled(x, shape, with_cuts(layout(x), dim, cuts));
}

ValueId RowMover::packed(ValueId x, size_t dim) {
  const Cuts tight = Cuts::of_sizes(cuts(x, dim).axes(), cuts(x, dim).sizes());
  return relabeled(x, dim, tight.parts().back().end, tight);
}

ValueId RowMover::moved(ValueId x, const Layout& to, AxisSet reduced, Reducer reducer) {
  if (reduced == 0 && covers(layout(x), to)) return move(x, to);
  const Shape shape = graph().shape(x);
  Layout tight = to;
  for (size_t dim = 0; dim < shape.size(); ++dim) {
    if (cuts(x, dim).tiles(shape[dim])) continue;
    x = packed(x, dim);
    tight.dims[dim] = cuts(x, dim);
  }
  x = move(x, tight, reduced, reducer);
  graph().set_reason(graph().producer_id(x), reason_);
  return relabeled(x, shape, to);
}

ValueId RowMover::moved(ValueId x, size_t dim, const Cuts& to, AxisSet reduced) {
  return moved(x, with_cuts(layout(x), dim, to), reduced);
}

ValueId RowMover::with_tails_swapped(ValueId x, size_t dim, const Ints& kept) {
  const int64_t length = graph().shape(x)[dim];
  const Cuts before = cuts(x, dim);
  const auto head_in = [&](const Cuts& all) {
    return cuts_like(all, [&](int64_t i) {
      return Range{all.parts()[i].begin, all.parts()[i].begin + kept[i]};
    });
  };
  const auto tail_of = [&](const Cuts& all, int64_t i) {
    return Range{all.parts()[i].begin + kept[i], all.parts()[i].end};
  };
  const Cuts wanted =
      cuts_like(before, [&](int64_t i) { return tail_of(before, std::ssize(kept) - 1 - i); });
  Ints sizes = wanted.sizes();
  for (size_t i = 0; i < sizes.size(); ++i) sizes[i] += kept[i];
  const Cuts after = Cuts::of_sizes(before.axes(), sizes);

  const ValueId tails = relabeled(moved(x, dim, wanted), dim, length,
                                  cuts_like(after, [&](int64_t i) { return tail_of(after, i); }));
  if (after == before) return updated(x, {tails});
  const ValueId heads = relabeled(moved(x, dim, head_in(before)), dim, length, head_in(after));
  return assembled({heads, tails}, dim, after);
}

ValueId RowMover::summed_into(ValueId terms, size_t dim, const Cuts& to) {
  const int64_t length = graph().shape(terms)[dim];
  const Cuts held = cuts(terms, dim);
  const auto sent_over = [&](int64_t distance) {
    return cuts_like(held, [&](int64_t i) {
      return intersect(held.parts()[i], part_or_none(to, i - distance));
    });
  };
  const std::set<int64_t> distances = distances_between(held, to);
  ValueId sum = moved(terms, dim, sent_over(0));
  if (distances.size() > 1) sum = widened(sum);
  if (cuts(sum, dim) != to) sum = assembled({sum}, dim, to);
  for (const int64_t distance : distances) {
    const Cuts sent = sent_over(distance);
    const auto received = [&](const Cuts& all) {
      return cuts_like(all, [&](int64_t i) { return part_or_none(all, i + distance); });
    };
    ValueId piece = packed(moved(terms, dim, sent), dim);
    piece = relabeled(moved(piece, dim, received(cuts(piece, dim))), dim, length, received(sent));
    piece = converted(piece, graph().dtype(sum));
    sum = updated(sum, {apply(ops::add, {moved(sum, layout(piece)), piece})});
  }
  return converted(sum, graph().dtype(terms));
}

ValueId RowMover::updated(ValueId base, const Values& pieces) {
  const size_t entries = pieces.size() * graph().shape(base).size();
  return emit(ops::update_slice, joined({base}, pieces),
              {{"starts", Ints(entries, 0)}, {"steps", Ints(entries, 1)}}, layout(base));
}

ValueId RowMover::assembled(const Values& pieces, size_t dim, const Cuts& cuts) {
  return updated(full(graph().type(pieces[0]), 0, with_cuts(layout(pieces[0]), dim, cuts)), pieces);
}

ValueId RowMover::converted(ValueId x, DType dtype) {
  return dtype == graph().dtype(x) ? x : emit(ops::convert, {x}, {{"dtype", dtype}}, layout(x));
}

ValueId RowMover::widened(ValueId x) { return converted(x, accumulator_of(graph().dtype(x))); }

ValueId RowMover::stored(ValueId x) { return apply(ops::relabel, {x}); }

}  // namespace shardwise::compiler
