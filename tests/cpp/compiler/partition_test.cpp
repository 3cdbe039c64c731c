#include <gtest/gtest.h>

#include "compiler/sharding/defer_reductions.h"
#include "passes.h"

namespace shardwise::test {
namespace {

// An exchange lists the axes that it reduces by number: x is 0, and y is 1.

// The residual is added after the sum, or it would count once per device.
TEST(Partition, AMegatronMlpNeedsOneAllReduce) {
  const char* given = R"(
    %0 = parameter : float32[8,16] <x, _>
    %1 = parameter : float32[16,64] <_, y>
    %2 = parameter : float32[64,16] <y, _>
    %3 = dot %0 %1 {lhs=[0,2] rhs=[2,1] result=[0,1] dtype=float32}
    %4 = tanh %3
    %5 = dot %4 %2 {lhs=[0,2] rhs=[2,1] result=[0,1] dtype=float32}
    %6 = add %5 %0
    return %6)";
  EXPECT_EQ(outline(partitioned(given)), lines(R"(
    %0 = parameter : float32[8,16] <x, _>
    %1 = parameter : float32[16,64] <_, y>
    %2 = parameter : float32[64,16] <y, _>
    %3 = dot %0 %1 : float32[8,64] <x, y>
    %4 = tanh %3 : float32[8,64] <x, y>
    %5 = dot %4 %2 : float32[8,16] <x, _>
    %6 = exchange %5 {reduced=[1] reducer=sum} : float32[8,16] <x, _>
    %7 = add %6 %0 : float32[8,16] <x, _>
    return %7)"));
}

TEST(Partition, GathersAShardedWeightAtEachUseAfterItsCast) {
  const char* given = R"(
    %0 = parameter : bfloat16[8,16] <x, _>
    %1 = parameter : float32[16,16] <x, _>
    %2 = convert %1 {dtype=bfloat16}
    %3 = dot %0 %2 {lhs=[0,2] rhs=[2,1] result=[0,1] dtype=bfloat16}
    %4 = dot %3 %2 {lhs=[0,2] rhs=[2,1] result=[0,1] dtype=bfloat16}
    return %4)";
  EXPECT_EQ(outline(partitioned(given)), lines(R"(
    %0 = parameter : bfloat16[8,16] <x, _>
    %1 = parameter : float32[16,16] <x, _>
    %2 = convert %1 : bfloat16[16,16] <x, _>
    %3 = exchange %2 {reduced=[] reducer=sum} : bfloat16[16,16] <_, _>
    %4 = dot %0 %3 : bfloat16[8,16] <x, _>
    %5 = exchange %2 {reduced=[] reducer=sum} : bfloat16[16,16] <_, _>
    %6 = dot %4 %5 : bfloat16[8,16] <x, _>
    return %6)"));
}

TEST(Partition, ReduceScattersTheGradientOfAShardedWeight) {
  const char* given = R"(
    %0 = parameter : float32[8,16] <x, _>
    %1 = parameter : float32[8,16] <x, _>
    %2 = parameter : float32[16,16] <x, _>
    %3 = dot %0 %1 {lhs=[2,0] rhs=[2,1] result=[0,1] dtype=float32}
    %4 = shard_like %3 %2
    return %4)";
  EXPECT_EQ(outline(partitioned(given)), lines(R"(
    %0 = parameter : float32[8,16] <x, _>
    %1 = parameter : float32[8,16] <x, _>
    %2 = parameter : float32[16,16] <x, _>
    %3 = dot %0 %1 : float32[16,16] <_, _>
    %4 = exchange %3 {reduced=[0] reducer=sum} : float32[16,16] <x, _>
    return %4)"));
}

TEST(Partition, AddsTermsBeforeItCombinesThem) {
  const char* given = R"(
    %0 = parameter : float32[64,4] <x, _>
    %1 = parameter : float32[32,4] <x, _>
    %2 = reduce %0 {axes=[0] reducer=sum}
    %3 = reduce %1 {axes=[0] reducer=sum}
    %4 = add %2 %3
    return %4)";
  EXPECT_EQ(outline(compiler::defer_reductions(partitioned(given))), lines(R"(
    %0 = parameter : float32[64,4] <x, _>
    %1 = parameter : float32[32,4] <x, _>
    %2 = reduce %0 : float32[4] <_>
    %3 = reduce %1 : float32[4] <_>
    %4 = add %2 %3 : float32[4] <_>
    %5 = exchange %4 {reduced=[0] reducer=sum} : float32[4] <_>
    return %5)"));
}

TEST(Partition, CombinesMaximaBeforeItAddsThem) {
  const char* given = R"(
    %0 = parameter : float32[64] <x>
    %1 = parameter : float32[32] <x>
    %2 = reduce %0 {axes=[0] reducer=max}
    %3 = reduce %1 {axes=[0] reducer=max}
    %4 = add %2 %3
    return %4)";
  EXPECT_EQ(outline(partitioned(given)), lines(R"(
    %0 = parameter : float32[64] <x>
    %1 = parameter : float32[32] <x>
    %2 = reduce %0 : float32[] <>
    %3 = exchange %2 {reduced=[0] reducer=max} : float32[] <>
    %4 = reduce %1 : float32[] <>
    %5 = exchange %4 {reduced=[0] reducer=max} : float32[] <>
    %6 = add %3 %5 : float32[] <>
    return %6)"));
}

TEST(Partition, KeepsHalfPrecisionTermsInFloat32) {
  const char* given = R"(
    %0 = parameter : bfloat16[4,600] <_, y>
    %1 = parameter : bfloat16[600,4] <y, _>
    %2 = dot %0 %1 {lhs=[0,2] rhs=[2,1] result=[0,1] dtype=bfloat16}
    return %2)";
  EXPECT_EQ(outline(partitioned(given)), lines(R"(
    %0 = parameter : bfloat16[4,600] <_, y>
    %1 = parameter : bfloat16[600,4] <y, _>
    %2 = dot %0 %1 : float32[4,4] <_, _>
    %3 = exchange %2 {reduced=[1] reducer=sum} : float32[4,4] <_, _>
    %4 = convert %3 : bfloat16[4,4] <_, _>
    return %4)"));
}

// The cut at 18 lies inside a row, and moves to the nearer end of it.
TEST(Partition, AReshapeMovesOnlyTheEndsOfRows) {
  const char* given = R"(
    %0 = parameter : float32[35] <x>
    %1 = reshape %0 {shape=[5,7]}
    return %1)";
  EXPECT_EQ(outline(partitioned(given)), lines(R"(
    %0 = parameter : float32[35] <x>
    %1 = exchange %0 {reduced=[] reducer=sum} : float32[35] <x(21,14)>
    %2 = reshape %1 : float32[5,7] <x, _>
    return %2)"));
}

TEST(Partition, AShiftedSliceMovesOneElement) {
  const char* given = R"(
    %0 = parameter : float32[100] <x>
    %1 = slice %0 {starts=[1] steps=[1] shape=[99]}
    %2 = slice %0 {starts=[0] steps=[1] shape=[99]}
    %3 = subtract %1 %2
    return %3)";
  EXPECT_EQ(outline(partitioned(given)), lines(R"(
    %0 = parameter : float32[100] <x>
    %1 = narrow %0 : float32[100] <x(1:50,50:100)>
    %2 = slice %1 : float32[99] <x(49,50)>
    %3 = narrow %0 : float32[100] <x(0:50,50:99)>
    %4 = slice %3 : float32[99] <x>
    %5 = exchange %4 {reduced=[] reducer=sum} : float32[99] <x(49,50)>
    %6 = subtract %2 %5 : float32[99] <x(49,50)>
    return %6)"));
}

TEST(Partition, AConvolutionFetchesOnlyAHalo) {
  const char* given = R"(
    %0 = parameter : float32[1,1,4,30] <_, _, _, y>
    %1 = parameter : float32[1,4,4,5] <_, _, _, _>
    %2 = conv %0 %1 {strides=[1] dilations=[1] padding=[2] shape=[1,1,4,30]}
    return %2)";
  EXPECT_EQ(outline(partitioned(given)), lines(R"(
    %0 = parameter : float32[1,1,4,30] <_, _, _, y>
    %1 = parameter : float32[1,4,4,5] <_, _, _, _>
    %2 = exchange %0 {reduced=[] reducer=sum} : float32[1,1,4,30] <_, _, _, y(0:12,8:22,18:30)>
    %3 = conv %2 %1 : float32[1,1,4,30] <_, _, _, y>
    return %3)"));
}

TEST(Partition, ASplitTableIsLookedUpInPlace) {
  const char* given = R"(
    %0 = parameter : float32[1001,16] <y, _>
    %1 = parameter : int64[8] <x>
    %2 = gather %0 %1 {table_dims=[-1,1] index_dims=[0] bounds="fail"}
    return %2)";
  EXPECT_EQ(outline(partitioned(given)), lines(R"(
    %0 = parameter : float32[1001,16] <y, _>
    %1 = parameter : int64[8] <x>
    %2 = gather %0 %1 : float32[8,16] <x, _>
    %3 = exchange %2 {reduced=[1] reducer=merge} : float32[8,16] <x, _>
    return %3)"));
}

TEST(Partition, TopKGathersOnlyEachDevicesBest) {
  const char* given = R"(
    %0 = parameter : float32[100] <y(60,1,39)>
    %1, %2 = top_k %0 {axis=0 k=2}
    return %1)";
  EXPECT_EQ(outline(partitioned(given)), lines(R"(
    %0 = parameter : float32[100] <y(60,1,39)>
    %1, %2 = top_k %0 : float32[5] <y(2,1,2)>, int64[5] <y(2,1,2)>
    %3 = exchange %1 {reduced=[] reducer=sum} : float32[5] <_>
    %4, %5 = top_k %3 : float32[2] <_>, int64[2] <_>
    return %4)"));
}

TEST(Partition, ASortTurnsItsOperandRatherThanGatherIt) {
  const char* given = R"(
    %0 = parameter : float32[8,8] <x, _>
    %1, %2 = sort %0 {axis=0 descending=0}
    return %1)";
  EXPECT_EQ(outline(partitioned(given)), lines(R"(
    %0 = parameter : float32[8,8] <x, _>
    %1 = exchange %0 {reduced=[] reducer=sum} : float32[8,8] <_, x>
    %2, %3 = sort %1 : float32[8,8] <_, x>, int64[8,8] <_, x>
    return %2)"));
}

TEST(Partition, WhatIsWholeOrGeneratedIsNeverExchanged) {
  const char* given = R"(
    %0 = parameter : int64[7] <y>
    %1 = parameter : int64[7] <_>
    %2 = iota {length=7}
    %3 = add %0 %1
    %4 = add %3 %2
    return %4 %2)";
  EXPECT_EQ(outline(partitioned(given)), lines(R"(
    %0 = parameter : int64[7] <y>
    %1 = parameter : int64[7] <_>
    %2 = narrow %1 : int64[7] <y>
    %3 = add %0 %2 : int64[7] <y>
    %4 = iota : int64[7] <y>
    %5 = add %3 %4 : int64[7] <y>
    return %5 %4)"));
}

}  // namespace
}  // namespace shardwise::test
