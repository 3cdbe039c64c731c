#include <algorithm>
#include <bit>
#include <utility>

#include "backends/pjrt/module/ops.h"
#include "base/lists.h"
#include "ir/builder.h"

namespace shardwise::pjrt {
namespace {

// Places in a table: for each of `dims`, a tensor of indices that lie inside it. What they select
// has the indices' dimensions, and then the table's other ones.
struct Places {
  Ints dims;
  Vals indices;

  int rank() const { return indices[0].rank(); }

  Val vectors(const Shape& table) const {
    const bool is_small = *std::max_element(table.begin(), table.end()) <= INT32_MAX;
    Shape shape = indices[0].shape();
    shape.push_back(1);
    Vals columns;
    for (const Val& index : indices) {
      columns.push_back(reshape(convert(index, is_small ? DType::Int32 : DType::Int64), shape));
    }
    return concatenate(columns, rank());
  }

  std::string window_dims(const Val& table) const {
    return list_text(each_plus(sequence(table.rank() - std::ssize(dims)), rank()));
  }
};

Val gather(const Val& table, const Places& places) {
  Shape shape = places.indices[0].shape();
  Shape sizes(table.rank(), 1);
  for (int64_t dim : ir::other_dims(table.rank(), places.dims)) {
    sizes[dim] = table.shape()[dim];
    shape.push_back(sizes[dim]);
  }
  if (element_count(table.shape()) == 0) return full(*table.writer, {table.dtype(), shape}, 0);
  return table.writer->emit(
      "gather", {table, places.vectors(table.shape())}, {table.dtype(), shape},
      fmt::format("dimension_numbers = #stablehlo.gather<offset_dims = [{0}], collapsed_slice_dims "
                  "= [{1}], start_index_map = [{1}], index_vector_dim = {2}>, slice_sizes = {3}",
                  places.window_dims(table), list_text(places.dims), places.rank(),
                  array_text(sizes)));
}

// Skips the places that are not `applied`. Without a reducer, an update replaces the element.
Val scatter(const Val& table, Places places, const Val& applied, const Val& updates,
            std::optional<Reducer> reducer) {
  Writer& writer = *table.writer;
  Val& first = places.indices[0];
  first = select(applied, first, full_like(first, -1));
  const Val vectors = places.vectors(table.shape());

  const Vals pair = {writer.argument({table.dtype(), {}}), writer.argument({table.dtype(), {}})};
  writer.open_block();
  const std::string region =
      writer.close_region(pair, {reducer ? combine(*reducer, pair[0], pair[1]) : pair[1]});
  return writer.emit(
      "scatter", {table, vectors, updates}, table.type,
      fmt::format("scatter_dimension_numbers = #stablehlo.scatter<update_window_dims = [{0}], "
                  "inserted_window_dims = [{1}], scatter_dims_to_operand_dims = [{1}], "
                  "index_vector_dim = {2}>",
                  places.window_dims(table), list_text(places.dims), places.rank()),
      region);
}

// A gather's or scatter's indices, as places in the device's own block of the table.
struct Lookup {
  Places places;
  Val is_held;  // by this device, and no padding of the indices
  Ints order;   // the dimensions of the looked-up tensor, as Places has them

  Lookup(const Step& step, size_t first_index) : order(step.node.attrs.ints("index_dims")) {
    const Ints& index_dims = step.node.attrs.ints("index_dims");
    const Ints& table_dims = step.node.attrs.ints("table_dims");
    const Val& model = step.operands[first_index];
    const Val is_real = is_inside(step.writer, step.from(first_index), sequence(model.rank()));
    is_held = is_real;
    size_t next = first_index;
    for (int64_t dim = 0; dim < std::ssize(table_dims); ++dim) {
      const int64_t shared = index_of(index_dims, table_dims[dim]);
      if (table_dims[dim] == -1) {
        places.indices.push_back(localized(step, dim, step.operands[next++], is_real));
      } else if (shared < model.rank()) {
        places.indices.push_back(iota(step.writer, model.shape(), shared));
      } else {
        order.push_back(table_dims[dim]);
        continue;
      }
      places.dims.push_back(dim);
    }
  }

