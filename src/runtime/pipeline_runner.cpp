#include "runtime/pipeline_runner.h"

#include <utility>

#include "runtime/loaded_pipeline.h"

namespace shardwise {

PipelineRunner::PipelineRunner(Backend& backend, std::shared_ptr<const Pipeline> pipeline,
                               std::vector<std::shared_ptr<Executable>> tasks)
    : backend_(backend),
      loaded_(std::make_shared<const LoadedPipeline>(std::move(pipeline), std::move(tasks))) {}

const std::vector<std::shared_ptr<Executable>>& PipelineRunner::executables() const {
  return loaded_->executables();
}

void PipelineRunner::wait_for_turn() const {
  dynamic_cast<PipelineBackend&>(backend_).wait_for_turn(*loaded_);
}

std::vector<ArrayPtr> PipelineRunner::launch(std::vector<ArrayPtr> inputs,
                                             std::vector<std::byte> packed) const {
  return dynamic_cast<PipelineBackend&>(backend_).launch(loaded_, std::move(inputs),
                                                         std::move(packed));
}

}  // namespace shardwise
