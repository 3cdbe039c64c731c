#pragma once

#include <string>
#include <vector>

#include "program/names.h"
#include "program/pipeline/pipeline.h"

namespace shardwise {

// Returns `names` with a default for every port of the Pipeline that has none.
PortNames complete_names(const Pipeline& pipeline, PortNames names);

// The steps that run a task or a transfer for the first time, in order.
std::vector<const Pipeline::Step*> first_steps(const Pipeline& pipeline);

// Carries the names of a pipeline's inputs through its tasks and transfers.
class BufferNames {
 public:
  // `names` must name every port.
  BufferNames(const Pipeline& pipeline, const PortNames& names);

  // As input_behind and origin_of give them for the value that a buffer first holds.
  const std::string& input_behind(int buffer) const { return inputs_[buffer]; }
  const std::string& origin_of(int buffer) const { return origins_[buffer]; }

  // A name, which may be empty, for each input of the task's Program.
  std::vector<std::string> inputs_of(const Pipeline::Task& task) const;

 private:
  std::vector<std::string> inputs_;  // by buffer
  std::vector<std::string> origins_;
};

}  // namespace shardwise
