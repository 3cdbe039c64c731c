#pragma once

#include <exception>
#include <memory>
#include <vector>

#include "backends/cpu/run/engine.h"
#include "runtime/faults.h"

namespace shardwise::cpu {

// A work item that reads some arrays and writes others. Null stands for an input that is packed. A
// donor is both an input and an output.
class ArrayWork : public WorkItem {
 public:
  ArrayWork(Engine& engine, const char* name, std::vector<ArrayPtr> inputs,
            std::vector<ArrayPtr> outputs, std::vector<int> partners);

  static void submit(std::unique_ptr<ArrayWork> item, bool is_brief);

  void on_queued(Event end) noexcept final;
  void run() noexcept final;

 protected:
  virtual void execute() = 0;

  // The devices on whose rows a profile shows this work, and the category that it shows there.
  virtual const Mesh& mesh() const = 0;
  virtual const char* category() const = 0;

  void allocate_outputs() const;
  void check_not_abandoned() const;

  // A failed input is read like any other, so one that failed for want of memory gets some here.
  std::vector<FailedInput> find_failed_inputs() const;

  // Copies each array that was given for a packed input to that input's place.
  void pack_arrays(const std::vector<Program::Port>& ports, std::vector<std::byte>& packed) const;

  // Gives each output its failure, or else one that a partner has found for it.
  void set_failures(std::vector<std::exception_ptr> failures) const;

  Engine& engine_;
  const char* name_;
  std::vector<ArrayPtr> inputs_;
  std::vector<ArrayPtr> outputs_;
  std::vector<int> partners_;  // the processes that take part, if there are several
  Source source_;

 private:
  void record(int64_t begin) const;
  void fail_outputs(const std::exception_ptr& failure);
};

}  // namespace shardwise::cpu
