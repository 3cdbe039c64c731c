#include "tensor/marked_steps.h"

#include "execution/evaluate.h"
#include "execution/marked_launch.h"
#include "ir/batch.h"
#include "lazy/handle.h"
#include "tensor/record.h"

namespace shardwise {

Tensor mark_batch(const Tensor& x, std::optional<int64_t> memory_limit,
                  std::optional<int64_t> microbatches, std::optional<Schedule> schedule) {
  const ir::Attrs attrs{{"memory_limit", memory_limit.value_or(0)},
                        {"microbatches", microbatches.value_or(1)},
                        {"schedule", std::string(schedule ? name_of(*schedule) : "")}};
  const lazy::Binding binding = lazy::binding_of(x);
  return lazy::make_tensor(
      {record_values(ir::ops::batch, {binding.value}, attrs).front(), binding.annotation});
}

void end_step(const std::vector<Tensor>& beside, bool wait) {
  const execution::StepScope scope({.beside = lazy::values_of(beside)});
  sync_all(wait);
}

void compute_alone(const Tensor& x, const std::vector<Tensor>& beside) {
  const execution::StepScope scope({.beside = lazy::values_of(beside), .stores_roots_only = true});
  execution::compute("read", {lazy::value_of(x)});
}

}  // namespace shardwise
