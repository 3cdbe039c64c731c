#include "compiler/sharding/unreduced.h"

#include <algorithm>
#include <cmath>

#include "base/dtype.h"
#include "base/lists.h"
#include "compiler/rewrite.h"
#include "compiler/sharding/placement.h"

namespace shardwise::compiler {
namespace {

using namespace ir;

// A dimension with one entry for each device along `axes`.
Cuts one_each(const Mesh& mesh, AxisSet axes) {
  return Cuts::even(mesh, axes_in(axes), part_count(mesh, axes_in(axes)));
}

Layout stacked(Layout layout, AxisSet axes) {
  layout.dims.insert(layout.dims.begin(), one_each(layout.mesh, axes));
  return layout;
}

// Each device's own entry of a tensor whose first dimension is cut by `one_each`.
ValueId own_entry(LocalBuilder& builder, ValueId stack) {
  Layout layout = builder.graph().layout(stack);
  layout.dims.erase(layout.dims.begin());
  return builder.emit(ops::reduce, {stack}, {{"axes", Ints{0}}, {"reducer", Reducer::Sum}}, layout);
}

// Any other scale may be infinite, or zero as a divisor. Terms of both signs would then give NaN.
bool is_ordinary_constant(const Graph& graph, ValueId x) {
  const Node& node = graph.producer(x);
  const Node& scalar = node.is(ops::broadcast) ? graph.producer(node.operands[0]) : node;
  return scalar.is(ops::constant) &&
         std::isnormal(element_value(graph.dtype(x), scalar.attrs.integer("bits")));
}

bool is_zero(const Graph& graph, ValueId x) {
  const Node& node = graph.producer(x);
  if (node.is(ops::constant)) return node.attrs.integer("bits") == 0;
  const bool keeps_zeros = node.op->has(kView) || node.is(ops::convert) || node.is(ops::copy);
  return keeps_zeros && is_zero(graph, node.operands[0]);
}

}  // namespace

bool tiles(const Layout& layout, const Shape& shape) {
  return std::ranges::equal(layout.dims, shape, &Cuts::tiles);
}

AxisSet reduced_axes(const Node& node, Reducer reducer) {
  if (!node.is(ops::exchange) || node.attrs.get<Reducer>("reducer") != reducer) return 0;
  const Ints& axes = node.attrs.ints("reduced");
  return set_of({axes.begin(), axes.end()});
}

bool only_moves(const Node& node) {
  return node.is(ops::narrow) || node.is(ops::copy) ||
         (node.is(ops::exchange) && node.attrs.ints("reduced").empty());
}

bool is_linear_in(const Graph& graph, const Node& node, size_t operand) {
  if (only_moves(node) || node.is(ops::transpose) || node.is(ops::reshape)) return true;
  if (node.is(ops::broadcast)) {  // StableHLO adds dimensions of length 1 in this way
    return element_count(graph.shape(node.results[0])) ==
           element_count(graph.shape(node.operands[0]));
  }
  if (!is_float(graph.dtype(node.operands[operand]))) return false;
  if (node.is(ops::convert)) return is_float(graph.dtype(node.results[0]));
  const bool scales = node.is(ops::multiply) || (node.is(ops::divide) && operand == 0);
  return node.is(ops::negate) ||
         (scales && is_ordinary_constant(graph, node.operands[1 - operand]));
}

std::vector<bool> accumulated_values(const Graph& body, size_t carries) {
  std::vector<bool> is_accumulated(body.value_count());
  if (carries == 0) return is_accumulated;
  // A shard_like reads only the layout of its model.
  std::vector<int> reads = use_counts(body);
  for (const Node& node : body.nodes()) {
    if (node.is(ops::shard_like)) --reads[node.operands[1]];
  }
  std::vector<bool> holds_carry(body.value_count());
  for (size_t i = 0; i < carries; ++i) holds_carry[body.inputs()[i]] = true;
  for (const Node& node : body.nodes()) {
    const auto passes = [&](size_t i) {
      return holds_carry[node.operands[i]] && reads[node.operands[i]] == 1;
    };
    if (node.is(ops::add)) holds_carry[node.results[0]] = passes(0) || passes(1);
    if (node.op->has(kMarker)) holds_carry[node.results[0]] = passes(0);
  }

  for (size_t i = 0; i < carries; ++i) {
    const ValueId next = body.outputs()[i];
    is_accumulated[next] = holds_carry[next] && reads[next] == 1;
  }
  for (NodeId id = body.node_count(); id-- > 0;) {
    const Node& node = body.node(id);
    for (size_t i = 0; is_accumulated[node.results[0]] && i < node.operands.size(); ++i) {
      const bool passes = node.is(ops::add) || node.is(ops::subtract) ||
                          node.is(ops::update_slice) ||
                          (node.op->has(kMarker) ? i == 0 : is_linear_in(body, node, i));
      if (passes && reads[node.operands[i]] == 1) is_accumulated[node.operands[i]] = true;
    }
  }
  return is_accumulated;
}

ValueId converted(LocalBuilder& builder, ValueId x, DType dtype) {
  const Graph& graph = builder.graph();
  if (graph.dtype(x) == dtype) return x;
  return builder.emit(ops::convert, {x}, {{"dtype", dtype}}, graph.layout(x));
}

DType wider_of(DType a, DType b) {
  if (a == b) return a;
  return accumulator_of(size_of(a) >= size_of(b) ? a : b);
}

std::optional<ValueId> viewed(LocalBuilder& builder, ValueId terms, const Graph& graph,
                              const Node& view) {
  const Layout& held = builder.graph().layout(terms);
  const Shape& from = graph.shape(view.operands[0]);
  const Shape& to = graph.shape(view.results[0]);
  if (held == graph.layout(view.operands[0])) {
    const Layout& layout = graph.layout(view.results[0]);
    if (layout.axis_set() == held.axis_set() && tiles(layout, to)) {
      return builder.emit(*view.op, {terms}, view.attrs, layout);
    }
  }
  const FactorRule rule = view.op->factors(graph, view);
  Placement placement(rule, held.mesh);
  placement.follow(rule.operands[0], from, held, Placement::Scope::Free);
  const Layout layout = placement.layout_of(rule.results[0], to);
  if (placement.layout_of(rule.operands[0], from) != held || !tiles(layout, to)) return {};
  return builder.emit(*view.op, {terms}, view.attrs, layout);
}

ValueId reduced(LocalBuilder& builder, const Unreduced& terms, const Layout& layout, DType dtype,
                AxisSet kept) {
  Graph& graph = builder.graph();
  builder.set_source(terms.source);
  const auto move = [&](ValueId x, const Layout& to) {
    const ValueId moved = builder.move(x, to, terms.axes & ~kept, terms.reducer);
    if (moved != x && graph.producer(moved).is(ops::exchange)) {
      graph.set_reason(graph.producer_id(moved), terms.reason);
    }
    return moved;
  };
  const Layout& held = graph.layout(terms.value);
  const AxisSet apart = terms.axes & kept;
  ValueId sum = kNoValue;
  if (apart == 0 || (apart == terms.axes && covers(held, layout))) {
    sum = move(terms.value, layout);
  } else {
    // An exchange takes devices with equal boxes for copies of each other. A leading dimension
    // tells it that they are not.
    const Shape& shape = graph.shape(terms.value);
    Ints dims = sequence(std::ssize(shape) + 1);
    dims.erase(dims.begin());
    const Shape stack = joined(Shape{part_count(held.mesh, axes_in(apart))}, shape);
    sum = builder.emit(ops::broadcast, {terms.value}, {{"shape", stack}, {"dims", dims}},
                       stacked(held, apart));
    sum = move(sum, stacked(layout, apart));
    sum = own_entry(builder, converted(builder, sum, accumulator_of(graph.dtype(sum))));
  }
  return as_terms(builder, converted(builder, sum, dtype), kept & ~apart);
}

ValueId as_terms(LocalBuilder& builder, ValueId x, AxisSet axes) {
  const Graph& graph = builder.graph();
  if (axes == 0 || is_zero(graph, x)) return x;
  const Layout& layout = graph.layout(x);
  const Layout scalar{layout.mesh, {}};
  const ValueId places = builder.emit(
      ops::iota, {}, {{"length", part_count(layout.mesh, axes_in(axes))}}, stacked(scalar, axes));
  ValueId is_first = builder.emit(
      ops::equal, {own_entry(builder, places), builder.full({DType::Int64, {}}, 0, scalar)}, {},
      scalar);
  if (!graph.shape(x).empty()) {
    is_first = builder.emit(ops::broadcast, {is_first},
                            {{"shape", graph.shape(x)}, {"dims", Ints{}}}, layout);
  }
  return builder.emit(ops::select, {is_first, x, builder.full(graph.type(x), 0, layout)}, {},
                      layout);
}

}  // namespace shardwise::compiler
