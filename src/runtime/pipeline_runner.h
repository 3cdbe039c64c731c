#pragma once

#include <memory>
#include <vector>

#include "program/pipeline/pipeline.h"
#include "runtime/backend.h"

namespace shardwise {

class LoadedPipeline;

// Runs a Pipeline on a backend.
class PipelineRunner {
 public:
  // `tasks` has each task's Program, loaded for the devices of its stage.
  PipelineRunner(Backend& backend, std::shared_ptr<const Pipeline> pipeline,
                 std::vector<std::shared_ptr<Executable>> tasks);

  const std::vector<std::shared_ptr<Executable>>& executables() const;

  // Both are as the Backend's are for a Program.
  std::vector<ArrayPtr> launch(std::vector<ArrayPtr> inputs, std::vector<std::byte> packed) const;
  void wait_for_turn() const;

 private:
  Backend& backend_;
  std::shared_ptr<const LoadedPipeline> loaded_;
};

}  // namespace shardwise
