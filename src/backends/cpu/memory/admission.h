#pragma once

#include <span>
#include <string_view>

#include "backends/cpu/memory/allocator.h"
#include "runtime/backend.h"
#include "runtime/loaded_pipeline.h"
#include "runtime/work_queue.h"
#include "shardwise/error.h"

// Refuses work that does not fit in the machine, before it takes any memory.
namespace shardwise::cpu {

// These throw MemoryLimitError unless the work fits beside the memory in use. If queued work might
// leave too little, they wait for it and look again.
void check_fits(std::string_view op, const TensorType& type, const Layout& layout,
                const Allocator& allocator, WorkQueue& queue);
void check_fits(const Program& program, int64_t needed_bytes, const Allocator& allocator,
                WorkQueue& queue);
void check_fits(const LoadedPipeline& pipeline, const Allocator& allocator, WorkQueue& queue);

// The error for work that was admitted, and then did not get its memory after all.
MemoryLimitError out_of_memory(std::string_view op, std::span<const ArrayPtr> results,
                               const Allocator& allocator);

}  // namespace shardwise::cpu
