#include "backends/pjrt/module/attention.h"

#include <algorithm>
#include <limits>

#include "backends/pjrt/module/cudnn_call.h"

namespace shardwise::pjrt {
namespace {

namespace ops = ir::ops;

// Gives each of the device's query heads its own key head, unless its heads are whole groups that
// may share their gradients.
void match_heads(const Step& step, Val& k, Val& v) {
  const int64_t heads = step.graph.shape(step.node.operands[0])[kHeads];
  const int64_t group = heads / step.graph.shape(step.node.operands[1])[kHeads];
  const Shape line = {step.operands[0].shape()[kHeads]};
  const PerReplica first = begins_of(step.from(0), kHeads);
  const auto starts_a_group = [&](int64_t head) { return head == kAny || head % group == 0; };
  const bool may_share =
      group == 1 || step.node.is(ops::attention) || ir::sums_head_groups(step.graph, step.node);
  if (may_share && line[0] % group == 0 &&
      std::all_of(first.begin(), first.end(), starts_a_group)) {
    return;
  }
  Writer& writer = step.writer;
  const Val own = iota(writer, line, 0) + own_number(writer, first, line);
  const Val shared = own / own_number(writer, {group}, line) -
                     own_number(writer, begins_of(step.from(1), kHeads), line);
  k = take(k, kHeads, shared);
  v = take(v, kHeads, shared);
}

// Past any index, and far from overflowing.
constexpr double kPaddingIndex = 3 << 29;

// The original index of each row of an operand's block.
Val indices_of(const Step& step, size_t operand, const ir::RowOrder& order) {
  Writer& writer = step.writer;
  const Shape line = {step.operands[operand].shape()[kRows]};
  const Val rows =
      iota(writer, line, 0) + own_number(writer, begins_of(step.from(operand), kRows), line);
  if (order.is_original()) return convert(rows, DType::Int32);

  // Each run adds to the shift of those before it.
  Ints starts;
  Ints steps;
  int64_t shift = 0;
  for (const ir::Run& run :
       order.runs_in({0, step.graph.shape(step.node.operands[operand])[kRows]})) {
    starts.push_back(run.rows.begin);
    steps.push_back(run.indices.begin - run.rows.begin - shift);
    shift += steps.back();
  }
  const Shape grid = {line[0], std::ssize(starts)};
  const Val added = broadcast(table_of(writer, steps), grid, {1});
  const Val has_begun =
      compare(broadcast(rows, grid, {0}), "GE", broadcast(table_of(writer, starts), grid, {1}));
  return convert(rows + reduce(select(has_begun, added, full_like(added, 0)), {1}, Reducer::Sum),
                 DType::Int32);
}

}  // namespace

std::optional<Shape> mask_shape(const ir::Graph& graph, const ir::Node& node) {
  const std::optional<size_t> operand = ir::AttentionOperands(graph, node).mask;
  if (!operand) return std::nullopt;
  ir::ValueId mask = node.operands[*operand];
  Shape shape = padded_shape(graph.layout(mask));
  shape[kColumns] = graph.layout(node.operands[1]).dims[kRows].largest_part();
  std::vector<bool> varies(shape.size(), true);
  while (graph.producer(mask).is(ops::narrow)) mask = graph.producer(mask).operands[0];
  if (const ir::Node& view = graph.producer(mask); view.is(ops::broadcast)) {
    varies.assign(shape.size(), false);
    const Shape& source = graph.shape(view.operands[0]);
    for (size_t i = 0; i < source.size(); ++i) varies[view.attrs.ints("dims")[i]] = source[i] != 1;
  }
  for (size_t dim = 0; dim < shape.size(); ++dim) {
    if (!varies[dim]) shape[dim] = std::min<int64_t>(shape[dim], 1);
  }
  return shape;
}

bool is_causal(const ir::Graph& graph, const ir::Node& node) {
  const ir::Visibility visibility(graph, node);
  return visibility.is_causal &&
         (visibility.queries.original_length() > 1 || visibility.window > 0);
}

bool has_padded_keys(const ir::Graph& graph, const ir::Node& node) {
  const Cuts& keys = graph.layout(node.operands[1]).dims[kRows];
  return std::ranges::any_of(keys.parts(),
                             [&](const Range& part) { return part.size() < keys.largest_part(); });
}

Val Sight::applied_to(Val scores) const {
  const Shape shape = scores.shape();
  const int64_t rows = scores.rank() - 2;
  const int64_t columns = scores.rank() - 1;
  const auto keep = [&](const Val& is_seen) {
    scores = select(is_seen, scores, full_like(scores, -std::numeric_limits<double>::infinity()));
  };
  if (last) {
    const Val behind = broadcast(*last, shape, {rows}) - broadcast(keys, shape, {columns});
    keep(compare(behind, "GE", 0));
    if (window > 0) keep(compare(behind, "LT", static_cast<double>(window)));
  }
  if (query_segments && key_segments) {
    keep(compare(broadcast(*query_segments, shape, {kBatch, rows}), "EQ",
                 broadcast(*key_segments, shape, {kBatch, columns})));
  }
  return scores;
}

Attention::Attention(const Step& step)
    : step(step),
      visibility(step.graph, step.node),
      q(step.operands[0]),
      k(zero_masked(step.operands[1], step.from(1), {kRows})),
      v(zero_masked(step.operands[2], step.from(2), {kRows})),
      scale(step.node.attrs.real("scale")),
      query_indices(indices_of(step, 0, visibility.queries)) {
  const ir::AttentionOperands at(step.graph, step.node);
  const bool is_gradient = step.node.is(ops::attention_grad);
  match_heads(step, k, v);
  if (at.key) dropout_key = step.operands[*at.key];
  if (at.row_numbers) row_numbers = step.operands[*at.row_numbers];

  const Val key_indices = indices_of(step, 1, visibility.keys);
  sight.keys = key_indices;
  if (has_padded_keys(step.graph, step.node)) {
    const Layout line{step.from(1).mesh, {step.from(1).dims[kRows]}};
    sight.keys = masked(key_indices, line, {0}, full_like(key_indices, kPaddingIndex));
    sight.last = full_like(query_indices, kPaddingIndex - 1);
  }
  if (is_causal(step.graph, step.node)) {
    sight.last = query_indices + full_like(query_indices, static_cast<double>(visibility.lead()));
    sight.window = visibility.window;
  }
  if (at.segments) {
    sight.query_segments = step.operands[*at.segments];
    sight.key_segments = step.operands[*at.segments + 1];
  }

  const auto without_padding = [&](size_t i) {
    return zero_masked(step.operands[i], step.from(i), {kRows});
  };
  if (const std::optional<Shape> shape = mask_shape(step.graph, step.node); at.mask && shape) {
    const Val whole = is_gradient ? without_padding(*at.mask) : step.operands[*at.mask];
    if (visibility.keys.is_original() &&
        step.from(*at.mask).dims[kColumns] == step.from(1).dims[kRows]) {
      mask = slice(whole, Ints(4), *shape);
    } else {
      Shape all_keys = *shape;
      all_keys[kColumns] = whole.shape()[kColumns];
      mask = take(slice(whole, Ints(4), all_keys), kColumns,
                  convert(slice(key_indices, {0}, {(*shape)[kColumns]}), DType::Int64));
    }
  }
  if (!is_gradient) return;
  q = without_padding(0);
  out = without_padding(3);
  logsumexp = without_padding(4);
  dout = without_padding(5);
}

Vals write_attention(const Step& step) {
  const Shape& q = step.operands[0].shape();
  if (q[kBatch] * q[kHeads] * q[kRows] * step.operands[1].shape()[kRows] == 0) {
    Vals results;
    for (size_t i = 0; i < step.node.results.size(); ++i) {
      const bool is_logsumexp = step.node.is(ops::attention) && i == 1;
      results.push_back(full(step.writer, step.result_type(i),
                             is_logsumexp ? -std::numeric_limits<double>::infinity() : 0));
    }
    return results;
  }
  const Attention attention(step);
  if (!cudnn_takes(step.platform, step.graph, step.node))
    return write_blockwise_attention(attention);
  Vals results = write_cudnn_attention(attention);
  // cuDNN tells nothing of what its logsumexp has lost.
  if (results.size() < step.node.results.size()) results.push_back(full_like(results[1], 1));
  return results;
}

int64_t attention_scratch_bytes(const Platform& platform, const ir::Graph& graph,
                                const ir::Node& node) {
  return cudnn_takes(platform, graph, node) ? cudnn_scratch_bytes(graph, node)
                                            : blockwise_scratch_bytes(platform, graph, node);
}

}  // namespace shardwise::pjrt
