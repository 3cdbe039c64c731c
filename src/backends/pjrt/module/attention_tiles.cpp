#include "backends/pjrt/module/attention_tiles.h"

#include <algorithm>
#include <limits>

#include "base/lists.h"

namespace shardwise::pjrt {
namespace {

constexpr double kMinusInfinity = -std::numeric_limits<double>::infinity();

// A product needs sides of this length to be fast.
constexpr int64_t kShortestSide = 128;

Val number(Writer& writer, int64_t value) {
  return full(writer, {DType::Int32, {}}, static_cast<double>(value));
}

// Whether any (Max) or all (Min) along dimension 0 are set.
Val over_batch(const Val& flags, Reducer reducer) {
  return convert(reduce(convert(flags, DType::Int32), {kBatch}, reducer), DType::Bool);
}

}  // namespace

Blocks::Blocks(int64_t length, int64_t longest, int64_t groups) : length(length) {
  const int64_t least = ceil_div(length, groups * std::max(longest, kShortestSide));
  size = std::max<int64_t>(ceil_div(length, groups * std::max<int64_t>(least, 1)), 1);
  count = std::max<int64_t>(ceil_div(length, size), 1);
}

Blocks query_blocks(const ir::Graph& graph, const ir::Node& node, int64_t longest) {
  const bool has_runs = !ir::Visibility(graph, node).queries.is_original();
  return {graph.layout(node.operands[0]).dims[kRows].largest_part(), longest, has_runs ? 2 : 1};
}

Block::Block(const Blocks& blocks, const Val& number) : blocks_(blocks) {
  if (is_whole()) return;
  first_new_ = number * full_like(number, static_cast<double>(blocks.size));
  begin_ = apply("minimum", first_new_,
                 full_like(number, static_cast<double>(blocks.length - blocks.size)));
}

Val Block::if_new(const Val& x, int64_t dim, const Val& other) const {
  if (!blocks_.repeat_rows()) return x;
  const Shape& shape = x.shape();
  const Val rows = iota(*x.writer, shape, dim, DType::Int32);
  return select(compare(rows, "GE", broadcast(first_new_ - begin_, shape)), x, other);
}

Val Block::of(const Val& x, int64_t dim) const {
  if (is_whole() || x.shape()[dim] == 1) return x;
  TensorType type = x.type;
  type.shape[dim] = blocks_.size;
  return x.writer->emit("dynamic_slice", joined({x}, starts(x, dim)), type,
                        "slice_sizes = " + array_text(type.shape));
}

Val Block::written(const Val& whole, const Val& part, int64_t dim) const {
  if (is_whole()) return part;
  return whole.writer->emit("dynamic_update_slice", joined({whole, part}, starts(whole, dim)),
                            whole.type);
}

Vals Block::starts(const Val& x, int64_t dim) const {
  Vals starts(x.rank(), full_like(begin_, 0));
  starts[dim] = begin_;
  return starts;
}

Vals Tiles::over_queries(const Vals& first, const Body& body) const {
  const Val count = number(attention_.step.writer, queries_.count);
  if (queries_.count == 1) return body(Block(queries_, count), first);
  return counted_loop(count, first, [&](const Val& trip, const Vals& carried) {
    return body(Block(queries_, trip), carried);
  });
}

Vals Tiles::over_keys(const Block& rows, Seen seen, const Vals& first, const Body& body,
                      const std::optional<Val>& is_needed) const {
  Writer& writer = attention_.step.writer;
  if (keys_.count == 1) {
    return seen == Seen::Wholly ? first : body(Block(keys_, number(writer, 0)), first);
  }
  const Val flags = convert(are_seen(rows, seen), DType::Int32);
  const Val order = sorted({flags, iota(writer, flags.shape(), 0, DType::Int32)}, 0, true)[1];
  Val count = reduce(flags, {0}, Reducer::Sum);
  if (is_needed) count = select(*is_needed, count, number(writer, 0));
  return counted_loop(count, first, [&](const Val& trip, const Vals& carried) {
    const Val next = writer.emit("dynamic_slice", {order, trip}, {DType::Int32, {1}},
                                 "slice_sizes = array<i64: 1>");
    return body(Block(keys_, reshape(next, {})), carried);
  });
}

Val Tiles::hide(const Val& scores, const Block& rows, const Block& keys) const {
  Sight own = attention_.sight;
  own.keys = keys.of(own.keys, 0);
  if (own.last) own.last = rows.of(*own.last, 0);
  if (own.query_segments) own.query_segments = rows.of(*own.query_segments, 1);
  if (own.key_segments) own.key_segments = keys.of(*own.key_segments, 1);
  return keys.if_new(own.applied_to(scores), scores.rank() - 1, full_like(scores, kMinusInfinity));
}

std::pair<Val, Val> Tiles::extremes(const Val& per_key, int64_t dim) const {
  Shape shape = per_key.shape();
  Ints starts(shape.size());
  shape[dim] = (keys_.count - 1) * keys_.size;
  const Val early = slice(per_key, starts, shape);
  starts[dim] = keys_.length - keys_.size;
  shape[dim] = keys_.size;
  const Val last = slice(per_key, starts, shape);
  shape.insert(shape.begin() + dim, keys_.count);
  const Val blocks = reshape(concatenate({early, last}, dim), shape);
  return {reduce(blocks, {dim + 1}, Reducer::Min), reduce(blocks, {dim + 1}, Reducer::Max)};
}

Val Tiles::are_seen(const Block& rows, Seen seen) const {
  Writer& writer = attention_.step.writer;
  const Sight& sight = attention_.sight;
  const Shape line = {keys_.count};
  Val at_all = full(writer, {DType::Bool, line}, 1);
  Val wholly = compare(iota(writer, line, 0), "LT",
                       static_cast<double>(keys_.count - (keys_.repeat_rows() ? 1 : 0)));
  if (sight.last) {
    const auto [first_key, last_key] = extremes(sight.keys, 0);
    const Val last = rows.of(*sight.last, 0);
    const Val nearest = broadcast(reduce(last, {0}, Reducer::Min), line) - last_key;
    const Val farthest = broadcast(reduce(last, {0}, Reducer::Max), line) - first_key;
    at_all = at_all & compare(farthest, "GE", 0);
    wholly = wholly & compare(nearest, "GE", 0);
    if (sight.window > 0) {
      at_all = at_all & compare(nearest, "LT", static_cast<double>(sight.window));
      wholly = wholly & compare(farthest, "LT", static_cast<double>(sight.window));
    }
  }
  if (sight.query_segments && sight.key_segments) {
    const auto [least, most] = extremes(*sight.key_segments, 1);
    const Val own = rows.of(*sight.query_segments, 1);
    const Val low = broadcast(reduce(own, {1}, Reducer::Min), least.shape(), {kBatch});
    const Val high = broadcast(reduce(own, {1}, Reducer::Max), least.shape(), {kBatch});
    at_all =
        at_all & over_batch(compare(low, "LE", most) & compare(least, "LE", high), Reducer::Max);
    wholly =
        wholly & over_batch(compare(low, "EQ", most) & compare(least, "EQ", high), Reducer::Min);
  }
  if (const std::optional<Val>& mask = attention_.mask) {
    if (mask->shape()[kRows] == 1 && mask->shape()[kColumns] > 1) {
      const auto for_all = [&](const Val& flags) {
        const Val least = extremes(convert(flags, DType::Int32), kColumns).first;
        return reduce(least, {kBatch, kHeads, kRows}, Reducer::Min);
      };
      at_all = at_all & compare(for_all(compare(*mask, "EQ", kMinusInfinity)), "EQ", 0);
      wholly = wholly & compare(for_all(compare(*mask, "EQ", 0)), "EQ", 1);
    } else {
      wholly = full_like(wholly, 0);
    }
  }
  if (seen == Seen::AtAll) return at_all;
  return at_all & (seen == Seen::Wholly ? wholly : apply("not", wholly));
}

Val finite(const Val& largest) {
  return select(compare(largest, "EQ", kMinusInfinity), full_like(largest, 0), largest);
}

}  // namespace shardwise::pjrt
