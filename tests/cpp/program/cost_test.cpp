#include "program/cost.h"

#include <fmt/core.h>
#include <gtest/gtest.h>

#include "ir/ops.h"
#include "program/work.h"
#include "support/graph_text.h"

namespace shardwise::test {
namespace {

using Kind = Instruction::Kind;

// Four hosts of four devices, with y inside a host.
Mesh cluster() { return Mesh({{"x", 4}, {"y", 4}}); }

const Rates kRates = {.flops = 1e6,
                      .memory_bandwidth = 1e9,
                      .intra_host = 1000,
                      .inter_host = 10,
                      .devices_per_host = 4,
                      .step_latency = 0,
                      .intra_host_latency = 0,
                      .inter_host_latency = 0};

Instruction step(const ir::Graph& graph, Kind kind, ir::NodeId id) {
  return {kind, {id}, graph.node(id).operands, graph.node(id).results};
}

double exchange_seconds(const char* from, const char* to, const char* reduced = "",
                        const Rates& rates = kRates) {
  const ir::Graph graph = parse_graph(
      fmt::format("%0 = parameter : int8[160,160] {}\n"
                  "%1 = exchange %0 {{reduced=[{}] reducer=sum}} : int8[160,160] {}\nreturn %1",
                  from, reduced, to),
      cluster());
  return CostModel(rates).seconds(graph, step(graph, Kind::ExchangeStart, 1));
}

TEST(ExchangeCost, AGatherInsideAHostUsesItsLinksAlone) {
  EXPECT_DOUBLE_EQ(exchange_seconds("<y, _>", "<_, _>"), 120 * 160 / 1000.0);
}

TEST(ExchangeCost, AGatherAcrossHostsUsesTheSlowLinks) {
  EXPECT_DOUBLE_EQ(exchange_seconds("<x, y>", "<_, y>"), 120 * 40 / 10.0);
}

TEST(ExchangeCost, WhatAHostGathersEntersItOnce) {
  const double outside = 120 * 160 / 4.0;
  EXPECT_DOUBLE_EQ(exchange_seconds("<x*y, _>", "<_, _>"), outside / 10);
}

TEST(ExchangeCost, TheSlowerOfItsTwoLevelsDecides) {
  Rates fast = kRates;
  fast.inter_host = 1000;
  EXPECT_DOUBLE_EQ(exchange_seconds("<x*y, _>", "<_, _>", "", fast), (150 - 30) * 160 / 1000.0);
}

TEST(ExchangeCost, TermsAreReducedInsideAHostFirst) {
  const double share = 10 * 160;
  const double scatter = 3 * share / 10;
  EXPECT_DOUBLE_EQ(exchange_seconds("<_, _>", "<x*y, _>", "0,1"), scatter);
  EXPECT_DOUBLE_EQ(exchange_seconds("<_, _>", "<_, _>", "0,1"), 2 * scatter);
}

TEST(ExchangeCost, TheBusiestReceiverDecides) {
  EXPECT_DOUBLE_EQ(exchange_seconds("<y(0,60,50,50), _>", "<_, _>"), 160 * 160 / 1000.0);
  EXPECT_DOUBLE_EQ(exchange_seconds("<x, _>", "<x(0:41,39:81,79:121,119:160), _>"), 2 * 160 / 10.0);
}

TEST(ExchangeCost, LatencyGrowsWithTheRounds) {
  Rates slow = kRates;
  slow.inter_host_latency = 7;
  EXPECT_DOUBLE_EQ(exchange_seconds("<x, _>", "<_, _>", "", slow),
                   exchange_seconds("<x, _>", "<_, _>") + 2 * 7);
}

TEST(ExchangeCost, TheHostsOfAJobDecideWhichAxisIsFast) {
  Rates job = kRates;
  for (int device = 0; device < 16; ++device) job.hosts.push_back(device % 4);
  EXPECT_DOUBLE_EQ(exchange_seconds("<x, _>", "<_, _>", "", job), 120 * 160 / 1000.0);
  EXPECT_DOUBLE_EQ(exchange_seconds("<y, x>", "<_, x>", "", job), 120 * 40 / 10.0);
}

// A gather of 300 s beside a matmul of 128 s.
Program gather_and_matmul(bool overlapped) {
  Program program{cluster(), parse_graph(R"(
    %0 = parameter : int8[4000] <x>
    %1 = parameter : float32[400,400] <_, _>
    %2 = exchange %0 {reduced=[] reducer=sum} : int8[4000] <_>
    %3 = dot %1 %1 {lhs=[0,2] rhs=[2,1] result=[0,1] dtype=float32} : float32[400,400] <_, _>
    return %2 %3)",
                                         cluster())};
  const ir::Graph& graph = program.graph;
  program.instructions = {step(graph, Kind::ExchangeStart, 2), step(graph, Kind::ExchangeWait, 2),
                          step(graph, Kind::Kernel, 3)};
  if (overlapped) std::swap(program.instructions[1], program.instructions[2]);
  return program;
}

TEST(Simulation, AnAcceleratorWorksWhileAnExchangeIsUnderWay) {
  EXPECT_DOUBLE_EQ(CostModel(kRates).simulate(gather_and_matmul(false)).seconds, 300 + 128);
  const Timeline hidden = CostModel(kRates).simulate(gather_and_matmul(true));
  EXPECT_DOUBLE_EQ(hidden.seconds, 300);
  EXPECT_DOUBLE_EQ(hidden.exchange_seconds, 300 - 128);
}

TEST(Simulation, ExchangesQueueForALink) {
  Program program = gather_and_matmul(false);
  program.instructions = {program.instructions[0], program.instructions[0],
                          program.instructions[1]};
  EXPECT_DOUBLE_EQ(CostModel(kRates).simulate(program).seconds, 600);
}

TEST(Simulation, AnExchangeThatIsMostlyLatencyPassesALargeOne) {
  Program program{cluster(), parse_graph(R"(
    %0 = parameter : int8[4000] <x>
    %1 = parameter : int8[4] <x>
    %2 = exchange %0 {reduced=[] reducer=sum} : int8[4000] <_>
    %3 = exchange %1 {reduced=[] reducer=sum} : int8[4] <_>
    return %2 %3)",
                                         cluster())};
  const ir::Graph& graph = program.graph;
  program.instructions = {step(graph, Kind::ExchangeStart, 2), step(graph, Kind::ExchangeStart, 3),
                          step(graph, Kind::ExchangeWait, 3)};
  Rates rates = kRates;
  rates.inter_host_latency = 1;
  EXPECT_DOUBLE_EQ(CostModel(rates).simulate(program).seconds, 2 + 0.3);
}

