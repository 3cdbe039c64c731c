#include "backend_programs.h"
#include "mesh/stages.h"
#include "program/pipeline/memory.h"
#include "runtime/loaded_pipeline.h"
#include "shardwise/metrics.h"

namespace shardwise::cpu::backend_test {
namespace {

using Kind = Pipeline::Step::Kind;
using testing::HasSubstr;
using testing::ThrowsMessage;

constexpr int64_t kLength = 1000;

// The packed inputs of a pipeline that has none of its own.
std::vector<std::byte> trip() { return std::vector<std::byte>(sizeof(int64_t)); }

// Two stages of two devices, written by hand:
//
//   stage 0, for each microbatch:  term = zero + x, whose replicas each add their own element of x
//   stage 1, for each microbatch:  sum += term
//   stage 0, once:                 long += 1 in place, which stage 1 then gets and returns
class HandMade {
 public:
  enum Buffer : uint8_t { kZero, kX, kSum, kLong, kTerm, kSentTerm, kLonger, kSentLonger };

  HandMade(int microbatches, Mode mode) {
    pipeline_.mesh = Mesh({{"stage", 2}, {"data", 2}}).with_stages("stage");
    const Mesh mesh = pipeline_.stage_mesh = plain_mesh(stage_of(pipeline_.mesh, 0));
    const auto add = [&](int64_t length, int stage, bool is_per_microbatch = false) {
      const Layout layout = length == 1 ? even(mesh, {1}, {{}}) : even(mesh, {length}, {{1}});
      pipeline_.buffers.push_back({{DType::Float32, {length}}, layout, stage, is_per_microbatch});
    };
    add(1, 0), add(2, 0), add(2, 1), add(kLength, 0);
    add(1, 0, true), add(1, 1, true), add(kLength, 0), add(kLength, 1);
    add_task(kAddPosition, {kZero, kX}, kTerm, false);
    add_task(kAddPosition, {kSum, kSentTerm}, kSum, true);
    add_task(mode, {kLong}, kLonger, true);
    pipeline_.transfers = {{0, 1, {kTerm}, {kSentTerm}}, {0, 1, {kLonger}, {kSentLonger}}};
    const auto pass = [&](int task, int transfer, int microbatch) {
      pipeline_.steps.push_back({Kind::Run, task, microbatch});
      for (const Kind kind : {Kind::Send, Kind::Departure, Kind::Arrival}) {
        pipeline_.steps.push_back({kind, transfer, microbatch});
      }
    };
    pass(2, 1, -1);
    for (int microbatch = 0; microbatch < microbatches; ++microbatch) {
      pass(0, 0, microbatch);
      pipeline_.steps.push_back({Kind::Run, 1, microbatch});
    }
    pipeline_.microbatches = microbatches;
    pipeline_.input_buffers = {kZero, kX, kSum, kLong};
    pipeline_.output_buffers = {kSum, kSentLonger};
    for (const int buffer : pipeline_.input_buffers) pipeline_.inputs.push_back(port_of(buffer));
    for (const int buffer : pipeline_.output_buffers) pipeline_.outputs.push_back(port_of(buffer));
    pipeline_.outputs[0].donor = kSum;
  }

  const Pipeline& pipeline() const { return pipeline_; }

  std::shared_ptr<const LoadedPipeline> load(Backend& backend) const {
    std::vector<std::shared_ptr<Executable>> tasks;
    tasks.reserve(pipeline_.tasks.size());
    for (const Pipeline::Task& task : pipeline_.tasks) {
      tasks.push_back(backend.load(std::make_shared<const Program>(on_stage(pipeline_, task))));
    }
    return std::make_shared<const LoadedPipeline>(std::make_shared<const Pipeline>(pipeline_),
                                                  std::move(tasks));
  }

  std::vector<ArrayPtr> inputs(Backend& backend, float first_of_long = 0) const {
    const std::vector<Floats> values = {{0}, {3, 5}, {0, 0}, counting({kLength}, first_of_long)};
    std::vector<ArrayPtr> arrays;
    arrays.reserve(pipeline_.inputs.size());
    for (const Program::Port& port : pipeline_.inputs) {
      arrays.push_back(
          backend.upload(*source_of(values[arrays.size()], port.type.shape), port.layout));
    }
    return arrays;
  }

