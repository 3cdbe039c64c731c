#include "ir/builder.h"

namespace shardwise::ir {

const TensorType& Val::type() const { return builder_->graph().type(id_); }
const Node& Val::producer() const { return builder_->graph().producer(id_); }

Vals Builder::wrap(const Values& values) {
  Vals result;
  result.reserve(values.size());
  for (ValueId value : values) result.emplace_back(*this, value);
  return result;
}

Values ids_of(const Vals& values) {
  Values ids;
  ids.reserve(values.size());
  for (const Val& value : values) ids.push_back(value.id());
  return ids;
}

Vals Builder::emit_all(const Op& op, const Vals& operands, const Attrs& attrs) {
  return wrap(graph_.node(graph_.add(op, ids_of(operands), attrs, source_)).results);
}

Val Builder::full(const TensorType& type, double value) {
  const auto bits = static_cast<int64_t>(element_bits(type.dtype, value));
  return broadcast(emit(ops::constant, {}, {{"dtype", type.dtype}, {"bits", bits}}), type.shape,
                   {});
}

Val Builder::indices(const Shape& shape, int64_t axis) {
  return broadcast(emit(ops::iota, {}, {{"length", shape[axis]}}), shape, {axis});
}

Val convert(Val x, DType dtype) {
  return x.dtype() == dtype ? x : x.builder().emit(ops::convert, {x}, {{"dtype", dtype}});
}

Val reshape(Val x, const Shape& shape) {
  return x.shape() == shape ? x : x.builder().emit(ops::reshape, {x}, {{"shape", shape}});
}

Val broadcast(Val x, const Shape& shape, const Ints& dims) {
  if (x.shape() == shape) return x;
  return x.builder().emit(ops::broadcast, {x}, {{"shape", shape}, {"dims", dims}});
}

Val transpose(Val x, const Ints& permutation) {
  if (permutation == sequence(x.rank())) return x;
  return x.builder().emit(ops::transpose, {x}, {{"permutation", permutation}});
}

Val reduce(Val x, const Ints& axes, Reducer reducer) {
  if (axes.empty()) return x;
  return x.builder().emit(ops::reduce, {x}, {{"axes", axes}, {"reducer", reducer}});
}

Val unreduce(Val reduced, const Shape& shape, const Ints& axes) {
  return broadcast(reduced, shape, other_dims(static_cast<int64_t>(shape.size()), axes));
}

Ints other_dims(int64_t rank, const Ints& axes) {
  Ints dims = sequence(rank);
  std::erase_if(dims, [&](int64_t dim) { return contains(axes, dim); });
  return dims;
}

Ints inverse_of(const Ints& permutation) {
  Ints inverse(permutation.size());
  for (int64_t i = 0; i < std::ssize(permutation); ++i) inverse[permutation[i]] = i;
  return inverse;
}

Attrs along_axis(int64_t rank, int64_t axis, const char* bounds) {
  Ints table_dims = sequence(rank);
  table_dims[axis] = -1;
  return {
      {"table_dims", table_dims}, {"index_dims", sequence(rank)}, {"bounds", std::string(bounds)}};
}

Val einsum(Val a, const Ints& lhs, Val b, const Ints& rhs, const Ints& result) {
  return a.builder().emit(ops::dot, {a, b},
                          {{"lhs", lhs}, {"rhs", rhs}, {"result", result}, {"dtype", a.dtype()}});
}

Val full_like(Val x, double value) { return x.builder().full(x.type(), value); }

Val select(Val condition, Val if_true, Val if_false) {
  return condition.builder().emit(ops::select, {condition, if_true, if_false});
}

Val apply(const Op& op, Val x) { return x.builder().emit(op, {x}); }
Val apply(const Op& op, Val a, Val b) { return a.builder().emit(op, {a, b}); }

}  // namespace shardwise::ir
