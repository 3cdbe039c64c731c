#include "tensor/program_cache.h"

#include <algorithm>
#include <list>
#include <unordered_map>

#include "backends/cpu/cpu_backend.h"
#include "runtime/counters.h"
#include "tensor/value.h"

namespace shardwise::lazy {
namespace {

// Room for about a thousand small Programs, or for tens of a large model's steps.
constexpr int64_t kMaxNodes = 1 << 18;
constexpr int64_t kNodesPerProgram = 256;  // what even an empty one costs

using CompiledPtr = std::shared_ptr<const Compiled>;

// Under the graph's lock.
class ProgramCache {
 public:
  CompiledPtr find(const Digest& key, const Mesh& mesh,
                   const std::vector<compiler::Input>& inputs) {
    const auto bucket = by_key_.find(key);
    if (bucket == by_key_.end()) return nullptr;
    for (const auto& entry : bucket->second) {
      if (!entry->compiled->serves(mesh, inputs)) continue;
      by_age_.splice(by_age_.begin(), by_age_, entry);
      return entry->compiled;
    }
    return nullptr;
  }

  // Returns what had to make room.
  std::vector<CompiledPtr> insert(const Digest& key, CompiledPtr compiled) {
    const int64_t nodes = compiled->executable->program().graph.node_count() + kNodesPerProgram;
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

bool leaves_a_choice(const std::optional<Sharding>& sharding) {
  return !sharding || std::any_of(sharding->spec().begin(), sharding->spec().end(),
                                  [](const Split& split) { return split.any; });
}

CompiledPtr compile(const compiler::Request& request) {
  const auto program =
      std::make_shared<const Program>(compiler::compile(request, backend().target()));
  ++counters().compiles;
  Compiled compiled{backend().load(program), request.mesh, request.inputs};
  for (const Program::Port& port : program->inputs) compiled.inputs.emplace_back(port.layout);
  for (const Program::Port& port : program->outputs) compiled.outputs.emplace_back(port.layout);
  return std::make_shared<const Compiled>(std::move(compiled));
}

}  // namespace

Backend& backend() { return cpu::backend(); }

bool Compiled::serves(const Mesh& devices, const std::vector<compiler::Input>& given) const {
  if (mesh != devices) return false;
  for (size_t i = 0; i < given.size(); ++i) {
    if (given[i].packed != asked[i].packed) return false;
    if (given[i].sharding == asked[i].sharding) continue;
    if (!leaves_a_choice(asked[i].sharding) || given[i].sharding != inputs[i]) return false;
  }
  return true;
}

Digest key_of(ir::Graph& graph) {
  compiler::Request request{.graph = std::move(graph)};
  request.inputs.resize(request.graph.inputs().size());
  const Digest key = compiler::cache_key(request, backend().target());
  graph = std::move(request.graph);
  return key;
}

CompiledPtr find_or_compile(const Digest& key, const ir::Graph& graph, const Mesh& mesh,
                            const std::vector<compiler::Input>& inputs) {
  static auto& cache = *new ProgramCache;  // outlives threads at exit
  {
    const auto lock = lock_graph();
    if (CompiledPtr found = cache.find(key, mesh, inputs)) return found;
  }
  CompiledPtr compiled = compile({graph, inputs, mesh});
  std::vector<CompiledPtr> evicted;  // freed after the lock
  const auto lock = lock_graph();
  if (CompiledPtr found = cache.find(key, mesh, inputs)) return found;
  evicted = cache.insert(key, compiled);
  return compiled;
}

}  // namespace shardwise::lazy
