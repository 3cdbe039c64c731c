#include "compiler/splitting/row_parts.h"

#include <algorithm>
#include <numeric>
#include <set>
#include <string>
#include <utility>

#include "base/lists.h"

namespace shardwise::compiler {
namespace {

using namespace ir;

// `shape`, with `count` dimensions from `dim` on replaced by these.
Shape with_dims(Shape shape, int64_t dim, int64_t count, const Shape& lengths) {
  shape.insert(shape.erase(shape.begin() + dim, shape.begin() + dim + count), lengths.begin(),
               lengths.end());
  return shape;
}

// The same for a tensor.
Val regrouped(Val x, int64_t dim, int64_t count, const Shape& lengths) {
  return reshape(x, with_dims(x.shape(), dim, count, lengths));
}

Val merged(Val x, int64_t dim) {
  return regrouped(x, dim, 2, {x.shape()[dim] * x.shape()[dim + 1]});
}

Val slice_along(Val x, int64_t dim, int64_t start, int64_t length) {
  if (length == x.shape()[dim]) return x;
  Ints starts(x.rank());
  starts[dim] = start;
  return x.builder().emit(ops::slice, {x},
                          {{"starts", starts},
                           {"steps", Ints(x.rank(), 1)},
                           {"shape", with_dims(x.shape(), dim, 1, {length})}});
}

Val concatenated(const Vals& pieces, int64_t dim) {
  if (pieces.size() == 1) return pieces[0];
  TensorType type = pieces[0].type();
  type.shape[dim] = 0;
  Ints starts(pieces.size() * type.rank());
  for (size_t i = 0; i < pieces.size(); ++i) {
    starts[i * type.rank() + dim] = type.shape[dim];
    type.shape[dim] += pieces[i].shape()[dim];
  }
  Builder& builder = pieces[0].builder();
  return builder.emit(ops::update_slice, joined({builder.full(type, 0)}, pieces),
                      {{"starts", starts}, {"steps", Ints(starts.size(), 1)}});
}

Attrs trip_lookup(Val table, const Share& rows) {
  Ints table_dims = sequence(table.rank() - 1);
  table_dims.insert(table_dims.begin() + rows.dim + 2, -1);
  return {{"table_dims", table_dims}, {"index_dims", Ints{}}, {"bounds", std::string("drop")}};
}

Ints scaled(Ints sizes, int64_t factor) {
  for (int64_t& size : sizes) size *= factor;
  return sizes;
}

}  // namespace

std::vector<PartRun> PartRun::of(const Mesh& mesh, const Cuts& cuts, int64_t parts) {
  std::set<int64_t> ends = {parts};
  for (const int64_t held : cuts.sizes()) ends.insert(held % parts);
  std::vector<PartRun> runs;
  int64_t first = 0;
  for (const int64_t end : ends) {
    if (end > first) runs.push_back(PartRun(mesh, cuts, parts, first, end - first));
    first = end;
  }
  return runs;
}

PartRun::PartRun(Mesh mesh, Cuts cuts, int64_t parts, int64_t first, int64_t trips)
    : mesh_(std::move(mesh)), cuts_(std::move(cuts)), first_part_(first), trips_(trips) {
  for (const Range& range : cuts_.parts()) {
    const int64_t held = range.end - range.begin;
    const int64_t size = held / parts + (first < held % parts ? 1 : 0);
    sizes_.push_back(size);
    if (size == 0) continue;
    Stretch* last = stretches_.empty() ? nullptr : &stretches_.back();
    if (last != nullptr && last->held == held &&
        last->first_row + last->devices * held == range.begin) {
      ++last->devices;
    } else {
      const int64_t offset = first * (held / parts) + std::min(first, held % parts);
      stretches_.push_back({range.begin, 1, held, offset, size});
    }
  }
}

int64_t PartRun::part_rows() const { return std::reduce(sizes_.begin(), sizes_.end()); }

Shape PartRun::shape_of(Shape whole, const Share& share) const {
  if (share.is_rows()) whole[share.dim] = whole[share.dim] / all_rows() * part_rows();
  return whole;
}

// The dimension may be cut as the devices have the rows, or between whole sets of rows. Any other
// cuts give way to even ones over the same axes.
Sharding PartRun::sharding_of(const Sharding& whole, const Share& share) const {
  if (!share.is_rows()) return whole;
  Spec spec = whole.spec();
  Split& split = spec[share.dim];
  split = {.axes = split.axes, .any = split.any};
  Ints sizes = whole.layout().dims[share.dim].sizes();
  const auto has_sets = [&](int64_t size) { return size % (all_rows() * share.inner) == 0; };
  if (!split.axes.empty() && sizes == scaled(cuts_.sizes(), share.inner)) {
    split.sizes = scaled(sizes_, share.inner);
  } else if (!split.axes.empty() && std::ranges::all_of(sizes, has_sets)) {
    for (int64_t& size : sizes) size = size / all_rows() * part_rows();
    split.sizes = sizes;
  }
  return {whole.mesh(), spec, shape_of(whole.shape(), share)};
}

Shape PartRun::table_shape(const Shape& whole, const Share& rows, const Stretch& stretch) const {
  const int64_t outer = whole[rows.dim] / (all_rows() * rows.inner);
  return with_dims(whole, rows.dim, 1, {outer, stretch.devices, trips_, stretch.size * rows.inner});
}

Val PartRun::cut_as(Val x, int64_t dim, const Ints& shares) const {
  if (cuts_.axes().empty() || std::cmp_equal(stretches_[0].devices, sizes_.size())) return x;
  Layout layout = Layout::replicated(mesh_, x.shape());
  const int64_t each = x.shape()[dim] / std::reduce(shares.begin(), shares.end());
  layout.dims[dim] = Cuts::of_sizes(cuts_.axes(), scaled(shares, each));
  return constrained_to(x, only_along(layout, dim));
}

Val PartRun::on_own_devices(Val x, int64_t dim, const Stretch& stretch) const {
  const int64_t end = stretch.first_row + stretch.devices * stretch.held;
  Ints shares;
  for (const Range& own : cuts_.parts()) {
    shares.push_back(own.size() > 0 && own.begin >= stretch.first_row && own.end <= end ? 1 : 0);
  }
  return cut_as(x, dim, shares);
}

Vals PartRun::tables_of(Val whole, const Share& rows) const {
  const int64_t dim = rows.dim;
  const int64_t inner = rows.inner;
  const Val sets =
      regrouped(whole, dim, 1, {whole.shape()[dim] / (all_rows() * inner), all_rows() * inner});
  Vals tables;
  for (const Stretch& at : stretches_) {
    const Val own = slice_along(sets, dim + 1, at.first_row * inner, at.devices * at.held * inner);
    const Val by_device = on_own_devices(
        regrouped(on_own_devices(own, dim + 1, at), dim + 1, 1, {at.devices, at.held * inner}),
        dim + 1, at);
    const Val used = slice_along(by_device, dim + 2, at.offset * inner, trips_ * at.size * inner);
    tables.push_back(reshape(used, table_shape(whole.shape(), rows, at)));
  }
  return tables;
}

Val PartRun::take_part(const Vals& tables, const Share& rows, Val trip) const {
  Vals pieces;
  for (const Stretch& at : stretches_) {
    const Val table = tables[pieces.size()];
    const Val piece = trip.builder().emit(ops::gather, {table, trip}, trip_lookup(table, rows));
    pieces.push_back(on_own_devices(merged(piece, rows.dim + 1), rows.dim + 1, at));
  }
  return merged(cut_as(concatenated(pieces, rows.dim + 1), rows.dim + 1, sizes_), rows.dim);
}

Vals PartRun::put_part(const Vals& tables, const Share& rows, Val trip, Val part) const {
  const int64_t dim = rows.dim + 1;
  const Val sets =
      regrouped(part, rows.dim, 1, {tables[0].shape()[rows.dim], part_rows() * rows.inner});
  Vals next;
  int64_t start = 0;
  for (const Stretch& at : stretches_) {
    const Val table = tables[next.size()];
    const int64_t length = at.devices * at.size * rows.inner;
    const Val own =
        on_own_devices(slice_along(cut_as(sets, dim, sizes_), dim, start, length), dim, at);
    const Val piece =
        on_own_devices(regrouped(own, dim, 1, {at.devices, at.size * rows.inner}), dim, at);
    const Attrs lookup = trip_lookup(table, rows).with("combiner", std::string("set"));
    next.push_back(
        on_own_devices(trip.builder().emit(ops::scatter, {table, piece, trip}, lookup), dim, at));
    start += length;
  }
  return next;
}

Val PartRun::join(const std::vector<PartRun>& runs, const std::vector<Vals>& tables,
                  const Share& rows) {
  // The first run has every stretch, since a device's first part is its largest.
  Vals stretches;
  for (const Stretch& at : runs[0].stretches()) {
    Vals pieces;
    for (size_t run = 0; run < runs.size(); ++run) {
      const std::vector<Stretch>& own = runs[run].stretches();
      const auto found = std::ranges::find(own, at.first_row, &Stretch::first_row);
      if (found != own.end())
        pieces.push_back(merged(tables[run][found - own.begin()], rows.dim + 2));
    }
    const Val by_device =
        runs[0].on_own_devices(concatenated(pieces, rows.dim + 2), rows.dim + 1, at);
    stretches.push_back(runs[0].on_own_devices(merged(by_device, rows.dim + 1), rows.dim + 1, at));
  }
  const Val sets = concatenated(stretches, rows.dim + 1);
  return merged(runs[0].cut_as(sets, rows.dim + 1, runs[0].cuts_.sizes()), rows.dim);
}

Val constrained_to(Val x, const Sharding& sharding) {
  return x.builder().emit(ops::constrain, {x}, {{"sharding", sharding}});
}

Sharding only_along(const Layout& layout, int64_t dim) {
  const Sharding exact(layout);
  Spec spec(layout.dims.size(), Split{.any = true});
  spec[dim] = exact.spec()[dim];
  return {layout.mesh, spec, exact.shape()};
}

}  // namespace shardwise::compiler
