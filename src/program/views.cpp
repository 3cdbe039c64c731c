#include "program/views.h"

#include "ir/ops.h"
#include "ir/relabel.h"
#include "ir/reshape_groups.h"
#include "program/program.h"

namespace shardwise {
namespace {

using ir::ValueId;
namespace ops = ir::ops;

LocalView dense_view(const ir::Graph& graph, ValueId value, int position) {
  LocalView view{graph.dtype(value), graph.shape(value), graph.layout(value).box(position)};
  view.strides = dense_strides(extents(view.box));
  return view;
}

// Dimensions that are merged are contiguous: lowering copies an operand whose are not.
Ints reshaped_strides(const LocalView& from, const Shape& shape, const Box& box) {
  Ints strides = dense_strides(extents(box));
  for (const ir::ReshapeGroup& group : ir::reshape_groups(from.shape, shape)) {
    int64_t stride = from.strides[group.from.back()];
    for (size_t i = group.to.size(); i-- > 0;) {
      strides[group.to[i]] = stride;
      stride *= box[group.to[i]].size();
    }
  }
  return strides;
}

// Gives the strides of the node's result, whose box is not empty, and moves `first` to its first
// element.
Ints strides_through(const ir::Node& node, const LocalView& from, const Shape& shape,
                     const Box& box, int64_t& first) {
  if (node.is(ops::relabel)) return from.strides;
  if (node.is(ops::reshape)) return reshaped_strides(from, shape, box);
  Ints strides(box.size());
  if (node.is(ops::broadcast)) {
    const Ints& dims = node.attrs.ints("dims");
    for (size_t i = 0; i < dims.size(); ++i) {
      if (from.box[i].size() == box[dims[i]].size()) strides[dims[i]] = from.strides[i];
    }
    return strides;
  }
  for (size_t dim = 0; dim < box.size(); ++dim) {
    if (node.is(ops::transpose)) {
      strides[dim] = from.strides[node.attrs.ints("permutation")[dim]];
      continue;
    }
    // The result's index i is the operand's start + i * step.
    int64_t start = 0;
    int64_t step = 1;
    if (node.is(ops::slice)) {
      start = node.attrs.ints("starts")[dim];
      step = shape[dim] > 1 ? node.attrs.ints("steps")[dim] : 1;
    } else if (node.is(ops::reverse) && contains(node.attrs.ints("axes"), dim)) {
      start = shape[dim] - 1;
      step = -1;
    }
    first += (start + box[dim].begin * step - from.box[dim].begin) * from.strides[dim];
    strides[dim] = from.strides[dim] * step;
  }
  return strides;
}

}  // namespace

ValueId base_of(const ir::Graph& graph, ValueId value) {
  while (graph.producer(value).op->has(ir::kView)) value = graph.producer(value).operands[0];
  return value;
}

bool is_dense(const ir::Graph& graph, ValueId value) {
  while (graph.producer(value).is(ops::reshape) || graph.producer(value).is(ops::relabel)) {
    value = graph.producer(value).operands[0];
  }
  return !graph.producer(value).op->has(ir::kView);
}

LocalView view_of(const ir::Graph& graph, ValueId value, int position) {
  ir::Values chain;
  for (; graph.producer(value).op->has(ir::kView); value = graph.producer(value).operands[0]) {
    chain.push_back(value);
  }
  LocalView view = dense_view(graph, value, position);
  for (auto next = chain.rbegin(); next != chain.rend(); ++next) {
    Box box = graph.layout(*next).box(position);
    int64_t first = 0;
    view.strides = element_count(box) == 0 ? dense_strides(extents(box))
                                           : strides_through(graph.producer(*next), view,
                                                             graph.shape(*next), box, first);
    view.offset += first * size_of(view.dtype);
    view.shape = graph.shape(*next);
    view.box = std::move(box);
  }
  return view;
}

LocalView locate(const Program& program, ValueId value, int position) {
  const ir::Graph& graph = program.graph;
  LocalView view = view_of(graph, value, position);
  const ValueId base = base_of(graph, value);
  const Storage& storage = program.storage[base];
  view.block = storage.kind;
  if (storage.kind == Storage::Kind::Temporary) {
    view.offset += program.classes[program.class_of[position]].offsets[storage.index];
  } else if (storage.kind == Storage::Kind::Input || storage.kind == Storage::Kind::Output) {
    view.index = storage.index;
  } else if (graph.producer(base).is(ops::iota)) {
    view.offset += graph.layout(base).box(position)[0].begin * size_of(view.dtype);
  } else {
    view.offset += storage.index;
  }
  return view;
}

}  // namespace shardwise
