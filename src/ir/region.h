#pragma once

#include "ir/builder.h"

namespace shardwise::ir {

// Emits the nodes of `body`, each with its own source, on these inputs, and returns its outputs.
Vals inline_body(Builder& builder, const Graph& body, const Vals& inputs);

}  // namespace shardwise::ir
