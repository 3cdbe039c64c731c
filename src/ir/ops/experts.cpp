#include "ir/experts.h"

#include <algorithm>
#include <cstdint>
#include <string>

#include "base/lists.h"
#include "ir/backward.h"
#include "ir/call.h"
#include "ir/factors.h"
#include "ir/heavy_work.h"
#include "ir/lift.h"
#include "ir/ops/checks.h"
#include "ir/region.h"

namespace shardwise::ir {

bool has_mixture(const Graph& graph) {
  const auto holds_one = [](const Attrs::Entry& entry) {
    const Region* region = std::get_if<Region>(&entry.second);
    return region != nullptr && has_mixture(**region);
  };
  return std::ranges::any_of(graph.nodes(), [&](const Node& node) {
    return is_mixture(*node.op) || std::ranges::any_of(node.attrs.entries(), holds_one);
  });
}

bool has_tokens(const Op& op, const Attrs& attrs, int64_t operand) {
  const int64_t dy = kWeights + std::ssize(attrs.get<Region>("body")->inputs());
  return operand < kFirstParam || (&op == &ops::experts_grad && operand == dy);
}

bool has_experts(const Attrs& attrs, int64_t operand) {
  return operand >= kFirstParam && operand < kFirstParam + attrs.integer("params");
}

int64_t operand_like(const Op& op, const Attrs& attrs, size_t result) {
  return &op == &ops::experts ? kTokens : attrs.ints("wanted")[result];
}

Region for_one_row(const Graph& body, int64_t rows) {
  const auto resized = [&](Shape shape) {
    for (int64_t& length : shape) length /= length % rows == 0 ? rows : 1;
    return shape;
  };
  Graph graph;
  Builder builder(graph);
  Values now(body.value_count());
  for (ValueId input : body.inputs()) {
    now[input] = graph.add_input({body.dtype(input), resized(body.shape(input))});
  }
  const auto translated = [&](Values values) {
    for (ValueId& value : values) value = now[value];
    return builder.wrap(values);
  };
  for (const Node& node : body.nodes()) {
    if (node.is(ops::parameter)) continue;
    const Shape& shape = body.shape(node.results[0]);
    if (node.is(ops::iota) && resized(shape) != shape) return nullptr;
    Attrs attrs = node.attrs;
    for (const auto& [name, value] : node.attrs.entries()) {
      if (name == "shape") {
        attrs = attrs.with(name, resized(std::get<Ints>(value)));
      } else if (name == "starts") {
        Ints starts = std::get<Ints>(value);
        const Shape& whole = body.shape(node.operands[0]);
        for (size_t i = 0; i < starts.size(); ++i) {
          if (whole[i % whole.size()] % rows == 0) starts[i] /= rows;
        }
        attrs = attrs.with(name, starts);
      } else if (const Region* inner = std::get_if<Region>(&value)) {
        const Region region = for_one_row(**inner, rows);
        if (!region) return nullptr;
        attrs = attrs.with(name, region);
      }
    }
    builder.set_source(node.source);
    Vals results = translated(node.operands);
    if (node.is(ops::call) || node.is(ops::remat)) {
      results = inline_body(builder, *attrs.get<Region>("body"), results);
    } else if (!node.is(ops::constrain) && !node.is(ops::constrain_value) &&
               !node.is(ops::shard_like)) {
      results = builder.emit_all(*node.op, results, attrs);
    }
    for (size_t i = 0; i < node.results.size(); ++i) now[node.results[i]] = results[i].id();
  }
  const Vals outputs = translated(body.outputs());
  return make_region(std::move(graph), outputs);
}

}  // namespace shardwise::ir

