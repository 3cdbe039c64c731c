#include "compiler/sharding/sequence/split_keys.h"

#include <optional>

#include "ir/attention.h"

namespace shardwise::compiler {
namespace {

using namespace ir::attention_factor;

std::optional<Cuts> cuts_of_keys(const ir::Graph& graph, const ir::Node& node,
                                 const Placement& placement) {
  if (!ir::is_attention(node) || placement.cuts(kKey)) return std::nullopt;
  const std::optional<Cuts>& queries = placement.cuts(kQuery);
  const Shape& shape = graph.shape(node.operands[1]);
  const Layout& held = graph.layout(node.operands[1]);
  const Cuts& keys = held.dims[2];
  const bool is_one_mesh = held.mesh == placement.mesh();
  if (!queries || !keys.is_split() || element_count(shape) == 0 ||
      element_count(graph.shape(node.operands[0])) == 0 ||
      (is_one_mesh && (keys.axis_set() & queries->axis_set()) == 0)) {
    return std::nullopt;
  }
  if (is_one_mesh && keys.axes() == queries->axes()) return keys;
  return queries->tiles(shape[2]) ? *queries
                                  : Cuts::even(placement.mesh(), queries->axes(), shape[2]);
}

}  // namespace

void follow_split_keys(const ir::Graph& graph, const ir::Node& node, Placement& placement) {
  if (const std::optional<Cuts> cuts = cuts_of_keys(graph, node, placement)) {
    placement.match(ir::dims_of({kKey}), {placement.mesh(), {*cuts}});
  }
}

void keep_keys_split(const ir::Graph& graph, const ir::Node& node, ir::FactorRule& rule,
                     Placement& placement) {
  if (!cuts_of_keys(graph, node, placement)) return;
  follow_split_keys(graph, node, placement);
  rule.factors[kQuery].kind = rule.factors[kKey].kind = ir::Factor::Kind::Combined;
  if (const std::optional<size_t> mask = ir::AttentionOperands(graph, node).mask) {
    rule.operands[*mask][3].factor = ir::kWhole;
  }
}

}  // namespace shardwise::compiler
