#include "program/traffic.h"

#include <unordered_map>

#include "base/saturating.h"
#include "ir/grouped.h"
#include "program/pipeline/buffer_names.h"
#include "program/route.h"
#include "program/work.h"

namespace shardwise {
namespace {

// All about an exchange that its layouts decide.
struct Pattern {
  std::string_view kind;
  std::vector<std::string> axes;
  int64_t elements = 0;
};

// Whether Exchange::elements_received can sum what devices need without overflowing.
bool is_countable(const Exchange& exchange) {
  const auto count = [&](AxisSet axes) { return part_count(exchange.from.mesh, axes_in(axes)); };
  const int64_t terms = exchange.has_second_phase()
                            ? 2 * count(exchange.reduced & exchange.to.axis_set())
                            : count(exchange.reduced);
  return saturating_multiply(exchange.to.largest_box(), terms * exchange.to.mesh.size()) <
         INT64_MAX;
}

Pattern pattern_of(const Exchange& exchange) {
  Pattern pattern{exchange.kind()};
  pattern.elements = is_countable(exchange) ? exchange.elements_received() : INT64_MAX;
  for (int axis : axes_in(exchange.reduced | route_of(exchange).axes)) {
    const Mesh::Axis& named = exchange.from.mesh.shape()[axis];
    if (named.size > 1) pattern.axes.push_back(named.name);
  }
  return pattern;
}

std::string reason_for(const ir::Node& node) {
  if (!node.is(ir::ops::ragged_exchange)) return node.reason;
  return "rows go to the devices that their indices choose, or come back; the bytes are those of "
         "evenly spread indices";
}

using Patterns = std::unordered_map<uint64_t, Pattern>;

void add_exchanges(const Program& program, const std::vector<std::string>& inputs, int64_t trips,
                   Patterns& patterns, Traffic& traffic) {
  const ir::Graph& graph = program.graph;
  for (const Instruction& instruction : program.instructions) {
    if (instruction.kind == Instruction::Kind::Repeat) {
      add_exchanges(*instruction.body, body_inputs(graph, instruction, inputs),
                    saturating_multiply(trips, trips_of(graph, instruction)), patterns, traffic);
    }
    if (instruction.kind != Instruction::Kind::ExchangeStart) continue;
    const ir::Node& node = graph.node(instruction.nodes[0]);
    const Exchange exchange = exchange_of(graph, node);
    const auto [entry, is_new] = patterns.try_emplace(hash_of(exchange));
    if (is_new) entry->second = pattern_of(exchange);
    const Pattern& pattern = entry->second;

    const int64_t bytes = saturating_multiply(
        saturating_multiply(pattern.elements, size_of(graph.dtype(node.results[0]))), trips);
    if (bytes == 0) continue;
    traffic.bytes = saturating_add(traffic.bytes, bytes);
    traffic.collectives.push_back({std::string(pattern.kind), pattern.axes, bytes,
                                   node.source.to_string(), reason_for(node)});
    traffic.details.push_back(
        {&graph, &instruction, nullptr, trips, input_behind(graph, node.operands[0], inputs)});
  }
}

// Each device sends its own shard, replicas included.
int64_t bytes_sent(const Pipeline::Buffer& buffer) {
  const Layout& layout = buffer.layout;
  int64_t bytes = size_of(buffer.type.dtype) * layout.mesh.size() /
                  part_count(layout.mesh, axes_in(layout.axis_set()));
  for (const Cuts& cuts : layout.dims) {
    int64_t length = 0;
    for (const int64_t size : cuts.sizes()) length = saturating_add(length, size);
    bytes = saturating_multiply(bytes, length);
  }
  return bytes;
}

void add_transfer(const Pipeline& pipeline, int index, int64_t trips, const BufferNames& names,
                  Traffic& traffic) {
  const Pipeline::Transfer& transfer = pipeline.transfers[index];
  double total = 0;
  for (const int read : transfer.reads)
    total += static_cast<double>(bytes_sent(pipeline.buffers[read]));
  for (const int read : transfer.reads) {
    const Pipeline::Buffer& buffer = pipeline.buffers[read];
    const int64_t once = bytes_sent(buffer);
    if (once == 0) continue;
    const int64_t bytes = saturating_multiply(once, trips);
    traffic.bytes = saturating_add(traffic.bytes, bytes);
    traffic.collectives.push_back({"permute",
                                   {pipeline.mesh.stages()},
                                   bytes,
                                   buffer.source.to_string(),
                                   "another stage reads it"});
    traffic.details.push_back({.buffer = &buffer,
                               .trips = trips,
                               .input = names.input_behind(read),
                               .transfer = index,
                               .share = static_cast<double>(once) / total});
  }
}

}  // namespace

Traffic traffic_of(const Program& program, const PortNames& names) {
  Traffic traffic;
  Patterns patterns;
  add_exchanges(program, names.inputs, 1, patterns, traffic);
  return traffic;
}

Traffic traffic_of(const Pipeline& pipeline, const PortNames& names) {
  const BufferNames buffer_names(pipeline, names);
  const std::vector<int64_t> runs = runs_of_tasks(pipeline);
  const std::vector<int64_t> sends = runs_of_transfers(pipeline);
  Traffic traffic;
  Patterns patterns;
  for (const Pipeline::Step* step : first_steps(pipeline)) {
    const size_t first = traffic.details.size();
    int stage = 0;
    if (step->kind == Pipeline::Step::Kind::Run) {
      const Pipeline::Task& task = pipeline.tasks[step->index];
      stage = task.stage;
      add_exchanges(*task.program, buffer_names.inputs_of(task), runs[step->index], patterns,
                    traffic);
    } else {
      stage = pipeline.transfers[step->index].from_stage;
      add_transfer(pipeline, step->index, sends[step->index], buffer_names, traffic);
    }
    for (size_t i = first; i < traffic.details.size(); ++i) traffic.details[i].stage = stage;
  }
  return traffic;
}

}  // namespace shardwise
