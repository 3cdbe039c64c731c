#pragma once

#include "compiler/pipeline/fit_pipeline.h"

namespace shardwise::compiler {

// Of two pipelines that fit, the faster is better. Otherwise the leaner is.
bool is_better(const FittedPipeline& one, const FittedPipeline& other,
               std::optional<int64_t> memory_limit);

// Cuts a step, which has been lowered as if one stage did all of it, into the fastest pipeline that
// fits. It tries the request's schedule or else all that can win, and each number of chunks for an
// interleaved one. `request` is the one for the whole pipeline. There is no result if even with no
// limit none would take less than `seconds_to_beat`.
//
// ShardingError if a model has fewer weights than there are stages, or its microbatches cannot flow
// through the stages in the order in which its weights are pinned.
std::optional<FittedPipeline> choose_schedule(const Unscheduled& step, const Request& request,
                                              const Pins& pins, TaskCompiler& compiler,
                                              double seconds_to_beat);

}  // namespace shardwise::compiler
