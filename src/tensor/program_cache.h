#pragma once

#include <memory>
#include <vector>

#include "compiler/compile.h"
#include "runtime/backend.h"

namespace shardwise::lazy {

// The backend that runs all tensors.
Backend& backend();

// A loaded Program, and the request that it answers.
struct Compiled {
  std::shared_ptr<Executable> executable;
  Mesh mesh;
  std::vector<compiler::Input> asked;
  std::vector<Sharding> inputs;  // of the Program's ports
  std::vector<Sharding> outputs;

  // Whether its graph, on these inputs, needs no other Program: each is as it was asked for, or was
  // left to the compiler and now lies where that put it.
  bool serves(const Mesh& devices, const std::vector<compiler::Input>& given) const;
};

// All that tells the Programs of `graph` from others, the mesh and the inputs' layouts aside.
// Returns the graph to its place.
Digest key_of(ir::Graph& graph);

// From a cache that drops what was used longest ago, once it holds too many nodes.
std::shared_ptr<const Compiled> find_or_compile(const Digest& key, const ir::Graph& graph,
                                                const Mesh& mesh,
                                                const std::vector<compiler::Input>& inputs);

}  // namespace shardwise::lazy
