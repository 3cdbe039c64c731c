// Attention as two nested loops, over blocks of queries and of keys, with a running softmax. Only
// one tile of scores is ever stored, and blocks of keys that are wholly hidden are skipped.
#include <algorithm>
#include <cmath>
#include <limits>

#include "backends/pjrt/module/attention_tiles.h"

namespace shardwise::pjrt {
namespace {

constexpr double kMinusInfinity = -std::numeric_limits<double>::infinity();

// A tile has about this many scores, over all of a device's heads, so that it fits in the last
// cache of an accelerator or a processor.
constexpr int64_t kAcceleratorTile = int64_t{1} << 23;
constexpr int64_t kProcessorTile = int64_t{1} << 22;

std::pair<Blocks, Blocks> blocks_of(const Platform& platform, const ir::Graph& graph,
                                    const ir::Node& node) {
  const Shape q = padded_shape(graph.layout(node.operands[0]));
  const int64_t keys = graph.layout(node.operands[1]).dims[kRows].largest_part();
  const int64_t per_head = (platform.is_accelerator() ? kAcceleratorTile : kProcessorTile) /
                           std::max<int64_t>(q[kBatch] * q[kHeads], 1);
  const auto side = static_cast<int64_t>(std::sqrt(per_head));
  const Blocks of_queries = query_blocks(
      graph, node, per_head / std::clamp<int64_t>(keys, 1, std::max<int64_t>(side, 1)));
  return {of_queries, Blocks(keys, per_head / of_queries.size)};
}

// Dimensions of a tile, and of the tensors that have a row for each query. Keys and values have no
// dimension for the group.
enum : int64_t { kKeyHeads = 1, kGroup, kQueries, kLast };
constexpr int64_t kKeys = 2;

Val along_rows(const Val& per_query, const Val& model) {
  return broadcast(per_query, model.shape(), sequence(kLast));
}

// Past this size, rounding a logsumexp changes the weights by more than 1e-5.
constexpr double kLargestExactLogsumexp = 256;

// A row that has seen no key has 0 for its total.
Val nonzero(const Val& total) {
  return select(compare(total, "EQ", 0), full_like(total, 1), total);
}

// The rows of a whole group as those of one matrix. XLA would copy tiles to do that itself.
Val as_matrices(const Val& x) {
  const Shape& shape = x.shape();
  return reshape(x,
                 {shape[kBatch], shape[kKeyHeads], shape[kGroup] * shape[kQueries], shape[kLast]});
}

// Sums the last dimension of `x` with `dim` of the keys or values, in their dtype.
Val product(const Val& x, const Val& per_key, int64_t dim) {
  const Val sums = dot_general(as_matrices(convert(x, per_key.dtype())), {3}, per_key, {dim}, 2,
                               accumulator_of(per_key.dtype()));
  Shape shape = x.shape();
  shape[kLast] = sums.shape().back();
  return reshape(sums, shape);
}

// For each key, the sum of a tile's column with the rows. The narrower operand is the one turned.
Val sum_over_queries(const Val& tile, const Val& per_query) {
  const DType dtype = per_query.dtype();
  return transpose(dot_general(as_matrices(per_query), {2}, as_matrices(convert(tile, dtype)), {2},
                               2, accumulator_of(dtype)),
                   {0, 1, 3, 2});
}

class Loops {
 public:
  Loops(const Attention& attention, const std::pair<Blocks, Blocks>& blocks)
      : attention_(attention),
        writer_(attention.step.writer),
        wide_(accumulator_of(attention.q.dtype())),
        tiles_(attention, blocks.first, blocks.second),
        q_(grouped(attention.q)) {
    if (attention.mask) mask_ = grouped(*attention.mask);
  }

  Vals forward() const {
    const Step& step = attention_.step;
    Vals results;
    for (size_t i = 0; i < step.node.results.size(); ++i) {
      results.push_back(grouped(full(writer_, step.result_type(i), 0)));
    }
    results = tiles_.over_queries(results, [&](const Block& rows, Vals all) {
      const Vals own = attend(rows, rows.of(all[0], kQueries).shape());
      for (size_t i = 0; i < all.size(); ++i) all[i] = rows.written(all[i], own[i], kQueries);
      return all;
    });
    for (size_t i = 0; i < results.size(); ++i)
      results[i] = reshape(results[i], step.result_type(i).shape);
    return results;
  }

