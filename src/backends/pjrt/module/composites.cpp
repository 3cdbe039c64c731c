#include <limits>

#include "backends/pjrt/module/ops.h"
#include "ir/builder.h"

namespace shardwise::pjrt {
namespace {

namespace ops = ir::ops;

constexpr int64_t kHeads = 1;
constexpr int64_t kQueries = 2;
constexpr int64_t kKeys = 3;

// Gives each of the device's query heads its own key head, unless its heads are whole groups.
void match_heads(const Step& step, Vals& operands) {
  const int64_t heads = step.graph.shape(step.node.operands[0])[kHeads];
  const int64_t group = heads / step.graph.shape(step.node.operands[1])[kHeads];
  const Shape line = {operands[0].shape()[kHeads]};
  const PerReplica first = begins_of(step.from(0), kHeads);
  const auto starts_a_group = [&](int64_t head) { return head == kAny || head % group == 0; };
  if (line[0] % group == 0 && std::all_of(first.begin(), first.end(), starts_a_group)) return;

  Writer& writer = step.writer;
  const Val own = iota(writer, line, 0) + own_number(writer, first, line);
  const Val shared = own / own_number(writer, {group}, line) -
                     own_number(writer, begins_of(step.from(1), kHeads), line);
  for (size_t i : {1, 2}) operands[i] = take(operands[i], kHeads, shared);
}

// A block does not know its queries' places, so the causal rule becomes part of the mask.
void mask_future(const Step& step, Vals& operands, size_t mask) {
  Writer& writer = step.writer;
  const int64_t keys = operands[1].shape()[kQueries];
  TensorType type = operands[0].type;
  type.shape[kKeys] = keys;
  if (operands.size() == mask) operands.push_back(full(writer, type, 0));
  const int64_t lead = keys - step.graph.shape(step.node.operands[0])[kQueries];
  const PerReplica last = distances(begins_of(step.from(0), kQueries), 1, lead, {0});
  const Val is_seen =
      compare(iota(writer, type.shape, kKeys), "LE",
              iota(writer, type.shape, kQueries) + own_number(writer, last, type.shape));
  operands[mask] =
      select(is_seen, operands[mask], full(writer, type, -std::numeric_limits<double>::infinity()));
}

void prepare_attention(const Step& step, Vals& operands, ir::Attrs& attrs) {
  const bool is_gradient = step.node.is(ops::attention_grad);
  for (size_t i = 0; is_gradient && i < operands.size(); ++i) {
    if (i != 1 && i != 2) operands[i] = zero_masked(operands[i], step.from(i), {kQueries});
  }
  if (element_count(operands[0].shape()) > 0) match_heads(step, operands);
  if (attrs.flag("causal") && step.from(0).dims[kQueries].is_split()) {
    mask_future(step, operands, is_gradient ? 6 : 3);
    attrs = attrs.with("causal", int64_t{0});
  }
}

// The weight's gradient sums over rows. Those of the padding must be finite once normalised, with
// any eps, and have no gradient.
void prepare_norm_grad(const Step& step, Vals& operands) {
  const Val x = operands[0];
  const Ints rows = sequence(x.rank() - 1);
  const Val ramp = iota(step.writer, x.shape(), x.rank() - 1, x.dtype()) + full_like(x, 1);
  operands[0] = masked(x, step.from(0), rows, ramp);
  operands[2] = zero_masked(operands[2], step.from(2), rows);
}

}  // namespace

// The dimensions that a composite reduces are whole, or the compiler would have decomposed it.
Decomposition decompose(const Step& step) {
  const ir::Node& node = step.node;
  Decomposition result{{}, step.operands};
  Vals& operands = result.inputs;
  ir::Attrs attrs = node.attrs;
  if (node.is(ops::attention) || node.is(ops::attention_grad)) {
    prepare_attention(step, operands, attrs);
  } else if (node.is(ops::layer_norm_grad) || node.is(ops::rms_norm_grad)) {
    prepare_norm_grad(step, operands);
  } else if (node.is(ops::cross_entropy) || node.is(ops::cross_entropy_grad)) {
    operands[1] = zero_masked(operands[1], step.from(1), sequence(operands[1].rank()));
  }

  ir::Graph& graph = result.graph;
  ir::Builder builder(graph);
  for (const Val& operand : operands) graph.add_input(operand.type);
  graph.set_outputs(ir::ids_of(node.op->decompose(builder, builder.wrap(graph.inputs()), attrs)));
  for (ir::ValueId value = 0; value < graph.value_count(); ++value) {
    graph.set_layout(value, Layout::replicated(Mesh(), graph.shape(value)));
  }
  return result;
}

}  // namespace shardwise::pjrt
