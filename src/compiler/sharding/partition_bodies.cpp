#include "compiler/sharding/partition_bodies.h"

#include <memory>
#include <unordered_map>

#include "compiler/fingerprint.h"
#include "compiler/rewrite.h"
#include "compiler/sharding/lay_out.h"
#include "compiler/sharding/partition.h"
#include "ir/ops.h"

namespace shardwise::compiler {

using namespace ir;

Graph partition_bodies(const Graph& graph, const Mesh& mesh, const Target& target,
                       const LaidOutRewrite& then) {
  const auto partitioned = [&](const Node& repeat) {
    Request request = body_request(graph, repeat, mesh);
    if (!request.graph.has_layout(request.graph.inputs()[0])) {
      const Graph body = lay_out(request, target);
      request.graph = partition_body(then ? then(request, body) : body, target.platform, repeat);
    }
    return std::make_shared<const Graph>(partition_bodies(request.graph, mesh, target, then));
  };
  Graph result;
  std::unordered_map<Digest, Region, DigestHash> bodies;
  rewrite(graph, result, [&](const Node& node, const Values& operands) {
    if (!node.is(ops::repeat)) return copy_node(graph, result, node, operands);
    Region& body = bodies[fingerprint_of(graph, node)];
    if (!body) body = partitioned(node);
    Node loop = node;
    loop.attrs = node.attrs.with("body", body);
    return copy_node(graph, result, loop, operands);
  });
  return result;
}

}  // namespace shardwise::compiler
