#include "ir/attention.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "ir/backward.h"
#include "ir/factors.h"
#include "ir/heavy_work.h"
#include "ir/ops.h"
#include "ir/ops/checks.h"

namespace shardwise::ir::ops {
namespace {

constexpr double kMinusInfinity = -std::numeric_limits<double>::infinity();

// The factors also label the dots of the decomposition.
using namespace attention_factor;

Ints per_head(int64_t rows, int64_t columns) { return {kBatch, kHead, rows, columns}; }

// Checks q, k, v, the mask, the segments and the key, and gives (out, logsumexp).
Types attended_types(const Op& op, const Types& operands) {
  const AttentionOperands at(op, operands);
  expect_count(op, operands, at.required,
               at.required + (at.mask ? 1 : 0) + (at.segments ? 2 : 0) +
                   (at.key ? (at.row_numbers ? 2 : 1) : 0));
  const DType dtype = operands[0].dtype;
  const DType wide = accumulator_of(dtype);
  const Shape& q = operands[0].shape;
  const Shape& k = operands[1].shape;
  const Shape& v = operands[2].shape;
  expect_domain(op, operands[0], Domain::Floats);
  expect(q.size() == 4 && k.size() == 4 && v.size() == 4, op, operands,
         "tensors of shape (batch, heads, sequence, width)");
  expect(k[1] == q[1] || (k[1] > 0 && q[1] > 0 && q[1] % k[1] == 0), op, operands,
         "a number of key heads that divides the number of query heads");
  expect_type(op, operands[1], {dtype, {q[0], k[1], k[2], q[3]}});
  expect_type(op, operands[2], {dtype, {q[0], k[1], k[2], v[3]}});
  if (at.mask) {
    const TensorType& mask = operands[*at.mask];
    expect_type(op, mask, {mask.dtype == wide ? wide : dtype, {q[0], q[1], q[2], k[2]}});
  }
  if (at.segments) {
    expect_type(op, operands[*at.segments], {DType::Int64, {q[0], q[2]}});
    expect_type(op, operands[*at.segments + 1], {DType::Int64, {q[0], k[2]}});
  }
  if (at.key) expect_type(op, operands[*at.key], {DType::UInt64, {}});
  if (at.row_numbers) expect_type(op, operands[*at.row_numbers], {DType::Int64, {q[0]}});
  return {{dtype, {q[0], q[1], q[2], v[3]}}, {wide, {q[0], q[1], q[2]}}};
}

Types infer_attention(const Op& op, const Types& operands, const Attrs& /*attrs*/) {
  return attended_types(op, operands);
}

Types infer_attention_grad(const Op& op, const Types& operands, const Attrs& attrs) {
  const Types forward = attended_types(op, operands);
  expect_type(op, operands[3], forward[0]);
  expect_type(op, operands[4], forward[1]);
  expect_type(op, operands[5], forward[0]);
  Types results(operands.begin(), operands.begin() + 3);
  if (attrs.flag("per_query_head")) {
    for (TensorType& type : results) type.shape[kHead] = operands[0].shape[kHead];
  }
  return results;
}

FactorRule attention_factors(const Graph& graph, const Node& node) {
  const Shape& q = graph.shape(node.operands[0]);
  const Shape& v = graph.shape(node.operands[2]);
  FactorRule rule = FactorRule::over({q[0], q[1], q[2], v[2], q[3], v[3]});
  for (int64_t factor : {kKey, kWidth, kValueWidth}) {
    rule.factors[factor].kind = Factor::Kind::Decomposed;
  }
  if (!has_additive_mask(graph, node)) rule.factors[kKey].kind = Factor::Kind::Combined;
  const std::vector<TensorRule> inputs = {dims_of(per_head(kQuery, kWidth)),
                                          dims_of(per_head(kKey, kWidth)),
                                          dims_of(per_head(kKey, kValueWidth))};
  const TensorRule out = dims_of(per_head(kQuery, kValueWidth));
  const TensorRule logsumexp = dims_of({kBatch, kHead, kQuery});
  rule.operands = inputs;
  if (node.is(attention)) {
    rule.results = {out};
    rule.results.resize(node.results.size(), logsumexp);
  } else {
    rule.operands.insert(rule.operands.end(), {out, logsumexp, out});
    rule.results = inputs;
  }
  const AttentionOperands at(graph, node);
  if (at.mask) rule.operands.push_back(dims_of(per_head(kQuery, kKey)));

  const int64_t group = q[1] == v[1] ? 1 : q[1] / v[1];
  if (sums_head_groups(graph, node)) {
    // The factor counts key heads, so that each group of query heads stays on one device.
    rule.factors[kHead].size = v[1];
    const Window members{.stride = group, .extent = group};
    for (size_t i = 0; i < rule.operands.size(); ++i) {
      if (i != 1 && i != 2) rule.operands[i][kHead].window = members;
    }
    rule.results[0][kHead].window = members;
  } else if (group > 1) {
    const Window shared{.offset = 1 - group, .extent = group, .divisor = group};
    rule.operands[1][kHead].window = rule.operands[2][kHead].window = shared;
  }
  if (at.segments) {
    rule.operands.insert(rule.operands.end(), {dims_of({kBatch, kQuery}), dims_of({kBatch, kKey})});
  }
  if (at.key) rule.operands.emplace_back();
  if (at.row_numbers) rule.operands.push_back(dims_of({kBatch}));
  return rule;
}

// How many pairs of a query and a key that it sees there are in one head. Segments and masks are
// data, so they count as hiding nothing.
double attended_pairs(const LocalSizes& sizes, const Node& node) {
  const Graph& graph = sizes.graph();
  const ValueId q = node.operands[0];
  const ValueId k = node.operands[1];
  if (!node.attrs.flag("causal")) return sizes.length(q, 2) * sizes.length(k, 2);
  const Visibility visibility(graph, node);
  const Mesh& mesh = graph.layout(q).mesh;
  const Cuts& queries = graph.layout(q).dims[2];
  const Cuts& keys = graph.layout(k).dims[2];
  const std::vector<int> axes = axes_in(queries.axis_set() | keys.axis_set());
  const int64_t count = part_count(mesh, axes);
  double most = 0;
  double sum = 0;
  for (int64_t part = 0; part < count; ++part) {
    const int position = position_with_part(mesh, axes, 0, part);
    const std::vector<Run> key_runs =
        visibility.keys.runs_in(keys.parts()[keys.part_at(mesh, position)]);
    double pairs = 0;
    for (const Run& own :
         visibility.queries.runs_in(queries.parts()[queries.part_at(mesh, position)])) {
      for (const Run& run : key_runs) pairs += visibility.pairs(own.indices, run.indices);
    }
    most = std::max(most, pairs);
    sum += pairs;
  }
  return sizes.device() == LocalSizes::Device::Busiest ? most : sum / static_cast<double>(count);
}

// The gradient makes the scores again, and then has four products to the forward pass's one.
HeavyWork attention_work(const LocalSizes& sizes, const Node& node) {
  const ValueId q = node.operands[0];
  const double pairs =
      sizes.length(q, kBatch) * sizes.length(q, kHead) * attended_pairs(sizes, node);
  const double width = sizes.length(q, 3);
  const double value_width = sizes.length(node.operands[2], 3);
  const double per_pair = node.is(attention) ? width + value_width : 3 * width + 2 * value_width;
  return {HeavyWork::Kind::Attention, pairs * per_pair, pairs * softmax.cost};
}

// (batch, kv_heads, group, keys, width), for keys or values that `heads` query heads share.
Shape grouped_shape(const Shape& shape, int64_t heads) {
  return {shape[0], shape[1], heads / shape[1], shape[2], shape[3]};
}

Val for_each_head(Val x, int64_t heads) {
  const Shape& shape = x.shape();
  if (shape[1] == heads) return x;
  return ir::reshape(unreduce(x, grouped_shape(shape, heads), {2}),
                     {shape[0], heads, shape[2], shape[3]});
}

void attention_gradient(Backward& pass) {
  Vals operands = pass.operands();
  if (pass.has_dy(1) || (operands.size() > 3 && pass.wants(3))) return pass.through_decomposition();
  operands.insert(operands.begin() + 3, {pass.y(0), pass.y(1), pass.dy()});
  const Vals gradients = pass.builder().emit_all(attention_grad, operands,
                                                 pass.attrs().with("per_query_head", int64_t{0}));
  for (size_t i = 0; i < gradients.size(); ++i) pass.give(i, gradients[i]);
}

// A product in b's dtype, whose sums are not rounded to 16 bits.
Val product(Val a, const Ints& lhs, Val b, const Ints& rhs, const Ints& result) {
  return a.builder().emit(
      dot, {ir::convert(a, b.dtype()), b},
      {{"lhs", lhs}, {"rhs", rhs}, {"result", result}, {"dtype", accumulator_of(b.dtype())}});
}

// The parts of a decomposition that the forward and the backward pass share.
class Scores {
 public:
  Scores(const Op& op, const Vals& operands, const Attrs& attrs)
      : builder_(operands[0].builder()),
        operands_(operands),
        attrs_(attrs),
        at_(op, builder_.graph().types(ids_of(operands))) {}

