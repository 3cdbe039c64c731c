#include "program/rates.h"

#include <fmt/core.h>
#include <gtest/gtest.h>

#include "mesh/gpu_model.h"
#include "program/cost.h"
#include "shardwise/error.h"
#include "support/graph_text.h"

namespace shardwise::test {
namespace {

double last_node_seconds(const Hardware& hardware, const std::string& text, const Mesh& mesh,
                         Instruction::Kind kind) {
  const ir::Graph graph = parse_graph(text, mesh);
  const auto id = static_cast<ir::NodeId>(graph.node_count() - 1);
  const ir::Node& node = graph.node(id);
  return CostModel(rates_of(hardware)).seconds(graph, {kind, {id}, node.operands, node.results});
}

double matmul_flops(const Hardware& hardware, int m, int n, int k, const char* dtype = "bfloat16",
                    const char* result = nullptr) {
  const std::string text = fmt::format(
      "%0 = parameter : {3}[{0},{2}] <_, _>\n%1 = parameter : {3}[{2},{1}] <_, _>\n"
      "%2 = dot %0 %1 {{lhs=[0,2] rhs=[2,1] result=[0,1] dtype={4}}} : {4}[{0},{1}] <_, _>\n"
      "return %2",
      m, n, k, dtype, result != nullptr ? result : dtype);
  return 2.0 * m * n * k / last_node_seconds(hardware, text, Mesh(), Instruction::Kind::Kernel);
}

double large_matmul_flops(const Hardware& hardware, const char* dtype,
                          const char* result = nullptr) {
  return matmul_flops(hardware, 32768, 32768, 32768, dtype, result);
}

TEST(GpuModel, IsFoundByTheDriversName) {
  for (const GpuModel& gpu : gpu_models()) EXPECT_EQ(gpu_of_kind(gpu.device_kind), &gpu);
  EXPECT_EQ(gpu_of_kind("NVIDIA A100 80GB PCIe"), gpu_named("a100"));
  EXPECT_EQ(gpu_of_kind("NVIDIA H100 NVL"), gpu_named("h100"));
  EXPECT_EQ(gpu_of_kind("NVIDIA RTX A1000"), nullptr);
  EXPECT_EQ(gpu_of_kind(""), nullptr);
}

TEST(GpuRates, AProductGoesByTheDtypeOfItsOperands) {
  const Hardware h100 = Hardware::named("h100");
  EXPECT_NEAR(large_matmul_flops(h100, "bfloat16"), 0.6 * 989e12, 15e12);
  EXPECT_NEAR(large_matmul_flops(h100, "float16", "float32"), 0.6 * 989e12, 15e12);
  EXPECT_NEAR(large_matmul_flops(h100, "float32"), 0.6 * 67e12, 1e12);
  EXPECT_NEAR(large_matmul_flops(h100, "float64"), 0.6 * 67e12, 1e12);
  EXPECT_NEAR(large_matmul_flops(h100, "int32"), 0.6 * 33.5e12, 1e12);
  EXPECT_NEAR(large_matmul_flops(Hardware::named("b200"), "float64"), 0.7 * 37e12, 1e12);
}

// The expected rates are those that XLA's cost model tabulates for bfloat16.
TEST(GpuRates, SmallAndThinProductsAreAsSlowAsOnARealB200) {
  const auto expect = [](int m, int n, int k, double teraflops) {
    EXPECT_NEAR(matmul_flops(Hardware::named("b200"), m, n, k) / 1e12 / teraflops, 1, 0.3)
        << m << " x " << n << " x " << k;
  };
  expect(256, 256, 256, 6.8);
  expect(256, 256, 4096, 53);
  expect(512, 1024, 1024, 157);
  expect(256, 4096, 1024, 292);
  expect(4096, 256, 4096, 645);
  expect(4096, 4096, 512, 805);
  expect(4096, 1024, 2048, 990);
  expect(4096, 4096, 4096, 1417);
}

TEST(GpuRates, AMatrixTimesAVectorIsBoundByMemory) {
  const Hardware h100 = Hardware::named("h100");
  EXPECT_NEAR(matmul_flops(h100, 1, 65536, 65536) / h100.memory_bandwidth, 1, 0.01);
}

TEST(GpuRates, ASmallCollectiveIsBoundByLatencyAndALargeOneByTheLinks) {
  const Hardware b200 = Hardware::named("b200");
  const auto gather_seconds = [&](int64_t bytes) {
    const std::string text = fmt::format(
        "%0 = parameter : int8[{0}] <x>\n"
        "%1 = exchange %0 {{reduced=[] reducer=sum}} : int8[{0}] <_>\nreturn %1",
        bytes);
    return last_node_seconds(b200, text, Mesh({{"x", 8}}), Instruction::Kind::ExchangeStart);
  };
  EXPECT_NEAR(gather_seconds(2048), 29e-6, 2e-6);
  EXPECT_NEAR(gather_seconds(8'000'000'000) * b200.intra_host, 7e9, 0.05e9);
}

TEST(GpuRates, PlainHardwareHasOneRate) {
  const Hardware plain{1e14, 1e13, 8, 1e11, 1e10};
  EXPECT_NEAR(large_matmul_flops(plain, "bfloat16"), 1e14, 1e10);
  EXPECT_NEAR(large_matmul_flops(plain, "float64"), 1e14, 1e10);
}

TEST(GpuRates, EditsOfNamedHardwareCount) {
  const Hardware h100 = Hardware::named("h100");
  Hardware slow = h100;
  slow.flops /= 2;
  EXPECT_NEAR(large_matmul_flops(slow, "float32") / large_matmul_flops(h100, "float32"), 0.5, 0.01);

  const auto mesh_on = [](const Hardware& each) { return Mesh({{"x", 2}}, std::nullopt, each); };
  Hardware small = h100;
  small.memory /= 2;
  EXPECT_NE(mesh_on(slow).hash(), mesh_on(h100).hash());
  EXPECT_NE(mesh_on(small).hash(), mesh_on(h100).hash());
  small.name = "h1000";
  EXPECT_THROW(mesh_on(small), ShardingError);
}

}  // namespace
}  // namespace shardwise::test
