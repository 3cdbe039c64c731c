#include "compiler/lowered.h"

#include <algorithm>
#include <unordered_map>
#include <utility>

#include "compiler/debug.h"
#include "compiler/fingerprint.h"
#include "compiler/scheduling/lower.h"
#include "compiler/scheduling/recompute.h"
#include "compiler/sharding/defer_reductions.h"
#include "compiler/sharding/lay_out.h"
#include "compiler/sharding/partition.h"
#include "compiler/sharding/partition_bodies.h"
#include "compiler/splitting/split_products.h"
#include "ir/ops.h"
#include "ir/verifier.h"

namespace shardwise::compiler {
namespace {

using ir::Graph;
using ir::ValueId;

constexpr int64_t kPackedAlignment = 8;

constexpr size_t kMaxPartSizes = 4;
constexpr int64_t kSmallestPart = 1024;
constexpr int64_t kNegligiblePart = 8;  // the inputs and outputs are this many times larger

// The value's layout, spelled as in the annotation that it comes from, if there is one.
Layout spelled_layout(const Graph& graph, const std::vector<Input>& inputs, ValueId value) {
  while (graph.producer(value).is(ir::ops::shard_like)) value = graph.producer(value).operands[1];
  const ir::Node& node = graph.producer(value);
  std::optional<Sharding> asked;
  if (node.is(ir::ops::parameter)) asked = inputs[node.attrs.integer("index")].sharding;
  if (node.is(ir::ops::constrain)) asked = node.attrs.get<Sharding>("sharding");
  return as_spelled(graph.layout(value), asked);
}

void describe_ports(Program& program, const Graph& graph, const std::vector<Input>& inputs) {
  for (size_t i = 0; i < inputs.size(); ++i) {
    const ValueId value = graph.inputs()[i];
    program.inputs.push_back({graph.type(value), spelled_layout(graph, inputs, value)});
    if (!inputs[i].packed) continue;
    program.inputs.back().packed_offset = program.packed_bytes;
    program.packed_bytes +=
        ceil_div(graph.type(value).bytes(), kPackedAlignment) * kPackedAlignment;
  }
  for (ValueId value : graph.outputs()) {
    program.outputs.push_back({graph.type(value), spelled_layout(graph, inputs, value)});
  }
  for (int i = 0; i < std::ssize(inputs); ++i) {
    if (const std::optional<int>& heir = inputs[i].donated_to) program.outputs[*heir].donor = i;
    const std::optional<int>& taker = inputs[i].offered_to;
    if (taker && program.outputs[*taker].layout == program.inputs[i].layout) {
      program.outputs[*taker].donor = i;
    }
  }
}

int64_t widest_product_in(const Program& program) {
  int64_t bytes = widest_product(program.graph);
  for (const Instruction& instruction : program.instructions) {
    if (instruction.body) bytes = std::max(bytes, widest_product_in(*instruction.body));
  }
  return bytes;
}

}  // namespace

Unscheduled lowered(const Request& request, const Target& target, const Graph& laid_out,
                    const Graph& partitioned, Thrift thrift) {
  Unscheduled result{{.mesh = request.mesh, .platform = target.platform}};
  Program& program = result.program;
  describe_ports(program, laid_out, request.inputs);
  const std::optional<Graph> spread = spread_attention(partitioned, target, thrift);
  after_pass("partition", spread ? *spread : partitioned, ir::verify_partitioned);
  program.graph = lower(spread ? *spread : partitioned);
  after_pass("lower", program.graph, ir::verify_partitioned);
  program.graph = recompute(std::move(program.graph), target);
  after_pass("recompute", program.graph, ir::verify_partitioned);

  std::unordered_map<Digest, std::shared_ptr<const Unscheduled>, DigestHash> bodies;
  for (const ir::Node& node : program.graph.nodes()) {
    if (!node.is(ir::ops::repeat)) continue;
    std::shared_ptr<const Unscheduled>& body = bodies[fingerprint_of(program.graph, node)];
    if (!body) {
      const Request own = body_request(program.graph, node, program.mesh);
      body =
          std::make_shared<const Unscheduled>(lowered(own, target, own.graph, own.graph, thrift));
    }
    result.bodies.push_back(body);
  }
  return result;
}

std::optional<Unscheduled> lowered_in_parts(const Request& request, const Target& target,
                                            const Graph& laid_out, int64_t part_bytes,
                                            Thrift thrift) {
  bool has_split = false;
  const auto in_parts = [&](Request own, const Graph& whole) {
    for (size_t i = 0; i < own.inputs.size(); ++i) {
      std::optional<Sharding>& sharding = own.inputs[i].sharding;
      if (own.inputs[i].packed) continue;
      sharding = Sharding(as_spelled(whole.layout(whole.inputs()[i]), sharding));
    }
    const std::optional<Graph> split = split_products(whole, part_bytes, [&](Graph graph) {
      own.graph = std::move(graph);
      return lay_out(own, target);
    });
    has_split = has_split || split.has_value();
    return split.value_or(whole);
  };
  const Graph graph = in_parts(request, laid_out);
  const Graph partitioned =
      partition_bodies(partition(graph, target.platform), request.mesh, target, in_parts);
  if (!has_split) return std::nullopt;
  return lowered(request, target, graph, defer_reductions(partitioned), thrift);
}

Ints part_sizes_for(const Program& program) {
  const DeviceClass& devices = program.classes[0];
  const int64_t negligible = (peak_bytes(program, devices) - devices.arena_bytes) / kNegligiblePart;
  Ints sizes;
  for (int64_t bytes = widest_product_in(program);
       bytes > std::max(negligible, kSmallestPart) && sizes.size() < kMaxPartSizes;) {
    sizes.push_back(bytes = ceil_div(bytes, 4));
  }
  return sizes;
}

}  // namespace shardwise::compiler
