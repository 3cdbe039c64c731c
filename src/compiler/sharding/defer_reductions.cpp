#include "compiler/sharding/defer_reductions.h"

#include <algorithm>
#include <map>
#include <memory>
#include <unordered_map>
#include <utility>

#include "base/dtype.h"
#include "compiler/rewrite.h"
#include "compiler/sharding/narrow_sums.h"
#include "compiler/sharding/unreduced.h"
#include "ir/while_loop.h"

namespace shardwise::compiler {
namespace {

using namespace ir;

// Terms are larger than their sum if that is split, so they wait for other terms over no more heavy
// ops than this. Or else a step that uses split weights twice would hold every gradient whole.
constexpr int kLongestWait = 8;

struct Summand {
  Unreduced terms;
  DType sent;        // the dtype in which they would travel if they were reduced at once
  int deadline = 0;  // in heavy ops since the start of the graph
};

// Another way to write a value: what is not reduced yet, plus `finished`, plus the `carry` of the
// loop. The last two have the value's type and layout, and may be absent.
struct Sum {
  std::vector<Summand> summands;
  ValueId finished = kNoValue;
  ValueId carry = kNoValue;
};

// The carry of a body that now holds terms, in the accumulator's dtype.
struct Accumulator {
  Unreduced next;
  ValueId input = kNoValue;
};

// Every node is copied, and beside it the Sum of its result is worked out. Where that saves an
// exchange, it takes the place of the copy. Whatever is not taken is dropped in the end.
//
// Values of the given graph are called `x` and `y`, and all others belong to the new one.
class Deferrer {
 public:
  // For a body, `may_stack` says of each carry whether rows written into it may stay unreduced.
  explicit Deferrer(const Graph& graph, size_t carries = 0, std::vector<bool> may_stack = {})
      : graph_(graph),
        may_add_(carries, true),
        may_stack_(std::move(may_stack)),
        is_accumulated_(accumulated_values(graph, carries)),
        uses_(use_counts(graph)),
        builder_(result_) {}

  Graph run() {
    rewrite(graph_, result_,
            [this](const Node& node, const Values& operands) { return visit(node, operands); });
    Values inputs(result_.inputs().begin(), result_.inputs().begin() + std::ssize(graph_.inputs()));
    Values outputs = result_.outputs();
    for (const auto& [carry, accumulator] : accumulators_) {
      inputs[carry] = accumulator.input;
      outputs[carry] = accumulator.next.value;
    }
    result_.set_outputs(std::move(outputs));
    Graph live;
    const auto copy = [&](const Node& node, const Values& operands) {
      return copy_node(result_, live, node, operands);
    };
    rewrite(result_, live, copy, inputs);
    return live;
  }

 private:
  Values visit(const Node& node, const Values& operands) {
    builder_.set_source(node.source);
    if (node.op->has(kHeavy) || node.is(ops::repeat)) ++clock_;
    if (node.is(ops::repeat)) return visit_loop(node, operands);
    Values results = copy_node(graph_, result_, node, operands);
    const ValueId y = node.results[0];
    if (graph_.dtype(y) == DType::Bool) return results;
    if (const AxisSet axes = reduced_axes(node, Reducer::Sum); axes != 0) {
      start_sum(y, {operands[0], axes, node.source, node.reason});
    } else if (node.is(ops::add) || node.is(ops::subtract)) {
      if (add_operands(node, operands)) results = {finish(y)};
      if (sums_.contains(y)) accumulate(y);
    } else if (node.is(ops::update_slice)) {
      if (is_accumulated_[y]) join_pieces(node, operands);
    } else if (node.is(ops::scatter)) {
      stack_row(node, operands);
    } else if (pass_through(node, operands) && shrinks_terms(node)) {
      results = {finish(y)};
    }
    return results;
  }

  // ---- Sums

  void start_sum(ValueId y, Unreduced terms) {
    const int deadline = deadline_for(terms.value, y);
    const DType sent = result_.dtype(terms.value);
    sums_[y] = {{{std::move(terms), sent, deadline}}};
  }

  int deadline_for(ValueId terms, ValueId y) const {
    const bool is_larger = result_.layout(terms).largest_box() > graph_.layout(y).largest_box();
    return is_larger ? clock_ + kLongestWait : INT32_MAX;
  }

  // The Sum of `x` for its only reader, or null.
  const Sum* sum_of(ValueId x) const {
    const auto found = sums_.find(x);
    return found != sums_.end() && uses_[x] == 1 ? &found->second : nullptr;
  }

