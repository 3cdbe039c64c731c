#include "execution/calls.h"

#include <algorithm>
#include <list>

#include "compiler/simplify/inline_regions.h"
#include "execution/auto_donation.h"
#include "ir/call.h"

namespace shardwise::execution {
namespace {

constexpr size_t kKept = 8;

struct Inlined {
  Digest key;
  std::optional<Mesh> mesh;
  std::shared_ptr<const Computation> computation;
};

// Under the lock. The one that was used last comes first.
std::list<Inlined>& kept() {
  static auto& instance = *new std::list<Inlined>;  // outlives threads at exit
  return instance;
}

std::shared_ptr<const Computation> with_offers(ir::Graph graph, const std::optional<Mesh>& mesh,
                                               const std::vector<bool>& is_spent,
                                               const Fitting& fitting) {
  std::vector<compiler::Input> offers = offer_to_outputs(graph, is_spent);
  return std::make_shared<const Computation>(std::move(graph), mesh, std::move(offers), fitting);
}

Digest key_of(const ir::Graph& graph, const std::vector<bool>& is_spent, const Fitting& fitting) {
  Hasher hasher;
  graph.hash_into(hasher.add(sources_of(graph)));
  for (const bool spent : is_spent) hasher.add(static_cast<uint64_t>(spent));
  for (const std::optional<int>& stage : fitting.output_stages) hasher.add(stage.value_or(-1));
  return hasher.digest();
}

}  // namespace

std::shared_ptr<const Computation> computation_of(ir::Graph graph, const std::optional<Mesh>& mesh,
                                                  const std::vector<bool>& is_spent,
                                                  std::vector<std::optional<int>> output_stages) {
  const Fitting fitting{.output_stages = std::move(output_stages)};
  const auto is_call = [](const ir::Node& node) { return node.is(ir::ops::call); };
  if (std::none_of(graph.nodes().begin(), graph.nodes().end(), is_call)) {
    return with_offers(std::move(graph), mesh, is_spent, fitting);
  }
  const Digest key = key_of(graph, is_spent, fitting);
  {
    const auto lock = lock_graph();
    const auto found = std::find_if(kept().begin(), kept().end(), [&](const Inlined& entry) {
      return entry.key == key && entry.mesh == mesh;
    });
    if (found != kept().end()) {
      kept().splice(kept().begin(), kept(), found);
      return found->computation;
    }
  }
  auto computation = with_offers(compiler::inline_regions(graph).value(), mesh, is_spent, fitting);
  std::list<Inlined> dropped;  // freed after the lock
  const auto lock = lock_graph();
  kept().push_front({key, mesh, computation});
  if (kept().size() > kKept) dropped.splice(dropped.end(), kept(), std::prev(kept().end()));
  return computation;
}

}  // namespace shardwise::execution