  Vals backward() const {
    const Vals results = tiles_.over_queries(
        {full_like(q_, 0), wide_zeros(attention_.k.shape()), wide_zeros(attention_.v.shape())},
        [&](const Block& rows, const Vals& all) {
          Vals next = pull_back(rows, all[1], all[2]);
          const Val dq = convert(next[0], q_.dtype());
          next[0] =
              rows.written(all[0], rows.if_new(dq, kQueries, rows.of(all[0], kQueries)), kQueries);
          return next;
        });
    return {reshape(results[0], attention_.q.shape()), convert(results[1], q_.dtype()),
            convert(results[2], q_.dtype())};
  }

 private:
  Val wide_zeros(const Shape& shape) const { return full(writer_, {wide_, shape}, 0); }

  // (batch, heads, ...) as (batch, key heads, group, ...).
  Val grouped(const Val& x) const {
    Shape shape = x.shape();
    const int64_t key_heads = std::min(shape[kHeads], attention_.k.shape()[kHeads]);
    shape.insert(shape.begin() + kGroup, shape[kHeads] / key_heads);
    shape[kKeyHeads] = key_heads;
    return reshape(x, shape);
  }

  Val scores_of(const Block& rows, const Block& keys) const {
    Val scores = product(rows.of(q_, kQueries), keys.of(attention_.k, kKeys), 3);
    const Shape shape = scores.shape();
    scores = scores * full_like(scores, attention_.scale);
    if (mask_) {
      const Val tile = convert(keys.of(rows.of(*mask_, kQueries), kLast), wide_);
      scores = scores + broadcast(tile, shape, sequence(tile.rank()));
    }
    return tiles_.hide(scores, rows, keys);
  }

  Val after_dropout(const Val& tile, const Block& rows, const Block& keys) const {
    if (!attention_.dropout_key) return tile;
    const Step& step = attention_.step;
    const Shape& shape = tile.shape();
    const Shape& whole = step.graph.shape(step.node.operands[0]);
    const auto times = [&](const Val& x, int64_t n) { return x * own_number(writer_, {n}, shape); };
    const auto begin = [&](int64_t dim) {
      return own_number(writer_, begins_of(step.from(), dim), shape);
    };
    const Val head =
        times(iota(writer_, shape, kKeyHeads), shape[kGroup]) + iota(writer_, shape, kGroup);
    Val position = attention_.row_numbers ? broadcast(*attention_.row_numbers, shape, {kBatch})
                                          : iota(writer_, shape, kBatch) + begin(kBatch);
    position = times(position, whole[kHeads]) + head + begin(kHeads);
    const auto indices = [&](const Val& all, const Block& block, int64_t dim) {
      return broadcast(convert(block.of(all, 0), DType::Int64), shape, {dim});
    };
    const ir::Visibility& visibility = attention_.visibility;
    position = times(position, visibility.queries.original_length()) +
               indices(attention_.query_indices, rows, kQueries);
    position = times(position, visibility.keys.original_length()) +
               indices(attention_.sight.keys, keys, kLast);
    const Val bits =
        threefry(broadcast(*attention_.dropout_key, shape), convert(position, DType::UInt64));
    const Val top = apply("shift_right_logical", bits, full_like(bits, 64 - ir::kUniformBits));
    const Val count = convert(convert(top, DType::Int32), DType::Float32);
    const double rate = step.node.attrs.real("dropout");
    return select(compare(count * full_like(count, std::ldexp(1.0, -ir::kUniformBits)), "LT", rate),
                  full_like(tile, 0), tile * full_like(tile, ir::dropout_scale(rate)));
  }

  // Gives (out, logsumexp, total) for these queries. `shape` is that of out.
  Vals attend(const Block& rows, const Shape& shape) const {
    const Val zeros = wide_zeros({shape.begin(), shape.end() - 1});
    const Vals last = tiles_.over_keys(
        rows, Tiles::Seen::AtAll, {full_like(zeros, kMinusInfinity), zeros, wide_zeros(shape)},
        [&](const Block& keys, const Vals& so_far) {
          const Val scores = scores_of(rows, keys);
          Val largest = reduce(scores, {kLast}, Reducer::Max);
          if (tiles_.keys().count > 1) largest = apply("maximum", largest, so_far[0]);
          const Val weights = apply("exponential", scores - along_rows(finite(largest), scores));
          const Val total = reduce(weights, {kLast}, Reducer::Sum);
          const Val mixed =
              product(after_dropout(weights, rows, keys), keys.of(attention_.v, kKeys), kKeys);
          if (tiles_.keys().count == 1) return Vals{largest, total, mixed};
          const Val fading = apply("exponential", so_far[0] - finite(largest));
          return Vals{largest, so_far[1] * fading + total,
                      so_far[2] * along_rows(fading, mixed) + mixed};
        });
    const Val total = nonzero(last[1]);
    const Val logsumexp = last[0] + apply("log", total);
    return {convert(last[2] / along_rows(total, last[2]), q_.dtype()), logsumexp,
            last[1] * apply("exponential", last[0] - finite(logsumexp))};
  }

