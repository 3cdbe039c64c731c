// Attention as two nested loops, over blocks of queries and of keys, with a running softmax. Only
// one tile of scores is ever stored, and blocks of keys that the causal rule hides are skipped.
#include <algorithm>
#include <cmath>
#include <limits>

#include "backends/pjrt/module/attention.h"
#include "base/lists.h"
#include "ir/attention.h"

namespace shardwise::pjrt {
namespace {

constexpr double kMinusInfinity = -std::numeric_limits<double>::infinity();

// A tile has about this many scores, over all of a device's heads, so that it fits in the last
// cache of an accelerator or a processor. Its sides are no shorter than a product needs to be fast.
constexpr int64_t kAcceleratorTile = int64_t{1} << 23;
constexpr int64_t kProcessorTile = int64_t{1} << 22;
constexpr int64_t kShortestSide = 128;

// Equal blocks that cover a length. The last may begin early, and so repeat a few of the rows.
struct Blocks {
  Blocks(int64_t length, int64_t longest)
      : length(length),
        count(std::max<int64_t>(ceil_div(length, std::max(longest, kShortestSide)), 1)),
        size(std::max<int64_t>(ceil_div(length, count), 1)) {}

  int64_t length, count, size;
};

std::pair<Blocks, Blocks> blocks_of(const Platform& platform, const Shape& q, int64_t keys) {
  const int64_t per_head = (platform.is_accelerator() ? kAcceleratorTile : kProcessorTile) /
                           std::max<int64_t>(q[kBatch] * q[kHeads], 1);
  const auto side = static_cast<int64_t>(std::sqrt(per_head));
  const Blocks of_queries(q[kRows],
                          per_head / std::clamp<int64_t>(keys, 1, std::max<int64_t>(side, 1)));
  return {of_queries, Blocks(keys, per_head / of_queries.size)};
}

// One of those blocks, by its number.
class Block {
 public:
  Block(const Blocks& blocks, const Val& number) : blocks_(blocks), writer_(*number.writer) {
    if (is_whole()) return;
    first_new_ = number * full_like(number, static_cast<double>(blocks.size));
    begin_ = apply("minimum", first_new_,
                   full_like(number, static_cast<double>(blocks.length - blocks.size)));
  }

  Val begin() const { return is_whole() ? full(writer_, {DType::Int32, {}}, 0) : begin_; }
  bool repeats_rows() const { return blocks_.count * blocks_.size != blocks_.length; }

  Val positions(const Shape& shape, int64_t dim) const {
    return iota(writer_, shape, dim, DType::Int32) + broadcast(begin(), shape);
  }

  // `x` where the rows along `dim` are in no earlier block, and `other` where they are.
  Val if_new(const Val& x, int64_t dim, const Val& other) const {
    if (!repeats_rows()) return x;
    const Shape& shape = x.shape();
    return select(compare(positions(shape, dim), "GE", broadcast(first_new_, shape)), x, other);
  }

  // A dimension along which `x` is broadcast stays as it is.
  Val of(const Val& x, int64_t dim) const {
    if (is_whole() || x.shape()[dim] == 1) return x;
    TensorType type = x.type;
    type.shape[dim] = blocks_.size;
    return writer_.emit("dynamic_slice", joined({x}, starts(x, dim)), type,
                        "slice_sizes = " + array_text(type.shape));
  }

  Val written(const Val& whole, const Val& part, int64_t dim) const {
    if (is_whole()) return part;
    return writer_.emit("dynamic_update_slice", joined({whole, part}, starts(whole, dim)),
                        whole.type);
  }

 private:
  bool is_whole() const { return blocks_.count == 1; }

  Vals starts(const Val& x, int64_t dim) const {
    Vals starts(x.rank(), full_like(begin_, 0));
    starts[dim] = begin_;
    return starts;
  }

