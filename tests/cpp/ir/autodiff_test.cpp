#include "ir/autodiff.h"

#include <gtest/gtest.h>

#include "ir/printer.h"
#include "ir/verifier.h"
#include "support/graph_text.h"

namespace shardwise::test {
namespace {

// The nodes that differentiating the output by `inputs` appends.
std::string backward(std::string_view forward, const ir::Values& inputs) {
  ir::Graph graph = parse_graph(forward, Mesh({Mesh::Axis{"x", 2}}));
  const std::string before = to_string(graph);
  graph.set_outputs(ir::differentiate(graph, graph.outputs()[0], inputs));
  ir::verify(graph);

  const std::string after = to_string(graph);
  const size_t forward_length = before.rfind("return");
  EXPECT_EQ(after.substr(0, forward_length), before.substr(0, forward_length));
  return after.substr(forward_length);
}

TEST(Autodiff, AddsUpTheUsesOfAValue) {
  const char* forward = R"(
    %0 = parameter : float32[]
    %1 = exp %0
    %2 = multiply %0 %1
    return %2)";
  EXPECT_EQ(backward(forward, {0}), lines(R"(
    %3 = constant 1 : float32[]
    %4 = multiply %3 %1 : float32[]
    %5 = multiply %3 %0 : float32[]
    %6 = multiply %5 %1 : float32[]
    %7 = add %4 %6 : float32[]
    return %7)"));
}

TEST(Autodiff, MakesOnlyTheGradientsThatAreWanted) {
  const char* forward = R"(
    %0 = parameter : float32[4,6]
    %1 = parameter : float32[6]
    %2 = parameter : float32[4]
    %3 = dot %0 %1 {lhs=[0,1] rhs=[1] result=[0] dtype=float32}
    %4 = dot %3 %2 {lhs=[0] rhs=[0] result=[] dtype=float32}
    return %4)";
  EXPECT_EQ(backward(forward, {1}), lines(R"(
    %5 = constant 1 : float32[]
    %6 = dot %5 %2 {dtype=float32 lhs=[] result=[0] rhs=[0]} : float32[4]
    %7 = dot %0 %6 {dtype=float32 lhs=[0,1] result=[1] rhs=[0]} : float32[6]
    return %7)"));
}

TEST(Autodiff, GivesAGradientTheConstraintOfItsValue) {
  const char* forward = R"(
    %0 = parameter : float32[4]
    %1 = constrain %0 {sharding=<x(3,1)>}
    %2 = reduce %1 {axes=[0] reducer=sum}
    return %2)";
  EXPECT_EQ(backward(forward, {0}), lines(R"(
    %3 = constant 1 : float32[]
    %4 = broadcast %3 {dims=[] shape=[4]} : float32[4]
    %5 = shard_like %4 %1 : float32[4]
    %6 = constrain %5 {sharding=<x(3,1)>} : float32[4]
    return %6)"));
}

TEST(Autodiff, TurnsALookupIntoASumOfRows) {
  const char* forward = R"(
    %0 = parameter : float32[9]
    %1 = parameter : int64[]
    %2 = gather %0 %1 {table_dims=[-1] index_dims=[] bounds="fail"}
    return %2)";
  EXPECT_EQ(backward(forward, {0}), lines(R"(
    %3 = constant 1 : float32[]
    %4 = scatter_sum %3 %1 {bounds="fail" index_dims=[] shape=[9] table_dims=[-1]} : float32[9]
    return %4)"));
}

TEST(Autodiff, StopsAtIntegersAndWhereItIsTold) {
  const char* forward = R"(
    %0 = parameter : float32[]
    %1 = stop_gradient %0
    %2 = convert %0 {dtype=int32}
    %3 = convert %2 {dtype=float32}
    %4 = add %1 %3
    return %4)";
  EXPECT_EQ(backward(forward, {0}), lines(R"(
    %5 = constant 1 : float32[]
    %6 = constant 0 : float32[]
    return %6)"));
}

}  // namespace
}  // namespace shardwise::test
