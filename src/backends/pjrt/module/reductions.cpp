#include "backends/pjrt/module/ops.h"

namespace shardwise::pjrt {
namespace {

Val with_identity_in_padding(const Step& step, const Ints& dims) {
  const Val& x = step.operands[0];
  const auto reducer = step.node.attrs.get<Reducer>("reducer");
  return masked(x, step.from(), dims, identity_of(step.writer, x.dtype(), reducer));
}

// Integers that sort as `x` should: both zeros alike, and any NaN last.
Val sort_key(const Val& x) {
  if (!is_float(x.dtype())) return x.dtype() == DType::Bool ? convert(x, DType::UInt8) : x;
  const Val bits = bitcast(x, signed_like(x.dtype()));
  const Val top = bits_like(bits, highest_bits(bits.dtype()));
  const Val size = bits & top;
  return select(compare(size, "GT", bits_like(bits, highest_bits(x.dtype()))), top,
                select(compare(bits, "LT", 0), apply("negate", size), size));
}

}  // namespace

Val write_reduce(const Step& step) {
  const Ints& axes = step.node.attrs.ints("axes");
  return reduce(with_identity_in_padding(step, axes), axes,
                step.node.attrs.get<Reducer>("reducer"));
}

Val write_cumulative(const Step& step) {
  const int64_t axis = step.node.attrs.integer("axis");
  const auto reducer = step.node.attrs.get<Reducer>("reducer");
  const Val x = with_identity_in_padding(step, {axis});
  Ints window(x.rank(), 1);
  Ints padding(2 * x.shape().size());
  window[axis] = x.shape()[axis];
  padding[2 * axis + step.node.attrs.integer("reverse")] = window[axis] - 1;
  const Val identity = identity_of(step.writer, x.dtype(), reducer);
  return step.writer.emit("reduce_window", {x, identity}, x.type,
                          fmt::format("window_dimensions = {}, padding = {}", array_text(window),
                                      matrix_text(padding, 2)),
                          combiner_region(step.writer, x.dtype(), reducer));
}

// Only top_k has padding along its axis. That gets the lowest key, and a stable sort leaves it
// last.
Vals write_sort(const Step& step) {
  Writer& writer = step.writer;
  const Val& x = step.operands[0];
  const int64_t axis = step.node.attrs.integer("axis");
  const bool descends = step.node.is(ir::ops::top_k) || step.node.attrs.flag("descending");
  const Val key = sort_key(x);
  const Vals operands = {
      masked(key, step.from(), {axis}, identity_of(writer, key.dtype(), Reducer::Max)), x,
      iota(writer, x.shape(), axis) + own_number(writer, begins_of(step.from(), axis), x.shape())};

  Vals pairs;
  for (const Val& operand : operands) {
    for (int side = 0; side < 2; ++side) pairs.push_back(writer.argument({operand.dtype(), {}}));
  }
  writer.open_block();
  const std::string order =
      writer.close_region(pairs, {compare(pairs[0], descends ? "GT" : "LT", pairs[1])});
  const Vals sorted =
      writer.emit_all("stablehlo.sort", operands, types_of(operands),
                      fmt::format("dimension = {} : i64, is_stable = true", axis), order);
  const Shape kept = step.result_type().shape;
  return {slice(sorted[1], Ints(x.rank()), kept), slice(sorted[2], Ints(x.rank()), kept)};
}

}  // namespace shardwise::pjrt