  Blocks blocks_;
  Writer& writer_;
  Val first_new_;
  Val begin_;
};

// Dimensions of a tile, and of the tensors that have a row for each query. Keys and values have no
// dimension for the group.
enum : int64_t { kKeyHeads = 1, kGroup, kQueries, kLast };
constexpr int64_t kKeys = 2;

Val along_rows(const Val& per_query, const Val& model) {
  return broadcast(per_query, model.shape(), sequence(kLast));
}

// Past this size, rounding a logsumexp changes the weights by more than 1e-5.
constexpr double kLargestExactLogsumexp = 256;

// A row that has seen no key yet has -inf for its largest score, and 0 for its total.
Val finite(const Val& largest) {
  return select(compare(largest, "EQ", kMinusInfinity), full_like(largest, 0), largest);
}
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
  explicit Loops(const Attention& attention)
      : attention_(attention),
        writer_(attention.step.writer),
        wide_(accumulator_of(attention.q.dtype())),
        blocks_(blocks_of(attention.step.platform, attention.q.shape(), attention.keys())),
        q_(grouped(attention.q)) {
    if (attention.mask) mask_ = grouped(*attention.mask);
  }

  Vals forward() const {
    const Step& step = attention_.step;
    const Vals results = over_queries({grouped(full(writer_, step.result_type(0), 0)),
                                       grouped(full(writer_, step.result_type(1), 0))},
                                      [&](const Block& rows, const Vals& all) {
                                        const Vals own =
                                            attend(rows, rows.of(all[0], kQueries).shape());
                                        return Vals{rows.written(all[0], own[0], kQueries),
                                                    rows.written(all[1], own[1], kQueries)};
                                      });
    return {reshape(results[0], step.result_type(0).shape),
            reshape(results[1], step.result_type(1).shape)};
  }

