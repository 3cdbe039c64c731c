#include "program/pipeline/timeline.h"

#include <gtest/gtest.h>

namespace shardwise::test {
namespace {

// Stage 0 sends for 2 s. Each stage has a task of 5 s meanwhile, and stage 1 one of 1 s afterwards.
PipelineTimeline send_beside_work(std::vector<std::vector<int>> processes) {
  using Kind = Pipeline::Step::Kind;
  Pipeline pipeline;
  pipeline.mesh = Mesh({{"stage", 2}}).with_stages("stage");
  pipeline.tasks = {{.stage = 0}, {.stage = 1}, {.stage = 1}};
  pipeline.transfers = {{.from_stage = 0, .to_stage = 1}};
  pipeline.steps = {{Kind::Send, 0},    {Kind::Run, 0},       {Kind::Run, 1},
                    {Kind::Arrival, 0}, {Kind::Departure, 0}, {Kind::Run, 2}};
  return simulate(pipeline, {.tasks = {5, 5, 1},
                             .transfers = {2},
                             .exchanges = {0, 0, 0},
                             .processes = std::move(processes),
                             .latency = 0.5});
}

TEST(Timeline, AnAcceleratorsTransferHidesBehindWork) {
  const PipelineTimeline timeline = send_beside_work({});
  EXPECT_DOUBLE_EQ(timeline.seconds, 6);
  EXPECT_DOUBLE_EQ(timeline.idle_share(), 1 - 5.5 / 6);
}

TEST(Timeline, ATransferBetweenProcessesTakesTheCoresOfBoth) {
  const PipelineTimeline timeline = send_beside_work({{0}, {1}});
  EXPECT_DOUBLE_EQ(timeline.steps[1].begin, 1.5);
  EXPECT_DOUBLE_EQ(timeline.seconds, 7.5);
  EXPECT_DOUBLE_EQ(timeline.idle_share(), 1 - 5.5 / 7.5);
}

TEST(Timeline, StagesOfOneProcessTakeTurnsAndAreNeverIdle) {
  const PipelineTimeline timeline = send_beside_work({{0}, {0}});
  EXPECT_DOUBLE_EQ(timeline.seconds, 13);
  EXPECT_DOUBLE_EQ(timeline.idle_share(), 0);
}

}  // namespace
}  // namespace shardwise::test
