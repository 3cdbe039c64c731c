#include <algorithm>
#include <map>
#include <utility>

#include "base/lists.h"
#include "ir/autodiff.h"
#include "ir/backward.h"
#include "ir/ops/checks.h"
#include "ir/region.h"

namespace shardwise::ir::ops {
namespace {

template <class T>
std::vector<T> part(const std::vector<T>& all, size_t begin, size_t end) {
  return {all.begin() + static_cast<int64_t>(begin), all.begin() + static_cast<int64_t>(end)};
}

// A scan's attributes. Operands are carries up to `carries`, and then xs up to `invariants`.
struct Scan {
  explicit Scan(const Attrs& attrs)
      : body(*attrs.get<Region>("body")),
        carries(attrs.integer("carries")),
        invariants(carries + attrs.integer("xs")),
        length(attrs.integer("length")),
        is_reversed(attrs.flag("reverse")) {}

  bool is_x(size_t operand) const { return operand >= carries && operand < invariants; }

  TensorType stacked(TensorType type) const {
    type.shape.insert(type.shape.begin(), length);
    return type;
  }

  // What one step gives for each result: the next carries, the ys, and the carries that it got.
  Vals step(Builder& builder, const Vals& inputs) const {
    Vals results = inline_body(builder, body, inputs);
    append(results, part(inputs, 0, carries));
    return results;
  }

