#include "ir/printer.h"

#include <fmt/format.h>

#include "base/dtype.h"
#include "ir/ops.h"

namespace shardwise::ir {
namespace {

struct AttrText {
  std::string operator()(int64_t value) const { return std::to_string(value); }
  std::string operator()(double value) const {
    const std::string text = fmt::format("{}", value);
    return text.find_first_of(".en") == std::string::npos ? text + ".0" : text;
  }
  std::string operator()(const std::string& text) const { return fmt::format("\"{}\"", text); }
  std::string operator()(const Ints& list) const {
    return fmt::format("[{}]", fmt::join(list, ","));
  }
  std::string operator()(DType dtype) const { return std::string(name_of(dtype)); }
  std::string operator()(Reducer reducer) const { return std::string(name_of(reducer)); }
  std::string operator()(const Region& region) const { return "{\n" + to_string(*region) + "}"; }
  std::string operator()(const Sharding& sharding) const {
    std::vector<std::string> entries;
    entries.reserve(sharding.shape().size());
    for (size_t dim = 0; dim < sharding.shape().size(); ++dim) {
      entries.push_back(
          sharding.spec()[dim].any
              ? "?"
              : to_string(sharding.layout().dims[dim], sharding.mesh(), sharding.shape()[dim]));
    }
    return fmt::format("<{}>", fmt::join(entries, ", "));
  }
};

std::string attrs_text(const Node& node) {
  if (node.is(ops::constant)) {
    const DType dtype = node.attrs.get<DType>("dtype");
    const double value = element_value(dtype, node.attrs.integer("bits"));
    if (dtype == DType::Float32) return fmt::format(" {}", static_cast<float>(value));
    return fmt::format(" {}", value);
  }
  if (node.is(ops::parameter) || node.attrs.entries().empty()) return "";
  std::vector<std::string> entries;
  for (const auto& [name, value] : node.attrs.entries()) {
    entries.push_back(fmt::format("{}={}", name, std::visit(AttrText{}, value)));
  }
  return fmt::format(" {{{}}}", fmt::join(entries, " "));
}

}  // namespace

std::string to_string(const Graph& graph) {
  std::string text;
  for (const Node& node : graph.nodes()) {
    text += fmt::format("%{} = {}", fmt::join(node.results, ", %"), node.op->name);
    for (ValueId operand : node.operands) text += fmt::format(" %{}", operand);
    text += attrs_text(node);
    for (ValueId result : node.results) {
      text += (result == node.results[0] ? " : " : ", ") + to_string(graph.type(result));
      if (graph.has_layout(result))
        text += " " + to_string(graph.layout(result), graph.shape(result));
    }
    text += "\n";
  }
  text += "return";
  for (ValueId output : graph.outputs()) text += fmt::format(" %{}", output);
  return text + "\n";
}

}  // namespace shardwise::ir
