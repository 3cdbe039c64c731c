#include "compiler/splitting/row_parts.h"

#include <algorithm>
#include <map>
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

std::vector<PartRun> PartRun::of(const Cuts& cuts, int64_t parts) {
  std::set<int64_t> ends = {parts};
  for (const int64_t held : cuts.sizes()) ends.insert(held % parts);
  std::vector<PartRun> runs;
  int64_t first = 0;
  for (const int64_t end : ends) {
    if (end > first) runs.push_back(PartRun(cuts, parts, first, end - first));
    first = end;
  }
  return runs;
}

PartRun::PartRun(Cuts cuts, int64_t parts, int64_t first, int64_t trips)
    : cuts_(std::move(cuts)), trips_(trips) {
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

bool PartRun::is_aligned(const Layout& layout, const Share& rows) const {
  return layout.dims[rows.dim].sizes() == scaled(cuts_.sizes(), rows.inner);
}

// Other cuts of the rows give way to even ones over the same axes.
Sharding PartRun::sharding_of(const Sharding& whole, const Share& share) const {
  if (!share.is_rows()) return whole;
  Spec spec = whole.spec();
  Split& split = spec[share.dim];
  split = {.axes = split.axes, .any = split.any};
  if (!split.axes.empty() && is_aligned(whole.layout(), share)) {
    split.sizes = scaled(sizes_, share.inner);
  }
  return {whole.mesh(), spec, shape_of(whole.shape(), share)};
}

Shape PartRun::table_shape(const Shape& whole, const Share& rows, const Stretch& stretch) const {
  const int64_t outer = whole[rows.dim] / (all_rows() * rows.inner);
  return with_dims(whole, rows.dim, 1, {outer, stretch.devices, trips_, stretch.size * rows.inner});
}

Vals PartRun::tables_of(Val whole, const Share& rows) const {
  const int64_t dim = rows.dim;
  const int64_t inner = rows.inner;
  const Val sets =
      regrouped(whole, dim, 1, {whole.shape()[dim] / (all_rows() * inner), all_rows() * inner});
  Vals tables;
  for (const Stretch& at : stretches_) {
    const Val own = slice_along(sets, dim + 1, at.first_row * inner, at.devices * at.held * inner);
    const Val by_device = regrouped(own, dim + 1, 1, {at.devices, at.held * inner});
    tables.push_back(
        reshape(slice_along(by_device, dim + 2, at.offset * inner, trips_ * at.size * inner),
                table_shape(whole.shape(), rows, at)));
  }
  return tables;
}

Val PartRun::take_part(const Vals& tables, const Share& rows, Val trip) const {
  Vals pieces;
  for (const Val& table : tables) {
    const Val piece = trip.builder().emit(ops::gather, {table, trip}, trip_lookup(table, rows));
    pieces.push_back(merged(piece, rows.dim + 1));
  }
  return merged(concatenated(pieces, rows.dim + 1), rows.dim);
}

Vals PartRun::put_part(const Vals& tables, const Share& rows, Val trip, Val part) const {
  const Val sets =
      regrouped(part, rows.dim, 1, {tables[0].shape()[rows.dim], part_rows() * rows.inner});
  Vals next;
  int64_t start = 0;
  for (const Stretch& at : stretches_) {
    const Val table = tables[next.size()];
    const int64_t length = at.devices * at.size * rows.inner;
    const Val piece = regrouped(slice_along(sets, rows.dim + 1, start, length), rows.dim + 1, 1,
                                {at.devices, at.size * rows.inner});
    const Attrs lookup = trip_lookup(table, rows).with("combiner", std::string("set"));
    next.push_back(trip.builder().emit(ops::scatter, {table, piece, trip}, lookup));
    start += length;
  }
  return next;
}

Val join_tables(const std::vector<PartRun>& runs, const std::vector<Vals>& tables,
                const Share& rows) {
  std::map<int64_t, Vals> by_first_row;
  for (size_t run = 0; run < runs.size(); ++run) {
    for (size_t i = 0; i < tables[run].size(); ++i) {
      by_first_row[runs[run].stretches()[i].first_row].push_back(
          merged(tables[run][i], rows.dim + 2));
    }
  }
  Vals stretches;
  for (const auto& [first_row, pieces] : by_first_row) {
    stretches.push_back(merged(concatenated(pieces, rows.dim + 2), rows.dim + 1));
  }
  return merged(concatenated(stretches, rows.dim + 1), rows.dim);
}

}  // namespace shardwise::compiler
