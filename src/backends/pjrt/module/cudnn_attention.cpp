// Attention as cuDNN's fused calls. All replicas share one module, and a call knows no rule but a
// causal one from the first query and key. What else hides keys goes into a bias, and where that
// would be large, into one tile of it at a time.
#include <algorithm>
#include <limits>

#include "backends/pjrt/module/attention_tiles.h"
#include "backends/pjrt/module/cudnn_call.h"
#include "base/lists.h"

namespace shardwise::pjrt {
namespace {

// A bias has at most this many elements, or 4 times as many where there are kManyKeys.
constexpr int64_t kLargestBias = int64_t{1} << 24;
constexpr int64_t kManyKeys = int64_t{1} << 18;

// The sides of a tile. A few queries, as in decoding, take one call whatever the keys.
constexpr int64_t kFewQueries = 16;
constexpr int64_t kShortestSide = 1024;
constexpr int64_t kLongestSide = 8192;

// How a node is made of calls.
class Form {
 public:
  enum class Kind : uint8_t { Plain, WithBias, Tiles };

  Form(const ir::Graph& graph, const ir::Node& node)
      : graph_(graph),
        node_(node),
        visibility_(graph, node),
        queries_(graph.layout(node.operands[0])),
        keys_(graph.layout(node.operands[1])) {
    const std::optional<Shape> mask = mask_shape(graph, node);
    const bool has_segments = ir::AttentionOperands(graph, node).segments.has_value();
    const bool has_rule = is_causal(graph, node) || has_padded_keys(graph, node);
    if (is_causal(graph, node)) find_leads();
    if (!mask && !has_segments && (!has_rule || square > 0)) return;

    bias = mask.value_or(Shape(4, 1));
    const bool is_stored = bias[kRows] > 1 && bias[kColumns] > 1;
    if (has_segments) bias[kBatch] = queries_.dims[kBatch].largest_part();
    bias[kRows] = queries_.dims[kRows].largest_part();
    bias[kColumns] = keys_.dims[kRows].largest_part();
    const int64_t largest = kLargestBias * (bias[kColumns] >= kManyKeys ? 4 : 1);
    const bool is_small =
        bias[kRows] <= kFewQueries || std::max(bias[kRows], bias[kColumns]) <= kShortestSide;
    if (is_stored || is_small ||
        bias[kBatch] * bias[kHeads] * bias[kRows] <=
            largest / std::max<int64_t>(bias[kColumns], 1)) {
      kind = Kind::WithBias;
      return;
    }
    kind = Kind::Tiles;
    takes_all_keys_ = ir::has_additive_mask(graph, node);
    const auto is_too_long = [&] {
      return bias[kBatch] * bias[kHeads] * side_ * key_blocks().size > largest ||
             (visibility_.window > 0 && 2 * side_ > visibility_.window);
    };
    while (side_ > kShortestSide && is_too_long()) side_ /= 2;
    bias[kRows] = query_blocks().size;
    bias[kColumns] = key_blocks().size;
  }

  Blocks query_blocks() const { return pjrt::query_blocks(graph_, node_, side_); }
  Blocks key_blocks() const {
    const int64_t keys = keys_.dims[kRows].largest_part();
    return {keys, takes_all_keys_ ? keys : side_};
  }

  Kind kind = Kind::Plain;
  Shape bias;

  // The call's causal rule serves if each replica puts its lead of idle rows before its queries.
  // Queries and keys are then padded to the length `square`, which is 0 if the rule cannot serve.
  PerReplica leads;
  int64_t square = 0;

 private:
  void find_leads() {
    if (!visibility_.queries.is_original() || !visibility_.keys.is_original()) return;
    leads = distances(begins_of(queries_, kRows), 1, visibility_.lead(), begins_of(keys_, kRows));
    const PerReplica rows = sizes_of(queries_, kRows);
    const PerReplica keys = sizes_of(keys_, kRows);
    for (size_t replica = 0; replica < leads.size(); ++replica) {
      const int64_t own = rows[replica % rows.size()];
      if (own == 0) continue;
      if (leads[replica] < 0 || leads[replica] + own > keys[replica % keys.size()]) return;
    }
    // Idle rows cost as much as any, so only the halo of a window is worth them.
    const int64_t length = std::ranges::max(keys);
    if (length <= std::ranges::max(rows) * (visibility_.window > 0 ? 2 : 1)) square = length;
  }

