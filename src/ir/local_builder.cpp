#include "ir/local_builder.h"

#include "base/dtype.h"

namespace shardwise::ir {

Values LocalBuilder::emit(const Op& op, const Values& operands, const Attrs& attrs,
                          const Types& types, const std::vector<Layout>& layouts) {
  const Values& results = graph_.node(graph_.add(op, operands, attrs, types, source_)).results;
  for (size_t i = 0; i < results.size(); ++i) graph_.set_layout(results[i], layouts[i]);
  return results;
}

ValueId LocalBuilder::emit(const Op& op, const Values& operands, const Attrs& attrs,
                           const Layout& layout) {
  return emit(op, operands, attrs, op.infer(op, graph_.types(operands), attrs), {layout})[0];
}

ValueId LocalBuilder::full(const TensorType& type, double value, const Layout& layout) {
  const auto bits = static_cast<int64_t>(element_bits(type.dtype, value));
  const ValueId scalar =
      emit(ops::constant, {}, {{"dtype", type.dtype}, {"bits", bits}}, Layout{layout.mesh, {}});
  if (type.shape.empty()) return scalar;
  return emit(ops::broadcast, {scalar}, {{"shape", type.shape}, {"dims", Ints{}}}, layout);
}

ValueId LocalBuilder::move(ValueId x, const Layout& layout, AxisSet reduced, Reducer reducer) {
  if (reduced == 0) {
    if (graph_.layout(x) == layout) return x;
    if (covers(graph_.layout(x), layout)) return emit(ops::narrow, {x}, {}, layout);
  }
  const std::vector<int> axes = axes_in(reduced);
  return emit(ops::exchange, {x},
              {{"reduced", Ints(axes.begin(), axes.end())}, {"reducer", reducer}}, layout);
}

}  // namespace shardwise::ir
