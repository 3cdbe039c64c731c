#pragma once

#include <cstdint>
#include <optional>

#include "ir/graph.h"
#include "program/target.h"

namespace shardwise::compiler {

// How much time attention may spend to hold fewer keys at once. None depends on a memory limit.
enum class Thrift : uint8_t { Fastest, Lean, Leanest };

// `partition` leaves the keys of attention split. This replaces each such node by exchanges and
// attention over what each device then holds, in the way that the time model prefers: see Meeting.
// It leaves the bodies of loops alone, and returns nothing if there is no such node.
//
//   attention(q<_, _, x, _>, k<_, _, x, _>, v<_, _, x, _>)
//     ->   all-to-alls to <_, x, _, _>, attention, and an all-to-all back
std::optional<ir::Graph> spread_attention(const ir::Graph& graph, const Target& target,
                                          Thrift thrift);

// About the most bytes that any of those nodes then needs on a device, at any depth of loops.
int64_t spread_attention_bytes(const ir::Graph& graph, const Target& target, Thrift thrift);

}  // namespace shardwise::compiler
