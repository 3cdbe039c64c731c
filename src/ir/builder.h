#pragma once

#include <vector>

#include "base/dtype.h"
#include "ir/graph.h"
#include "ir/ops.h"

namespace shardwise::ir {

// A value of the graph that a Builder is extending, so that rules can be written as formulas.
class Val {
 public:
  Val(Builder& builder, ValueId id) : builder_(&builder), id_(id) {}

  Builder& builder() const { return *builder_; }
  ValueId id() const { return id_; }
  const TensorType& type() const;
  const Shape& shape() const { return type().shape; }
  DType dtype() const { return type().dtype; }
  int64_t rank() const { return type().rank(); }
  const Node& producer() const;

 private:
  Builder* builder_;
  ValueId id_;
};

using Vals = std::vector<Val>;

// Appends nodes to a graph, all with the current source.
class Builder {
 public:
  explicit Builder(Graph& graph) : graph_(graph) {}
  virtual ~Builder() = default;
  Builder(const Builder&) = delete;
  Builder& operator=(const Builder&) = delete;

  Graph& graph() const { return graph_; }
  Source source() const { return source_; }
  void set_source(Source source) { source_ = source; }
  Vals wrap(const Values& values);

  // Every node goes through here, so a subclass can rewrite nodes as they are made.
  virtual Vals emit_all(const Op& op, const Vals& operands, const Attrs& attrs);

  Val emit(const Op& op, const Vals& operands, const Attrs& attrs = {}) {
    return emit_all(op, operands, attrs)[0];
  }

  Val full(const TensorType& type, double value);

  // Each element's int64 index along `axis`.
  Val indices(const Shape& shape, int64_t axis);

 private:
  Graph& graph_;
  Source source_;
};

Values ids_of(const Vals& values);

// These add no node where the result would be the operand.
Val convert(Val x, DType dtype);
Val reshape(Val x, const Shape& shape);
Val broadcast(Val x, const Shape& shape, const Ints& dims);
Val transpose(Val x, const Ints& permutation);
Val reduce(Val x, const Ints& axes, Reducer reducer = Reducer::Sum);

// Repeats the result of reducing `axes` of `shape` along them.
Val unreduce(Val reduced, const Shape& shape, const Ints& axes);

// The dimensions of a tensor of that rank that are not among `axes`.
Ints other_dims(int64_t rank, const Ints& axes);

Ints inverse_of(const Ints& permutation);

// The attributes of a gather whose indices have the table's rank, and pick along `axis`.
Attrs along_axis(int64_t rank, int64_t axis, const char* bounds);

Val einsum(Val a, const Ints& lhs, Val b, const Ints& rhs, const Ints& result);
Val full_like(Val x, double value);
Val select(Val condition, Val if_true, Val if_false);
Val apply(const Op& op, Val x);
Val apply(const Op& op, Val a, Val b);

inline Val operator-(Val x) { return apply(ops::negate, x); }
inline Val operator+(Val a, Val b) { return apply(ops::add, a, b); }
inline Val operator-(Val a, Val b) { return apply(ops::subtract, a, b); }
inline Val operator*(Val a, Val b) { return apply(ops::multiply, a, b); }
inline Val operator/(Val a, Val b) { return apply(ops::divide, a, b); }
inline Val operator&(Val a, Val b) { return apply(ops::bit_and, a, b); }
inline Val operator+(Val a, double b) { return a + full_like(a, b); }
inline Val operator-(Val a, double b) { return a - full_like(a, b); }
inline Val operator-(double a, Val b) { return full_like(b, a) - b; }
inline Val operator*(Val a, double b) { return a * full_like(a, b); }
inline Val operator/(Val a, double b) { return a / full_like(a, b); }

inline Val equal(Val a, Val b) { return apply(ops::equal, a, b); }
inline Val equal(Val a, double b) { return equal(a, full_like(a, b)); }
inline Val select(Val condition, double a, Val b) { return select(condition, full_like(b, a), b); }
inline Val select(Val condition, Val a, double b) { return select(condition, a, full_like(a, b)); }

}  // namespace shardwise::ir