  ValueId plus(ValueId a, ValueId b) {
    if (a == kNoValue || b == kNoValue) return a == kNoValue ? b : a;
    const DType dtype = wider_of(result_.dtype(a), result_.dtype(b));
    return builder_.emit(ops::add, {converted(builder_, a, dtype), converted(builder_, b, dtype)},
                         {}, result_.layout(a));
  }

  ValueId finish(ValueId y) {
    const Sum& sum = sums_.at(y);
    ValueId total = kNoValue;
    for (const Summand& summand : sum.summands) {
      total = plus(total, reduced(builder_, summand.terms, graph_.layout(y), graph_.dtype(y)));
    }
    builder_.set_source(graph_.producer(y).source);
    return plus(sum.carry, plus(sum.finished, total));
  }

  // Applies a node that is linear in that operand to terms of the operand.
  std::optional<ValueId> applied(const Node& node, const Values& operands, size_t operand,
                                 const Summand& summand) {
    const ValueId terms = summand.terms.value;
    if (only_moves(node)) return terms;
    if (node.op->has(kView)) return viewed(builder_, terms, graph_, node);
    const DType dtype = result_.dtype(terms);
    if (node.is(ops::convert)) {
      return converted(builder_, terms, wider_of(summand.sent, graph_.dtype(node.results[0])));
    }
    const Layout& layout = result_.layout(terms);
    if (node.is(ops::negate)) return builder_.emit(ops::negate, {terms}, {}, layout);

    ValueId scale = operands[1 - operand];
    if (!layout.dims.empty()) scale = result_.producer(scale).operands[0];
    scale = converted(builder_, builder_.move(scale, {layout.mesh, {}}), dtype);
    if (!layout.dims.empty()) {
      scale = builder_.emit(ops::broadcast, {scale},
                            {{"shape", result_.shape(terms)}, {"dims", Ints{}}}, layout);
    }
    return builder_.emit(*node.op, {terms, scale}, {}, layout);
  }

  // Returns whether the node's result has a Sum.
  bool pass_through(const Node& node, const Values& operands) {
    for (size_t i = 0; i < operands.size(); ++i) {
      const Sum* given = sum_of(node.operands[i]);
      if (given == nullptr || given->carry != kNoValue || !is_linear_in(graph_, node, i)) continue;
      Sum sum = *given;
      for (Summand& summand : sum.summands) {
        const std::optional<ValueId> terms = applied(node, operands, i, summand);
        if (!terms) return false;
        summand.terms.value = *terms;
        summand.deadline = std::min(summand.deadline, deadline_for(*terms, node.results[0]));
      }
      if (sum.finished != kNoValue) {
        Values others = operands;
        others[i] = sum.finished;
        sum.finished = copy_node(graph_, result_, node, others)[0];
      }
      sums_[node.results[0]] = std::move(sum);
      return true;
    }
    return false;
  }

  // Whether the sum is cheaper to finish after this node than before it.
  bool shrinks_terms(const Node& node) const {
    if (!node.is(ops::convert)) return node.is(ops::narrow);
    const auto is_narrower = [&](const Summand& before, const Summand& after) {
      return size_of(result_.dtype(after.terms.value)) < size_of(result_.dtype(before.terms.value));
    };
    const std::vector<Summand>& before = sums_.at(node.operands[0]).summands;
    return !before.empty() &&
           std::ranges::equal(before, sums_.at(node.results[0]).summands, is_narrower);
  }

  Sum operand_sum(ValueId x, ValueId copy, bool may_carry) const {
    if (const Sum* sum = sum_of(x); sum != nullptr && (may_carry || sum->carry == kNoValue)) {
      return *sum;
    }
    return may_carry && is_open(x, may_add_) ? Sum{.carry = copy} : Sum{.finished = copy};
  }

  void negate(Sum& sum) {
    const auto flip = [&](ValueId& value) {
      if (value != kNoValue) value = builder_.emit(ops::negate, {value}, {}, result_.layout(value));
    };
    flip(sum.finished);
    for (Summand& summand : sum.summands) flip(summand.terms.value);
  }