TEST(Simulation, AnExchangeSlowsTheKernelBesideItOnAGpu) {
  Rates rates = kRates;
  rates.heavy.multiprocessors = 100;
  const auto kernel_end = [&](bool overlapped) {
    return CostModel(rates).simulate(gather_and_matmul(overlapped)).steps[overlapped ? 1 : 2].end;
  };
  EXPECT_DOUBLE_EQ(kernel_end(false), 300 + 128);
  EXPECT_DOUBLE_EQ(kernel_end(true), 1.2 * 128);
}

double seconds_on_cores(int count, bool overlapped) {
  Rates rates = kRates;
  rates.cores = {.count = count, .cache_bandwidth = 1e9, .total_bandwidth = 1e12};
  return CostModel(rates).simulate(gather_and_matmul(overlapped)).seconds;
}

TEST(Simulation, CoresHideNothingAndAreSharedAmongDevices) {
  const double one_each = seconds_on_cores(16, false);
  EXPECT_NEAR(one_each, 128, 0.01);
  EXPECT_DOUBLE_EQ(seconds_on_cores(16, true), one_each);
  EXPECT_DOUBLE_EQ(seconds_on_cores(2, false), 8 * one_each);
  EXPECT_DOUBLE_EQ(seconds_on_cores(70, false), one_each / 4);
}

