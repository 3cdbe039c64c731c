#include "solver/solver.h"

#include <gtest/gtest.h>

#include <limits>

#include "problems.h"
#include "shardwise/error.h"

namespace shardwise::solver {
namespace {

void expect_describes_its_choices(const Problem& problem, const Solution& solution) {
  const Evaluation found = evaluate(problem, solution.choices);
  EXPECT_EQ(solution.is_feasible, found.is_feasible);
  EXPECT_EQ(solution.cost, static_cast<double>(found.cost));
  EXPECT_EQ(solution.peak_usage, static_cast<int64_t>(found.peak));
}

const Recipe kLarge{.nodes = 300, .strategies = 6, .edges = 450, .spare = 60};

TEST(Solver, MatchesBruteForce) {
  for (unsigned seed = 0; seed < 400; ++seed) {
    SCOPED_TRACE(seed);
    const Problem problem = random_problem(seed, varied_recipe(seed));
    const Evaluation best = brute_force(problem);
    const Solution solution = solve(problem);
    expect_describes_its_choices(problem, solution);
    ASSERT_EQ(solution.is_feasible, best.is_feasible);
    if (best.is_feasible) {
      EXPECT_TRUE(evaluate(problem, solution.choices).cost == best.cost);
      EXPECT_EQ(solution.lower_bound, solution.cost);
    } else {
      EXPECT_EQ(solution.peak_usage, static_cast<int64_t>(best.peak));
    }
  }
}

TEST(Solver, SolvesProblemsWithNothingToChoose) {
  EXPECT_TRUE(solve({}).is_feasible);
  const Solution solution = solve({.nodes = {{{7}}, {{5}}}, .edges = {{0, 1, 0}}, .tables = {{3}}});
  EXPECT_EQ(solution.choices, (std::vector{0, 0}));
  EXPECT_EQ(solution.lower_bound, 15);
}

TEST(Solver, SumsPastTheRangeOfIntegers) {
  constexpr int64_t kMost = std::numeric_limits<int64_t>::max();
  Problem problem{.usage_limit = kMost};
  problem.nodes.assign(3, {{kMost, 0}, {{0, 1, {0, kMost}}}});
  const Solution solution = solve(problem);
  EXPECT_TRUE(solution.is_feasible);
  EXPECT_EQ(solution.cost, 2.0 * kMost);
}

TEST(Solver, ComesNearItsBoundOnALargeProblem) {
  const Problem problem = random_problem(1, kLarge);
  const Solution solution = solve(problem, {.effort = 0.1});
  expect_describes_its_choices(problem, solution);
  EXPECT_TRUE(solution.is_feasible);
  EXPECT_GT(solution.lower_bound, 0.99 * solution.cost);
}

TEST(Solver, AvoidsForbiddenPairsInALargeProblem) {
  Problem problem = random_problem(2, kLarge);
  const std::vector<int> planted = solve(problem, {.effort = 0.01}).choices;
  std::mt19937 random(2);
  for (const Problem::Edge& edge : problem.edges) {
    std::vector<Cost>& table = problem.tables[edge.table];
    for (Cost& cost : table) cost = random() % 3 == 0 ? kForbidden : cost;
    table[planted[edge.a] * problem.nodes[edge.b].costs.size() + planted[edge.b]] = 99;
  }
  const Solution solution = solve(problem, {.effort = 0.1});
  EXPECT_TRUE(solution.is_feasible);
  EXPECT_LE(solution.cost, static_cast<double>(evaluate(problem, planted).cost));
}

TEST(Solver, FindsAFitThatTheLeanestChoicesMiss) {
  // Each node can hold 2 early or 3 late, so the lowest peak mixes them 3 to 2.
  Problem problem{.usage_limit = 120};
  problem.nodes.assign(100, {{0, 1}, {{0, 1, {2, 0}}, {1, 2, {0, 3}}}});
  EXPECT_EQ(solve(problem, {.effort = 0.1}).cost, 40);

  problem.usage_limit = 100;
  const Solution solution = solve(problem, {.effort = 0.1});
  EXPECT_FALSE(solution.is_feasible);
  EXPECT_EQ(solution.peak_usage, 120);
}

TEST(Solver, GivesTheSameAnswerEveryTime) {
  const Problem problem = random_problem(3, {.nodes = 200, .edges = 900, .spare = 40});
  for (const int threads : {1, 3}) {
    const Options options{.effort = 0.1, .threads = threads};
    EXPECT_EQ(solve(problem, options).choices, solve(problem, options).choices);
  }
}

TEST(Solver, IsNoWorseThanAHint) {
  const Problem problem = random_problem(4, kLarge);
  const Solution good = solve(problem, {.effort = 0.05});
  EXPECT_GT(solve(problem, {.effort = 0}).cost, good.cost);
  EXPECT_LE(solve(problem, {.effort = 0, .hints = {good.choices}}).cost, good.cost);
}

TEST(Solver, StopsWhenToldWithAFeasibleAnswer) {
  const Problem problem = random_problem(5, {.nodes = 200, .edges = 900, .spare = 40});
  for (const int last : {1, 6}) {
    int calls = 0;
    const auto on_progress = [&](const Solution& best) {
      expect_describes_its_choices(problem, best);
      return ++calls < last;
    };
    EXPECT_TRUE(solve(problem, {.effort = 1e30, .on_progress = on_progress}).is_feasible);
    EXPECT_EQ(calls, last);
  }
}

TEST(Solver, RefusesMalformedProblemsAndHints) {
  const Problem problem = random_problem(6, {});
  EXPECT_THROW(solve(problem, {.hints = {{0}}}), FormatError);
  EXPECT_THROW(solve(problem, {.hints = {std::vector(problem.nodes.size(), 9)}}), FormatError);
  EXPECT_THROW(solve({.nodes = {{{1}}}, .edges = {{0, 0, 0}}}), FormatError);
}

}  // namespace
}  // namespace shardwise::solver
