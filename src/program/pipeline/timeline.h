#pragma once

#include <vector>

#include "program/pipeline/pipeline.h"
#include "program/rates.h"

namespace shardwise {

// How long each task and each transfer takes by itself, in seconds.
struct PipelineCosts {
  std::vector<double> tasks;
  std::vector<double> transfers;
};

PipelineCosts costs_of(const Pipeline& pipeline, const Rates& rates);

// When the steps of a pipeline run. A stage takes its steps in order. A transfer begins once both
// its stages have come to it and its link is free, and goes on beside their work.
struct PipelineTimeline {
  struct Span {
    double begin = 0;
    double end = 0;
  };

  std::vector<Span> steps;   // for a wait, the time that it holds its stage up
  std::vector<double> busy;  // by stage: the seconds in tasks
  double seconds = 0;

  // The share of the stages' time in which they run no task.
  double idle_share() const;
};

PipelineTimeline simulate(const Pipeline& pipeline, const PipelineCosts& costs);

// The same on a machine. Stages that share its cores take turns, each with all of them, so that
// none is idle while another could work.
PipelineTimeline simulate(const Pipeline& pipeline, const Rates& rates);

}  // namespace shardwise
