#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "program/schedule.h"
#include "shardwise/tensor.h"

// A memory limit and microbatches for steps that no `jit` surrounds, as in a PyTorch loop. They
// hold for each launch that computes something from a marked batch. `beside` are tensors that take
// memory during a launch whether it reads them or not, such as the optimizer's state.
namespace shardwise {

// `x` with its annotation, marked as a tensor of the batch. See ir::ops::batch.
Tensor mark_batch(const Tensor& x, std::optional<int64_t> memory_limit,
                  std::optional<int64_t> microbatches, std::optional<Schedule> schedule);

// The same as sync_all.
void end_step(const std::vector<Tensor>& beside, bool wait);

// Launches the work for `x`, and stores nothing else. Other tensors that it passes through, such as
// the activations that a backward pass will want, stay pending and are computed again.
void compute_alone(const Tensor& x, const std::vector<Tensor>& beside);

}  // namespace shardwise