  const Graph& body;
  size_t carries;
  size_t invariants;
  int64_t length;
  bool is_reversed;
};

Types infer_scan(const Op& op, const Types& operands, const Attrs& attrs) {
  const Scan loop(attrs);
  Types expected = loop.body.types(loop.body.inputs());
  for (size_t i = 0; i < expected.size(); ++i) {
    if (loop.is_x(i)) expected[i] = loop.stacked(expected[i]);
  }
  Types results = loop.body.types(loop.body.outputs());
  expect(loop.length >= 0 && operands == expected && !results.empty() &&
             loop.carries <= std::min(results.size(), loop.invariants) &&
             loop.invariants <= operands.size() &&
             part(results, 0, loop.carries) == part(operands, 0, loop.carries),
         op, operands,
         "a body that takes the carries and one row of each x, and returns the carries");
  append(results, part(operands, 0, loop.carries));
  for (size_t i = loop.carries; i < results.size(); ++i) results[i] = loop.stacked(results[i]);
  return results;
}

// ---- As a repeat, whose carries are the scan's results and then the index of the row

Attrs row_lookup(Val stack) {
  Ints table_dims = sequence(stack.rank());
  for (int64_t& dim : table_dims) --dim;
  return {{"table_dims", table_dims}, {"index_dims", Ints{}}, {"bounds", std::string("drop")}};
}

Region repeated_body(const Scan& loop, const Types& operands, size_t results, Source source) {
  Graph body;
  Builder builder(body);
  builder.set_source(source);
  const Vals given = new_inputs(builder, operands);
  const Val row = given[results];

  Vals inputs = part(given, 0, loop.carries);
  append(inputs, part(given, results + 1, given.size()));
  for (size_t i = loop.carries; i < loop.invariants; ++i) {
    inputs[i] = builder.emit(gather, {inputs[i], row}, row_lookup(inputs[i]));
  }
  Vals next = loop.step(builder, inputs);
  for (size_t i = loop.carries; i < results; ++i) {
    next[i] = builder.emit(scatter, {given[i], next[i], row},
                           row_lookup(given[i]).with("combiner", std::string("set")));
  }
  next.push_back(row + (loop.is_reversed ? -1.0 : 1.0));
  return make_region(std::move(body), next);
}

Vals decompose_scan(Builder& builder, const Vals& operands, const Attrs& attrs) {
  const Scan loop(attrs);
  const Graph& graph = builder.graph();
  const Types results = infer_scan(scan, graph.types(ids_of(operands)), attrs);
  const Ints& models = attrs.ints("models");

  Vals initial = part(operands, 0, loop.carries);
  for (size_t y = 0; initial.size() < results.size(); ++y) {
    const TensorType& type = results[initial.size()];
    const bool has_model = y < models.size() && operands[models[y]].type() == type;
    initial.push_back(has_model ? zeros_laid_out_like(operands[models[y]]) : builder.full(type, 0));
  }
  if (loop.length == 0) return initial;

  const auto first_row = static_cast<double>(loop.is_reversed ? loop.length - 1 : 0);
  initial.push_back(builder.full({DType::Int64, {}}, first_row));
  append(initial, part(operands, loop.carries, operands.size()));
  const Region body =
      repeated_body(loop, graph.types(ids_of(initial)), results.size(), builder.source());
  return part(builder.emit_all(repeat, initial, {{"body", body}, {"trips", loop.length}}), 0,
              results.size());
}

// ---- The gradient: a scan the other way, which takes each step again from its saved carries

// Which gradients the backward scan has. Zeros are left out, as 0 * inf would be NaN.
struct Flow {
  std::vector<bool> of_result;
  std::vector<bool> of_operand;
};

// Gives the gradients of a step's inputs, or kNoValue, from those of the results that have one.
Values differentiate_step(Backward& pass, const Scan& loop, const Flow& flow, const Vals& inputs,
                          const Vals& seeds) {
  // As in remat, a barrier tells the compiler that a weight is read for a recomputation.
  Vals read = inputs;
  for (size_t i = loop.carries; i < read.size(); ++i) read[i] = apply(barrier, read[i]);
  const Vals results = loop.step(inputs[0].builder(), read);
  std::vector<Seed> seeded;
  for (size_t i = 0; i < results.size(); ++i) {
    if (flow.of_result[i]) seeded.push_back({results[i].id(), seeds[seeded.size()].id()});
  }
  Values wanted;
  for (size_t i = 0; i < inputs.size(); ++i) {
    const bool is_wanted = i < loop.carries ? is_float(inputs[i].dtype()) : pass.wants(i);
    wanted.push_back(is_wanted ? inputs[i].id() : kNoValue);
  }
  return pull_back(inputs[0].builder().graph(), seeded, wanted);
}

// The types of the gradients that one step gets.
Types seed_types(Backward& pass, const Scan& loop, const Flow& flow) {
  Types types;
  for (size_t i = 0; i < flow.of_result.size(); ++i) {
    if (!flow.of_result[i]) continue;
    types.push_back(pass.y(i).type());
    if (i >= loop.carries) types.back().shape.erase(types.back().shape.begin());
  }
  return types;
}

// A carry that gets a gradient in one step passes it on to the step before.
Flow find_flow(Backward& pass, const Scan& loop) {
  Flow flow{{}, std::vector<bool>(loop.body.inputs().size())};
  for (size_t i = 0; i < loop.body.outputs().size() + loop.carries; ++i) {
    flow.of_result.push_back(pass.has_dy(i));
  }
  for (std::vector<bool> before; before != flow.of_result;) {
    before = flow.of_result;
    Graph trial;
    Builder builder(trial);
    const Vals inputs = new_inputs(builder, loop.body.types(loop.body.inputs()));
    const Values gradients = differentiate_step(pass, loop, flow, inputs,
                                                new_inputs(builder, seed_types(pass, loop, flow)));
    for (size_t i = 0; i < gradients.size(); ++i) {
      flow.of_operand[i] = gradients[i] != kNoValue;
      if (i >= loop.carries) continue;
      flow.of_operand[i] = flow.of_result[i] = before[i] || flow.of_operand[i];
    }
  }
  return flow;
}

// Finding a flow differentiates the body, and so every scan inside it, several times. While one of
// these exists, this thread finds each flow once, or nested scans would take exponential time.
class FlowCache {
 public:
  FlowCache() : outermost_(current_ != nullptr ? *current_ : *this) { current_ = &outermost_; }
  ~FlowCache() {
    if (current_ == this) current_ = nullptr;
  }
  FlowCache(const FlowCache&) = delete;
  FlowCache& operator=(const FlowCache&) = delete;

