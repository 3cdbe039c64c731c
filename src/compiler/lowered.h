#pragma once

#include <optional>

#include "compiler/request.h"
#include "compiler/scheduling/fit.h"
#include "compiler/sharding/sequence/spread_attention.h"

namespace shardwise::compiler {

// Runs the passes between partitioning and `fit`, on a graph and on the bodies of its loops.
// `laid_out` is the request's graph with its layouts, and `partitioned` is what `partition` made of
// it and of those bodies.
Unscheduled lowered(const Request& request, const Target& target, const ir::Graph& laid_out,
                    const ir::Graph& partitioned, Thrift thrift);

// The same, with wide products of more than `part_bytes` in parts, at any depth. There is no result
// if none can be.
std::optional<Unscheduled> lowered_in_parts(const Request& request, const Target& target,
                                            const ir::Graph& laid_out, int64_t part_bytes,
                                            Thrift thrift);

// The sizes of parts to try, each a quarter of the one before. Parts that are small beside the
// inputs and outputs are not worth splitting again.
Ints part_sizes_for(const Program& program);

}  // namespace shardwise::compiler
