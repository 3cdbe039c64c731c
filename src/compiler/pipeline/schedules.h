#pragma once

#include <vector>

#include "compiler/pipeline/form_tasks.h"

// A schedule is only a function that writes lists.
namespace shardwise::compiler {

// One run of a task.
struct TaskRun {
  int task = 0;
  int microbatch = -1;
  int trip = 0;
};

// All runs, so that each comes after those that it reads. A stage takes its own in this order.
//
//   1F1B, 2 stages, 3 microbatches:   stage 0   F0 F1      B0 F2      B1      B2
//                                     stage 1      FB0   FB1        FB2
//
// If the chunks go round the stages several times, every schedule takes its interleaved form.
std::vector<TaskRun> order_runs(const FlatGraph& flat, const Assignment& assignment,
                                const std::vector<TaskOutline>& tasks, Schedule schedule);

// For each stage, about how many microbatches keep their residuals there at once.
std::vector<int64_t> microbatches_in_flight(Schedule schedule, int stages, int rounds,
                                            int64_t microbatches);

}  // namespace shardwise::compiler
