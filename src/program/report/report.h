#pragma once

#include <optional>
#include <string>
#include <vector>

#include "program/cost.h"
#include "program/memory_use.h"
#include "program/pipeline/timeline.h"
#include "program/traffic.h"

// The three ways in which a Plan is written out.
namespace shardwise::report {

struct StageFacts {
  const Pipeline& pipeline;
  const PipelineCosts& costs;
  const PipelineTimeline& timeline;
  std::vector<int64_t> peaks;  // by stage
  int fullest = 0;
};

struct Facts {
  const Mesh& mesh;
  const std::vector<Program::Port>& inputs;
  const std::vector<Program::Port>& outputs;
  PortNames names;  // complete
  const Rates& rates;
  double flops = 0;
  double recomputed_flops = 0;
  int64_t microbatches = 1;
  std::vector<Source> uncounted_loops;
  const Traffic& traffic;
  Timeline timeline;  // with a step for each of the memory's `temporary_bytes`
  MemoryUse memory;

  // A plan is of one or the other.
  const Program* program = nullptr;
  std::optional<StageFacts> stages;
};

std::string to_text(const Facts& facts);
std::string to_json(const Facts& facts);
std::string to_html(const Facts& facts, const PlanNotes& notes);

// The table of to_text that has the largest tensors at the peak.
std::string largest_tensors(const MemoryUse& memory);

}  // namespace shardwise::report
