#include "compiler/expand.h"

#include <algorithm>

#include "compiler/precedence.h"
#include "compiler/rewrite.h"
#include "ir/builder.h"

namespace shardwise::compiler {

using namespace ir;

std::optional<Graph> expand(const Graph& graph, const Target& target) {
  const Precedence precedence(graph);
  const auto must_decompose = [&](const Node& node) {
    if (node.op->decompose == nullptr) return false;
    if (!target.has_kernel(graph, node)) return true;
    const FactorRule rule = node.op->factors(graph, node);
    Placement placement(rule, graph.layout(node.results[0]).mesh);
    precedence.follow_operands(placement, node, rule);
    return placement.splits(Factor::Kind::Decomposed);
  };
  if (std::none_of(graph.nodes().begin(), graph.nodes().end(), must_decompose)) return std::nullopt;

  Graph result;
  Builder builder(result);
  rewrite(graph, result, [&](const Node& node, const Values& operands) {
    if (!must_decompose(node)) return copy_node(graph, result, node, operands);
    builder.set_source(node.source);
    return ids_of(node.op->decompose(builder, builder.wrap(operands), node.attrs));
  });
  return result;
}

}  // namespace shardwise::compiler