  Vals backward() const {
    const Vals results = over_queries(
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
  using Body = std::function<Vals(const Block&, const Vals&)>;

  Val wide_zeros(const Shape& shape) const { return full(writer_, {wide_, shape}, 0); }

  // (batch, heads, ...) as (batch, key heads, group, ...).
  Val grouped(const Val& x) const {
    Shape shape = x.shape();
    const int64_t key_heads = std::min(shape[kHeads], attention_.k.shape()[kHeads]);
    shape.insert(shape.begin() + kGroup, shape[kHeads] / key_heads);
    shape[kKeyHeads] = key_heads;
    return reshape(x, shape);
  }

  Val number(int64_t value) const {
    return full(writer_, {DType::Int32, {}}, static_cast<double>(value));
  }
  Val lead() const { return convert(own_number(writer_, *attention_.lead), DType::Int32); }

  Vals over(const Blocks& blocks, const Val& count, const Vals& first, const Body& body) const {
    if (blocks.count == 1) return body(Block(blocks, count), first);
    return counted_loop(count, first, [&](const Val& trip, const Vals& carried) {
      return body(Block(blocks, trip), carried);
    });
  }

  Vals over_queries(const Vals& first, const Body& body) const {
    return over(blocks_.first, number(blocks_.first.count), first, body);
  }

  // Over the blocks of keys that any of these queries sees. A loop runs only if `is_needed`.
  Vals over_keys(const Block& rows, const Vals& first, const Body& body,
                 const std::optional<Val>& is_needed = {}) const {
    const Blocks& blocks = blocks_.second;
    Val count = number(blocks.count);
    if (attention_.lead && blocks.count > 1) {
      const Val end = rows.begin() + number(blocks_.first.size + blocks.size - 1) + lead();
      count = apply("minimum", count, end / number(blocks.size));
    }
    if (is_needed && blocks.count > 1) count = select(*is_needed, count, number(0));
    return over(blocks, count, first, body);
  }

  Val scores_of(const Block& rows, const Block& keys) const {
    Val scores = product(rows.of(q_, kQueries), keys.of(attention_.k, kKeys), 3);
    const Shape shape = scores.shape();
    scores = scores * full_like(scores, attention_.scale);
    if (mask_) {
      const Val tile = convert(keys.of(rows.of(*mask_, kQueries), kLast), wide_);
      scores = scores + broadcast(tile, shape, sequence(tile.rank()));
    }
    const Val hidden = full_like(scores, kMinusInfinity);
    if (attention_.lead) {
      const Val last = rows.positions(shape, kQueries) + broadcast(lead(), shape);
      scores = select(compare(keys.positions(shape, kLast), "LE", last), scores, hidden);
    }
    return keys.if_new(scores, kLast, hidden);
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
    position = times(position, whole[kRows]) +
               convert(rows.positions(shape, kQueries), DType::Int64) + begin(kRows);
    position =
        times(position, attention_.keys()) + convert(keys.positions(shape, kLast), DType::Int64);
    const Val bits =
        threefry(broadcast(*attention_.dropout_key, shape), convert(position, DType::UInt64));
    const Val top = apply("shift_right_logical", bits, full_like(bits, 64 - ir::kUniformBits));
    const Val count = convert(convert(top, DType::Int32), DType::Float32);
    const double rate = step.node.attrs.real("dropout");
    return select(compare(count * full_like(count, std::ldexp(1.0, -ir::kUniformBits)), "LT", rate),
                  full_like(tile, 0), tile * full_like(tile, ir::dropout_scale(rate)));
  }

  // Gives (out, logsumexp) for these queries. `shape` is that of out.
  Vals attend(const Block& rows, const Shape& shape) const {
    const Val zeros = wide_zeros({shape.begin(), shape.end() - 1});
    const Vals last = over_keys(
        rows, {full_like(zeros, kMinusInfinity), zeros, wide_zeros(shape)},
        [&](const Block& keys, const Vals& so_far) {
          const Val scores = scores_of(rows, keys);
          Val largest = reduce(scores, {kLast}, Reducer::Max);
          if (blocks_.second.count > 1) largest = apply("maximum", largest, so_far[0]);
          const Val weights = apply("exponential", scores - along_rows(finite(largest), scores));
          const Val total = reduce(weights, {kLast}, Reducer::Sum);
          const Val mixed =
              product(after_dropout(weights, rows, keys), keys.of(attention_.v, kKeys), kKeys);
          if (blocks_.second.count == 1) return Vals{largest, total, mixed};
          const Val fading = apply("exponential", so_far[0] - finite(largest));
          return Vals{largest, so_far[1] * fading + total,
                      so_far[2] * along_rows(fading, mixed) + mixed};
        });
    const Val total = nonzero(last[1]);
    return {convert(last[2] / along_rows(total, last[2]), q_.dtype()),
            last[0] + apply("log", total)};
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
    const Val total = nonzero(over_keys(rows, {full_like(shift, 0)}, add_weights,
                                        compare(largest, "GT", kLargestExactLogsumexp))[0]);
    return over_keys(
        rows, {wide_zeros(q.shape()), dk, dv}, [&](const Block& keys, const Vals& sums) {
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
  std::pair<Blocks, Blocks> blocks_;  // of queries, and of keys
  Val q_;
  std::optional<Val> mask_;
};

}  // namespace

Vals write_blockwise_attention(const Attention& attention) {
  const Loops loops(attention);
  return attention.step.node.is(ir::ops::attention) ? loops.forward() : loops.backward();
}

// The scores and their weights or, in a gradient, the weights and two gradients; and the sums of
// dk and dv, if those are wider than the results.
int64_t blockwise_scratch_bytes(const Platform& platform, const ir::Graph& graph,
                                const ir::Node& node) {
  const Shape q = padded_shape(graph.layout(node.operands[0]));
  const DType dtype = graph.dtype(node.operands[0]);
  const auto [rows, keys] = blocks_of(platform, q, graph.shape(node.operands[1])[kRows]);
  const bool is_forward = node.is(ir::ops::attention);
  int64_t elements = q[kBatch] * q[kHeads] * rows.size * keys.size * (is_forward ? 2 : 3);
  for (size_t i = 1; !is_forward && is_half(dtype) && i < node.results.size(); ++i) {
    elements += graph.layout(node.results[i]).largest_box();
  }
  return elements * size_of(accumulator_of(dtype));
}

}  // namespace shardwise::pjrt