  const ir::Graph& graph_;
  const ir::Node& node_;
  ir::Visibility visibility_;
  const Layout& queries_;
  const Layout& keys_;
  int64_t side_ = kLongestSide;
  bool takes_all_keys_ = false;  // in one tile, where log-sums could not be merged
};

CudnnCall whole_call(const Attention& attention) {
  CudnnCall call{.q = attention.q,
                 .k = attention.k,
                 .v = attention.v,
                 .out = attention.out,
                 .logsumexp = attention.logsumexp,
                 .scale = attention.scale};
  if (attention.step.node.is(ir::ops::attention_grad)) call.dout = attention.dout;
  return call;
}

Val bias_of(Writer& writer, const std::optional<Val>& mask, const Shape& shape) {
  return mask ? broadcast(convert(*mask, DType::Float32), shape, sequence(4))
              : full(writer, {DType::Float32, shape}, 0);
}

// `length` rows of `x`, from each replica's own first one.
Val rows_from(const Val& x, const PerReplica& first, int64_t length) {
  PerDim starts(x.rank(), {0});
  Shape shape = x.shape();
  starts[kRows] = first;
  shape[kRows] = length;
  return window(x, starts, shape);
}

Vals write_plain(const Attention& attention, const Form& form) {
  CudnnCall call = whole_call(attention);
  if (form.square == 0) return call.write();
  call.is_causal = true;
  call.window = attention.visibility.window;
  const auto shift = [&](Val& x) {
    x = rows_from(x, distances(form.leads, -1, 0, {0}), form.square);
  };
  shift(call.q);
  if (call.dout) {
    for (Val* x : {&*call.dout, &call.out, &call.logsumexp}) shift(*x);
  }
  Vals results = call.write();
  for (size_t i = 0; i < (call.dout ? 1 : 2); ++i) {
    results[i] = rows_from(results[i], form.leads, attention.queries());
  }
  return results;
}

Vals write_with_bias(const Attention& attention, const Form& form) {
  CudnnCall call = whole_call(attention);
  Writer& writer = attention.step.writer;
  Sight sight = attention.sight;
  if (attention.visibility.is_partial) {
    // XLA would make the biases of all turns of a ring once, and keep them for every other ring.
    const Vals tied = {sight.keys, call.k};
    const Vals passed = writer.emit_all("stablehlo.optimization_barrier", tied, types_of(tied));
    sight.keys = passed[0];
    call.k = passed[1];
  }
  call.mask = sight.applied_to(bias_of(writer, attention.mask, form.bias));
  call.is_causal = form.square == attention.queries() &&
                   std::ranges::all_of(form.leads, [](int64_t lead) { return lead <= 0; });
  return call.write();
}

// A call for each tile in which anything is seen, with a bias only where not all is.
class TiledCalls {
 public:
  TiledCalls(const Attention& attention, const Form& form)
      : attention_(attention),
        writer_(attention.step.writer),
        bias_(form.bias),
        tiles_(attention, form.query_blocks(), form.key_blocks()) {}

  Vals forward() const {
    const Step& step = attention_.step;
    return tiles_.over_queries(
        {full(writer_, step.result_type(0), 0), full(writer_, step.result_type(1), 0)},
        [&](const Block& rows, const Vals& all) {
          const Val none =
              full_like(rows.of(all[1], kRows), -std::numeric_limits<double>::infinity());
          const Vals own = over_keys(rows, {wide_zeros(rows.of(all[0], kRows)), none},
                                     [](const Block& /*keys*/, const Vals& so_far,
                                        const Vals& tile) { return merged(so_far, tile); });
          return Vals{rows.written(all[0], convert(own[0], all[0].dtype()), kRows),
                      rows.written(all[1], own[1], kRows)};
        });
  }

  Vals backward() const {
    const auto add_tile = [](const Block& keys, const Vals& sums, const Vals& tile) {
      const auto added = [&](size_t i) {
        return keys.written(sums[i], keys.of(sums[i], kRows) + convert(tile[i], DType::Float32),
                            kRows);
      };
      return Vals{sums[0] + convert(tile[0], DType::Float32), added(1), added(2)};
    };
    const DType dtype = attention_.q.dtype();
    const Vals sums = tiles_.over_queries(
        {full_like(attention_.q, 0), wide_zeros(attention_.k), wide_zeros(attention_.v)},
        [&](const Block& rows, const Vals& all) {
          const Val earlier = rows.of(all[0], kRows);
          Vals next = over_keys(rows, {wide_zeros(earlier), all[1], all[2]}, add_tile);
          next[0] =
              rows.written(all[0], rows.if_new(convert(next[0], dtype), kRows, earlier), kRows);
          return next;
        });
    return {sums[0], convert(sums[1], dtype), convert(sums[2], dtype)};
  }