  Val localized(const Step& step, int64_t dim, Val index, const Val& is_real) {
    const auto number = [&](const PerReplica& numbers) {
      return own_number(step.writer, numbers, index.shape());
    };
    const int64_t length = step.graph.shape(step.node.operands[0])[dim];
    const std::string& bounds = step.node.attrs.text("bounds");
    if (bounds == "clamp") {
      index = apply("maximum", apply("minimum", index, number({length - 1})), number({0}));
    } else if (bounds == "fail") {
      const Val is_bad =
          is_real & (compare(index, "LT", 0) | compare(index, "GE", number({length})));
      const Val bad =
          select(is_bad, apply("minimum", index, number({kNoBadIndex - 1})), number({kNoBadIndex}));
      step.checks.push_back({reduce(bad, sequence(bad.rank()), Reducer::Min), {.length = length}});
    }
    Val local = index - number(begins_of(step.from(), dim));
    is_held = is_held & compare(local, "GE", 0) &
              compare(local, "LT", number(sizes_of(step.from(), dim)));
    return local;
  }
};

// Which updates are the last, in row-major order, to reach their place. StableHLO lets any win.
Val is_last_update(const Lookup& lookup, const Shape& table) {
  Writer& writer = *lookup.is_held.writer;
  const Shape& shape = lookup.is_held.shape();
  if (element_count(shape) == 1) return lookup.is_held;
  Ints by_age = sequence(std::ssize(shape));
  std::sort(by_age.begin(), by_age.end(),
            [&](int64_t a, int64_t b) { return lookup.order[a] < lookup.order[b]; });
  Shape walked;
  for (int64_t dim : by_age) walked.push_back(shape[dim]);
  const DType dtype = element_count(shape) <= INT32_MAX ? DType::Int32 : DType::Int64;
  const Val numbers = transpose(reshape(iota(writer, {element_count(shape)}, 0, dtype), walked),
                                ir::inverse_of(by_age));

  TensorType latest{dtype, {}};
  for (int64_t dim : lookup.places.dims) latest.shape.push_back(table[dim]);
  const Places places{sequence(latest.rank()), lookup.places.indices};
  const Val last = scatter(full(writer, latest, 0), places, lookup.is_held, numbers, Reducer::Max);
  return lookup.is_held & compare(gather(last, places), "EQ", numbers);
}

// An accelerator combines the updates of one place in any order, and so rounds their sum or product
// differently each time. Devices that hold the same part of the table would then drift apart.
bool needs_fixed_order(const Platform& platform, const ir::Graph& graph, const ir::Node& node) {
  const std::string& combiner = node.attrs.text("combiner");
  if (!platform.is_accelerator() || !is_float(graph.dtype(node.results[0])) ||
      (combiner != "sum" && combiner != "product") ||
      graph.layout(node.operands[2]).largest_box() <= 1) {
    return false;
  }
  // Devices that get different updates hold different parts, or terms that they go on to combine.
  const Layout& table = graph.layout(node.results[0]);
  const AxisSet differing = table.axis_set() | graph.layout(node.operands[1]).axis_set();
  return part_count(table.mesh, axes_in(differing)) < table.mesh.size();
}

// As scatter, but each place gets one update: they are sorted by place, and each takes in those 1,
// 2, 4, ... rows before it that have the same place, until the last of a place holds them all.
Val scatter_in_fixed_order(const Val& table, const Lookup& lookup, const Val& updates,
                           Reducer reducer) {
  Writer& writer = *table.writer;
  const Shape line = {element_count(lookup.is_held.shape())};
  Val place = own_number(writer, {0}, line);
  for (size_t i = 0; i < lookup.places.dims.size(); ++i) {
    place = place * own_number(writer, {table.shape()[lookup.places.dims[i]]}, line) +
            reshape(lookup.places.indices[i], line);
  }
  place = select(reshape(lookup.is_held, line), place, full_like(place, -1));
  const Val rows = iota(writer, line, 0);
  const Vals by_place = sorted({place, rows}, 0);
  const Val& places = by_place[0];

  const Shape shape =
      joined(line, {updates.shape().begin() + lookup.places.rank(), updates.shape().end()});
  const Val rounds = own_number(
      writer, {static_cast<int64_t>(std::bit_width(static_cast<uint64_t>(line[0] - 1)))});
  const Val combined =
      counted_loop(rounds, {take(reshape(updates, shape), 0, by_place[1])},
                   [&](const Val& round, const Vals& x) {
                     const Val distance = apply("shift_left", full_like(round, 1), round);
                     const Val earlier = iota(writer, line, 0) - broadcast(distance, line);
                     const Val is_same = compare(earlier, "GE", 0) &
                                         compare(take(places, 0, earlier), "EQ", places);
                     return Vals{select(broadcast(is_same, shape, {0}),
                                        combine(reducer, take(x[0], 0, earlier), x[0]), x[0])};
                   })[0];

  const Val is_last = compare(rows, "EQ", own_number(writer, {line[0] - 1}, line)) |
                      compare(window(places, {{1}}, line), "NE", places);
  Places distinct{lookup.places.dims};
  for (const Val& index : lookup.places.indices) {
    distinct.indices.push_back(take(reshape(index, line), 0, by_place[1]));
  }
  return scatter(table, distinct, is_last & compare(places, "GE", 0), combined, reducer);
}

// To hide an exchange, XLA would fill a large table with its first value long before the updates
// exist, where the plan has no room for it. So that value waits for them behind a barrier.
std::pair<Val, Val> table_and_updates(const Step& step) {
  constexpr int64_t kLargeTable = int64_t{1} << 22;
  const Val& table = step.operands[0];
  const ir::Node& origin = step.graph.producer(step.node.operands[0]);
  if (!step.platform.is_accelerator() || element_count(table.shape()) < kLargeTable ||
      !origin.is(ir::ops::broadcast) || !step.graph.shape(origin.operands[0]).empty()) {
    return {table, step.operands[1]};
  }
  const Val first =
      slice(table, Ints(table.rank(), 0), Shape(table.rank(), 1), Ints(table.rank(), 1));
  const Vals both = {reshape(first, {}), step.operands[1]};
  const Vals late = step.writer.emit_all("stablehlo.optimization_barrier", both, types_of(both));
  return {broadcast(late[0], table.shape()), late[1]};
}

}  // namespace

Val write_gather(const Step& step) {
  const Lookup lookup(step, 1);
  const Val found = gather(step.operands[0], lookup.places);
  const Val is_held = broadcast(lookup.is_held, found.shape(), sequence(lookup.places.rank()));
  return transpose(select(is_held, found, full_like(found, 0)), ir::inverse_of(lookup.order));
}

Val write_scatter(const Step& step) {
  const auto [table, given] = table_and_updates(step);
  if (element_count(step.operands[1].shape()) == 0) return table;
  const Lookup lookup(step, 2);
  if (element_count(table.shape()) == 0) return table;
  const Val updates = transpose(given, lookup.order);
  const std::string& combiner = step.node.attrs.text("combiner");
  if (needs_fixed_order(step.platform, step.graph, step.node)) {
    return scatter_in_fixed_order(table, lookup, updates, reducer_named(combiner));
  }
  if (combiner != "set") {
    return scatter(table, lookup.places, lookup.is_held, updates, reducer_named(combiner));
  }
  return scatter(table, lookup.places, is_last_update(lookup, table.shape()), updates, {});
}

int64_t scatter_scratch_bytes(const Platform& platform, const ir::Graph& graph,
                              const ir::Node& node) {
  if (!needs_fixed_order(platform, graph, node)) return 0;
  const ir::ValueId updates = node.operands[1];
  return 2 * graph.layout(updates).largest_box() * size_of(graph.dtype(updates));
}

Val take_along_last(const Val& x, const Val& indices) {
  Places places{sequence(x.rank())};
  for (int dim = 0; dim + 1 < x.rank(); ++dim) {
    places.indices.push_back(iota(*x.writer, indices.shape(), dim, indices.dtype()));
  }
  places.indices.push_back(indices);
  return gather(x, places);
}

Val put_rows(const Val& x, const Val& places, const Val& rows) {
  return scatter(x, {{0}, {places}}, compare(places, "GE", 0), rows, std::nullopt);
}

Val take(const Val& x, int64_t dim, const Val& indices) {
  Ints order = ir::other_dims(x.rank(), {dim});
  order.insert(order.begin(), dim);
  return transpose(gather(x, {{dim}, {indices}}), ir::inverse_of(order));
}

}  // namespace shardwise::pjrt
