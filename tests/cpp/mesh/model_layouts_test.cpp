#include "mesh/model_layouts.h"

#include <gmock/gmock.h>

#include <random>

#include "mesh/layout.h"
#include "mesh/name_patterns.h"
#include "shardwise/error.h"

namespace shardwise {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::Pair;
using testing::ThrowsMessage;
using Role = ModelParameter::Role;

Mesh grid() { return Mesh({{"x", 4}, {"y", 3}}); }

// One letter for each dimension: its axis, or "." if it is whole.
Spec spec(std::string_view letters) {
  Spec entries;
  for (const char letter : letters) {
    entries.push_back(letter == '.' ? Split{} : Split{{std::string(1, letter)}});
  }
  return entries;
}

std::vector<std::string> letters_of(const ModelLayout& layout) {
  std::vector<std::string> all;
  for (const std::optional<Sharding>& sharding : layout) {
    all.emplace_back(sharding ? "" : "none");
    for (const Split& split : sharding ? sharding->spec() : Spec()) {
      all.back() += split.axes.empty() ? "." : split.axes.front();
    }
  }
  return all;
}

LayoutRule rule(const char* pattern, const char* letters) {
  return {pattern, grid(), spec(letters)};
}

ModelParameter marked(const std::string& name, const Spec& entries) {
  return {{name}, {8, 6}, Sharding(grid(), entries, {8, 6})};
}

ModelParameters tied_model() {
  return {{{"table.weight", "head.weight"}, {11, 6}},
          {{"h.0.weight"}, {6, 6}},
          {{"h.0.bias"}, {6}},
          {{"h.1.weight"}, {6, 6}}};
}

TEST(NamePatterns, HaveTheWildcardsOfFnmatch) {
  const std::vector<std::string> names = {"h.0.w", "h.1.w", "h.10.w", "h.[0].w"};
  EXPECT_THAT(matches_of("*.w", names), ElementsAre(0, 1, 2, 3));
  EXPECT_THAT(matches_of("h.?.w", names), ElementsAre(0, 1));
  EXPECT_THAT(matches_of("h.[!0]*", names), ElementsAre(1, 2, 3));
  EXPECT_THAT(matches_of("h.[^0].w", names), ElementsAre(0));
  EXPECT_THAT(matches_of("h.[0].w", names), ElementsAre(3));
  EXPECT_THAT(matches_of("h.0", names), ElementsAre());
}

TEST(NamePatterns, OnlyWholeNumbersBecomeWildcards) {
  EXPECT_EQ(with_wildcards("12.fc1.3x..40"), "*.fc1.3x..*");
  EXPECT_EQ(with_wildcards("layers.12.mlp.0.weight", 1), "layers.*.mlp.0.weight");
}

TEST(ModelLayouts, TheFirstRuleForAnyNameDecides) {
  const std::vector rules = {rule("head.weight", "y."), rule("*.0.weight", ".x"),
                             rule("*.weight", "xy"), rule("table.*", "y.")};
  EXPECT_THAT(letters_of(layout_by_rules(tied_model(), rules)),
              ElementsAre("y.", ".x", "none", "xy"));
}

TEST(ModelLayouts, ABadRuleIsNamed) {
  const auto expect = [](const ModelParameters& model, const std::vector<LayoutRule>& rules,
                         const char* message) {
    EXPECT_THAT([&] { layout_by_rules(model, rules); },
                ThrowsMessage<ShardingError>(HasSubstr(message)));
  };
  expect(tied_model(), {rule("h.1.wieght", "")}, "Did you mean 'h.1.weight'?");
  expect(tied_model(), {rule("1", "")}, "Did you mean '*1.weight'?");
  expect({}, {rule("*", "")}, "The model has none.");
  expect(tied_model(), {rule("h.*", "x.")}, "h.0.bias, matched by 'h.*': spec");
  expect(tied_model(), {rule("table.*", "x."), rule("head.*", ".x")},
         "'head.*' would have no effect, because 'table.*' comes first");
  expect({marked("w", spec("x."))}, {rule("w", "y.")}, "w is already marked");
}

TEST(ModelLayouts, FullShardingPrefersRows) {
  const ModelParameters model = {{{"even"}, {8, 768}},  {{"nearly"}, {7, 768}},
                                 {{"short"}, {5, 768}}, {{"empty"}, {0, 4}},
                                 {{"scalar"}, {}},      marked("marked", spec(".y"))};
  EXPECT_THAT(letters_of(fully_sharded(model, grid(), {"x"})),
              ElementsAre("x.", "x.", ".x", ".x", "", "none"));
  EXPECT_THAT(letters_of(fully_sharded(model, grid(), {})),
              ElementsAre("..", "..", "..", "..", "", "none"));
}

TEST(ModelLayouts, TensorParallelismFollowsRoles) {
  const ModelParameters model = {{{"up.weight"}, {12, 8}, {}, Role::ColumnParallel},
                                 {{"up.bias"}, {12}, {}, Role::ColumnParallel},
                                 {{"down.weight"}, {8, 12}, {}, Role::RowParallel},
                                 {{"down.bias"}, {8}, {}, Role::RowParallel},
                                 {{"experts"}, {6, 8, 8}, {}, Role::Table},
                                 {{"norm"}, {8}}};
  EXPECT_THAT(letters_of(tensor_parallel(model, grid(), "y", {})),
              ElementsAre("y.", "y", ".y", ".", "y..", "."));
  EXPECT_THAT(letters_of(tensor_parallel(model, grid(), "y", {"x"})),
              ElementsAre("yx", "y", "xy", "x", "yx.", "x"));
}

TEST(ModelLayouts, LayersThatAreAlikeShareAPattern) {
  ModelParameters model = {marked("h.0.w", spec(".x")), marked("h.1.w", spec("x.")),
                           marked("h.2.w", spec("x."))};
  EXPECT_THAT(patterns_of(model),
              ElementsAre(Pair("h.0.w", spec(".x")), Pair("h.*.w", spec("x."))));
  model.push_back({{"h.3.w"}, {8, 6}});  // which the wildcard would mark too
  EXPECT_EQ(patterns_of(model).size(), 3);
}

Mesh cube() { return Mesh({{"replica", 2}, {"data", 3}, {"model", 4}}); }

// The axes of each dimension, as in "model*replica,data".
std::string axes_of(const std::optional<Sharding>& sharding) {
  if (!sharding) return "none";
  std::string text;
  for (const Split& split : sharding->spec()) {
    for (const std::string& axis : split.axes) text += (axis == split.axes[0] ? "" : "*") + axis;
    text += ",";
  }
  return text.substr(0, text.size() - 1);
}

TEST(ModelLayouts, AxesHaveTheUsesOfTheirNames) {
  const AxisUses uses(Mesh({{"model", 2}, {"data", 1}, {"replica", 2}}));
  EXPECT_THAT(uses.batch, ElementsAre("data", "replica"));
  EXPECT_THAT(uses.replica, ElementsAre("replica"));
  EXPECT_THAT(uses.weights, ElementsAre("data"));
  EXPECT_THAT(uses.model, ElementsAre("model"));
  EXPECT_THAT(AxisUses(Mesh({{"model", 2}})).batch, ElementsAre());
  EXPECT_THAT([] { return AxisUses(grid()); },
              ThrowsMessage<ShardingError>(HasSubstr(R"(no use for the axis "x")")));
}

TEST(ModelLayouts, TheAxisOfTheStagesSplitsNothing) {
  const Mesh mesh({{"data", 2}, {"stage", 3}, {"model", 2}});
  EXPECT_THAT(axes_within_stage(mesh.with_stages("stage")), ElementsAre("data", "model"));
  EXPECT_THAT(AxisUses(mesh.with_stages("stage")).batch, ElementsAre("data"));
  EXPECT_THAT(AxisUses(mesh.with_stages("stage")).weights, ElementsAre("data"));
  EXPECT_THAT([&] { return AxisUses(mesh); },
              ThrowsMessage<ShardingError>(HasSubstr(R"(Add stages="stage")")));
}

TEST(ModelLayouts, AxisNamesSplitByRoleAndStoreTheRestSplit) {
  const auto weight = [](Shape shape, Role role) {
    return ModelParameter{.names = {"w"}, .shape = std::move(shape), .role = role};
  };
  ModelParameters model = {weight({48, 24}, Role::ColumnParallel),
                           weight({48}, Role::ColumnParallel),
                           weight({24, 48}, Role::RowParallel),
                           weight({24}, Role::RowParallel),
                           weight({50, 24}, Role::Table),
                           weight({24, 24}, Role::Other),
                           weight({24}, Role::Other),
                           weight({}, Role::Other),
                           weight({24, 24}, Role::ColumnParallel)};
  model.back().annotation = Sharding(cube(), Spec(2), {24, 24});
  std::vector<std::string> found;
  for (const auto& sharding : by_axis_names(model, cube())) found.push_back(axes_of(sharding));
  EXPECT_THAT(found, ElementsAre("model,data", "model", "data,model", "data", "model,data",
                                 "data*model,", "data", "", "none"));
  EXPECT_EQ(axes_of(by_axis_names(model, Mesh({{"replica", 2}}))[0]), ",");
}

TEST(ModelLayouts, ExpertAndContextSplitOtherWeightsLikeData) {
  const Mesh mesh({{"data", 2}, {"expert", 3}, {"context", 2}, {"model", 2}});
  const AxisUses uses(mesh);
  EXPECT_THAT(uses.batch, ElementsAre("data", "expert"));
  EXPECT_THAT(uses.context, ElementsAre("context"));
  const ModelParameters model = {{{"w"}, {48, 24}, {}, Role::ColumnParallel}};
  EXPECT_EQ(axes_of(by_axis_names(model, mesh)[0]), "model,data*expert*context");
}

TEST(ModelLayouts, FullShardingLeavesTheExpertsOfAStackAlone) {
  const auto stacked = [](Shape shape, StackedExperts experts) {
    return ModelParameter{.names = {"w"}, .shape = std::move(shape), .experts = experts};
  };
  const ModelParameters model = {stacked({8, 12, 10}, {2, 2}), stacked({8, 10}, {1, 2}),
                                 stacked({8, 5, 12}, {1}), stacked({8, 12}, {}),
                                 stacked({8, 16, 16}, {})};
  const auto axes_in = [](const ModelLayout& layout) {
    std::vector<std::string> found;
    for (const auto& sharding : layout) found.push_back(axes_of(sharding));
    return found;
  };
  const ModelLayout layout = by_axis_names(model, Mesh({{"data", 2}, {"expert", 3}, {"model", 2}}));
  EXPECT_THAT(axes_in(layout), ElementsAre("expert,data,model", "expert,model", "expert,model,data",
                                           "expert,data", "expert,data*model,"));
  EXPECT_THAT(layout[0]->sizes(2), ElementsAre(6, 4));
  EXPECT_THAT(layout[2]->sizes(1), ElementsAre(3, 2));

  // Where the experts go round, "model" takes whole ones too, but not without an "expert" axis.
  EXPECT_THAT(axes_in(by_axis_names(model, Mesh({{"data", 2}, {"expert", 2}, {"model", 2}}))),
              testing::Each(testing::StartsWith("expert*model,")));
  EXPECT_EQ(axes_in(by_axis_names(model, Mesh({{"model", 2}})))[0], ",,model");
  EXPECT_THAT(axes_in(fully_sharded(model, grid(), {"x"})),
              ElementsAre(",x,", ",x", ",,x", ",x", ",x,"));
  EXPECT_EQ(axes_of(optimizer_state_layout({cube(), Spec(2), {8, 12}}, true)), ",replica");
}

TEST(ModelLayouts, OptimizerStateIsAPartOfTheWeightsShard) {
  const auto state_of = [](const Shape& shape, const Spec& entries) {
    const Sharding weight(cube(), entries, shape);
    const Sharding state = optimizer_state_layout(weight);
    EXPECT_TRUE(covers(weight.layout(), state.layout())) << axes_of(state);
    return axes_of(state);
  };
  const Split data{{"data"}};
  const Split model{{"model"}};
  EXPECT_EQ(state_of({24, 24}, {{}, {}}), "replica,");
  EXPECT_EQ(state_of({25, 24}, {data, {}}), "data,replica");
  EXPECT_EQ(state_of({96, 24}, {model, data}), "model*replica,data");
  EXPECT_EQ(state_of({24, 24}, {model, data}), "model,data*replica");
  EXPECT_EQ(state_of({13}, {data}), "data*replica");
  EXPECT_EQ(state_of({}, {}), "");

  const Sharding weight(Mesh({{"data", 2}}), {data}, {8});
  EXPECT_TRUE(optimizer_state_layout(weight) == weight);
}

TEST(ModelLayouts, PatternsGiveTheAnnotationsAgain) {
  const std::vector<Spec> specs = {
      spec("x."), spec(".y"), {{.any = true}, {.axes = {"y"}, .weights = {{1, 0, 2}}}}};
  std::mt19937 random(0);
  for (int trial = 0; trial < 100; ++trial) {
    ModelParameters model;
    for (int i = 0; i < 12; ++i) {
      const std::string name = "h." + std::to_string(i / 3) + ".mlp." + std::to_string(i % 3);
      model.push_back(marked(name, specs[random() % 4 == 0 ? random() % 3 : i % 3]));
      if (random() % 10 == 0) model.back().annotation.reset();
    }
    std::vector<LayoutRule> rules;
    for (const auto& [pattern, entries] : patterns_of(model)) {
      rules.push_back({pattern, grid(), entries});
    }
    const ModelLayout layout = layout_by_rules(model, rules);
    for (size_t i = 0; i < model.size(); ++i)
      EXPECT_TRUE(layout[i] == model[i].annotation) << trial;
  }
}

}  // namespace
}  // namespace shardwise
