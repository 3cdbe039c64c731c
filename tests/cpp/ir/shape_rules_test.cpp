#include <gmock/gmock.h>

#include "shardwise/error.h"
#include "support/graph_text.h"

namespace shardwise::test {
namespace {

using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

// The type that `node` gives, on these operands.
std::string type_of(const std::string& node) {
  const ir::Graph graph = parse_graph(R"(
    %0 = parameter : float32[4,6]
    %1 = parameter : float32[6,2]
    %2 = parameter : int64[4,3]
    %3 = parameter : bfloat16[4,6]
    %4 = )" + node + "\nreturn");
  return to_string(graph.type(4));
}

template <class E>
void expect_refusal(const std::string& node, const std::string& message) {
  EXPECT_THAT([&] { return type_of(node); }, ThrowsMessage<E>(HasSubstr(message))) << node;
}

TEST(ShapeRules, GiveTheResultType) {
  EXPECT_EQ(type_of("less %0 %0"), "bool[4,6]");
  EXPECT_EQ(type_of("dot %0 %1 {lhs=[0,2] rhs=[2,1] result=[1,0] dtype=float32}"), "float32[2,4]");
  EXPECT_EQ(type_of("dot %3 %3 {lhs=[0,1] rhs=[0,1] result=[0] dtype=float32}"), "float32[4]");
  EXPECT_EQ(type_of("reduce %3 {axes=[0] reducer=max}"), "bfloat16[6]");
  EXPECT_EQ(type_of("transpose %2 {permutation=[1,0]}"), "int64[3,4]");
  EXPECT_EQ(type_of("broadcast %1 {shape=[6,0,2] dims=[0,2]}"), "float32[6,0,2]");
  EXPECT_EQ(type_of("slice %0 {starts=[4,1] steps=[1,2] shape=[0,3]}"), "float32[0,3]");
  EXPECT_EQ(type_of(R"(gather %1 %2 {table_dims=[-1,2] index_dims=[0,1] bounds="fail"})"),
            "float32[4,3,2]");
  EXPECT_EQ(type_of(R"(gather %0 %2 {table_dims=[0,-1] index_dims=[0,1] bounds="drop"})"),
            "float32[4,3]");
}

TEST(ShapeRules, NameTheOpAndTheShapes) {
  expect_refusal<ShapeError>("add %0 %1", "add: an operand has shape (6, 2)");
  expect_refusal<ShapeError>("dot %0 %1 {lhs=[0,2] rhs=[1,2] result=[0,1] dtype=float32}",
                             "dot: got (4, 6) and (6, 2). It needs equal lengths");
  expect_refusal<ShapeError>("reshape %0 {shape=[5,5]}", "reshape: got (4, 6) and (5, 5)");
  expect_refusal<ShapeError>("broadcast %0 {shape=[8,6] dims=[0,1]}", "(4, 6) and (8, 6)");
  expect_refusal<ShapeError>("transpose %0 {permutation=[1,1]}", "each axis once");
  expect_refusal<ShapeError>("reduce %0 {axes=[2] reducer=sum}", "reduce: got (4, 6)");
  expect_refusal<ShapeError>("top_k %0 {axis=0 k=5}", "top_k: got (4, 6)");
  expect_refusal<ShapeError>(R"(gather %1 %2 {table_dims=[0,-1] index_dims=[0,1] bounds="fail"})",
                             "the table and the indices share");
}

TEST(ShapeRules, KeepBlocksInsideTheirTensor) {
  expect_refusal<ShapeError>("slice %0 {starts=[0,2] steps=[1,2] shape=[4,3]}", "inside");
  expect_refusal<ShapeError>("slice %0 {starts=[-1,0] steps=[1,1] shape=[1,1]}", "inside");
  expect_refusal<ShapeError>("update_slice %0 %1 {starts=[0,0] steps=[1,1]}", "inside");
}

TEST(ShapeRules, DoNotOverflow) {
  expect_refusal<ShapeError>("reshape %0 {shape=[4294967296,4294967296]}", "2**58");
  expect_refusal<ShapeError>("slice %0 {starts=[0,0] steps=[1,9223372036854775807] shape=[1,3]}",
                             "inside");
}

TEST(ShapeRules, NeitherPromoteNorCast) {
  expect_refusal<DTypeError>("add %0 %3", "add: the operand of shape (4, 6) is bfloat16");
  expect_refusal<DTypeError>("exp %2", "Cast it to a floating dtype");
  expect_refusal<DTypeError>("bit_and %0 %0", "Cast it to an integer dtype or bool");
  expect_refusal<DTypeError>(R"(gather %1 %0 {table_dims=[-1,2] index_dims=[0,1] bounds="fail"})",
                             "Cast it to int64");
}

}  // namespace
}  // namespace shardwise::test
