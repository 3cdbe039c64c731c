// A grouped product is a loop over tiles of rows, each of which meets one expert. The number of
// trips follows from the sizes. StableHLO has no such product, and XLA expands its own ragged dot
// into one of every expert with every row.
#include "ir/grouped.h"

#include <algorithm>

#include "backends/pjrt/module/ops.h"
#include "base/lists.h"
#include "program/views.h"

namespace shardwise::pjrt {
namespace {

namespace ops = ir::ops;

// The rows of a tile. Each expert's last tile is partly empty, and each trip has a fixed cost, so a
// tile is half of an expert's share of the stack.
int64_t tile_rows(const Platform& platform, const ir::Graph& graph, const ir::Node& node) {
  constexpr int64_t kMostRows = 8192;
  const int64_t unit = platform.is_accelerator() ? 128 : 8;
  const int64_t rows = graph.shape(node.operands[0])[2];
  const int64_t groups = std::max<int64_t>(graph.shape(node.operands[2])[2], 1);
  return std::min({ceil_div(rows, 2 * groups * unit) * unit, rows, kMostRows});
}

// Whether grouped_dot's matrices are a view that turns each of them round.
bool has_transposed_matrices(const ir::Graph& graph, const ir::Node& node) {
  const ir::Node& view = graph.producer(node.operands[1]);
  return view.is(ops::transpose) && view.attrs.ints("permutation") == Ints{0, 2, 1};
}

Val number_like(const Val& x, int64_t value) { return own_number(*x.writer, {value}, x.shape()); }

// The `count` indices of dimension 0 from `first` on.
Val rows_at(const Val& x, const Val& first, int64_t count) {
  TensorType type = x.type;
  type.shape[0] = count;
  return x.writer->emit("dynamic_slice",
                        joined({x, first}, Vals(x.rank() - 1, number_like(first, 0))), type,
                        "slice_sizes = " + array_text(type.shape));
}

Val with_rows_at(const Val& x, const Val& first, const Val& rows) {
  return x.writer->emit("dynamic_update_slice",
                        joined({x, rows, first}, Vals(x.rank() - 1, number_like(first, 0))),
                        x.type);
}

// All of a device's stacks, end to end.
Val as_one_stack(const Val& x) {
  const Shape& shape = x.shape();
  return reshape(x, {shape[0] * shape[1] * shape[2], shape[3]});
}

// `x`, with zeros from index `length` of `dim` on.
Val cut_off(const Val& x, int64_t dim, const PerReplica& length) {
  if (std::ranges::min(length) == x.shape()[dim]) return x;
  return select(
      compare(iota(*x.writer, x.shape(), dim), "LT", own_number(*x.writer, length, x.shape())), x,
      full_like(x, 0));
}

// The tiles of a device's groups. Those of one expert follow each other, whatever their copies.
class Tiles {
 public:
  struct Tile {
    Val expert;     // among the device's
    Val first_row;  // of as_one_stack; the tile lies wholly inside it
    Val is_used;    // for each of its rows

    Val keep(const Val& rows, const Val& otherwise) const {
      return select(broadcast(is_used, rows.shape(), {0}), rows, otherwise);
    }
  };

  explicit Tiles(const Step& step) : rows_(tile_rows(step.platform, step.graph, step.node)) {
    Writer& writer = step.writer;
    const Shape& shape = step.operands[2].shape();
    const int64_t capacity = step.operands[0].shape()[2];
    last_start_ = shape[0] * shape[1] * capacity - rows_;
    const auto number = [&](int64_t value) { return own_number(writer, {value}, shape); };
    const auto in_order = [&](const Val& x) {
      return reshape(transpose(x, {1, 2, 0}), {element_count(shape)});
    };

    const Val sizes = zero_masked(step.operands[2], step.from(2), {0, 1});
    const Val stack = iota(writer, shape, 0) * number(shape[1]) + iota(writer, shape, 1);
    const Val ends = stack * number(capacity) + running_sums(sizes);
    row_begins_ = in_order(ends - sizes);
    row_ends_ = in_order(ends);

    const Val starts = window(table_of(writer, step.node.attrs.ints("part_starts")),
                              {begins_of(step.from(2), 1)}, {shape[1]});
    const Val first = broadcast(reshape(slice(starts, {0}, {1}), {}), shape);
    experts_ = in_order(broadcast(starts, shape, {1}) - first + iota(writer, shape, 2));

    const Val counts = in_order((sizes + number(rows_ - 1)) / number(rows_));
    tile_ends_ = running_sums(counts);
    tile_begins_ = tile_ends_ - counts;
    count_ = reduce(counts, {0}, Reducer::Sum);
  }

  int64_t rows() const { return rows_; }
  const Val& count() const { return count_; }

  Tile at(const Val& trip) const {
    const Val trips = broadcast(trip, tile_ends_.shape());
    const Val is_own = compare(tile_begins_, "LE", trips) & compare(trips, "LT", tile_ends_);
    const auto own = [&](const Val& x) {
      return reduce(select(is_own, x, full_like(x, 0)), {0}, Reducer::Sum);
    };
    const Val begin = own(row_begins_ + (trips - tile_begins_) * number_like(trips, rows_));
    const Val first = apply("minimum", begin, number_like(begin, last_start_));
    const Val row = iota(*trip.writer, {rows_}, 0) + broadcast(first, {rows_});
    return {own(experts_), first,
            compare(row, "GE", broadcast(begin, {rows_})) &
                compare(row, "LT", broadcast(own(row_ends_), {rows_}))};
  }

