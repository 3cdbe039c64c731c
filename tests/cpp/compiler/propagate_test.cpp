#include <gtest/gtest.h>

#include "passes.h"

namespace shardwise::test {
namespace {

TEST(Propagate, OneMarkMakesAMegatronMlp) {
  const char* given = R"(
    %0 = parameter : float32[8,16] <_, _>
    %1 = parameter : float32[16,64] <_, y>
    %2 = parameter : float32[64,16]
    %3 = dot %0 %1 {lhs=[0,2] rhs=[2,1] result=[0,1] dtype=float32}
    %4 = tanh %3
    %5 = dot %4 %2 {lhs=[0,2] rhs=[2,1] result=[0,1] dtype=float32}
    return %5)";
  EXPECT_EQ(outline(propagated(given)), lines(R"(
    %0 = parameter : float32[8,16] <_, _>
    %1 = parameter : float32[16,64] <_, y>
    %2 = parameter : float32[64,16] <y, _>
    %3 = dot %0 %1 : float32[8,64] <_, y>
    %4 = tanh %3 : float32[8,64] <_, y>
    %5 = dot %4 %2 : float32[8,16] <_, _>
    return %5)"));
}

TEST(Propagate, CarriesAConstraintBackToTheInputs) {
  const char* given = R"(
    %0 = parameter : float32[7,4]
    %1 = parameter : float32[7]
    %2 = broadcast %1 {shape=[4,7] dims=[1]}
    %3 = transpose %0 {permutation=[1,0]}
    %4 = add %2 %3
    %5 = constrain %4 {sharding=<x, y(2,0,5)>}
    return %5)";
  EXPECT_EQ(outline(propagated(given)), lines(R"(
    %0 = parameter : float32[7,4] <y(2,0,5), x>
    %1 = parameter : float32[7] <y(2,0,5)>
    %2 = broadcast %1 : float32[4,7] <x, y(2,0,5)>
    %3 = transpose %0 : float32[4,7] <x, y(2,0,5)>
    %4 = add %2 %3 : float32[4,7] <x, y(2,0,5)>
    %5 = constrain %4 : float32[4,7] <x, y(2,0,5)>
    return %5)"));
}

TEST(Propagate, ASharedScalarCarriesNoLayoutBetweenItsUsers) {
  const char* given = R"(
    %0 = parameter : float32[6] <y>
    %1 = parameter : float32[6]
    %2 = parameter : float32[]
    %3 = broadcast %2 {shape=[6] dims=[]}
    %4 = add %0 %3
    %5 = add %1 %3
    return %4 %5)";
  EXPECT_NE(outline(propagated(given)).find("%5 = add %1 %3 : float32[6] <_>"), std::string::npos);
}

TEST(Propagate, FillsInOnlyTheOpenDimensionsOfAConstraint) {
  const char* given = R"(
    %0 = parameter : float32[4,6] <x, y>
    %1 = constrain %0 {sharding=<_, ?>}
    return %1)";
  EXPECT_EQ(outline(propagated(given)), lines(R"(
    %0 = parameter : float32[4,6] <x, y>
    %1 = constrain %0 : float32[4,6] <_, y>
    return %1)"));
}

TEST(Propagate, LeavesWholeAnInputThatOneUserWouldGather) {
  const char* given = R"(
    %0 = parameter : float32[6] <x>
    %1 = parameter : float32[6]
    %2 = add %0 %1
    %3, %4 = sort %1 {axis=0 descending=0}
    return %2 %3)";
  EXPECT_EQ(outline(propagated(given)), lines(R"(
    %0 = parameter : float32[6] <x>
    %1 = parameter : float32[6] <_>
    %2 = add %0 %1 : float32[6] <x>
    %3, %4 = sort %1 : float32[6] <_>, int64[6] <_>
    return %2 %3)"));
}

TEST(Propagate, CutsTravelWithTheirFactorThroughAReshape) {
  const char* given = R"(
    %0 = parameter : float32[5,64] <x, _>
    %1 = reshape %0 {shape=[320]}
    %2 = exp %1
    %3 = reshape %2 {shape=[5,8,8]}
    return %3)";
  EXPECT_EQ(outline(propagated(given)), lines(R"(
    %0 = parameter : float32[5,64] <x, _>
    %1 = reshape %0 : float32[320] <x(192,128)>
    %2 = exp %1 : float32[320] <x(192,128)>
    %3 = reshape %2 : float32[5,8,8] <x, _, _>
    return %3)"));
}

// The first device holds all 12 rows of the slice.
TEST(Propagate, EvensOutALopsidedSliceBeforeHeavyWork) {
  const char* given = R"(
    %0 = parameter : float32[36,8] <x, _>
    %1 = parameter : float32[8,8] <_, _>
    %2 = slice %0 {starts=[0,0] steps=[1,1] shape=[12,8]}
    %3 = dot %2 %1 {lhs=[0,2] rhs=[2,1] result=[0,1] dtype=float32}
    return %3)";
  EXPECT_EQ(outline(propagated(given)), lines(R"(
    %0 = parameter : float32[36,8] <x, _>
    %1 = parameter : float32[8,8] <_, _>
    %2 = slice %0 : float32[12,8] <x, _>
    %3 = dot %2 %1 : float32[12,8] <x, _>
    return %3)"));
}

TEST(Propagate, KeepsLopsidedCutsThatTheUserChose) {
  const char* given = R"(
    %0 = parameter : float32[12,8] <x(11,1), _>
    %1 = parameter : float32[8,8] <_, _>
    %2 = dot %0 %1 {lhs=[0,2] rhs=[2,1] result=[0,1] dtype=float32}
    return %2)";
  EXPECT_EQ(outline(propagated(given)), lines(R"(
    %0 = parameter : float32[12,8] <x(11,1), _>
    %1 = parameter : float32[8,8] <_, _>
    %2 = dot %0 %1 : float32[12,8] <x(11,1), _>
    return %2)"));
}

TEST(Propagate, GivesShardLikeTheLayoutThatItsModelEndsUpWith) {
  const char* given = R"(
    %0 = parameter : float32[6] <y>
    %1 = parameter : float32[6]
    %2 = parameter : float32[6] <x>
    %3 = add %0 %1
    %4 = shard_like %2 %1
    return %3 %4)";
  EXPECT_EQ(outline(propagated(given)), lines(R"(
    %0 = parameter : float32[6] <y>
    %1 = parameter : float32[6] <y>
    %2 = parameter : float32[6] <x>
    %3 = add %0 %1 : float32[6] <y>
    %4 = shard_like %2 %1 : float32[6] <y>
    return %3 %4)"));
}

}  // namespace
}  // namespace shardwise::test