  // Returns whether terms of the two operands now share an exchange.
  bool add_operands(const Node& node, const Values& operands) {
    const ValueId y = node.results[0];
    Sum sum = operand_sum(node.operands[0], operands[0], true);
    Sum other =
        operand_sum(node.operands[1], operands[1], node.is(ops::add) && sum.carry == kNoValue);
    sum.carry = std::max(sum.carry, other.carry);
    if (sum.summands.empty() && other.summands.empty() && sum.carry == kNoValue) return false;
    // Finished values are never added to each other first: one may be there to centre the sum.
    if (sum.finished != kNoValue && other.finished != kNoValue) return false;
    if (node.is(ops::subtract)) negate(other);
    sum.finished = plus(sum.finished, other.finished);

    bool has_merged = false;
    for (Summand& summand : other.summands) {
      const auto alike = std::ranges::find_if(sum.summands, [&](const Summand& held) {
        return held.terms.axes == summand.terms.axes &&
               result_.layout(held.terms.value) == result_.layout(summand.terms.value) &&
               clock_ <= std::min(held.deadline, summand.deadline);
      });
      if (alike == sum.summands.end()) {
        sum.summands.push_back(std::move(summand));
        continue;
      }
      alike->terms.value = plus(alike->terms.value, summand.terms.value);
      alike->deadline = deadline_for(alike->terms.value, y);
      alike->sent = wider_of(alike->sent, summand.sent);
      has_merged = true;
    }
    // What is overdue will never be merged, so it is not taken along any further.
    std::erase_if(sum.summands, [&](const Summand& summand) {
      const bool is_split_further = (summand.terms.axes & ~graph_.layout(y).axis_set()) == 0;
      if (clock_ <= summand.deadline || !is_split_further) return false;
      sum.finished =
          plus(sum.finished, reduced(builder_, summand.terms, graph_.layout(y), graph_.dtype(y)));
      return true;
    });
    sums_[y] = std::move(sum);
    return has_merged;
  }

  // ---- Inside a loop

  // Whether `x` is one of the `allowed` carries, and has a single reader.
  bool is_open(ValueId x, const std::vector<bool>& allowed) const {
    const Node& node = graph_.producer(x);
    if (!node.is(ops::parameter) || uses_[x] != 1) return false;
    const int64_t index = node.attrs.integer("index");
    return index < std::ssize(allowed) && allowed[index];
  }

  // Gives `kept` the axes along which the sum has terms, and `layout` is whole. Returns false if
  // the two are on different meshes.
  bool add_spare_axes(Unreduced& kept, const Sum& sum, const Layout& layout) const {
    for (const Summand& summand : sum.summands) {
      const Unreduced& terms = summand.terms;
      if (result_.layout(terms.value).mesh != layout.mesh) return false;
      kept = {kNoValue, kept.axes | (terms.axes & ~layout.axis_set()), terms.source, terms.reason};
    }
    return true;
  }

  // All of the sum but its carry, as values that hold terms along exactly these axes.
  Values terms_along(AxisSet axes, const Sum& sum, const Layout& layout, DType dtype) {
    Values parts;
    for (const Summand& summand : sum.summands) {
      parts.push_back(reduced(builder_, summand.terms, layout, dtype, axes));
    }
    if (sum.finished != kNoValue) {
      parts.push_back(as_terms(builder_, converted(builder_, sum.finished, dtype), axes));
    }
    return parts;
  }

  // The gradient of a weight that is sliced, such as a fused q, k and v, is a concatenation.
  void join_pieces(const Node& node, Values operands) {
    const ValueId y = node.results[0];
    const Layout& layout = graph_.layout(y);
    std::vector<Sum> pieces;
    Unreduced whole;
    for (size_t i = 0; i < operands.size(); ++i) {
      pieces.push_back(operand_sum(node.operands[i], operands[i], false));
      if (!add_spare_axes(whole, pieces[i], layout)) return;
    }
    if (whole.axes == 0) return;
    const DType dtype = accumulator_of(graph_.dtype(y));
    for (size_t i = 0; i < operands.size(); ++i) {
      const Layout& wanted = graph_.layout(node.operands[i]);
      operands[i] = total_of(kNoValue, terms_along(whole.axes, pieces[i], wanted, dtype));
    }
    builder_.set_source(node.source);
    whole.value = builder_.emit(ops::update_slice, operands, node.attrs, layout);
    start_sum(y, std::move(whole));
  }

