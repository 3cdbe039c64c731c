#include "shardwise/sharding.h"

#include <gmock/gmock.h>

#include "mesh/layout.h"
#include "shardwise/error.h"

namespace shardwise {
namespace {

using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

Mesh grid() { return Mesh({{"x", 2}, {"y", 3}}); }

Ints sizes_of(const Split& split, int64_t length) {
  return Sharding(grid(), {split}, {length}).sizes(0);
}

TEST(Mesh, OrdersItsDevicesRowMajor) {
  const Mesh mesh({{"x", 2}, {"y", 3}}, {{5, 4, 3, 2, 1, 0}});
  EXPECT_EQ(mesh.coordinate(4), (std::vector{1, 1}));
  EXPECT_EQ(mesh.submesh({{"y", 1, 3}}).devices(), (std::vector{4, 3, 1, 0}));
  EXPECT_TRUE(mesh.reshape({{"z", 6}}).has_same_devices(mesh));
  EXPECT_FALSE(grid().has_same_devices(mesh));
}

TEST(Mesh, RefusesWhatIsNoGrid) {
  EXPECT_THROW(Mesh({{"x", 2}, {"x", 2}}), ShardingError);
  EXPECT_THROW(Mesh({{"x", 2}, {"y", 0}}), ShardingError);
  EXPECT_THROW(Mesh({{"x", 1 << 20}, {"y", int64_t{1} << 50}}), ShardingError);
  EXPECT_THROW(Mesh({{"x", 2}, {"y", 1}}, {{3, 3}}), ShardingError);
  EXPECT_THROW(grid().submesh({{"y", 2, 4}}), ShardingError);
  EXPECT_THROW(grid().reshape({{"z", 5}}), ShardingError);
}

TEST(Cuts, AreBlocksRoundedUp) {
  EXPECT_EQ(sizes_of({{"y"}}, 50257), (Ints{16753, 16753, 16751}));
  EXPECT_EQ(sizes_of({{"y"}}, 4), (Ints{2, 2, 0}));
  EXPECT_EQ(sizes_of({{"x", "y"}}, 7), (Ints{2, 2, 2, 1, 0, 0}));
  EXPECT_EQ(sizes_of({{"x"}}, 0), (Ints{0, 0}));
  EXPECT_EQ(sizes_of({}, 7), Ints{7});
}

TEST(Cuts, FollowWeightsByLargestRemainder) {
  const auto weighted = [](std::vector<double> weights, int64_t length) {
    return sizes_of({.axes = {"y"}, .weights = std::move(weights)}, length);
  };
  EXPECT_EQ(weighted({3, 1, 1}, 10), (Ints{6, 2, 2}));
  EXPECT_EQ(weighted({1, 2, 4}, 10), (Ints{1, 3, 6}));  // 1.43, 2.86, 5.71
  EXPECT_EQ(weighted({1, 1, 1}, 4), (Ints{2, 1, 1}));
  EXPECT_EQ(weighted({0, 1e-300, 1e-300}, 5), (Ints{0, 3, 2}));
}

TEST(Layout, TakesItsFirstAxisAsMajor) {
  // Position 1 has the coordinate (0, 1).
  EXPECT_EQ(Sharding(grid(), {Split{{"x", "y"}}}, {12}).layout().box(1), (Box{{2, 4}}));
  EXPECT_EQ(Sharding(grid(), {Split{{"y", "x"}}}, {12}).layout().box(1), (Box{{4, 6}}));
}

TEST(Layout, CoversByBoxesAndNotByAxisNames) {
  const Mesh mesh({{"x", 2}, {"y", 2}});
  const auto halves_cover_quarters = [&](int64_t length) {
    return covers(Sharding(mesh, {Split{{"x"}}}, {length}).layout(),
                  Sharding(mesh, {Split{{"x", "y"}}}, {length}).layout());
  };
  EXPECT_TRUE(halves_cover_quarters(12));
  EXPECT_FALSE(halves_cover_quarters(10));  // 5,5 and 3,3,3,1
}

TEST(Sharding, ComparesByCutsHoweverTheyWereGiven) {
  const Sharding even(grid(), {Split{{"y"}}}, {7});
  const Sharding spelled(grid(), {Split{.axes = {"y"}, .sizes = {{3, 3, 1}}}}, {7});
  EXPECT_EQ(even, spelled);
  EXPECT_EQ(even.hash(), spelled.hash());
  EXPECT_NE(even, Sharding(grid(), {Split{.axes = {"y"}, .sizes = {{3, 2, 2}}}}, {7}));
  EXPECT_NE(Sharding(grid(), {}, {7}), Sharding(grid(), {Split{.any = true}}, {7}));
}

TEST(Sharding, SaysWhatIsWrongWithASpec) {
  const std::vector<std::pair<Spec, std::string>> cases = {
      {{Split{{"x"}}}, "mark: spec (\"x\",) has 1 entry, but the tensor has shape (4, 6)"},
      {{Split{{"z"}}, Split{}}, "names the axis \"z\""},
      {{Split{{"x"}}, Split{{"y", "x"}}}, "uses the axis \"x\" twice"},
      {{Split{.axes = {"x"}, .sizes = Ints{4}}, Split{}}, "1 sizes for 2 parts"},
      {{Split{.axes = {"x"}, .sizes = Ints{5, -1}}, Split{}}, "do not make up the length 4"},
      {{Split{.axes = {"x"}, .weights = std::vector{0.0, 0.0}}, Split{}}, "no proportion"},
  };
  for (const auto& spec_and_message : cases) {
    EXPECT_THAT(
        [&] {
          return Sharding(grid(), spec_and_message.first, {4, 6}, "mark");
        },
        ThrowsMessage<ShardingError>(HasSubstr(spec_and_message.second)));
  }
}

}  // namespace
}  // namespace shardwise
