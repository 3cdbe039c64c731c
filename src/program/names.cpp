#include "program/names.h"

#include <fmt/core.h>

#include "ir/grouped.h"
#include "ir/ops.h"

namespace shardwise {
namespace {

namespace ops = ir::ops;

void complete(std::vector<std::string>& names, size_t count, std::string_view kind) {
  names.resize(count);
  for (size_t i = 0; i < count; ++i) {
    if (names[i].empty()) names[i] = fmt::format("{} {}", kind, i);
  }
}

bool passes_on(const ir::Node& node) {
  return node.op->has(ir::kView) || node.is(ops::convert) || node.is(ops::copy) ||
         node.is(ops::exchange) || node.is(ops::gather);
}

}  // namespace

PortNames complete_names(const Program& program, PortNames names) {
  complete(names.inputs, program.inputs.size(), "input");
  complete(names.outputs, program.outputs.size(), "output");
  return names;
}

std::string input_behind(const ir::Graph& graph, ir::ValueId value,
                         const std::vector<std::string>& inputs) {
  const ir::Node* node = &graph.producer(value);
  bool is_looked_up = false;
  for (; passes_on(*node); node = &graph.producer(node->operands[0])) {
    is_looked_up = is_looked_up || node->is(ops::gather);
  }
  if (!node->is(ops::parameter)) return {};
  const std::string& name = inputs[node->attrs.integer("index")];
  return is_looked_up && !name.empty() ? name + "[...]" : name;
}

std::vector<std::string> body_inputs(const ir::Graph& graph, const Instruction& repeat,
                                     const std::vector<std::string>& inputs) {
  // A carry is its operand only in the first trip.
  std::vector<std::string> names(repeat.results.size());
  for (size_t i = names.size(); i < repeat.operands.size(); ++i) {
    names.push_back(input_behind(graph, repeat.operands[i], inputs));
  }
  return names;
}

std::string origin_of(const ir::Graph& graph, ir::ValueId value,
                      const std::vector<std::string>& inputs) {
  const ir::Node& node = graph.producer(value);
  std::string input = input_behind(graph, value, inputs);
  std::string_view op = node.op->name;
  if (node.is(ops::gather) && !input.empty()) return input;
  if (node.is(ops::dot)) op = "matmul";
  if (node.is(ops::convert)) op = "cast";
  if (node.is(ops::repeat)) op = "loop";
  if (node.is(ops::grouped_dot) || node.is(ops::grouped_outer)) op = "grouped matmul";
  if (node.is(ops::ragged_exchange)) op = "all_to_all";
  if (node.is(ops::exchange)) op = exchange_of(graph, node).kind();
  if (node.is(ops::reduce)) op = name_of(node.attrs.get<Reducer>("reducer"));
  return input.empty() ? std::string(op) : fmt::format("{} of {}", op, input);
}

}  // namespace shardwise
