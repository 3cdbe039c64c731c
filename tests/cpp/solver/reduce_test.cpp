#include "solver/reduce.h"

#include <gtest/gtest.h>

namespace shardwise::solver {
namespace {

Reduction reduced(const Problem& problem) {
  return reduce(problem, problem.usage_limit, Forbidden::kRuledOut, [] {}).value();
}

TEST(Reduce, MergesNodesThatForceEachOther) {
  const Problem problem{
      .nodes = {{{1, 5, 0}, {{0, 1, {4, 0, 0}}}}, {{0, 2}}, {{3, 0}, {{0, 1, {0, 4}}}}},
      .edges = {{0, 1, 0}},
      .tables = {{kForbidden, 0, 0, kForbidden, kForbidden, kForbidden}},
      .usage_limit = 4};
  const Reduction result = reduced(problem);
  ASSERT_EQ(result.model.count(), 2);
  EXPECT_EQ(result.model.variables[0].costs, (std::vector<double>{3, 5}));
  EXPECT_EQ(result.expansion.expand({0, 1}), (Values{0, 1, 1}));
  EXPECT_EQ(result.expansion.project({1, 0, 0}, 2), (Values{1, 0}));
}

TEST(Reduce, KeepsOnlyTheStepsThatCanDecide) {
  Problem problem{.usage_limit = 5};
  for (const auto& [begin, end] : {std::pair{0, 9}, {1, 4}, {2, 4}, {5, 7}, {10, 12}}) {
    problem.nodes.push_back({{1, 0}, {{begin, end, {0, 3}}}});
  }
  const Model model = reduced(problem).model;
  EXPECT_EQ(model.steps(), 2);  // the times 2 and 5
  EXPECT_EQ(model.count(), 4);  // the last node is alone, and takes its cheaper strategy
}

}  // namespace
}  // namespace shardwise::solver