 private:
  using Absorb = std::function<Vals(const Block& keys, const Vals& so_far, const Vals& tile)>;

  Val wide_zeros(const Val& model) const {
    return full(writer_, {DType::Float32, model.shape()}, 0);
  }

  // The (out, logsumexp) over two sets of keys, from those over each.
  static Vals merged(const Vals& a, const Vals& b) {
    const Val shift = finite(apply("maximum", a[1], b[1]));
    const Val logsumexp = shift + apply("log", apply("exponential", a[1] - shift) +
                                                   apply("exponential", b[1] - shift));
    const auto weighted = [&](const Vals& x) {
      const Val weight = apply("exponential", x[1] - finite(logsumexp));
      return convert(x[0], DType::Float32) * broadcast(weight, x[0].shape(), sequence(3));
    };
    return {weighted(a) + weighted(b), logsumexp};
  }

  Vals over_keys(const Block& rows, Vals carried, const Absorb& absorb) const {
    CudnnCall of_rows = whole_call(attention_);
    of_rows.q = rows.of(of_rows.q, kRows);
    if (of_rows.dout) {
      const Val dout = rows.of(*of_rows.dout, kRows);
      of_rows.dout = rows.if_new(dout, kRows, full_like(dout, 0));
      of_rows.out = rows.of(of_rows.out, kRows);
      of_rows.logsumexp = rows.of(of_rows.logsumexp, kRows);
    }
    for (const Tiles::Seen seen : {Tiles::Seen::Wholly, Tiles::Seen::InPart}) {
      carried = tiles_.over_keys(rows, seen, carried, [&](const Block& keys, const Vals& so_far) {
        CudnnCall call = of_rows;
        call.k = keys.of(call.k, kRows);
        call.v = keys.of(call.v, kRows);
        if (seen == Tiles::Seen::InPart) {
          std::optional<Val> mask = attention_.mask;
          if (mask) mask = keys.of(rows.of(*mask, kRows), kColumns);
          call.mask = tiles_.hide(bias_of(writer_, mask, bias_), rows, keys);
        }
        return absorb(keys, so_far, call.write());
      });
    }
    return carried;
  }

  const Attention& attention_;
  Writer& writer_;
  Shape bias_;
  Tiles tiles_;
};

}  // namespace

Vals write_cudnn_attention(const Attention& attention) {
  const Form form(attention.step.graph, attention.step.node);
  if (form.kind == Form::Kind::Plain) return write_plain(attention, form);
  if (form.kind == Form::Kind::WithBias) return write_with_bias(attention, form);
  const TiledCalls calls(attention, form);
  return attention.step.node.is(ir::ops::attention) ? calls.forward() : calls.backward();
}

// The plugin adds cuDNN's workspace only on a real GPU.
int64_t cudnn_scratch_bytes(const ir::Graph& graph, const ir::Node& node) {
  const Form form(graph, node);
  const bool is_gradient = node.is(ir::ops::attention_grad);
  const auto box_of = [&](ir::ValueId value) { return graph.layout(value).largest_box(); };
  const auto rows_like = [&](size_t operand, int64_t rows) {
    Shape shape = padded_shape(graph.layout(node.operands[operand]));
    shape[kRows] = rows;
    return element_count(shape);
  };
  int64_t elements = 0;
  if (form.kind == Form::Kind::WithBias) {
    // The bias, with the queries that it changes.
    elements = element_count(form.bias) + box_of(node.operands[0]);
  } else if (form.kind == Form::Kind::Tiles) {
    // A call's operands and results, and sums in float32, which count twice.
    elements = element_count(form.bias) + rows_like(0, form.bias[kRows]) * (is_gradient ? 6 : 4) +
               rows_like(1, form.bias[kColumns]) * (is_gradient ? 4 : 2);
    if (is_gradient) elements += 2 * (box_of(node.results[1]) + box_of(node.results[2]));
  } else if (rows_like(0, form.square) > box_of(node.operands[0])) {
    // Longer copies of all that has a row for each query.
    elements = rows_like(0, form.square) * (is_gradient ? 4 : 2);
  }
  // A copy of the keys and values for each query head, where those have gradients of their own.
  for (size_t i = 1; is_gradient && i < node.results.size(); ++i) {
    if (box_of(node.results[i]) > box_of(node.operands[i])) elements += box_of(node.results[i]);
  }
  return elements * size_of(graph.dtype(node.operands[0]));
}

}  // namespace shardwise::pjrt
