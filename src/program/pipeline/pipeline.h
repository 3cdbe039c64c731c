#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "program/program.h"
#include "program/schedule.h"

namespace shardwise {

// A compiled graph for a mesh with stages: Programs, the transfers between them, and the order in
// which they run. It is plain data.
//
// All Programs and buffers are written for `stage_mesh`, so that like stages share them. on_stage
// gives what a stage really runs.
struct Pipeline {
  // A tensor on one stage. Its replicas may differ, if they are the terms of a sum.
  struct Buffer {
    TensorType type;
    Layout layout;
    int stage = 0;
    bool is_per_microbatch = false;  // each microbatch has its own
    Source source;
  };

  // A Program that one stage runs, once for each of some microbatches or once in all.
  struct Task {
    enum class Kind : uint8_t {
      Forward,
      Backward,
      ForwardBackward,  // at the end of the model, where one follows the other at once
      WeightGradient,   // what a zero-bubble schedule has split off a backward task
      Other,            // outside the loop over microbatches, like the optimizer
    };

    Kind kind = Kind::Other;
    int stage = 0;
    int chunk = 0;  // the stretch of the model, counted from its start
    std::shared_ptr<const Program> program;

    // The buffer of each input and output of the Program. A packed input has kPacked, and lies at
    // its own offset in the pipeline's packed block. An output takes its donor's memory, and for an
    // accumulator the two are the same buffer.
    std::vector<int> reads;
    std::vector<int> writes;
  };
  static constexpr int kPacked = -1;

  // Buffers that travel together, each device's shards to the device at its position.
  struct Transfer {
    int from_stage = 0;
    int to_stage = 0;
    std::vector<int> reads;
    std::vector<int> writes;
  };

  struct Step {
    enum class Kind : uint8_t {
      Run,        // task `index`
      Send,       // starts transfer `index`, on both its stages; its results take their memory
      Arrival,    // the stage that receives waits for it, ahead of the first step that reads it
      Departure,  // the stage that sends waits for it; only then has it read its buffers
    };

    Kind kind = Kind::Run;
    int index = 0;
    int microbatch = -1;  // or -1, outside the loop
    int trip = 0;         // the number that a task is given at `trip_offset`
  };

  // As for a Program, but each layout is on its stage of `mesh`. An output that has a donor is on
  // the donor's stage, but need not be in its very memory.
  std::vector<Program::Port> inputs;
  std::vector<Program::Port> outputs;
  std::vector<int> input_buffers;   // kPacked for a packed one
  std::vector<int> output_buffers;  // distinct
  int64_t packed_bytes = 0;         // the trip, an int64, included
  int64_t trip_offset = 0;

  Mesh mesh;        // with all stages
  Mesh stage_mesh;  // the first stage, as a plain mesh
  std::vector<Buffer> buffers;
  std::vector<Task> tasks;
  std::vector<Transfer> transfers;

  // The lists of all stages, merged so that no step waits for a later one. Each stage takes its own
  // steps in this order.
  std::vector<Step> steps;

  std::optional<Schedule> schedule;  // none if there is no loop over microbatches
  int64_t microbatches = 1;
  int chunks = 1;
  double recomputed_flops = 0;

  // By input and by output: whether no model and no pin chose its stage, so that it may move later.
  std::vector<bool> provisional_inputs;
  std::vector<bool> provisional_outputs;
};

// The Program of a task, for the devices of its stage.
Program on_stage(const Pipeline& pipeline, const Pipeline::Task& task);

// A buffer's layout on the devices of its stage.
Layout on_stage(const Pipeline& pipeline, const Pipeline::Buffer& buffer);

// "forward 3", "backward 3", "send 3", or without a microbatch "step" and "send".
std::string name_of(const Pipeline& pipeline, const Pipeline::Step& step);

// How many steps run each task, and each transfer.
std::vector<int64_t> runs_of_tasks(const Pipeline& pipeline);
std::vector<int64_t> runs_of_transfers(const Pipeline& pipeline);

// The flops of all devices.
double total_flops(const Pipeline& pipeline);

// Follows the steps in order, and says when each buffer has been read for the last time. Inputs and
// outputs are held throughout, except for a donor whose memory a task takes.
class BufferUses {
 public:
  explicit BufferUses(const Pipeline& pipeline);

  // Tells apart the copies of buffers that microbatches have. It is below instance_count().
  int64_t instance(int buffer, int microbatch) const {
    return first_[buffer] + (pipeline_.buffers[buffer].is_per_microbatch ? microbatch : 0);
  }
  int64_t instance_count() const { return static_cast<int64_t>(left_.size()); }

  // The buffers that nothing needs after this step. Call it once for each step, in order.
  const std::vector<int>& freed_by(const Pipeline::Step& step);

 private:
  const Pipeline& pipeline_;
  std::vector<int64_t> first_;  // by buffer
  std::vector<int> left_;       // by instance: the reads still to come
  std::vector<int> freed_;
};

// The steps and the tasks' Programs, for reading.
std::string to_string(const Pipeline& pipeline);

}  // namespace shardwise
