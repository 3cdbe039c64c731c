#include "compiler/fingerprint.h"

#include "ir/ops.h"

namespace shardwise::compiler {
namespace {

void add_loop(Hasher& hasher, const ir::Graph& graph, const ir::Node& repeat) {
  const auto add_layouts = [&](const ir::Graph& of, const ir::Values& values) {
    for (ir::ValueId value : values) hasher.add(of.has_layout(value) ? of.layout(value).hash() : 0);
  };
  const ir::Graph& body = *repeat.attrs.get<ir::Region>("body");
  hasher.add(repeat.attrs.integer("trips"));
  body.hash_into(hasher);
  add_layouts(graph, repeat.operands);
  for (const ir::Node& node : body.nodes()) {
    hasher.add(node.source.hash()).add(node.reason);
    add_layouts(body, node.results);
    if (node.is(ir::ops::repeat)) add_loop(hasher, body, node);
  }
}

}  // namespace

Digest fingerprint_of(const ir::Graph& graph, const ir::Node& repeat) {
  Hasher hasher;
  add_loop(hasher, graph, repeat);
  return hasher.digest();
}

}  // namespace shardwise::compiler