  Val keys() const { return for_each_head(operands_[1], operands_[0].shape()[kHead]); }
  Val values() const { return for_each_head(operands_[2], operands_[0].shape()[kHead]); }

  Val masked() const {
    const Val q = operands_[0];
    const Val k = keys();
    Val scores =
        product(q, per_head(kQuery, kWidth), k, per_head(kKey, kWidth), per_head(kQuery, kKey)) *
        attrs_.real("scale");
    if (at_.mask) scores = scores + ir::convert(operands_[*at_.mask], scores.dtype());
    const Shape shape = scores.shape();
    if (at_.segments) {
      const Val is_shared =
          ir::equal(ir::broadcast(operands_[*at_.segments], shape, {kBatch, kQuery}),
                    ir::broadcast(operands_[*at_.segments + 1], shape, {kBatch, kKey}));
      scores = ir::select(is_shared, scores, kMinusInfinity);
    }
    const Visibility visibility(attrs_, q.shape(), k.shape());
    if (!visibility.is_causal) return scores;
    const auto is_up_to = [&](int64_t lead) {
      const Val last_key = builder_.indices({shape[kQuery]}, 0) + static_cast<double>(lead);
      return apply(less_equal, builder_.indices(shape, kKey),
                   ir::broadcast(last_key, shape, {kQuery}));
    };
    scores = ir::select(is_up_to(visibility.lead()), scores, kMinusInfinity);
    if (visibility.window == 0) return scores;
    return ir::select(is_up_to(visibility.lead() - visibility.window), kMinusInfinity, scores);
  }