TEST(KernelCost, EachOpOfAFusionGoesByItsOwnCostAndDType) {
  const ir::Graph graph = parse_graph(R"(
    %0 = parameter : float64[100] <_>
    %1 = exp %0 : float64[100] <_>
    %2 = convert %1 {dtype=float32} : float32[100] <_>
    %3 = tanh %2 : float32[100] <_>
    return %3)");
  Rates rates = kRates;
  rates.operations = 10;
  rates.operations[DType::Float64] = 5;
  EXPECT_DOUBLE_EQ(CostModel(rates).seconds(graph, {Kind::Fused, {1, 2, 3}, {0}, {3}}),
                   100 * (ir::ops::exp.cost + 1) / 5 + 100 * ir::ops::tanh.cost / 10);
}

TEST(KernelCost, OnlyTheTrafficThatAMatmulExposesAddsToItsArithmetic) {
  using enum Rates::HeavyKernels::Exposed;
  const Program program = gather_and_matmul(false);
  const auto seconds = [&](Rates::HeavyKernels::Exposed exposed) {
    Rates rates = kRates;
    rates.memory_bandwidth = 400 * 400 * 4;  // one matrix a second
    rates.heavy.exposed = exposed;
    return CostModel(rates).seconds(program.graph, program.instructions[2]);
  };
  EXPECT_DOUBLE_EQ(seconds(Nothing), 128);
  EXPECT_DOUBLE_EQ(seconds(Results), 128 + 1);
  EXPECT_DOUBLE_EQ(seconds(Everything), 128 + 3);
}

TEST(Work, CausalAttentionLoadsTheDeviceWithTheLastQueriesMost) {
  const ir::Graph graph = parse_graph(R"(
    %0 = parameter : float32[1,1,8,2] <_, _, x, _>
    %1 = parameter : float32[1,1,8,2] <_, _, _, _>
    %2, %3 = attention %0 %1 %1 {scale=1.0 causal=1 dropout=0.0}
    return %2)",
                                      cluster());
  const auto multiply_adds = [&](ir::LocalSizes::Device device) {
    return ir::ops::attention.heavy_work({graph, device}, graph.node(2)).multiply_adds;
  };
  EXPECT_EQ(multiply_adds(ir::LocalSizes::Device::Busiest), (7 + 8) * (2 + 2));
  EXPECT_EQ(multiply_adds(ir::LocalSizes::Device::Average), 36.0 / 4 * (2 + 2));
}

TEST(Work, ABroadcastIsReadOnceAndALookupReadsOnlyItsRows) {
  const ir::Graph graph = parse_graph(R"(
    %0 = parameter : float32[1000,8] <_, _>
    %1 = parameter : int64[5] <_>
    %2 = gather %0 %1 {table_dims=[-1,1] index_dims=[0] bounds="fail"} : float32[5,8] <_, _>
    %3 = parameter : float32[8] <_>
    %4 = broadcast %3 {shape=[5,8] dims=[1]} : float32[5,8] <_, _>
    %5 = add %2 %4 : float32[5,8] <_, _>
    return %5)");
  const auto work = [&](Kind kind, ir::NodeId id) {
    return work_of({graph, ir::LocalSizes::Device::Busiest}, step(graph, kind, id));
  };
  EXPECT_EQ(work(Kind::Kernel, 2).bytes, 160 + 40 + 160);
  EXPECT_EQ(work(Kind::Kernel, 2).flops, 0);
  EXPECT_EQ(work(Kind::Fused, 5).bytes, 160 + 32 + 160);
  EXPECT_EQ(work(Kind::Fused, 5).flops, 40);
}

}  // namespace
}  // namespace shardwise::test