namespace shardwise::ir::ops {
namespace {

// Checks the operands that both ops have, and gives the type of the mixture.
TensorType mixture_type(const Op& op, const Types& operands, const Attrs& attrs) {
  const Graph& body = *attrs.get<Region>("body");
  const size_t count = kWeights + body.inputs().size() + (&op == &experts_grad ? 1 : 0);
  expect_count(op, operands, count, count);
  const Shape& x = operands[kTokens].shape;
  const Shape& chosen = operands[kChosen].shape;
  expect(x.size() >= 2 && chosen.size() == x.size() &&
             std::equal(x.begin(), x.end() - 1, chosen.begin()) && attrs.integer("params") > 0,
         op, operands, "choices for each token, and params");
  expect_dtype(op, operands[kChosen], DType::Int64);
  expect_domain(op, operands[kWeights], Domain::Floats);
  expect_type(op, operands[kWeights], {operands[kWeights].dtype, chosen});
  for (int64_t i = 0; i < std::ssize(body.inputs()); ++i) {
    TensorType type = body.type(body.inputs()[i]);
    const int64_t operand = i == 0 ? kTokens : kWeights + i;
    if (i == 0) type.shape = x;
    if (has_experts(attrs, operand)) {
      type.shape.insert(type.shape.begin(), operands[kFirstParam].shape[0]);
    }
    expect_type(op, operands[operand], type);
  }
  TensorType result{operands[kWeights].dtype, x};
  result.shape.back() = body.shape(body.outputs()[0])[1];
  return result;
}

Types infer_experts(const Op& op, const Types& operands, const Attrs& attrs) {
  return {mixture_type(op, operands, attrs)};
}

Types infer_experts_grad(const Op& op, const Types& operands, const Attrs& attrs) {
  const TensorType mixture = mixture_type(op, operands, attrs);
  expect_type(op, operands.back(), mixture);
  Types results;
  for (int64_t operand : attrs.ints("wanted")) results.push_back(operands[operand]);
  return results;
}

// Only the tokens are factors. An axis may cut both them and the experts, which no factor can
// express, so the params' layouts are left for the expansion to read.
FactorRule experts_factors(const Graph& graph, const Node& node) {
  const Shape& x = graph.shape(node.operands[kTokens]);
  FactorRule rule = FactorRule::over({x.begin(), x.end() - 1});
  const TensorRule tokens = dims_of(joined(sequence(std::ssize(x) - 1), {kWhole}));
  for (int64_t i = 0; i < std::ssize(node.operands); ++i) {
    rule.operands.push_back(has_tokens(*node.op, node.attrs, i)
                                ? tokens
                                : TensorRule(graph.shape(node.operands[i]).size()));
  }
  if (const int64_t entries = node.attrs.integer("entries")) {
    const int64_t own = graph.shape(node.operands[kFirstParam])[0] / entries;
    for (int64_t i = kFirstParam; has_experts(node.attrs, i); ++i) {
      rule.operands[i][0] = {0, {.stride = own, .extent = own}};
    }
  }
  for (size_t i = 0; i < node.results.size(); ++i) {
    rule.results.push_back(rule.operands[operand_like(*node.op, node.attrs, i)]);
  }
  return rule;
}

// The products of the body, for each choice. The gradient has two for each.
HeavyWork experts_work(const LocalSizes& sizes, const Node& node) {
  Graph body = *node.attrs.get<Region>("body");
  for (ValueId value = 0; value < body.value_count(); ++value) {
    body.set_layout(value, Layout::replicated(Mesh(), body.shape(value)));
  }
  HeavyWork work{HeavyWork::Kind::Matmul};
  work.rows = sizes.elements(node.operands[kChosen]);
  for (const Node& inner : body.nodes()) {
    if (!inner.op->has(kHeavy)) continue;
    const HeavyWork one = inner.op->heavy_work({body, sizes.device()}, inner);
    work.multiply_adds += one.multiply_adds * work.rows * (node.is(experts) ? 1 : 2);
    work.columns = std::max(work.columns, one.columns);
    work.depth = std::max(work.depth, one.depth);
  }
  return work;
}

void experts_gradient(Backward& pass) {
  Ints wanted;
  for (int64_t i = 0; i < std::ssize(pass.operands()); ++i) {
    if (pass.wants(i)) wanted.push_back(i);
  }
  const Vals gradients = pass.builder().emit_all(experts_grad, joined(pass.operands(), {pass.dy()}),
                                                 pass.attrs().with("wanted", wanted));
  for (size_t i = 0; i < wanted.size(); ++i) pass.give(wanted[i], gradients[i]);
}

// The mixture from ops that all have gradients: every expert works on every token.
Val dense_mixture(Builder& builder, const Vals& operands, const Attrs& attrs) {
  constexpr AxisSet kByExpert = 1;
  constexpr AxisSet kByToken = 2;
  const Shape& x = operands[kTokens].shape();
  const int64_t tokens = element_count(Shape(x.begin(), x.end() - 1));
  const Stacking stacking{.lengths = {operands[kFirstParam].shape()[0], tokens}};
  Stack inputs = {{ir::reshape(operands[kTokens], {tokens, 1, x.back()}), kByToken}};
  for (int64_t i = kFirstParam; i < std::ssize(operands); ++i) {
    inputs.push_back({operands[i], has_experts(attrs, i) ? kByExpert : 0});
  }
  const Stacked all = lift(builder, stacking, *attrs.get<Region>("body"), inputs)[0];
  const Val table = vary(stacking, all, kByExpert | kByToken).value;
  const Shape choices = {tokens, operands[kChosen].shape().back()};
  Val chosen = operands[kChosen];
  if (const int64_t entries = attrs.integer("entries")) {
    const int64_t own = stacking.lengths[0] / entries;
    chosen = chosen + builder.indices(chosen.shape(), 0) * static_cast<double>(own);
  }
  const Val picked = builder.emit(gather, {table, ir::reshape(chosen, choices)},
                                  {{"table_dims", Ints{-1, 0, 2, 3}},
                                   {"index_dims", Ints{0, 1}},
                                   {"bounds", std::string("drop")}});
  const Val weights =
      ir::broadcast(ir::reshape(operands[kWeights], choices), picked.shape(), {0, 1});
  return ir::reshape(ir::reduce(ir::convert(picked, weights.dtype()) * weights, {1}),
                     joined(Shape(x.begin(), x.end() - 1), {picked.shape().back()}));
}

// One tensor may be given twice, so the gradient is taken in a graph of its own.
Vals dense_gradients(Builder& builder, const Vals& operands, const Attrs& attrs) {
  const auto forward = [&](Builder& inner, const Vals& inputs) {
    return dense_mixture(inner, {inputs.begin(), inputs.end() - 1}, attrs);
  };
  return pull_back_apart(builder, operands, operands.size() - 1, attrs.ints("wanted"), forward);
}

}  // namespace

const Op experts{.name = "experts",
                 .traits = kHeavy | kBalances,
                 .infer = infer_experts,
                 .factors = experts_factors,
                 .gradient = experts_gradient,
                 .heavy_work = experts_work};
const Op experts_grad{.name = "experts_grad",
                      .traits = kHeavy | kBalances,
                      .infer = infer_experts_grad,
                      .factors = experts_factors,
                      .gradient = [](Backward& pass) { pass.through(dense_gradients); },
                      .heavy_work = experts_work};

}  // namespace shardwise::ir::ops
