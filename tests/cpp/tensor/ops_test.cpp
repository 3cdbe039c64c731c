// The spellings that only C++ has. The Python harness checks what the ops compute.

#include "shardwise/ops.h"

#include <gtest/gtest.h>

#include <tuple>
#include <vector>

#include "shardwise/error.h"
#include "shardwise/nn.h"
#include "shardwise/optim.h"

namespace {

namespace sw = shardwise;
using Floats = std::vector<float>;

Floats values_of(const sw::Tensor& x) {
  Floats values(x.size());
  sw::astype(x, sw::DType::Float32).read(values.data());
  return values;
}

// 0 to 5, as two rows that are split by columns.
sw::Tensor matrix() {
  return sw::shard(sw::reshape(sw::arange(6.0), {2, 3}), sw::Mesh({{"x", 2}}),
                   {sw::Split{}, sw::Split{{"x"}}});
}

TEST(Ops, OperatorsTakeNumbersOnEitherSide) {
  sw::Tensor x = matrix();
  EXPECT_EQ(values_of(2 * x - x / 2.0F + (x > 3U)), (Floats{0, 1.5, 3, 4.5, 7, 8.5}));
  const sw::Tensor before = x.clone();
  x %= -4;
  EXPECT_EQ(values_of(x), (Floats{0, -3, -2, -1, 0, -3}));
  EXPECT_EQ(x.annotation(), before.annotation());
}

TEST(Ops, AxesAreOneSeveralOrAll) {
  EXPECT_EQ(values_of(sw::sum(matrix(), 0)), (Floats{3, 5, 7}));
  EXPECT_EQ(values_of(sw::sum(matrix(), {0, -1})), Floats{15});
  EXPECT_EQ(values_of(sw::sum(matrix())), Floats{15});
  EXPECT_THROW(sw::sum(matrix(), 2), sw::ShapeError);
}

TEST(Ops, KeysFollowNumPy) {
  sw::Tensor x = matrix();
  const sw::Tensor row = sw::getitem(x, {-1, sw::NewAxis{}, sw::Slice{.step = -2}});
  EXPECT_EQ(row.shape(), (sw::Shape{1, 2}));
  EXPECT_EQ(values_of(row), (Floats{5, 3}));
  sw::setitem(x, {sw::Ellipsis{}, sw::arange(2)}, 9);
  EXPECT_EQ(values_of(x), (Floats{9, 9, 2, 9, 9, 5}));
}

TEST(Ops, SeedsAndPaddingHaveShortForms) {
  EXPECT_EQ(values_of(sw::random::uniform({7, sw::full({}, 1)}, {4})),
            values_of(sw::random::uniform({7, 1}, {4})));
  const sw::Tensor image = sw::reshape(matrix(), {1, 2, 3});
  EXPECT_EQ(values_of(sw::nn::conv2d(image, sw::ones({1, 1, 1, 3}), {}, 1, "same")),
            (Floats{1, 3, 3, 7, 12, 9}));
  EXPECT_EQ(values_of(sw::nn::max_pool2d(image, {2, 1})), (Floats{3, 4, 5}));
}

TEST(Ops, OptimizersWorkOnFlatLists) {
  const sw::optim::SGD optimizer(0.5, 1);
  std::vector<sw::Tensor> params = {matrix()};
  sw::optim::State state = optimizer.init(params);
  for (int step = 0; step < 2; ++step) {
    std::tie(params, state) = optimizer.update(params, {sw::ones({2, 3})}, state);
  }
  EXPECT_EQ(values_of(params[0]), values_of(matrix() - 1.5));
  EXPECT_EQ(state.step.item().as<int>(), 2);
  EXPECT_THROW(sw::optim::AdamW(0.1).update(params, params, state), sw::ShapeError);
}

}  // namespace
