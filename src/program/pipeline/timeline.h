#pragma once

#include <vector>

#include "program/pipeline/pipeline.h"
#include "program/rates.h"

namespace shardwise {

// How long each task and each transfer takes by itself, in seconds.
struct PipelineCosts {
  std::vector<double> tasks;
  std::vector<double> transfers;
  std::vector<double> exchanges;  // by task: the part in which it only exchanges.

  // By stage, the processes whose cores it shares with their other stages. Those take turns, each
  // with all of the cores. It is empty if every device works by itself.
  std::vector<std::vector<int>> processes;
  double latency = 0;  // the part of a transfer between those processes in which no core copies
};

PipelineCosts costs_of(const Pipeline& pipeline, const Rates& rates);

// When the steps of a pipeline run. A stage takes its steps in order. A transfer begins once both
// its stages have come to it and its link is free, and goes on beside their work. Between
// processes whose cores do the copying, it also holds each end up while they copy.
struct PipelineTimeline {
  struct Span {
    double begin = 0;
    double end = 0;
  };

  std::vector<Span> steps;   // for a wait, the time that it holds its stage up
  std::vector<double> busy;  // by stage: the seconds in tasks
  double seconds = 0;

  // For the average stage or, where stages share cores, the average process: the time that it
  // works, and the part of that in which its tasks do nothing but exchange.
  double worked_seconds = 0;
  double exchange_seconds = 0;

  // The share of the time that is spent waiting for another stage. Stages that take turns in one
  // process leave no core idle, so for them it is zero.
  double idle_share() const;
};

PipelineTimeline simulate(const Pipeline& pipeline, const PipelineCosts& costs);

}  // namespace shardwise