 private:
  Program::Port port_of(int index) const {
    const Pipeline::Buffer& buffer = pipeline_.buffers[index];
    return {buffer.type, on_stage(pipeline_, buffer)};
  }

  void add_task(Mode mode, const std::vector<int>& reads, int write, bool is_in_place) {
    ProgramWriter writer(pipeline_.stage_mesh);
    ir::Values operands;
    for (const int read : reads) {
      const Pipeline::Buffer& buffer = pipeline_.buffers[read];
      operands.push_back(writer.input(buffer.type.shape, buffer.layout));
    }
    Program program = *writer.finish({writer.probe(mode, operands)});
    if (is_in_place) program.outputs[0].donor = 0;
    pipeline_.tasks.push_back({.stage = pipeline_.buffers[write].stage,
                               .program = std::make_shared<const Program>(std::move(program)),
                               .reads = reads,
                               .writes = {write}});
  }

  Pipeline pipeline_;
};

TEST(Pipelines, EachReplicaIsSentToItsOwnPosition) {
  for (const int cores : {1, 3}) {
    const auto backend = probe_backend(machine(cores));
    const HandMade made(50, kIncrement);
    const std::vector<ArrayPtr> inputs = made.inputs(*backend);
    reset_metrics();
    const std::vector<ArrayPtr> outputs = backend->launch(made.load(*backend), inputs, trip());
    EXPECT_EQ(outputs[0], inputs[HandMade::kSum]);
    EXPECT_TRUE(holds(*backend, outputs[0], {150, 250}));
    EXPECT_TRUE(holds(*backend, outputs[1], counting({kLength}, 1)));
    EXPECT_EQ(metrics().executions, 1);
    EXPECT_EQ(metrics().bytes_exchanged, 4 * (50 * 2 + kLength));
  }
}

TEST(Pipelines, AFailureReachesOnlyWhatDependsOnIt) {
  const auto backend = probe_backend(machine(2));
  const HandMade made(2, kIncrement);
  const std::vector<ArrayPtr> outputs =
      backend->launch(made.load(*backend), made.inputs(*backend, -7), trip());
  EXPECT_TRUE(holds(*backend, outputs[0], {6, 10}));
  EXPECT_THAT([&] { outputs[1]->wait(); }, ThrowsMessage<IndexError>(HasSubstr("index -7")));
}

TEST(Pipelines, ADonorThatNoOutputTakesIsFreedThoughTheCallerHoldsIt) {
  const auto backend = probe_backend(machine(2));
  const HandMade made(2, kIncrement);
  std::vector<ArrayPtr> inputs = made.inputs(*backend);
  reset_metrics();
  backend->launch(made.load(*backend), inputs, trip())[0]->wait();
  EXPECT_EQ(metrics().live_bytes, 8);
  EXPECT_EQ(metrics().peak_bytes, peak_bytes(made.pipeline(), memory_of(made.pipeline()), {}));
}

TEST(Pipelines, ALaunchOfManyStepsDoesNotWaitForThem) {
  const auto backend = probe_backend(machine(2));
  const HandMade made(4 * WorkQueue::kMaxOutstanding, kSleep);
  std::vector<ArrayPtr> outputs =
      backend->launch(made.load(*backend), made.inputs(*backend), trip());
  EXPECT_FALSE(outputs[0]->is_done());
  backend->drain();
}

TEST(Pipelines, WhatDoesNotFitIsRefusedBeforeADonorIsTouched) {
  Settings settings = machine(2);
  settings.memory_bytes = 6 * kLength;
  const auto backend = probe_backend(settings);
  const HandMade made(2, kIncrement);
  const std::vector<ArrayPtr> inputs = made.inputs(*backend);
  const auto loaded = made.load(*backend);
  EXPECT_THROW(backend->wait_for_turn(*loaded), MemoryLimitError);
  EXPECT_THROW(backend->launch(loaded, inputs, trip()), MemoryLimitError);
  EXPECT_TRUE(holds(*backend, inputs[HandMade::kLong], counting({kLength})));
}

}  // namespace
}  // namespace shardwise::cpu::backend_test
