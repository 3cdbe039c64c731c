#include "backends/pjrt/module/attention.h"

#include <algorithm>
#include <limits>

#include "ir/attention.h"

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

}  // namespace

Shape mask_shape(const ir::Graph& graph, ir::ValueId mask) {
  Shape shape = padded_shape(graph.layout(mask));
  std::vector<bool> varies(shape.size(), true);
  while (graph.producer(mask).is(ops::narrow)) mask = graph.producer(mask).operands[0];
  if (const ir::Node& node = graph.producer(mask); node.is(ops::broadcast)) {
    varies.assign(shape.size(), false);
    const Shape& source = graph.shape(node.operands[0]);
    for (size_t i = 0; i < source.size(); ++i) varies[node.attrs.ints("dims")[i]] = source[i] != 1;
  }
  for (size_t dim = 0; dim < shape.size(); ++dim) {
    if (!varies[dim]) shape[dim] = std::min<int64_t>(shape[dim], 1);
  }
  return shape;
}

bool is_causal(const ir::Graph& graph, const ir::Node& node) {
  return node.attrs.flag("causal") && graph.shape(node.operands[0])[kRows] > 1;
}

Attention::Attention(const Step& step)
    : step(step),
      q(step.operands[0]),
      k(step.operands[1]),
      v(step.operands[2]),
      scale(step.node.attrs.real("scale")) {
  const ir::AttentionOperands at(step.graph, step.node);
  const bool is_gradient = step.node.is(ops::attention_grad);
  match_heads(step, k, v);
  if (at.key) dropout_key = step.operands[*at.key];
  if (at.row_numbers) row_numbers = step.operands[*at.row_numbers];
  if (is_causal(step.graph, step.node)) {
    const int64_t all_queries = step.graph.shape(step.node.operands[0])[kRows];
    lead = distances(begins_of(step.from(0), kRows), 1, keys() - all_queries, {0});
  }
  const auto without_padding = [&](size_t i) {
    return zero_masked(step.operands[i], step.from(i), {kRows});
  };
  if (at.mask) {
    const Shape shape = mask_shape(step.graph, step.node.operands[*at.mask]);
    mask = slice(is_gradient ? without_padding(*at.mask) : step.operands[*at.mask], Ints(4), shape);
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
  return fits_cudnn(step.platform, step.graph, step.node) ? write_cudnn_attention(attention)
                                                          : write_blockwise_attention(attention);
}

int64_t attention_scratch_bytes(const Platform& platform, const ir::Graph& graph,
                                const ir::Node& node) {
  return fits_cudnn(platform, graph, node) ? cudnn_scratch_bytes(graph, node)
                                           : blockwise_scratch_bytes(platform, graph, node);
}

}  // namespace shardwise::pjrt
