#include "compiler/splitting/split_products.h"

#include <gtest/gtest.h>

#include <string>

#include "compiler/sharding/propagate.h"
#include "compiler/splitting/row_parts.h"
#include "ir/ops.h"
#include "ir/verifier.h"
#include "passes.h"

namespace shardwise::test {
namespace {

using compiler::PartRun;
using compiler::Share;

// Each device has 32 rows of the product, which take 16 KiB.
ir::Graph product_and(const std::string& rest) {
  return propagated(R"(
    %0 = parameter : float32[64,4] <x, _>
    %1 = parameter : float32[4,128] <_, _>
    %2 = dot %0 %1 {lhs=[0,2] rhs=[2,1] result=[0,1] dtype=float32}
    %3 = exp %2
  )" + rest);
}

std::optional<ir::Graph> split_products(const ir::Graph& graph, int64_t part_bytes) {
  return compiler::split_products(graph, part_bytes, [&](ir::Graph split) {
    std::vector<compiler::Input> inputs;
    for (ir::ValueId input : graph.inputs()) inputs.push_back({Sharding(graph.layout(input))});
    compiler::propagate(split, inputs, grid());
    return split;
  });
}

std::vector<const ir::Node*> nodes_of(const ir::Graph& graph, const ir::Op& op) {
  std::vector<const ir::Node*> found;
  for (const ir::Node& node : graph.nodes()) {
    if (node.is(op)) found.push_back(&node);
  }
  return found;
}

TEST(SplitProducts, AProductThatFeedsASumRunsInALoop) {
  const ir::Graph whole = product_and(R"(
    %4 = dot %0 %3 {lhs=[2,0] rhs=[2,1] result=[0,1] dtype=float32}
    return %4)");
  EXPECT_EQ(compiler::widest_product(whole), 16384);
  EXPECT_FALSE(split_products(whole, 16384));

  const ir::Graph graph = split_products(whole, 4096).value_or(whole);
  ir::verify(graph);
  const auto loops = nodes_of(graph, ir::ops::repeat);
  ASSERT_EQ(loops.size(), 1);
  const ir::Graph& body = *loops[0]->attrs.get<ir::Region>("body");
  EXPECT_EQ(loops[0]->attrs.integer("trips"), 4);
  EXPECT_EQ(body.shape(nodes_of(body, ir::ops::exp)[0]->results[0]), (Shape{16, 128}));
  EXPECT_TRUE(nodes_of(graph, ir::ops::dot).empty());
}

TEST(SplitProducts, AProductThatIsWantedWholeStaysWhole) {
  const ir::Graph graph = product_and("return %3");
  EXPECT_EQ(compiler::widest_product(graph), 0);
  EXPECT_FALSE(split_products(graph, 4096));
}

TEST(TimeSplit, PassesAReshapeIfOneDimensionHasAllTheRows) {
  const auto after = [](const std::string& shape, const Share& share, int64_t rows) {
    const ir::Graph graph = propagated(
        "%0 = parameter : float32[8,6,5] <x, _, _>\n"
        "%1 = reshape %0 {shape=" +
        shape + "}\nreturn %1");
    const auto found = compiler::Follower(graph, rows).forwards(graph.node(1), {share});
    return found ? std::optional(found->results[0]) : std::nullopt;
  };
  EXPECT_EQ(after("[48,5]", Share::rows(0), 8), Share::rows(0, 6));
  EXPECT_EQ(after("[48,5]", Share::rows(1), 6), Share::rows(0));
  EXPECT_EQ(after("[4,2,6,5]", Share::rows(0, 2), 4), Share::rows(0));
  EXPECT_EQ(after("[4,2,6,5]", Share::rows(0), 8), std::nullopt);
}

TEST(PartRun, PartsOfAnotherSizeAreAnotherRun) {
  const auto runs = PartRun::of(grid(), Cuts::of_sizes({}, {4, 4, 2, 0}), 3);
  ASSERT_EQ(runs.size(), 3);
  Ints rows;
  for (const PartRun& run : runs) rows.push_back(run.trips() * run.part_rows());
  EXPECT_EQ(rows, (Ints{5, 3, 2}));
  EXPECT_EQ(runs[2].stretches().size(), 1);
  EXPECT_EQ(runs[2].stretches()[0].offset, 3);
  EXPECT_EQ(PartRun::of(grid(), Cuts::of_sizes({0}, {6, 6}), 3).size(), 1);
}

}  // namespace
}  // namespace shardwise::test