 private:
  int64_t rows_;
  int64_t last_start_ = 0;
  Val count_;

  // By group.
  Val experts_;
  Val row_begins_;
  Val row_ends_;
  Val tile_begins_;
  Val tile_ends_;
};

Val write_grouped_dot(const Step& step) {
  const TensorType type = step.result_type();
  const Tiles tiles(step);
  const Val rows = as_one_stack(step.operands[0]);
  // A loop's operands are stored, so it gets the matrices as they lie in memory.
  const bool is_transposed = has_transposed_matrices(step.graph, step.node);
  const Val matrices = is_transposed ? transpose(step.operands[1], {0, 2, 1}) : step.operands[1];
  const int64_t summed = is_transposed ? 1 : 0;
  const PerReplica depth = sizes_of(step.from(0), 3);
  const DType sums = step.platform.is_accelerator() ? type.dtype : accumulator_of(type.dtype);

  const auto multiply = [&](const Val& trip, const Vals& carried) {
    const Tiles::Tile tile = tiles.at(trip);
    const Val matrix =
        reshape(rows_at(matrices, tile.expert, 1), {matrices.shape()[1], matrices.shape()[2]});
    const Val product = dot_general(cut_off(rows_at(rows, tile.first_row, tiles.rows()), 1, depth),
                                    {1}, cut_off(matrix, summed, depth), {summed}, 0, sums);
    const Val before = rows_at(carried[0], tile.first_row, tiles.rows());
    return Vals{
        with_rows_at(carried[0], tile.first_row, tile.keep(convert(product, type.dtype), before))};
  };
  const Val zeros = as_one_stack(full(step.writer, type, 0));
  return reshape(counted_loop(tiles.count(), {zeros}, multiply)[0], type.shape);
}

// The loop carries the result, and the unrounded sum of the latest expert, with its number.
Val write_grouped_outer(const Step& step) {
  Writer& writer = step.writer;
  const TensorType type = step.result_type();
  const TensorType wide{accumulator_of(type.dtype), {type.shape[1], type.shape[2]}};
  const Tiles tiles(step);
  const Val a = as_one_stack(step.operands[0]);
  const Val b = as_one_stack(step.operands[1]);

  const auto add = [&](const Val& trip, const Vals& carried) {
    const Tiles::Tile tile = tiles.at(trip);
    const auto used_rows = [&](const Val& x) {
      const Val rows = rows_at(x, tile.first_row, tiles.rows());
      return tile.keep(rows, full_like(rows, 0));
    };
    const Val goes_on = broadcast(compare(tile.expert, "EQ", carried[2]), wide.shape);
    const Val sum = select(goes_on, carried[1], full(writer, wide, 0)) +
                    dot_general(used_rows(a), {0}, used_rows(b), {0}, 0, wide.dtype);
    const Val rounded = reshape(convert(sum, type.dtype), joined(Shape{1}, wide.shape));
    return Vals{with_rows_at(carried[0], tile.expert, rounded), sum, tile.expert};
  };
  return counted_loop(tiles.count(),
                      {full(writer, type, 0), full(writer, wide, 0), own_number(writer, {-1})},
                      add)[0];
}

}  // namespace

Val running_sums(const Val& x) {
  const int64_t last = x.rank() - 1;
  const Shape pairs = joined(x.shape(), Shape{x.shape().back()});
  const Val terms = broadcast(x, pairs, joined(sequence(last), Ints{last + 1}));
  const Val is_reached =
      compare(iota(*x.writer, pairs, last + 1), "LE", iota(*x.writer, pairs, last));
  return reduce(select(is_reached, terms, full_like(terms, 0)), {last + 1}, Reducer::Sum);
}

Val write_grouped(const Step& step) {
  const auto is_empty = [](const Val& x) { return element_count(x.shape()) == 0; };
  if (std::ranges::any_of(step.operands, is_empty)) return full(step.writer, step.result_type(), 0);
  return step.node.is(ops::grouped_dot) ? write_grouped_dot(step) : write_grouped_outer(step);
}

// One trip's tiles and matrix, and a copy of each operand that is a view.
int64_t grouped_scratch_bytes(const Platform& platform, const ir::Graph& graph,
                              const ir::Node& node) {
  const bool is_dot = node.is(ops::grouped_dot);
  const DType dtype = graph.dtype(node.operands[0]);
  const int64_t depth = graph.layout(node.operands[0]).dims[3].largest_part();
  const int64_t columns = graph.layout(node.results[0]).dims.back().largest_part();
  const int64_t matrix_size = is_dot ? size_of(dtype) : 2 * size_of(accumulator_of(dtype));
  int64_t bytes = tile_rows(platform, graph, node) * (depth + columns) * size_of(dtype) +
                  depth * columns * matrix_size;
  ir::ValueId second = node.operands[1];
  if (is_dot && has_transposed_matrices(graph, node)) second = graph.producer(second).operands[0];
  for (ir::ValueId operand : {node.operands[0], second}) {
    if (!is_dense(graph, operand)) bytes += graph.layout(operand).largest_box() * size_of(dtype);
  }
  return bytes;
}

}  // namespace shardwise::pjrt
