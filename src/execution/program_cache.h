#pragma once

#include <optional>
#include <vector>

#include "compiler/compile.h"
#include "execution/compiled.h"

namespace shardwise::execution {

// Tells apart equal graphs that were recorded at different lines.
uint64_t sources_of(const ir::Graph& graph);

// The cache drops what was used longest ago, once it holds too many nodes. A key stands for all of
// a request but its mesh, and its inputs' layouts and packing. Equal graphs share a Program, unless
// the caller will show its lines and so gives `sources`. Null if there is none.
CompiledPtr find_compiled(const Digest& key, const Mesh& mesh,
                          const std::vector<compiler::Input>& inputs,
                          std::optional<uint64_t> sources = std::nullopt);
CompiledPtr compile_and_keep(const Digest& key, const compiler::Request& request);

}  // namespace shardwise::execution
