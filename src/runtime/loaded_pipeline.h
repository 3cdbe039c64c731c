#pragma once

#include <cstddef>
#include <cstdint>
#include <exception>
#include <memory>
#include <vector>

#include "program/pipeline/pipeline.h"
#include "runtime/backend.h"
#include "runtime/faults.h"

// What all backends share in running a Pipeline. A launch is one item of the work queue, which
// takes the steps of this process's stages in order. So it is queued, refused, interrupted and
// counted as a whole, like the launch of a Program.
namespace shardwise {

// What a backend does for the steps of one launch. An array has shards only on the devices of this
// process.
class StageDevices {
 public:
  using Step = Pipeline::Step;

  virtual ~StageDevices() = default;

  // It takes no memory until a task or a send writes it.
  virtual ArrayPtr new_array(const TensorType& type, const Layout& layout) = 0;

  // Frees the memory of a donor that no output takes, though the caller may still hold the array.
  virtual void discard(const ArrayPtr& donor) = 0;

  // `step` is an element of the pipeline's steps. A packed input is null, and an output that has a
  // donor is that very array.
  virtual void run_task(const Step& step, const std::vector<ArrayPtr>& inputs,
                        const std::vector<ArrayPtr>& outputs, const std::byte* packed) = 0;

  // Starts to copy each shard of `sources` to the device at the same position in `results`.
  // Replicas may differ, as the terms of a sum do, so this is no Exchange. A list is empty if this
  // process has no device of its stage.
  virtual void send(const Step& step, std::vector<ArrayPtr> sources,
                    std::vector<ArrayPtr> results) = 0;

  // After the first, later steps find the results whole. After the second, the sources are no
  // longer held, and later steps may overwrite them.
  virtual void wait_for_arrival(const Step& step) = 0;
  virtual void wait_for_departure(const Step& step) = 0;
};

// The bad indices that the task of one step met.
struct TaskFaults {
  const Pipeline::Step* step = nullptr;
  std::vector<BadIndex> bad_indices;
};

// A Pipeline with its tasks loaded, and all else that is the same in each of its launches.
class LoadedPipeline {
 public:
  // `tasks` has each task's Program, loaded for the devices of its stage.
  LoadedPipeline(std::shared_ptr<const Pipeline> pipeline,
                 std::vector<std::shared_ptr<Executable>> tasks);

  const Pipeline& pipeline() const { return *pipeline_; }
  const std::vector<std::shared_ptr<Executable>>& executables() const { return tasks_; }
  const Mesh& stage(int index) const { return stages_[index]; }
  const Layout& layout(int buffer) const { return layouts_[buffer]; }

  // The processes that hold its devices, if they are several and this process is among them.
  const std::vector<int>& partners() const { return partners_; }

  // The steps in which a device of this process takes part.
  const std::vector<const Pipeline::Step*>& local_steps() const { return local_steps_; }

  // The most that this process's devices together ever hold beyond their inputs.
  int64_t needed_bytes() const { return needed_bytes_; }

  // For each output, the input whose memory it takes, or else an array from `new_array`.
  template <class NewArray>
  std::vector<ArrayPtr> outputs_for(const std::vector<ArrayPtr>& inputs,
                                    const NewArray& new_array) const {
    std::vector<ArrayPtr> outputs;
    for (size_t i = 0; i < origins_.size(); ++i) {
      const Program::Port& port = pipeline_->outputs[i];
      const int input = origins_[i].input;
      outputs.push_back(input >= 0 ? inputs[input] : new_array(port.type, port.layout));
    }
    return outputs;
  }

  // Takes the local steps. `outputs` are those of outputs_for, and `packed` holds all packed
  // inputs.
  void take_steps(StageDevices& devices, const std::vector<ArrayPtr>& inputs,
                  const std::vector<ArrayPtr>& outputs, std::vector<std::byte>& packed) const;

  // For each output, the failure of an input or a task that it depends on, or null. It follows the
  // steps of all stages, so a failure needs no message of its own: the processes each spread those
  // that they know of, and compare at the end of the launch.
  std::vector<std::exception_ptr> failures_of_outputs(const std::vector<FailedInput>& failed_inputs,
                                                      std::vector<TaskFaults> faults) const;

 private:
  // Where the memory of an output is first used: an instance of a buffer, which may be an input.
  struct Origin {
    int64_t instance = 0;
    int input = -1;
  };

  void find_local_steps();
  void follow_donors();
  void count_needed_bytes();

  std::shared_ptr<const Pipeline> pipeline_;
  std::vector<std::shared_ptr<Executable>> tasks_;
  BufferUses uses_;  // before the first step
  std::vector<int> partners_;
  std::vector<Mesh> stages_;
  std::vector<bool> is_local_;   // by stage
  std::vector<Layout> layouts_;  // by buffer
  std::vector<const Pipeline::Step*> local_steps_;
  std::vector<Origin> origins_;       // by output
  std::vector<bool> spends_a_donor_;  // by instance: it is the last in the memory of an input
  int64_t needed_bytes_ = 0;
};

// Gives every process of the pipeline its own copy of each array that stands for a packed input.
void spread_packed_inputs(Backend& backend, const Pipeline& pipeline,
                          std::vector<ArrayPtr>& inputs);

}  // namespace shardwise
