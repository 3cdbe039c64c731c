#include "compiler/compile.h"

#include <algorithm>
#include <cstdio>
#include <utility>

#include "compiler/choose_microbatches.h"
#include "compiler/debug.h"
#include "compiler/lowered.h"
#include "compiler/scheduling/fit.h"
#include "compiler/search/search.h"
#include "compiler/sharding/defer_reductions.h"
#include "compiler/sharding/lay_out.h"
#include "compiler/sharding/partition.h"
#include "compiler/sharding/partition_bodies.h"
#include "compiler/sharding/propagate.h"
#include "compiler/sharding/sequence/spread_attention.h"
#include "compiler/simplify/recompute_stacks.h"
#include "compiler/simplify/simplify.h"
#include "compiler/splitting/microbatches.h"
#include "ir/ops.h"
#include "ir/verifier.h"
#include "program/work.h"

namespace shardwise::compiler {
namespace {

using ir::Graph;

constexpr int64_t kManyNodes = 20'000;  // in a graph for which only one size is tried

// A step that fits by recomputing tries leaner attention only to save one part in so many of its
// limit.
constexpr int64_t kWorthwhileSaving = 16;

int64_t nodes_in(const Graph& graph) {
  int64_t count = graph.node_count();
  for (const ir::Node& node : graph.nodes()) {
    if (node.is(ir::ops::repeat)) count += nodes_in(*node.attrs.get<ir::Region>("body"));
  }
  return count;
}

bool fits_as_it_is(const Program& program, int64_t limit) {
  return peak_bytes(program) <= limit && program.recomputed_flops == 0;
}

// Of two Programs for one step that fit, the one that adds fewer flops wins, so more memory never
// adds more. Otherwise the leaner does.
bool is_better(const Program& one, const Program& other, int64_t limit) {
  const auto rank = [&](const Program& program) {
    return std::pair(std::max(peak_bytes(program), limit), program.recomputed_flops);
  };
  return rank(one) < rank(other);
}

void keep_if_better(Program& best, Program other, int64_t limit, double least_flops) {
  // A loop may happen to repeat less of the elementwise work that `recompute` adds for speed.
  other.recomputed_flops = std::max(total_flops(other) - least_flops, 0.0);
  if (is_better(other, best, limit)) best = std::move(other);
}

// Tries ever smaller parts of wide products, where `whole` has had to recompute or does not fit.
Program with_parts_if_better(Program whole, const Request& request, const Target& target,
                             const Graph& laid_out, Thrift thrift) {
  const int64_t limit = request.memory_limit.value();
  if (fits_as_it_is(whole, limit)) return whole;
  const double least_flops = total_flops(whole) - whole.recomputed_flops;
  Ints sizes = part_sizes_for(whole);
  // Each size lays out and fits the whole graph again, and the smallest frees the most.
  if (!sizes.empty() && nodes_in(laid_out) > kManyNodes) {
    const bool frees_little = 4 * sizes.front() < limit / kWorthwhileSaving;
    if (frees_little && peak_bytes(whole) <= limit) return whole;
    sizes = {sizes.back()};
  }
  Program best = std::move(whole);
  for (const int64_t part_bytes : sizes) {
    auto unscheduled = lowered_in_parts(request, target, laid_out, part_bytes, thrift);
    if (!unscheduled) continue;
    keep_if_better(best, fit(std::move(*unscheduled), target, limit, true), limit, least_flops);
  }
  return best;
}

// Has attention over a split sequence hold fewer keys at once, where `best` has had to recompute or
// does not fit. `fitted` gives the Program for a Thrift.
template <class Fitted>
Program with_leaner_attention_if_better(Program best, const Graph& partitioned,
                                        const Target& target, int64_t limit, const Fitted& fitted) {
  if (fits_as_it_is(best, limit)) return best;
  int64_t bytes = spread_attention_bytes(partitioned, target, Thrift::Fastest);
  for (const Thrift thrift : {Thrift::Lean, Thrift::Leanest}) {
    if (bytes == 0 || fits_as_it_is(best, limit)) break;
    const int64_t fewer = spread_attention_bytes(partitioned, target, thrift);
    const bool fits = peak_bytes(best) <= limit;
    if (bytes - fewer <= (fits ? limit / kWorthwhileSaving : 0)) continue;
    bytes = fewer;
    Program other = fitted(thrift);
    if (is_better(other, best, limit)) best = std::move(other);
  }
  return best;
}

Program complete(const Request& request, const Target& target, const Graph& laid_out,
                 const Graph& outline) {
  const Graph partitioned = defer_reductions(partition_bodies(outline, request.mesh, target));
  const bool may_change = request.memory_limit && request.may_recompute;
  const auto fitted = [&](Thrift thrift) {
    Program whole = fit(lowered(request, target, laid_out, partitioned, thrift), target,
                        request.memory_limit, request.may_recompute);
    if (!may_change) return whole;
    return with_parts_if_better(std::move(whole), request, target, laid_out, thrift);
  };
  Program program = fitted(Thrift::Fastest);
  if (may_change) {
    program = with_leaner_attention_if_better(std::move(program), partitioned, target,
                                              *request.memory_limit, fitted);
  }
  after_pass("fit", program.graph, ir::verify_partitioned);
  if (is_dumping()) std::fprintf(stderr, "program:\n%s\n", to_string(program).c_str());
  return program;
}

Program compile_as_written(const Request& request, const Target& target) {
  if (request.is_automatic && request.mesh.size() > 1) return search(request, target, complete);
  const Graph graph = lay_out(request, target);
  return complete(request, target, graph, partition(graph, target.platform));
}

Request with_graph(Request request, Graph graph) {
  request.graph = std::move(graph);
  return request;
}

// The scheduler frees no value that passes from one loop to another, so that is tried here.
Program compile_whole(const Request& request, const Target& target) {
  if (std::optional<Graph> graph = without_batch_markers(request.graph)) {
    return compile_whole(with_graph(request, std::move(*graph)), target);
  }
  Program best = compile_as_written(request, target);
  const std::optional<int64_t>& limit = request.memory_limit;
  if (!limit || !request.may_recompute || fits_as_it_is(best, *limit)) return best;
  if (std::optional<Graph> graph = recompute_stacks(simplify(request.graph))) {
    const double least_flops = total_flops(best) - best.recomputed_flops;
    keep_if_better(best, compile_as_written(with_graph(request, std::move(*graph)), target), *limit,
                   least_flops);
  }
  return best;
}

}  // namespace

Program compile(const Request& request, const Target& target) {
  const BodyCache cache;
  if (request.microbatches == 1) return compile_whole(request, target);
  return compile_in_microbatches(request, target, compile_whole);
}

Digest cache_key(const Request& request, const Target& target) {
  Hasher hasher;
  hasher.add(target.name).add(request.mesh.hash()).add(request.memory_limit.value_or(-1));
  hasher.add(request.is_automatic).add(request.searches_inputs_only).add(request.may_recompute);
  hasher.add(request.microbatches).add(request.schedule ? name_of(*request.schedule) : "");
  for (const std::optional<int>& stage : request.output_stages) hasher.add(stage.value_or(-1));
  request.graph.hash_into(hasher);
  for (const Input& input : request.inputs) {
    hasher.add(input.packed)
        .add(input.is_batch)
        .add(input.is_pinned)
        .add(input.sharding ? input.sharding->hash() : 0);
    hasher.add(input.donated_to.value_or(-1)).add(input.offered_to.value_or(-1));
  }
  return hasher.digest();
}

}  // namespace shardwise::compiler
