#include "compiler/sharding/tensor_axes.h"

#include <gtest/gtest.h>

#include "passes.h"

namespace shardwise::test {
namespace {

constexpr AxisSet kY = 2;

// The axes that are found for two matmuls in a row, and the backward pass of the second.
AxisSet axes_of(const std::string& up, const std::string& down, const std::string& outputs = "16") {
  const ir::Graph graph = propagated(R"(
    %0 = parameter : float32[8,16] <_, _>
    %1 = parameter : float32[16,64] )" +
                                     up + R"(
    %2 = parameter : float32[64,)" + outputs +
                                     "] " + down + R"(
    %3 = dot %0 %1 {lhs=[0,2] rhs=[2,1] result=[0,1] dtype=float32}
    %4 = dot %3 %2 {lhs=[0,2] rhs=[2,1] result=[0,1] dtype=float32}
    %5 = dot %4 %2 {lhs=[0,2] rhs=[1,2] result=[0,1] dtype=float32}
    return %5)");
  return compiler::tensor_parallel_axes(graph, compiler::value_kinds(graph));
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
