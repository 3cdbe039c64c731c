#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <unordered_map>
#include <vector>

#include "base/hash.h"
#include "compiler/pipeline/residuals.h"
#include "compiler/pipeline/schedules.h"
#include "program/pipeline/memory.h"

namespace shardwise::compiler {

// A finished Pipeline, with what choosing between several needs.
struct FittedPipeline {
  Pipeline pipeline;
  PipelineMemory memory;
  int64_t peak_bytes = 0;
  double seconds = 0;
};

// Completes the Programs of tasks. Like stages have like tasks, which it completes once.
class TaskCompiler {
 public:
  explicit TaskCompiler(const Target& target) : target_(target) {}

  // The first two arguments are those of a CompileTask.
  std::shared_ptr<const Program> compile(const Digest& key,
                                         const std::function<Unscheduled()>& make,
                                         std::optional<int64_t> memory_limit, bool may_recompute);

  const Target& target() const { return target_; }

 private:
  struct Entry {
    std::shared_ptr<const Program> program;
    std::vector<std::shared_ptr<const Unscheduled>> bodies;  // whose addresses are in the key
  };

  const Target& target_;
  std::unordered_map<Digest, Entry, DigestHash> known_;
};

// Makes the Pipeline for one assignment and one schedule, and fits it under a limit.
class PipelineFitter {
 public:
  PipelineFitter(const FlatGraph& flat, const Units& units, Assignment assignment,
                 Schedule schedule, Mesh mesh, TaskCompiler& compiler);

  // With no regard for memory. No limit makes it faster, but for more overlap inside its tasks.
  const FittedPipeline& unlimited() const { return unlimited_; }

  // A stage that passes the limit first has its tasks take leaner orders. If `may_recompute`, it
  // then keeps as few residuals as it must, and last has its tasks rematerialize. If all that
  // fails, the result is the leanest that was found.
  FittedPipeline within(int64_t limit, bool may_recompute);

  // The result of `within`, with the memory that is left spent on hiding exchanges.
  FittedPipeline with_more_overlap(FittedPipeline fitted, int64_t limit);

 private:
  struct TaskLimit {
    std::optional<int64_t> bytes;
    bool may_recompute = false;
  };

  FittedPipeline build() const;
  void limit_tasks(const FittedPipeline& fitted, int64_t limit, bool may_recompute);
  int64_t in_flight_of(int forward) const;
  bool drop_more(int stage, int64_t excess);

  const FlatGraph& flat_;
  const Assignment assignment_;
  const Schedule schedule_;
  const Mesh mesh_;
  TaskCompiler& compiler_;
  const std::vector<TaskOutline> tasks_;
  const std::vector<TaskRun> runs_;
  std::vector<bool> is_dropped_;   // by value
  std::vector<TaskLimit> limits_;  // by task
  FittedPipeline unlimited_;

  struct Descent {
    ResidualLadder ladder;
    size_t taken = 0;
  };
  std::vector<TaskGraph> whole_graphs_;
  std::unordered_map<int, Descent> descents_;  // by forward task
};

}  // namespace shardwise::compiler
