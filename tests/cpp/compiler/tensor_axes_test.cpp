#include "compiler/sharding/tensor_axes.h"

#include <gtest/gtest.h>

#include "passes.h"

namespace shardwise::test {
namespace {

constexpr AxisSet kY = 2;

constexpr const char* kAttention = R"(
    %4 = dot %3 %3 {lhs=[0,2] rhs=[1,2] result=[0,1] dtype=float32}
    %5 = dot %4 %3 {lhs=[0,2] rhs=[2,1] result=[0,1] dtype=float32})";

// The axes that are found for two matmuls, and the backward pass of the second.
AxisSet axes_of(const std::string& first, const std::string& second,
                const std::string& outputs = "16", const std::string& between = kAttention) {
  std::string text = "%0 = parameter : float32[8,16] <_, _>";
  text += "\n%1 = parameter : float32[16,64] " + first;
  text += "\n%2 = parameter : float32[64," + outputs + "] " + second;
  text += "\n%3 = dot %0 %1 {lhs=[0,2] rhs=[2,1] result=[0,1] dtype=float32}" + between + R"(
    %6 = dot %5 %2 {lhs=[0,2] rhs=[2,1] result=[0,1] dtype=float32}
    %7 = dot %6 %2 {lhs=[0,2] rhs=[1,2] result=[0,1] dtype=float32}
    return %7)";
  const ir::Graph graph = propagated(text);
  return compiler::tensor_parallel_axes(graph, compiler::value_kinds(graph));
}

TEST(TensorAxes, LeaveMatmulsWithNoAttentionBetweenToTheirTraffic) {
  EXPECT_EQ(axes_of("<_, y>", "<y, _>", "16", "\n%4 = tanh %3\n%5 = exp %4"), 0);
}

TEST(TensorAxes, SplitTheOutputsOfOneWeightAndTheInputsOfTheNext) {
  EXPECT_EQ(axes_of("<_, y>", "<y, _>"), kY);
  EXPECT_EQ(axes_of("<x, y>", "<y, x>"), kY);
}

TEST(TensorAxes, AreNotThoseOverWhichWeightsAreOnlyStored) {
  EXPECT_EQ(axes_of("<_, y>", "<_, y>"), 0);
  EXPECT_EQ(axes_of("<y, _>", "<y, _>"), 0);
  EXPECT_EQ(axes_of("<y, _>", "<_, y>"), 0);
  EXPECT_EQ(axes_of("<_, y>", "<y, _>", "1"), 0);
}

}  // namespace
}  // namespace shardwise::test
