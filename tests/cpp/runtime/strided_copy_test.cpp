#include "runtime/strided_copy.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cstring>
#include <random>

namespace shardwise {
namespace {

struct View {
  std::vector<std::byte> memory;
  Ints strides;
  int64_t first = 0;
};

// Dimensions in any order, some with gaps, some reversed and, if `may_repeat`, some broadcast.
View random_view(const Shape& shape, int64_t size, bool may_repeat, std::mt19937& random) {
  Ints order = sequence(static_cast<int64_t>(shape.size()));
  std::reverse(order.begin(), order.end());
  if (random() % 2 == 0) std::shuffle(order.begin(), order.end(), random);
  View view{.strides = Ints(shape.size())};
  int64_t span = size;
  for (int64_t dim : order) {
    if (may_repeat && random() % 6 == 0) continue;
    if (random() % 6 == 0) span *= 2;
    view.strides[dim] = random() % 6 == 0 ? -span : span;
    const int64_t length = std::max<int64_t>(shape[dim], 1);
    if (view.strides[dim] < 0) view.first += (length - 1) * span;
    span *= length;
  }
  view.memory.resize(span);
  for (std::byte& byte : view.memory) byte = static_cast<std::byte>(random());
  return view;
}

void copy_one_by_one(View& out, const View& in, const Shape& shape, int64_t size) {
  for (int64_t element = 0; element < element_count(shape); ++element) {
    int64_t to = out.first;
    int64_t from = in.first;
    int64_t rest = element;
    for (size_t dim = 0; dim < shape.size(); rest /= shape[dim++]) {
      to += rest % shape[dim] * out.strides[dim];
      from += rest % shape[dim] * in.strides[dim];
    }
    std::memcpy(&out.memory[to], &in.memory[from], size);
  }
}

TEST(StridedCopy, MatchesAnElementwiseCopyForAnyStridesAndParts) {
  std::mt19937 random(1);
  const std::vector<Shape> shapes = {{},        {0, 3},     {1},         {257},       {70, 131},
                                     {3, 1, 5}, {2, 67, 3}, {65, 2, 33}, {2, 3, 4, 5}};
  for (int trial = 0; trial < 900; ++trial) {
    const Shape& shape = shapes[trial % shapes.size()];
    const int64_t size = int64_t{1} << (random() % 4);
    const View in = random_view(shape, size, true, random);
    View out = random_view(shape, size, false, random);
    View expected = out;
    copy_one_by_one(expected, in, shape, size);

    const StridedCopy copy(out.strides, in.strides, shape, size);
    const int parts = 1 + static_cast<int>(random() % 5);
    for (int part = 0; part < parts; ++part) {
      copy.run(&out.memory[out.first], &in.memory[in.first], part, parts);
    }
    ASSERT_TRUE(out.memory == expected.memory) << "trial " << trial;
  }
}

TEST(StridedCopy, PartsAreDisjointAndFair) {
  const std::vector<std::byte> ones(3 * 1000, std::byte{1});
  const StridedCopy copy({1000, 1}, {1, 3}, {3, 1000}, 1);
  for (int part = 0; part < 4; ++part) {
    std::vector<std::byte> out(ones.size());
    copy.run(out.data(), ones.data(), part, 4);
    EXPECT_EQ(std::count(out.begin(), out.end(), std::byte{1}), 750);
  }
}

}  // namespace
}  // namespace shardwise