  // Gives dq for these queries, and adds their share to dk and dv.
  Vals pull_back(const Block& rows, const Val& dk, const Val& dv) const {
    const Val q = rows.of(q_, kQueries);
    Val dout = rows.of(grouped(attention_.dout), kQueries);
    dout = rows.if_new(dout, kQueries, full_like(dout, 0));
    const Val out = rows.of(grouped(attention_.out), kQueries);
    const Val expected = reduce(convert(dout, wide_) * convert(out, wide_), {kLast}, Reducer::Sum);
    const Val shift = finite(rows.of(grouped(attention_.logsumexp), kQueries));
    const auto weights_of = [&](const Block& keys) {
      const Val scores = scores_of(rows, keys);
      return apply("exponential", scores - along_rows(shift, scores));
    };
    // At large scores, as under a mask of -1e9, rounding has lost the sum from the logsumexp.
    const Val largest = reduce(apply("abs", shift), sequence(shift.rank()), Reducer::Max);
    const auto add_weights = [&](const Block& keys, const Vals& sum) {
      return Vals{sum[0] + reduce(weights_of(keys), {kLast}, Reducer::Sum)};
    };
    const Val total =
        attention_.visibility.is_partial
            ? full_like(shift, 1)
            : nonzero(tiles_.over_keys(rows, Tiles::Seen::AtAll, {full_like(shift, 0)}, add_weights,
                                       compare(largest, "GT", kLargestExactLogsumexp))[0]);
    return tiles_.over_keys(
        rows, Tiles::Seen::AtAll, {wide_zeros(q.shape()), dk, dv},
        [&](const Block& keys, const Vals& sums) {
          Val weights = weights_of(keys);
          weights = weights / along_rows(total, weights);
          const Val dweights =
              after_dropout(product(dout, keys.of(attention_.v, kKeys), 3), rows, keys);
          const Val dscores = weights * (dweights - along_rows(expected, weights)) *
                              full_like(weights, attention_.scale);
          const auto added = [&](const Val& sum, const Val& tile, const Val& per_query) {
            const Val terms = sum_over_queries(tile, per_query);
            return keys.written(sum, keys.of(sum, kKeys) + terms, kKeys);
          };
          return Vals{sums[0] + product(dscores, keys.of(attention_.k, kKeys), kKeys),
                      added(sums[1], dscores, q),
                      added(sums[2], after_dropout(weights, rows, keys), dout)};
        });
  }

  const Attention& attention_;
  Writer& writer_;
  DType wide_;
  Tiles tiles_;
  Val q_;
  std::optional<Val> mask_;
};

}  // namespace

Vals write_blockwise_attention(const Attention& attention) {
  const Step& step = attention.step;
  const Loops loops(attention, blocks_of(step.platform, step.graph, step.node));
  return step.node.is(ir::ops::attention) ? loops.forward() : loops.backward();
}

// The scores and their weights or, in a gradient, the weights and two gradients; and the sums of
// dk and dv, if those are wider than the results.
int64_t blockwise_scratch_bytes(const Platform& platform, const ir::Graph& graph,
                                const ir::Node& node) {
  const Shape q = padded_shape(graph.layout(node.operands[0]));
  const DType dtype = graph.dtype(node.operands[0]);
  const auto [rows, keys] = blocks_of(platform, graph, node);
  const bool is_forward = node.is(ir::ops::attention);
  int64_t elements = q[kBatch] * q[kHeads] * rows.size * keys.size * (is_forward ? 2 : 3);
  for (size_t i = 1; !is_forward && is_half(dtype) && i < node.results.size(); ++i) {
    elements += graph.layout(node.results[i]).largest_box();
  }
  return elements * size_of(accumulator_of(dtype));
}

}  // namespace shardwise::pjrt