  const Flow& flow_of(Backward& pass, const Scan& loop) {
    std::vector<bool> asked;
    asked.reserve(loop.body.inputs().size());
    for (size_t i = 0; i < loop.body.inputs().size(); ++i) asked.push_back(pass.wants(i));
    for (size_t i = 0; i < loop.body.outputs().size() + loop.carries; ++i) {
      asked.push_back(pass.has_dy(i));
    }
    Key key(pass.attrs().get<Region>("body"), std::move(asked));
    std::map<Key, Flow>& flows = outermost_.flows_;
    if (const auto found = flows.find(key); found != flows.end()) return found->second;
    return flows.emplace(std::move(key), find_flow(pass, loop)).first->second;
  }

 private:
  using Key = std::pair<Region, std::vector<bool>>;

  static inline thread_local FlowCache* current_ = nullptr;
  FlowCache& outermost_;
  std::map<Key, Flow> flows_;
};

// The backward scan. Its carries are the gradients of the carries and the sums for the invariants;
// its xs are the gradients of the stacked results, the saved carries and the xs; and its ys are the
// gradients of the xs.
void scan_gradient(Backward& pass) {
  const Scan loop(pass.attrs());
  FlowCache cache;
  const Flow& flow = cache.flow_of(pass, loop);
  const Vals operands = pass.operands();
  const auto with_gradient = [&](size_t begin, size_t end) {
    std::vector<size_t> indices;
    for (size_t i = begin; i < end; ++i) {
      if (flow.of_operand[i]) indices.push_back(i);
    }
    return indices;
  };
  const std::vector<size_t> carried = with_gradient(0, loop.carries);
  const std::vector<size_t> stacked = with_gradient(loop.carries, loop.invariants);
  const std::vector<size_t> summed = with_gradient(loop.invariants, operands.size());
  std::vector<size_t> receivers = summed;  // of the backward scan's results
  append(receivers, carried);
  append(receivers, stacked);
  if (receivers.empty()) return;

  Vals outer;
  for (size_t i : summed) {
    outer.push_back(
        ir::convert(zeros_laid_out_like(operands[i]), accumulator_of(operands[i].dtype())));
  }
  Graph body;
  Builder builder(body);
  builder.set_source(pass.builder().source());
  const Vals sums = new_inputs(builder, pass.builder().graph().types(ids_of(outer)));
  const Vals seeds = new_inputs(builder, seed_types(pass, loop, flow));
  const Vals inputs = new_inputs(builder, loop.body.types(loop.body.inputs()));
  for (size_t i = 0; i < flow.of_result.size(); ++i) {
    if (flow.of_result[i]) outer.push_back(pass.dy(i));
  }
  const auto first_input = static_cast<int64_t>(outer.size());
  for (size_t i = 0; i < operands.size(); ++i) {
    outer.push_back(i < loop.carries ? pass.y(loop.body.outputs().size() + i) : operands[i]);
  }

  const Values gradients = differentiate_step(pass, loop, flow, inputs, seeds);
  Vals outputs;
  for (size_t i : receivers) {
    outputs.push_back(gradients[i] == kNoValue ? full_like(inputs[i], 0)
                                               : Val(builder, gradients[i]));
  }
  for (size_t i = 0; i < sums.size(); ++i) {
    outputs[i] = sums[i] + ir::convert(outputs[i], sums[i].dtype());
  }

  Ints models;
  for (size_t i : stacked) models.push_back(first_input + static_cast<int64_t>(i));
  const int64_t carries = std::ssize(summed) + std::ssize(carried);
  const Vals results = pass.builder().emit_all(
      scan, outer,
      {{"body", make_region(std::move(body), outputs)},
       {"carries", carries},
       {"xs", first_input + static_cast<int64_t>(loop.invariants) - carries},
       {"length", loop.length},
       {"reverse", static_cast<int64_t>(!loop.is_reversed)},
       {"models", models}});
  for (size_t i = 0; i < receivers.size(); ++i) {
    pass.give(receivers[i], ir::convert(results[i], operands[receivers[i]].dtype()));
  }
}

}  // namespace

const Op scan{"scan", 0, infer_scan, nullptr, scan_gradient, decompose_scan};

}  // namespace shardwise::ir::ops
