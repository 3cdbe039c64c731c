#include "solver/solver.h"

#include <gtest/gtest.h>

#include "problems.h"

namespace shardwise::solver {
namespace {

TEST(Solver, MatchesBruteForce) {
  for (unsigned seed = 0; seed < 50; ++seed) {
    const Problem problem = random_problem(seed, {});
    EXPECT_EQ(solve(problem).cost, static_cast<double>(brute_force(problem).cost)) << seed;
  }
}

TEST(Solver, BeatsTheLeanestChoicesOfALargerProblem) {
  const Problem problem = random_problem(1, {.nodes = 200, .edges = 300, .spare = 60});
  const Solution solution = solve(problem, {.effort = 0.1});
  EXPECT_TRUE(solution.is_feasible);
  EXPECT_LT(solution.cost, static_cast<double>(evaluate(problem, leanest_choices(problem)).cost));
  EXPECT_GT(solution.lower_bound, 0.9 * solution.cost);
}

}  // namespace
}  // namespace shardwise::solver