  // `x` has an element for each score.
  Val after_dropout(Val x) const {
    if (!at_.key) return x;
    const Shape& shape = x.shape();
    const Ints strides = dense_strides(shape);
    Val position = builder_.indices(shape, kKey);
    for (int64_t dim = 0; dim < kKey; ++dim) {
      const Val numbers = dim == kBatch && at_.row_numbers ? operands_[*at_.row_numbers]
                                                           : builder_.indices({shape[dim]}, 0);
      position =
          position + ir::broadcast(numbers * static_cast<double>(strides[dim]), shape, {dim});
    }
    const Val bits = apply(threefry, ir::broadcast(operands_[*at_.key], shape, {}),
                           ir::convert(position, DType::UInt64));
    const Val top = apply(shift_right, bits, full_like(bits, 64 - kUniformBits));
    const Val draws = ir::convert(ir::convert(top, DType::Int32), DType::Float32) *
                      std::ldexp(1.0, -kUniformBits);
    const double rate = attrs_.real("dropout");
    return ir::select(apply(less, draws, full_like(draws, rate)), 0, x * dropout_scale(rate));
  }

 private:
  Builder& builder_;
  const Vals& operands_;
  const Attrs& attrs_;
  AttentionOperands at_;
};

// exp(scores - shift), and zeros for a row that sees no key, whose shift is -inf.
Val weights_of(Val scores, Val shift) {
  const Val finite = ir::select(ir::equal(shift, kMinusInfinity), 0, shift);
  return apply(exp, scores - unreduce(finite, scores.shape(), {kKey}));
}

// The sum of each row, and 1 for a row that sees no key.
Val total_of(Val weights) {
  const Val sum = ir::reduce(weights, {kKey});
  return ir::select(ir::equal(sum, 0), 1, sum);
}

Vals decompose_attention(Builder& /*builder*/, const Vals& operands, const Attrs& attrs) {
  const Scores parts(attention, operands, attrs);
  const Val scores = parts.masked();
  const Val largest = apply(stop_gradient, ir::reduce(scores, {kKey}, Reducer::Max));
  const Val weights = weights_of(scores, largest);
  const Val total = total_of(weights);
  const Val mixed = product(parts.after_dropout(weights), per_head(kQuery, kKey), parts.values(),
                            per_head(kKey, kValueWidth), per_head(kQuery, kValueWidth));
  return {ir::convert(mixed / unreduce(total, mixed.shape(), {3}), operands[0].dtype()),
          largest + apply(log, total)};
}

Vals sum_head_groups(Builder& builder, const Vals& operands, const Attrs& attrs) {
  Vals gradients =
      builder.emit_all(attention_grad, operands, attrs.with("per_query_head", int64_t{1}));
  for (size_t i : {1, 2}) {
    const Shape groups = grouped_shape(operands[i].shape(), operands[0].shape()[kHead]);
    gradients[i] = ir::reduce(ir::reshape(gradients[i], groups), {2});
  }
  return gradients;
}

// A gradient that sums groups of heads first gives way to one that does not.
Vals decompose_attention_grad(Builder& builder, const Vals& operands, const Attrs& attrs) {
  const Val q = operands[0];
  if (!attrs.flag("per_query_head") && q.shape()[kHead] != operands[1].shape()[kHead]) {
    return sum_head_groups(builder, operands, attrs);
  }
  const Scores parts(attention_grad, operands, attrs);
  const Ints pairs = per_head(kQuery, kKey);
  const Ints outs = per_head(kQuery, kValueWidth);
  const Val weights = weights_of(parts.masked(), operands[4]);
  // At large scores, as under a mask of -1e9, rounding has lost the sum from the logsumexp. All
  // gradients are linear in dout, so dividing that restores it, and stores no further scores.
  const Val dout = ir::convert(ir::convert(operands[5], weights.dtype()) /
                                   unreduce(total_of(weights), operands[5].shape(), {3}),
                               operands[5].dtype());
  const Val dweights =
      parts.after_dropout(product(dout, outs, parts.values(), per_head(kKey, kValueWidth), pairs));
  const Val terms = ir::convert(dout, weights.dtype()) * ir::convert(operands[3], weights.dtype());
  const Val expected = unreduce(ir::reduce(terms, {3}), weights.shape(), {kKey});
  const Val dscores = weights * (dweights - expected) * attrs.real("scale");
  Vals gradients = {
      product(dscores, pairs, parts.keys(), per_head(kKey, kWidth), per_head(kQuery, kWidth)),
      product(dscores, pairs, q, per_head(kQuery, kWidth), per_head(kKey, kWidth)),
      product(parts.after_dropout(weights), pairs, dout, outs, per_head(kKey, kValueWidth))};
  for (Val& gradient : gradients) gradient = ir::convert(gradient, q.dtype());
  return gradients;
}

constexpr uint32_t kTraits = kHeavy | kBalances;

}  // namespace

const Op attention{.name = "attention",
                   .traits = kTraits,
                   .infer = infer_attention,
                   .factors = attention_factors,
                   .gradient = attention_gradient,
                   .decompose = decompose_attention,
                   .heavy_work = attention_work};
const Op attention_grad{.name = "attention_grad",
                        .traits = kTraits,
                        .infer = infer_attention_grad,
                        .factors = attention_factors,
                        .decompose = decompose_attention_grad,
                        .heavy_work = attention_work};

}  // namespace shardwise::ir::ops
