#include "compiler/splitting/part_writer.h"

#include <algorithm>
#include <string>
#include <utility>

#include "ir/attention.h"
#include "ir/region.h"

namespace shardwise::compiler {

using namespace ir;

void PartWriter::write(const PartWork& work) {
  for (const auto& [id, split] : work.nodes) {
    const Node& node = graph_.node(id);
    if (node.is(ops::parameter)) continue;
    builder_.set_source(node.source);
    const Vals results = part_of(node, split);
    for (size_t i = 0; i < results.size(); ++i)
      give({node.results[i], split.results[i]}, results[i]);
  }
}

Val PartWriter::get(const Need& need) {
  if (const auto found = made_.find(need); found != made_.end()) return found->second;
  const Val whole = made_.at({need.value});
  if (need.share.is_term()) {
    const Val is_first = equal(reduce(row_numbers_, {0}, Reducer::Min), 0);
    return select(broadcast(is_first, whole.shape(), {}), whole, 0);
  }
  const int64_t dim = need.share.dim;
  Ints table_dims = sequence(whole.rank());
  table_dims[dim] = -1;
  give(need, builder_.emit(ops::gather, {whole, indices(whole.shape()[dim], need.share)},
                           {{"table_dims", table_dims},
                            {"index_dims", Ints{dim}},
                            {"bounds", std::string("drop")}}));
  return made_.at(need);
}

// The part's own indices of a dimension that has this length.
Val PartWriter::indices(int64_t length, const Share& rows) {
  const int64_t set = run_.all_rows() * rows.inner;
  const Shape shape = {length / set, run_.part_rows(), rows.inner};
  const auto times = [&](Val numbers, int64_t stride, int64_t dim) {
    return broadcast(numbers * static_cast<double>(stride), shape, {dim});
  };
  Val all = times(row_numbers_, rows.inner, 1);
  if (shape[0] > 1) all = all + times(builder_.indices({shape[0]}, 0), set, 0);
  if (shape[2] > 1) all = all + builder_.indices(shape, 2);
  return reshape(all, {element_count(shape)});
}

Attrs PartWriter::attrs_for(const Node& node, const Share& result) const {
  Attrs attrs = node.attrs;
  if (!result.is_rows()) return attrs;
  const Shape& whole = graph_.shape(node.results[0]);
  for (const auto& [name, value] : node.attrs.entries()) {
    if (name == "shape") attrs = attrs.with(name, run_.shape_of(whole, result));
    if (name == "sharding")
      attrs = attrs.with(name, run_.sharding_of(std::get<Sharding>(value), result));
    if (name != "starts") continue;
    Ints starts = std::get<Ints>(value);
    for (size_t i = result.dim; i < starts.size(); i += whole.size()) {
      starts[i] = starts[i] / run_.all_rows() * run_.part_rows();
    }
    attrs = attrs.with(name, starts);
  }
  return attrs;
}

Vals PartWriter::part_of(const Node& node, const NodeSplit& split) {
  const Share& result = split.results[0];
  if (node.is(ops::iota) && result.is_rows())
    return {indices(node.attrs.integer("length"), result)};
  Vals operands;
  for (size_t i = 0; i < node.operands.size(); ++i) {
    operands.push_back(get({node.operands[i], split.operands[i]}));
  }
  // A term lies as its sum does, which may stay unreduced until the loop ends.
  if (node.is(ops::constrain) && result.is_term()) return operands;
  if (split.body) return part_of_loop(node, split, std::move(operands));
  if (result.is_rows() && (node.is(ops::attention) || node.is(ops::attention_grad))) {
    const AttentionOperands at(graph_, node);
    if (at.key && !at.row_numbers)
      operands.push_back(indices(graph_.shape(node.operands[0])[0], result));
  }
  return builder_.emit_all(*node.op, operands, attrs_for(node, result));
}

// The loop gets the row numbers as one more operand, which is pruned if nothing reads it.
Vals PartWriter::part_of_loop(const Node& node, const NodeSplit& split, Vals operands) {
  const Graph& whole = *node.attrs.get<Region>("body");
  operands.push_back(row_numbers_);
  Graph body;
  Builder builder(body);
  for (size_t i = 0; i < operands.size(); ++i) {
    const bool is_own = i < whole.inputs().size();
    body.add_input(operands[i].type(),
                   !is_own || whole.producer(whole.inputs()[i]).attrs.flag("activation"));
  }
  const Vals inputs = builder.wrap(body.inputs());
  PartWriter writer(whole, run_, inputs.back());
  for (size_t i = 0; i < whole.inputs().size(); ++i) {
    const Shares& shares = i < split.results.size() ? split.results : split.operands;
    writer.give({whole.inputs()[i], shares[i]}, inputs[i]);
  }
  writer.write(split.body->work);
  Vals outputs;
  for (const Need& output : split.body->outputs) outputs.push_back(writer.get(output));
  return builder_.emit_all(ops::repeat, operands,
                           node.attrs.with("body", make_region(std::move(body), outputs)));
}

}  // namespace shardwise::compiler
