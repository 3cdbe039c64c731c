#include <cmath>
#include <utility>

#include "importers/stablehlo/ragged_dot.h"
#include "importers/stablehlo/translator.h"
#include "lazy/handle.h"
#include "shardwise/loops.h"
#include "transforms/trace_body.h"

namespace shardwise::stablehlo {
namespace {

// A value without its markers, and the node that makes it, if any.
struct Origin {
  explicit Origin(lazy::ValuePtr marked) : value(std::move(marked)) {
    while ((node = lazy::contents_of(value).producer) && node->op->has(ir::kMarker)) {
      value = node->operands[0];
    }
  }
  explicit Origin(const Tensor& x) : Origin(lazy::value_of(x)) {}

  bool is(const ir::Op& op) const { return node && node->op == &op; }

  // The other operand of this binary op, if it is known and operand `side` is `x`.
  std::optional<long double> opposite(size_t side, const Tensor& x) const {
    if (Origin(node->operands[side]).value != Origin(x).value) return std::nullopt;
    return known_value(lazy::make_tensor({.value = node->operands[1 - side]}));
  }

  lazy::ValuePtr value;
  lazy::NodePtr node;
};

std::optional<long double> step_of(const Tensor& counter, const Origin& next) {
  if (next.is(ops::add))
    return next.opposite(0, counter) ? next.opposite(0, counter) : next.opposite(1, counter);
  const auto taken = next.is(ops::subtract) ? next.opposite(0, counter) : std::nullopt;
  return taken ? std::optional(-*taken) : std::nullopt;
}

// The number of trips, if `counter` goes from a constant to a constant in constant steps.
std::optional<int64_t> count_trips(const Tensor& initial, const Tensor& counter, const Tensor& next,
                                   const Origin& condition) {
  if (!is_integer(counter.dtype()) || !(condition.is(ops::less) || condition.is(ops::less_equal))) {
    return std::nullopt;
  }
  const std::optional<long double> start = known_value(initial);
  const std::optional<long double> step = step_of(counter, Origin(next));
  if (!start || !step || *step == 0) return std::nullopt;
  const std::optional<long double> limit = condition.opposite(*step > 0 ? 0 : 1, counter);
  if (!limit) return std::nullopt;
  const long double steps = (*limit - *start) / *step;
  const long double trips =
      std::max(0.0L, condition.is(ops::less) ? std::ceil(steps) : std::floor(steps) + 1);
  const long double last = *start + trips * *step;
  const IntegerInfo range = iinfo(counter.dtype());
  if (last < range.min || last > range.max || trips > INT32_MAX) return std::nullopt;
  return static_cast<int64_t>(trips);
}

// Translates a `while`. An operand that the body returns unchanged is not carried, so that no trip
// copies or saves it.
class WhileOp {
 public:
  explicit WhileOp(const OpContext& ctx) : ctx_(ctx), body_(ctx.region(1)) {
    need(body_.arguments.size() == ctx.operands.size() &&
             body_.results.size() == ctx.operands.size() && ctx.region(0).results.size() == 1,
         "a condition, and a body that takes and returns its operands");
  }

  Tensors run() {
    const Tensors initial = carried(ctx_.operands);
    std::optional<int64_t> trips;
    const auto first_trip = [&](const Tensors& carry) {
      const Origin condition(goes_on(carry));
      Tensors next = carried(ctx_.run(body_, all(carry)));
      for (size_t i = 0; i < carry.size(); ++i) {
        need(next[i].shape() == carry[i].shape() && next[i].dtype() == carry[i].dtype(),
             "a body that keeps the types of its operands");
        if (!trips) trips = count_trips(initial[i], carry[i], next[i], condition);
      }
      return next;
    };
    const TracedBody traced = trace_body("while", first_trip, stand_ins_for(initial));
    const auto trip = [&](const Tensors& carry) { return call_traced("while", traced, carry); };
    if (trips) {
      const auto step = [&](const Tensors& carry, const Tensors&) { return Scanned{trip(carry)}; };
      return all(scan(step, initial, {}, trips).carry);
    }
    return all(while_loop([&](const Tensors& carry) { return goes_on(carry); }, trip, initial));
  }

 private:
  bool is_carried(size_t i) const { return body_.results[i] != body_.arguments[i]; }

  Tensors carried(const Tensors& operands) const {
    Tensors carry;
    for (size_t i = 0; i < operands.size(); ++i) {
      if (is_carried(i)) carry.push_back(operands[i]);
    }
    return carry;
  }

  Tensors all(const Tensors& carry) const {
    Tensors operands = ctx_.operands;
    auto next = carry.begin();
    for (size_t i = 0; i < operands.size(); ++i) {
      if (is_carried(i)) operands[i] = *next++;
    }
    return operands;
  }

  Tensor goes_on(const Tensors& carry) const {
    Tensor condition = ctx_.run(ctx_.region(0), all(carry))[0];
    need(condition.dtype() == DType::Bool && condition.ndim() == 0, "a scalar i1 as its condition");
    return condition;
  }

  const OpContext& ctx_;
  const Block& body_;
};

TensorFunction branch(const OpContext& ctx, int64_t number) {
  return [&ctx, number](const Tensors&) { return ctx.run(ctx.region(number), {}); };
}

// Runs the branch that `index` names among [begin, end), by bisection. An index that is out of
// range takes the last branch.
Tensors run_branch(const OpContext& ctx, const Tensor& index, int64_t begin, int64_t end) {
  if (end - begin == 1) return branch(ctx, begin)({});
  const int64_t middle = (begin + end) / 2;
  return cond((index >= begin) & (index < middle),
              [&](const Tensors&) { return run_branch(ctx, index, begin, middle); },
              [&](const Tensors&) { return run_branch(ctx, index, middle, end); });
}

Tensors run_case(const OpContext& ctx) {
  need(ctx.x().ndim() == 0 && ctx.x().dtype() == DType::Int32 && !ctx.op.regions.empty(),
       "a scalar to choose a branch by");
  return run_branch(ctx, ctx.x(), 0, std::ssize(ctx.op.regions));
}

Tensors run_if(const OpContext& ctx) { return cond(ctx.x(), branch(ctx, 0), branch(ctx, 1)); }

Tensors barrier(const OpContext& ctx) {
  Tensors results;
  for (const Tensor& x : ctx.operands) results.push_back(record(ops::barrier, {x}));
  return results;
}

Tensors call(const OpContext& ctx) {
  return ctx.translator.call(ctx.symbol("callee"), ctx.operands);
}

Tensors composite(const OpContext& ctx) {
  if (const std::optional<Tensor> ragged = composite_as_ragged_dot(ctx)) return {*ragged};
  return ctx.translator.call(ctx.symbol("decomposition"), ctx.operands);
}

}  // namespace

void add_control_rules(Rules& rules) {
  rules["func.call"] = {call, true};
  rules["stablehlo.composite"] = {composite, true};
  rules["stablehlo.optimization_barrier"] = {barrier, true};
  rules["stablehlo.while"] = {[](const OpContext& ctx) { return WhileOp(ctx).run(); }};
  rules["stablehlo.case"] = {run_case};
  rules["stablehlo.if"] = {run_if};

  // The parser has taken tuples apart, and a token holds no tensor.
  for (const char* name : {"stablehlo.after_all", "stablehlo.create_token",
                           "stablehlo.get_tuple_element", "stablehlo.tuple"}) {
    rules[name] = {[](const OpContext& ctx) { return ctx.operands; }, true};
  }
}

}  // namespace shardwise::stablehlo