  // Makes `carry` an accumulator, if `y` is its successor and the sum has terms that can stay.
  // `update` joins it with this trip's terms, which are in the layout `wanted`.
  template <class Update>
  void make_accumulator(ValueId carry, ValueId y, const Sum& sum, const Layout& wanted,
                        const Update& update) {
    const int64_t index = result_.producer(carry).attrs.integer("index");
    const Layout& layout = result_.layout(carry);
    // A finished value would go to one device alone, and what it cancels would grow on the others.
    if (graph_.outputs()[index] != y || uses_[y] != 1 || sum.finished != kNoValue) return;
    Unreduced next;
    if (!add_spare_axes(next, sum, layout) || wanted.mesh != layout.mesh || next.axes == 0) return;

    const DType dtype = accumulator_of(result_.dtype(carry));
    const Values parts = terms_along(next.axes, sum, wanted, dtype);
    builder_.set_source(graph_.producer(y).source);
    const ValueId input = result_.add_input({dtype, result_.shape(carry)});
    result_.set_layout(input, layout);
    next.value = update(input, parts);
    next.reason += ", added up over the trips of a loop";
    accumulators_[index] = {std::move(next), input};
  }

  ValueId total_of(ValueId total, const Values& parts) {
    for (ValueId part : parts) total = plus(total, part);
    return total;
  }

  void accumulate(ValueId y) {
    const Sum& sum = sums_.at(y);
    if (sum.carry == kNoValue) return;
    make_accumulator(sum.carry, y, sum, graph_.layout(y),
                     [&](ValueId input, const Values& parts) { return total_of(input, parts); });
  }

  void stack_row(const Node& node, Values operands) {
    const Sum* row = sum_of(node.operands[1]);
    if (row == nullptr || row->carry != kNoValue || node.attrs.text("combiner") != "set" ||
        !is_open(node.operands[0], may_stack_)) {
      return;
    }
    const ValueId y = node.results[0];
    make_accumulator(operands[0], y, *row, graph_.layout(node.operands[1]),
                     [&](ValueId input, const Values& parts) {
                       operands[0] = input;
                       operands[1] = total_of(kNoValue, parts);
                       return builder_.emit(ops::scatter, operands, node.attrs, graph_.layout(y));
                     });
  }

  // ---- Around a loop

  // An accumulator goes on from the terms of an earlier one, as in a loop that follows another.
  ValueId initial_terms(ValueId x, ValueId copy, DType dtype, AxisSet axes) {
    const Sum* sum = sum_of(x);
    if (sum != nullptr && sum->summands.size() == 1 && sum->finished == kNoValue &&
        sum->carry == kNoValue) {
      const Unreduced& terms = sum->summands[0].terms;
      if (terms.axes == axes && result_.layout(terms.value) == graph_.layout(x))
        return converted(builder_, terms.value, dtype);
    }
    return as_terms(builder_, converted(builder_, copy, dtype), axes);
  }

  // A stack is otherwise better reduced row by row, since those exchanges overlap with the loop.
  Values visit_loop(const Node& node, Values operands) {
    const int64_t trips = node.attrs.integer("trips");
    const bool may_run = trips > 0 || is_unbounded(node) || trips == kWhileOverflowing;
    std::vector<bool> may_stack;
    for (ValueId y : node.results) may_stack.push_back(may_run && is_accumulated_[y]);
    Deferrer inner(*node.attrs.get<Region>("body"), may_run ? node.results.size() : 0,
                   std::move(may_stack));
    const Region body = std::make_shared<const Graph>(inner.run());

    for (const auto& [carry, accumulator] : inner.accumulators_) {
      const DType dtype = body->dtype(body->inputs()[carry]);
      operands[carry] =
          initial_terms(node.operands[carry], operands[carry], dtype, accumulator.next.axes);
    }
    std::vector<Layout> layouts;
    for (ValueId y : node.results) layouts.push_back(graph_.layout(y));
    Values results = builder_.emit(ops::repeat, operands, node.attrs.with("body", body),
                                   body->types(body->outputs()), layouts);
    for (const auto& [carry, accumulator] : inner.accumulators_) {
      Unreduced terms = accumulator.next;
      terms.value = results[carry];
      start_sum(node.results[carry], std::move(terms));
      results[carry] = finish(node.results[carry]);
    }
    return results;
  }

  const Graph& graph_;
  const std::vector<bool> may_add_;
  const std::vector<bool> may_stack_;
  const std::vector<bool> is_accumulated_;
  const std::vector<int> uses_;
  Graph result_;
  LocalBuilder builder_;
  int clock_ = 0;
  std::unordered_map<ValueId, Sum> sums_;
  std::map<int64_t, Accumulator> accumulators_;  // by the index of the carry
};

}  // namespace

Graph defer_reductions(const Graph& graph) {
  Graph deferred = Deferrer(graph).run();
  const std::optional<Graph> narrowed = narrow_sums(deferred);
  return narrowed ? Deferrer(*narrowed).run() : std::move(deferred);
}

}  // namespace shardwise::compiler
