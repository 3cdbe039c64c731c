#pragma once

#include <vector>

#include "execution/computation.h"

// What is special about launching a lazy graph that has `batch` markers.
namespace shardwise::execution {

// What a front end knows of the step that it ends.
struct Step {
  Values beside;  // they take memory, even if the launch does not read them
  bool stores_roots_only = false;
};

// Holds for this thread's launches, while it lives.
class StepScope {
 public:
  explicit StepScope(Step step);
  ~StepScope();
  StepScope(const StepScope&) = delete;
  StepScope& operator=(const StepScope&) = delete;

  static const Step& current();

 private:
  Step outer_;
};

// A second base of the errors that refuse a marked step. No part of such a step is tried apart.
struct StepRefusal {
  virtual ~StepRefusal() = default;
};

// Compiles and launches within the Computation's limit, as launch_on does. It first waits until the
// batch fits beside the launches that are queued. The caller has the Turn.
//
// If the step is refused, the weights that it was to update must not be lost. So `markers`, the
// nodes that have asked for the limit and the microbatches, no longer do, and the next launch runs
// the step as it is.
std::vector<ResidentPtr> launch_marked(const Computation& computation, const Values& inputs,
                                       const std::vector<bool>& is_spent,
                                       std::vector<NodePtr> markers);

// Whether a graph with markers is more than a look at the batch, as at whether it has padding. A
// refusal of that would name a limit that is far too low for the step.
bool is_a_step(const ir::Graph& graph);

// Whether the node is a `batch` marker, or a call of a graph that has one.
bool marks_a_batch(const ir::Op& op, const ir::Attrs& attrs);

}  // namespace shardwise::execution
