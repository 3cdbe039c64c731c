#include "program/work.h"

#include <algorithm>
#include <cmath>

#include "ir/grouped.h"
#include "ir/ops.h"
#include "ir/while_loop.h"
#include "program/views.h"

namespace shardwise {
namespace {

// The value over whose elements the node's kernel runs.
ir::ValueId main_value(const ir::Node& node) {
  if (node.operands.empty() || node.op->has(ir::kLooksUp)) return node.results[0];
  return node.operands[node.op->has(ir::kInPlace) && node.operands.size() > 1 ? 1 : 0];
}

void add_traffic(const ir::LocalSizes& sizes, const Instruction& instruction, double cache_bytes,
                 Work& work) {
  const ir::Graph& graph = sizes.graph();
  // A slice reads less than its base, and a broadcast no more.
  const auto touch = [&](ir::ValueId value, double elements) {
    const auto element_size = static_cast<double>(size_of(graph.dtype(value)));
    double stored = sizes.elements(value);
    elements = std::min(elements, stored);
    while (graph.producer(value).op->has(ir::kView)) {
      value = graph.producer(value).operands[0];
      stored = sizes.elements(value);
      elements = std::min(elements, stored);
    }
    work.bytes += elements * element_size;
    if (stored * element_size <= cache_bytes && !graph.producer(value).is(ir::ops::parameter)) {
      work.cached_bytes += elements * element_size;
    }
  };

  const ir::Node& node = graph.node(instruction.nodes.back());
  const ir::Values& operands = instruction.operands;
  // Of a table that is looked up or updated in place, only some rows are touched.
  const bool is_partial =
      node.op->has(ir::kLooksUp) || (node.op->has(ir::kInPlace) && is_dense(graph, operands[0]));
  const double touched = is_partial ? sizes.elements(main_value(node)) : HUGE_VAL;
  // A grouped product reads only the matrices that have rows, and so each element for some product.
  const bool is_grouped = node.is(ir::ops::grouped_dot) || node.is(ir::ops::grouped_outer);
  const double most = is_grouped ? work.heavy.multiply_adds : HUGE_VAL;
  for (size_t i = 0; i < operands.size(); ++i) {
    touch(operands[i], i == 0 ? std::min(touched, most) : most);
  }
  const double read = work.bytes;
  for (ir::ValueId result : instruction.results) touch(result, touched);
  work.written_bytes = work.bytes - read;
}

}  // namespace

Work work_of(const ir::LocalSizes& sizes, const Instruction& instruction, double cache_bytes) {
  const ir::Graph& graph = sizes.graph();
  const ir::Node& last = graph.node(instruction.nodes.back());
  Work work;
  if (last.op->has(ir::kHeavy)) {
    work.heavy = last.op->heavy_work(sizes, last);
    work.heavy_dtype = graph.dtype(last.operands[0]);
    work.flops = 2 * work.heavy.multiply_adds;
    work.operations[work.heavy_dtype] = work.heavy.operations;
  } else {
    const double elements = sizes.elements(main_value(last));
    for (ir::NodeId id : instruction.nodes) {
      const ir::Node& node = graph.node(id);
      if (!node.op->has(ir::kNoFlops)) work.flops += elements;
      work.operations[graph.dtype(main_value(node))] += elements * node.op->cost;
    }
  }
  add_traffic(sizes, instruction, cache_bytes, work);
  return work;
}

double total_flops(const Program& program) {
  const ir::LocalSizes sizes(program.graph, ir::LocalSizes::Device::Average);
  double total = 0;
  for (const Instruction& instruction : program.instructions) {
    if (instruction.kind == Instruction::Kind::Repeat) {
      total += static_cast<double>(trips_of(program.graph, instruction)) *
               total_flops(*instruction.body);
    } else if (instruction.kind == Instruction::Kind::Kernel ||
               instruction.kind == Instruction::Kind::Fused) {
      total += std::round(work_of(sizes, instruction).flops * program.mesh.size());
    }
  }
  return total;
}

int64_t trips_of(const ir::Graph& graph, const Instruction& repeat) {
  const ir::Node& node = graph.node(repeat.nodes[0]);
  return node.attrs.integer("trips") == ir::kWhileOverflowing ? 0 : ir::fixed_trips(node);
}

std::vector<Source> uncounted_loops(const Program& program) {
  std::vector<Source> sources;
  for (const Instruction& instruction : program.instructions) {
    if (instruction.kind != Instruction::Kind::Repeat) continue;
    const ir::Node& node = program.graph.node(instruction.nodes[0]);
    if (ir::is_unbounded(node)) sources.push_back(node.source);
    const std::vector<Source> inner = uncounted_loops(*instruction.body);
    sources.insert(sources.end(), inner.begin(), inner.end());
  }
  return sources;
}

}  // namespace shardwise
