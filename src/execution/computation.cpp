#include "execution/computation.h"

#include <algorithm>

#include "ir/batch.h"
#include "ir/call.h"
#include "lazy/layouts.h"
#include "mesh/stages.h"
#include "runtime/spans.h"

namespace shardwise::execution {
namespace {

Mesh home_of_largest(const Values& inputs, const std::vector<Contents>& contents) {
  const Resident* home = nullptr;
  int64_t largest = -1;
  for (size_t i = 0; i < inputs.size(); ++i) {
    const int64_t bytes = inputs[i]->type->bytes();
    if (bytes <= largest || (!contents[i].resident && bytes <= kMaxTinyBytes)) continue;
    largest = bytes;
    home = contents[i].resident.get();
  }
  return home != nullptr ? home->sharding.mesh().all_stages() : Mesh();
}

std::optional<Sharding> place_on(const Mesh& mesh, const Value& value, const Contents& contents) {
  if (!contents.resident) return value.upload_layout;
  const Sharding sharding = settled_layout(*contents.resident);
  return can_meet(sharding.mesh(), mesh) ? std::optional(sharding) : std::nullopt;
}

// Of several models' markers, the smallest limit and the largest count hold, and "auto" before a
// count of 1. Those in a call have yet to be inlined.
void add_markers(Fitting& fitting, const ir::Graph& graph) {
  for (const ir::Node& node : graph.nodes()) {
    if (node.is(ir::ops::call)) add_markers(fitting, *node.attrs.get<ir::Region>("body"));
    if (!node.is(ir::ops::batch)) continue;
    if (const int64_t limit = node.attrs.integer("memory_limit"); limit > 0) {
      fitting.memory_limit = std::min(fitting.memory_limit.value_or(limit), limit);
    }
    if (const std::string& name = node.attrs.text("schedule"); !name.empty()) {
      fitting.schedule = schedule_named(name);
    }
    if (const int64_t count = node.attrs.integer("microbatches"); count != 1) {
      fitting.microbatches = std::max(fitting.microbatches.value_or(count), count);
    }
  }
}

compiler::Request request_for(ir::Graph graph, std::vector<compiler::Input> wishes, Fitting fitting,
                              const std::optional<Search>& search) {
  Fitting marked;
  add_markers(marked, graph);
  return {.graph = std::move(graph),
          .inputs = std::move(wishes),
          .memory_limit = fitting.memory_limit ? fitting.memory_limit : marked.memory_limit,
          .is_automatic = search.has_value(),
          .searches_inputs_only = search && search->is_of_inputs_only,
          .may_recompute = fitting.may_recompute,
          .microbatches = fitting.microbatches.value_or(marked.microbatches.value_or(1)),
          .schedule = fitting.schedule ? fitting.schedule : marked.schedule,
          .output_stages = std::move(fitting.output_stages)};
}

}  // namespace

Computation::Computation(ir::Graph graph, const std::optional<Mesh>& mesh,
                         std::vector<compiler::Input> wishes, Fitting fitting,
                         const std::optional<Search>& search)
    : request_(request_for(std::move(graph), std::move(wishes), std::move(fitting), search)),
      key_(compiler::cache_key(request_, backend_of(Mesh()).target())),
      mesh_(mesh ? std::optional(mesh->all_stages()) : std::nullopt),
      is_movable_(search ? search->is_movable : std::vector<bool>()) {}

Computation::Placed Computation::place(const Values& inputs,
                                       const std::vector<Contents>& contents) const {
  Placed placed{mesh_ ? *mesh_ : home_of_largest(inputs, contents), request_.inputs};
  std::vector<size_t> small;
  for (size_t i = 0; i < inputs.size(); ++i) {
    compiler::Input& input = placed.inputs[i];
    const bool is_open = request_.is_automatic && (is_movable_[i] || !inputs[i]->lineage.mesh);
    if (!input.sharding && !is_open)
      input.sharding = place_on(placed.mesh, *inputs[i], contents[i]);
    input.is_pinned |= contents[i].source && input.sharding && input.sharding->mesh().stage();
    if (input.sharding || !contents[i].source || input.donated_to || input.offered_to) continue;
    const int64_t bytes = inputs[i]->type->bytes();
    input.packed = bytes <= kMaxTinyBytes;
    if (!input.packed && bytes <= kMaxPackedBytes && !request_.is_automatic) small.push_back(i);
  }
  for (size_t i : small) placed.inputs[i].packed = small.size() >= kPackedCrowd;
  return placed;
}

Digest Computation::key_for(int64_t reserved) const {
  return reserved == 0 ? key_ : Hasher().add(key_.low).add(key_.high).add(reserved).digest();
}

CompiledPtr Computation::compile(const Placed& placed, int64_t reserved) const {
  compiler::Request request = request_;
  request.inputs = placed.inputs;
  request.mesh = placed.mesh;
  if (auto& limit = request.memory_limit) limit = std::max<int64_t>(*limit - reserved, 0);
  return compile_and_keep(key_for(reserved), request);
}

CompiledPtr Computation::program_for(const Values& inputs, const std::vector<Contents>& contents,
                                     const std::function<CompiledPtr()>& substitute) const {
  const Placed placed = place(inputs, contents);
  CompiledPtr previous;  // freed after the lock
  {
    const auto lock = lock_graph();
    previous = last_;
  }
  const bool serves = previous && previous->serves(placed.mesh, placed.inputs);
  CompiledPtr compiled = serves ? previous : find_compiled(key_, placed.mesh, placed.inputs);
  if (!compiled && substitute) compiled = substitute();
  if (!compiled) compiled = compile(placed);
  // A profile shows lines. The same request gives the same Program, which a job relies on.
  if (is_logging_spans() && compiled->sources != sources_of(request_.graph)) {
    compiled = own_program_for({compiled->mesh(), compiled->asked});
  }
  if (compiled == previous) return compiled;
  const auto lock = lock_graph();
  last_ = compiled;
  return compiled;
}

CompiledPtr Computation::own_program_for(const Values& inputs,
                                         const std::vector<Contents>& contents,
                                         int64_t reserved) const {
  return own_program_for(place(inputs, contents), reserved);
}

CompiledPtr Computation::own_program_for(const Placed& placed, int64_t reserved) const {
  const CompiledPtr found =
      find_compiled(key_for(reserved), placed.mesh, placed.inputs, sources_of(request_.graph));
  return found ? found : compile(placed, reserved);
}

}  // namespace shardwise::execution
