#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "shardwise/shardwise.h"

namespace shardwise {
namespace {

using testing::Each;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::ThrowsMessage;
using Tensors = std::vector<Tensor>;

std::vector<float> values_in(const Tensor& x) {
  std::vector<float> values(x.size());
  x.read(values.data());
  return values;
}

Tensors subtract_from_second(const Tensors& arguments) { return {arguments[1] - arguments[0]}; }

class Staging : public testing::Test {
 protected:
  Tensor absent() const { return placeholder(split.shape(), DType::Float32, split); }

  Tensor filled(float value) const {
    Tensor x = shard(full(split.shape(), value), split);
    sync({x});
    return x;
  }

  const Sharding split{Mesh({{"x", 2}}), {Split{{"x"}}}, {6}};
};

TEST_F(Staging, AProgramFromPlaceholdersRunsOnTensors) {
  const Jitted::Program program =
      jit(subtract_from_second, {.donate = {1}}).compile({absent(), absent()});
  EXPECT_EQ(program.plan().peak_bytes(), 2 * 3 * sizeof(float));
  EXPECT_THAT(program.input_shardings(), ElementsAre(split, split));
  EXPECT_THAT(program.output_shardings(), ElementsAre(split));

  const Tensors arguments = {filled(1), filled(5)};
  reset_metrics();
  EXPECT_THAT(values_in(program(arguments)[0]), Each(4));
  EXPECT_EQ(metrics().compiles, 0);
  EXPECT_EQ(arguments[0].state(), TensorState::Ready);
  EXPECT_EQ(arguments[1].state(), TensorState::Donated);
}

TEST_F(Staging, AWrongCallDonatesNothing) {
  const Jitted::Program program =
      jit(subtract_from_second, {.donate = {0}}).compile({absent(), absent()});
  const Tensor kept = filled(1);
  EXPECT_THROW(program({kept}), ShapeError);
  EXPECT_THROW(program({kept, absent()}), StateError);
  const auto with_another_shape = [&] { program({kept, ones({7})}); };
  EXPECT_THAT(with_another_shape, ThrowsMessage<ShapeError>(HasSubstr("arguments[1]")));
  EXPECT_THAT(values_in(kept), Each(1));
}

TEST_F(Staging, ACloneSurvivesDonationAndACopyOfTheHandleDoesNot) {
  const Tensor x = filled(3);
  const Tensor clone = x.clone();
  EXPECT_THAT(values_in(jit(subtract_from_second, {.donate = {0}})({x, x})[0]), Each(0));
  EXPECT_EQ(x.state(), TensorState::Donated);
  EXPECT_THAT(values_in(clone), Each(3));
}

TEST_F(Staging, DonorsMustBeArguments) {
  EXPECT_THROW(jit(subtract_from_second, {.donate = {-1}}), ShapeError);
  EXPECT_THROW(jit(subtract_from_second, {.donate = {2}})({absent(), absent()}), ShapeError);
}

TEST_F(Staging, WhatIsOverTheLimitIsRefusedWithItsPlan) {
  const Tensor huge = placeholder({int64_t{1} << 40}, DType::Float32);
  try {
    jit(subtract_from_second, {.memory_limit = "16GiB"}).compile({huge, huge});
    FAIL();
  } catch (const MemoryLimitError& error) {
    ASSERT_NE(error.plan(), nullptr);
    EXPECT_EQ(error.plan()->peak_bytes(), 3 * huge.nbytes());
  }
}

TEST(Microbatches, SplitTheLastArguments) {
  const auto weighted = [](const Tensors& x) -> Tensors {
    return {sum(matmul(x[1], x[0]) * x[2])};
  };
  const Tensors arguments = {full({2, 1}, 0.5F), ones({6, 2}), full({6, 1}, 3.0F)};
  const Jitted::Program program =
      jit(weighted, {.microbatches = 3, .batch_arguments = 2}).compile(arguments);
  EXPECT_EQ(program.plan().microbatches(), 3);
  EXPECT_THAT(values_in(program(arguments)[0]), ElementsAre(18));
  EXPECT_EQ(jit(weighted, {.microbatches = "auto"}).compile(arguments).plan().microbatches(), 1);
  EXPECT_THROW(jit(weighted, {.microbatches = 3, .batch_arguments = 3})(arguments), ShapeError);
  EXPECT_THROW(Microbatches("many"), ShapeError);
}

TEST(ByteCount, ReadsDecimalAndBinaryUnits) {
  EXPECT_EQ(ByteCount("1.5 GB").bytes(), 1'500'000'000);
  EXPECT_EQ(ByteCount("512MiB").bytes(), 512 << 20);
  EXPECT_THROW(ByteCount("lots"), ShapeError);
  EXPECT_THROW(ByteCount(0), ShapeError);
}

TEST(Hardware, IsForPlanningOnly) {
  const Mesh cluster({{"x", 4}}, std::nullopt, Hardware{1e14, 1e12, 2, 1e11, 1e10});
  EXPECT_FALSE(cluster.has_same_devices(Mesh({{"x", 4}})));
  EXPECT_THROW(sync({shard(ones({8}), cluster, {})}), StateError);
  EXPECT_THROW(Mesh({{"x", 4}}, std::nullopt, Hardware{}), ShardingError);
}

}  // namespace
}  // namespace shardwise
