#include "ir/verifier.h"

#include <gmock/gmock.h>

#include "ir/printer.h"
#include "shardwise/error.h"
#include "support/graph_text.h"

namespace shardwise::test {
namespace {

using ::testing::HasSubstr;

Mesh grid() { return Mesh({{"x", 2}, {"y", 2}}); }

// What `verifier` says against these nodes after a first one, or nothing.
std::string objection(void (*verifier)(const ir::Graph&), const std::string& nodes) {
  try {
    verifier(parse_graph("%0 = parameter : float32[4,6] <x, _>\n" + nodes + "\nreturn", grid()));
  } catch (const Error& error) {
    return error.what();
  }
  return "";
}

TEST(Printer, WritesWhatItWasGiven) {
  const std::string text = lines(R"(
    %0 = parameter : float32[5,6] <x*y(3,0,1,1), _>
    %1 = constant 0.1 : float32[] <>
    %2 = constrain %0 {sharding=<y, ?>} : float32[5,6]
    %3, %4 = sort %2 {axis=1 descending=0} : float32[5,6], int64[5,6]
    %5 = gather %0 %4 {bounds="drop" index_dims=[0,1] table_dims=[0,-1]} : float32[5,6]
    %6 = reduce %5 {axes=[0] reducer=max} : float32[6] <x(0:4,2:6)>
    %7 = rms_norm %6 %6 {eps=1e-06} : float32[6]
    return %7 %1)");
  EXPECT_EQ(to_string(parse_graph(text, grid())), text);
}

TEST(Verifier, NamesTheNodeThatIsNotLegal) {
  const auto verify = [](const std::string& nodes) { return objection(ir::verify, nodes); };
  EXPECT_EQ(verify("%1 = exp %0 : float32[4,6] <_, y(6,0)>"), "");
  EXPECT_THAT(verify("%1 = exp %1 : float32[4,6]"), HasSubstr("%1 = exp: an operand is not"));
  EXPECT_THAT(verify("%1 = exp %0 : float32[6,4]"), HasSubstr("shape rule"));
  EXPECT_THAT(verify("%1 = exp %0 : float32[4,6] <x, x>"), HasSubstr("cuts two dimensions"));
  EXPECT_THAT(verify("%1 = exp %0 : float32[4,6] <x(1,1,2), _>"), HasSubstr("number of parts"));
  EXPECT_THAT(verify("%1 = exp %0 : float32[4,6] <x(0:3,1:4), _>"), HasSubstr("does not tile"));
  EXPECT_THAT(verify("%1 = narrow %0"), HasSubstr("belongs in a partitioned graph"));
}

TEST(Verifier, HoldsAPartitionedGraphToItsFactorRules) {
  const auto verify = [](const std::string& nodes) {
    return objection(ir::verify_partitioned, nodes);
  };
  EXPECT_EQ(verify(R"(%1 = exchange %0 {reduced=[] reducer=sum} : float32[4,6] <x(0:3,1:4), _>
                      %2 = narrow %1 : float32[4,6] <x, y>
                      %3 = exp %2 : float32[4,6] <x, y>)"),
            "");
  EXPECT_THAT(verify("%1 = exp %0"), HasSubstr("no layout"));
  EXPECT_THAT(verify("%1 = exp %0 : float32[4,6] <x(3,1), _>"), HasSubstr("cut in two ways"));
  EXPECT_THAT(verify("%1 = narrow %0 : float32[4,6] <y, _>"), HasSubstr("lacks part of its box"));
  EXPECT_THAT(verify("%1 = stop_gradient %0 : float32[4,6] <x, _>"), HasSubstr("marker"));
  EXPECT_THAT(
      verify("%1, %2 = sort %0 {axis=0 descending=0} : float32[4,6] <x, _>, int64[4,6] <x, _>"),
      HasSubstr("must be whole"));
}

}  // namespace
}  // namespace shardwise::test
