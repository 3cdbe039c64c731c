#include <limits>

#include "ir/backward.h"
#include "ir/factors.h"
#include "ir/ops/checks.h"

namespace shardwise::ir::ops {
namespace {

constexpr double kMinusInfinity = -std::numeric_limits<double>::infinity();

// The factors, which also label the dots of the decomposition.
enum : int64_t { kBatch, kHead, kQuery, kKey, kWidth, kValueWidth };

Ints per_head(int64_t rows, int64_t columns) { return {kBatch, kHead, rows, columns}; }

// Checks q, k, v and the mask, which follows `count` operands, and gives (out, logsumexp).
Types attended_types(const Op& op, const Types& operands, size_t count) {
  expect_count(op, operands, count, count + 1);
  const DType dtype = operands[0].dtype;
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
  if (operands.size() > count) expect_type(op, operands[count], {dtype, {q[0], q[1], q[2], k[2]}});
  return {{dtype, {q[0], q[1], q[2], v[3]}}, {dtype, {q[0], q[1], q[2]}}};
}

Types infer_attention(const Op& op, const Types& operands, const Attrs& /*attrs*/) {
  return attended_types(op, operands, 3);
}

Types infer_attention_grad(const Op& op, const Types& operands, const Attrs& /*attrs*/) {
  const Types forward = attended_types(op, operands, 6);
  expect_type(op, operands[3], forward[0]);
  expect_type(op, operands[4], forward[1]);
  expect_type(op, operands[5], forward[0]);
  Types results(operands.begin(), operands.begin() + 3);
  for (TensorType& type : results) type.shape[1] = operands[0].shape[1];
  return results;
}

FactorRule attention_factors(const Graph& graph, const Node& node) {
  const Shape& q = graph.shape(node.operands[0]);
  const Shape& v = graph.shape(node.operands[2]);
  FactorRule rule = FactorRule::over({q[0], q[1], q[2], v[2], q[3], v[3]});
  for (int64_t factor : {kKey, kWidth, kValueWidth}) {
    rule.factors[factor].kind = Factor::Kind::Decomposed;
  }
  const std::vector<TensorRule> inputs = {dims_of(per_head(kQuery, kWidth)),
                                          dims_of(per_head(kKey, kWidth)),
                                          dims_of(per_head(kKey, kValueWidth))};
  const TensorRule out = dims_of(per_head(kQuery, kValueWidth));
  const TensorRule logsumexp = dims_of({kBatch, kHead, kQuery});
  rule.operands = inputs;
  if (const int64_t group = q[1] == v[1] ? 1 : q[1] / v[1]; group > 1) {
    const Window shared{.offset = 1 - group, .extent = group, .divisor = group};
    rule.operands[1][kHead].window = rule.operands[2][kHead].window = shared;
  }
  if (node.is(attention)) {
    rule.results = {out, logsumexp};
  } else {
    rule.operands.insert(rule.operands.end(), {out, logsumexp, out});
    rule.results = inputs;
  }
  rule.operands.resize(node.operands.size(), dims_of(per_head(kQuery, kKey)));
  return rule;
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
  const Vals gradients = pass.builder().emit_all(attention_grad, operands, pass.attrs());
  for (size_t i = 0; i < gradients.size(); ++i) {
    Val gradient = gradients[i];
    if (const Shape& shape = pass.x(i).shape(); shape != gradient.shape()) {
      gradient = ir::reduce(ir::reshape(gradient, grouped_shape(shape, gradient.shape()[1])), {2});
    }
    pass.give(i, gradient);
  }
}

Val scores_of(Builder& builder, const Vals& operands, size_t mask, const Attrs& attrs) {
  const Val q = operands[0];
  const Val k = for_each_head(operands[1], q.shape()[1]);
  Val scores =
      einsum(q, per_head(kQuery, kWidth), k, per_head(kKey, kWidth), per_head(kQuery, kKey)) *
      attrs.real("scale");
  if (mask < operands.size()) scores = scores + operands[mask];
  if (!attrs.flag("causal")) return scores;
  const Val last_key =
      builder.indices({q.shape()[2]}, 0) + static_cast<double>(k.shape()[2] - q.shape()[2]);
  const Val is_seen = apply(less_equal, builder.indices(scores.shape(), kKey),
                            ir::broadcast(last_key, scores.shape(), {kQuery}));
  return ir::select(is_seen, scores, kMinusInfinity);
}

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

Vals decompose_attention(Builder& builder, const Vals& operands, const Attrs& attrs) {
  const Val scores = scores_of(builder, operands, 3, attrs);
  const Val largest = apply(stop_gradient, ir::reduce(scores, {kKey}, Reducer::Max));
  const Val weights = weights_of(scores, largest);
  const Val total = total_of(weights);
  const Val mixed =
      einsum(weights, per_head(kQuery, kKey), for_each_head(operands[2], scores.shape()[1]),
             per_head(kKey, kValueWidth), per_head(kQuery, kValueWidth));
  return {mixed / unreduce(total, mixed.shape(), {3}), largest + apply(log, total)};
}

Vals decompose_attention_grad(Builder& builder, const Vals& operands, const Attrs& attrs) {
  const Val q = operands[0];
  const Val k = for_each_head(operands[1], q.shape()[1]);
  const Val v = for_each_head(operands[2], q.shape()[1]);
  const Val dout = operands[5];
  const Ints pairs = per_head(kQuery, kKey);
  const Ints outs = per_head(kQuery, kValueWidth);
  Val weights = weights_of(scores_of(builder, operands, 6, attrs), operands[4]);
  // Where a mask of -1e9 hides every key, rounding has lost the sum from the logsumexp.
  if (operands.size() > 6) weights = weights / unreduce(total_of(weights), weights.shape(), {kKey});
  const Val dweights = einsum(dout, outs, v, per_head(kKey, kValueWidth), pairs);
  const Val expected = unreduce(ir::reduce(dout * operands[3], {3}), weights.shape(), {kKey});
  const Val dscores = weights * (dweights - expected) * attrs.real("scale");
  return {einsum(dscores, pairs, k, per_head(kKey, kWidth), per_head(kQuery, kWidth)),
          einsum(dscores, pairs, q, per_head(kQuery, kWidth), per_head(kKey, kWidth)),
          einsum(weights, pairs, dout, outs, per_head(kKey, kValueWidth))};
}

constexpr uint32_t kTraits = kHeavy | kBalances | kAccumulates;

}  // namespace

const Op attention{"attention",        kTraits,
                   infer_attention,    attention_factors,
                   attention_gradient, decompose_attention};
const Op attention_grad{"attention_grad",  kTraits, infer_attention_grad,
                        attention_factors, nullptr, decompose_attention_grad};

}  // namespace shardwise::ir::ops
