#include "execution/program_cache.h"

#include <list>
#include <unordered_map>

#include "lazy/value.h"

namespace shardwise::execution {
namespace {

// Enough for about a thousand small Programs, or for tens of a large model's steps.
constexpr int64_t kMaxNodes = 1 << 18;
constexpr int64_t kNodesPerProgram = 256;  // what even an empty Program costs

// Under the graph's lock.
class ProgramCache {
 public:
  CompiledPtr find(const Digest& key, const Mesh& mesh, const std::vector<compiler::Input>& inputs,
                   std::optional<uint64_t> sources) {
    const auto bucket = by_key_.find(key);
    if (bucket == by_key_.end()) return nullptr;
    for (const auto& entry : bucket->second) {
      if (sources && entry->compiled->sources != *sources) continue;
      if (!entry->compiled->serves(mesh, inputs)) continue;
      by_age_.splice(by_age_.begin(), by_age_, entry);
      return entry->compiled;
    }
    return nullptr;
  }

  // Returns the entries that were evicted.
  std::vector<CompiledPtr> insert(const Digest& key, CompiledPtr compiled) {
    const int64_t nodes = compiled->node_count() + kNodesPerProgram;
    by_age_.push_front({key, std::move(compiled), nodes});
    by_key_[key].push_back(by_age_.begin());
    nodes_ += nodes;

    std::vector<CompiledPtr> evicted;
    while (nodes_ > kMaxNodes && by_age_.size() > 1) {
      const auto oldest = std::prev(by_age_.end());
      auto& bucket = by_key_.at(oldest->key);
      std::erase(bucket, oldest);
      if (bucket.empty()) by_key_.erase(oldest->key);
      nodes_ -= oldest->nodes;
      evicted.push_back(std::move(oldest->compiled));
      by_age_.erase(oldest);
    }
    return evicted;
  }

 private:
  struct Entry {
    Digest key;
    CompiledPtr compiled;
    int64_t nodes = 0;
  };

  std::list<Entry> by_age_;
  std::unordered_map<Digest, std::vector<std::list<Entry>::iterator>, DigestHash> by_key_;
  int64_t nodes_ = 0;
};

ProgramCache& cache() {
  static auto& instance = *new ProgramCache;  // outlives threads at exit
  return instance;
}

}  // namespace

uint64_t sources_of(const ir::Graph& graph) {
  Hasher hasher;
  for (const ir::Node& node : graph.nodes()) hasher.add(node.source.hash());
  return hasher.hash();
}

CompiledPtr find_compiled(const Digest& key, const Mesh& mesh,
                          const std::vector<compiler::Input>& inputs,
                          std::optional<uint64_t> sources) {
  const auto lock = lazy::lock_graph();
  return cache().find(key, mesh, inputs, sources);
}

CompiledPtr compile_and_keep(const Digest& key, const compiler::Request& request) {
  CompiledPtr compiled = compile(request);
  std::vector<CompiledPtr> evicted;  // freed after the lock
  const auto lock = lazy::lock_graph();
  if (CompiledPtr found = cache().find(key, request.mesh, request.inputs, compiled->sources)) {
    return found;
  }
  evicted = cache().insert(key, compiled);
  return compiled;
}

}  // namespace shardwise::execution
