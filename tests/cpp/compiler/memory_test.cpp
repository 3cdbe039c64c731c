// The scheduler and buffer assignment, on random graphs and on the cases that they exist for.
#include <gtest/gtest.h>

#include <algorithm>
#include <map>
#include <random>

#include "ir/builder.h"
#include "ir/verifier.h"
#include "passes.h"
#include "program/views.h"

namespace shardwise::test {
namespace {

using namespace ir;
using compiler::Request;
using Kind = Instruction::Kind;

// Square tensors, so that any op fits any of them, and any output can take any input.
Request random_request(uint32_t seed) {
  std::mt19937 random(seed);
  const auto pick = [&](size_t count) { return random() % count; };
  const int64_t length = 5 + static_cast<int64_t>(pick(40));
  const Shape shape = {length, length};
  const std::vector<Spec> specs = {{},
                                   {{{"x"}}, {}},
                                   {{}, {{"y"}}},
                                   {{{"y"}}, {{"x"}}},
                                   {{.axes = {"y"}, .sizes = {{1, 0, length - 1}}}, {}}};
  const auto any_sharding = [&] { return Sharding(grid(), specs[pick(specs.size())], shape); };

  Request request{.mesh = grid()};
  Builder builder(request.graph);
  Vals values;
  for (int i = 0; i < 4; ++i) {
    values.emplace_back(builder, request.graph.add_input({DType::Float32, shape}));
    request.inputs.push_back({any_sharding()});
  }
  const auto next = [&](Val a, Val b) {
    switch (pick(9)) {
      case 0:
        return einsum(a, {0, 2}, b, {2, 1}, {0, 1});
      case 1:
        return builder.emit(ops::transpose, {a}, {{"permutation", Ints{1, 0}}});
      case 2:
        return builder.emit(ops::reverse, {a}, {{"axes", Ints{0}}});
      case 3:
        return builder.emit(ops::constrain, {a}, {{"sharding", any_sharding()}});
      case 4:
        return a - unreduce(reduce(b, {0}), shape, {0});
      case 5:
        return builder.emit(ops::update_slice, {a, reshape(reduce(b, {1}), {1, length})},
                            {{"starts", Ints{2, 0}}, {"steps", Ints{1, 1}}});
      case 6:
        return apply(ops::tanh, a);
      default:
        return a + b;
    }
  };
  for (size_t count = 3 + pick(30); count > 0; --count) {
    const Val a = values[pick(values.size())];
    values.push_back(next(a, values[pick(values.size())]));
  }
  Values outputs = {values.back().id()};
  for (int i = 0; i < 3; ++i) outputs.push_back(values[pick(values.size())].id());
  request.graph.set_outputs(outputs);
  const size_t shift = pick(4);
  for (size_t i = 0; i < 4; ++i) {
    if (pick(3) > 0) request.inputs[i].donated_to = static_cast<int>((i + shift) % 4);
  }
  if (pick(2) > 0) request.memory_limit = static_cast<int64_t>(pick(12) + 1) * length * length * 4;
  return request;
}

// Runs a Program on one device's memory, keeping only which value each stretch holds.
class Replay {
 public:
  Replay(const Program& program, int position) : program_(program), position_(position) {
    for (ValueId input : program.graph.inputs()) write(input);
    for (const Instruction& instruction : program.instructions) step(instruction);
    for (ValueId output : program.graph.outputs()) EXPECT_TRUE(holds(output)) << "%" << output;
  }

 private:
  struct Place {
    Storage::Kind block = Storage::Kind::None;
    int64_t index = 0;
    Range bytes;
    bool overlaps(const Place& other) const {
      return block == other.block && index == other.index && !intersect(bytes, other.bytes).empty();
    }
  };

  Place place_of(ValueId value) const {
    const LocalView view = locate(program_, base_of(program_.graph, value), position_);
    const Range bytes{view.offset, view.offset + element_count(view.box) * size_of(view.dtype)};
    if (view.block == Storage::Kind::Temporary && !bytes.empty()) {
      EXPECT_LE(bytes.end, program_.classes[program_.class_of[position_]].arena_bytes);
    }
    if (view.block == Storage::Kind::Output && program_.outputs[view.index].donor) {
      return {Storage::Kind::Input, *program_.outputs[view.index].donor, bytes};
    }
    return {view.block, view.index, bytes};
  }

  void write(ValueId value) {
    const Place place = place_of(value);
    std::erase_if(held_, [&](const auto& entry) { return entry.second.overlaps(place); });
    held_[value] = place;
  }

  // A copy onto itself takes no step, so its result is there as long as its operand is.
  bool holds(ValueId value) const {
    const ValueId base = base_of(program_.graph, value);
    const Node& node = program_.graph.producer(base);
    if (held_.contains(base) || node.is(ops::constant) || place_of(base).bytes.empty()) return true;
    return node.is(ops::copy) && is_dense(program_.graph, node.operands[0]) &&
           place_of(base).overlaps(place_of(node.operands[0])) && holds(node.operands[0]);
  }

  void step(const Instruction& instruction) {
    const Graph& graph = program_.graph;
    for (size_t i = 0; i < instruction.operands.size(); ++i) {
      const ValueId operand = instruction.operands[i];
      EXPECT_TRUE(holds(operand)) << "%" << operand;
      for (ValueId result : instruction.results) {
        if (!place_of(result).overlaps(place_of(operand))) continue;
        const Op& op = *graph.producer(result).op;
        EXPECT_TRUE(op.has(kElementwise) || (op.has(kInPlace) && i == 0)) << "%" << result;
        EXPECT_TRUE(is_dense(graph, operand)) << "%" << operand;
        EXPECT_EQ(place_of(result).bytes, place_of(operand).bytes);
      }
    }
    if (instruction.kind == Kind::ExchangeWait) {
      EXPECT_EQ(in_flight_.erase(instruction.results[0]), 1);
    }
    for (ValueId result : instruction.results) {
      for (const auto& [incoming, place] : in_flight_)
        EXPECT_FALSE(place.overlaps(place_of(result)));
      write(result);
      if (instruction.kind != Kind::ExchangeStart) continue;
      in_flight_[result] = held_.extract(result).mapped();
    }
  }

  const Program& program_;
  const int position_;
  std::map<ValueId, Place> held_;
  std::map<ValueId, Place> in_flight_;
};

TEST(Memory, EveryReadFindsItsValueOnRandomGraphs) {
  for (uint32_t seed = 0; seed < 400 && !HasFailure(); ++seed) {
    const Program program = compiler::compile(random_request(seed), full_target());
    SCOPED_TRACE(to_string(program));
    verify_partitioned(program.graph);
    for (const DeviceClass& devices : program.classes) Replay(program, devices.position);
  }
}

TEST(Memory, TheLeanestPeakIsALimitThatCanBeMet) {
  for (uint32_t seed = 0; seed < 100; ++seed) {
    Request request = random_request(seed);
    request.memory_limit = std::nullopt;
    const int64_t unlimited = peak_bytes(compiler::compile(request, full_target()));
    request.memory_limit = 1;
    const int64_t leanest = peak_bytes(compiler::compile(request, full_target()));
    EXPECT_LE(leanest, unlimited) << seed;
    for (const int64_t limit : {leanest, (leanest + unlimited) / 2, unlimited}) {
      request.memory_limit = limit;
      EXPECT_LE(peak_bytes(compiler::compile(request, full_target())), limit) << seed;
    }
  }
}

TEST(Memory, EveryReadFindsItsValueWhereValuesAreRecomputed) {
  int recomputing = 0;
  for (uint32_t seed = 0; seed < 200 && !HasFailure(); ++seed) {
    Request request = random_request(seed);
    request.memory_limit = 1;
    const Program program = compiler::compile(request, full_target());
    SCOPED_TRACE(to_string(program));
    verify_partitioned(program.graph);
    for (const DeviceClass& devices : program.classes) Replay(program, devices.position);
    recomputing += std::ranges::any_of(program.instructions, &Instruction::is_recomputation);
  }
  EXPECT_GT(recomputing, 10);
}

std::string compiled(const Request& request) {
  return to_string(compiler::compile(request, full_target()));
}

constexpr const char* kTwoLayers = R"(
    %0 = parameter : float32[64,8] <x, _>
    %1 = parameter : float32[8,8] <_, _>
    %2 = parameter : float32[8,8] <x, _>
    %3 = dot %0 %1 {lhs=[0,2] rhs=[2,1] result=[0,1] dtype=float32}
    %4 = dot %3 %1 {lhs=[0,2] rhs=[2,1] result=[0,1] dtype=float32}
    %5 = dot %4 %2 {lhs=[0,2] rhs=[2,1] result=[0,1] dtype=float32}
    return %5)";

TEST(Overlap, GathersTheNextWeightDuringTheLayerBefore) {
  const std::string text = compiled(request_of(kTwoLayers));
  EXPECT_LT(text.find("start"), text.find("dot %3")) << text;
  EXPECT_GT(text.find("wait"), text.find("dot %3")) << text;
}

TEST(Overlap, GivesWayToTheLimit) {
  Request request = request_of(kTwoLayers);
  request.memory_limit = peak_bytes(compiler::compile(request, full_target())) - 1;
  const std::string text = compiled(request);
  EXPECT_GT(text.find("start"), text.find("dot %3")) << text;
}

TEST(Overlap, MovesIndependentWorkInFrontOfAWait) {
  const char* given = R"(
    %0 = parameter : float32[8,8] <_, x>
    %1 = parameter : float32[8,8] <_, _>
    %2 = dot %0 %0 {lhs=[0,2] rhs=[1,2] result=[0,1] dtype=float32}
    %3 = dot %1 %1 {lhs=[0,2] rhs=[2,1] result=[0,1] dtype=float32}
    return %2 %3)";
  EXPECT_EQ(compiled(request_of(given)), lines(R"(
    dot %0 %0 -> %2 in arena 0
    start %2 -> %3 in output 0
    dot %1 %1 -> %4 in output 1
    wait all_reduce %2 -> %3 in output 0
    arena of 256 bytes)"));
}

TEST(Overlap, AWaitThatOnlyLightWorkReadsSinksPastOtherExchanges) {
  const char* given = R"(
    %0 = parameter : float32[512,64] <_, x>
    %1 = parameter : float32[64,64] <_, x>
    %2 = parameter : float32[64,512] <_, _>
    %3 = dot %0 %0 {lhs=[0,2] rhs=[1,2] result=[0,1] dtype=float32}
    %4 = dot %1 %1 {lhs=[0,2] rhs=[1,2] result=[0,1] dtype=float32}
    %5 = dot %4 %2 {lhs=[0,2] rhs=[2,1] result=[0,1] dtype=float32}
    return %3 %5)";
  const std::string text = compiled(request_of(given));
  EXPECT_GT(text.find("wait all_reduce %3"), text.rfind("dot ")) << text;
}

TEST(Overlap, DefersWorkThatNothingReadsYetBehindAStart) {
  const char* given = R"(
    %0 = parameter : float32[64,64] <_, x>
    %1 = parameter : float32[64,64] <_, _>
    %2 = dot %1 %1 {lhs=[0,2] rhs=[2,1] result=[0,1] dtype=float32}
    %3 = dot %0 %0 {lhs=[0,2] rhs=[1,2] result=[0,1] dtype=float32}
    return %2 %3)";
  const std::string text = compiled(request_of(given));
  EXPECT_LT(text.find("start"), text.find("dot %1")) << text;
  EXPECT_GT(text.find("wait"), text.find("dot %1")) << text;
}

TEST(Donation, AWriterWaitsForTheDonorsOtherReaders) {
  Request request = request_of(R"(
    %0 = parameter : float32[8,8]
    %1 = exp %0
    %2 = dot %0 %0 {lhs=[0,2] rhs=[2,1] result=[0,1] dtype=float32}
    return %1 %2)");
  request.inputs[0].donated_to = 0;
  EXPECT_EQ(compiled(request), lines(R"(
    dot %0 %0 -> %2 in output 1
    fusion(exp) %0 -> %1 in output 0
    arena of 0 bytes)"));
}

TEST(Donation, AResultThatCannotBeMadeInPlaceIsCopiedThere) {
  Request request = request_of(R"(
    %0 = parameter : float32[8,8]
    %1 = dot %0 %0 {lhs=[0,2] rhs=[2,1] result=[0,1] dtype=float32}
    return %1)");
  request.inputs[0].donated_to = 0;
  EXPECT_EQ(compiled(request), lines(R"(
    dot %0 %0 -> %1 in arena 0
    fusion(copy) %1 -> %2 in output 0
    arena of 256 bytes)"));
}

TEST(Donation, ADonorThatIsReturnedAsItIsTakesNoStep) {
  Request request = request_of("%0 = parameter : float32[8,8]\nreturn %0");
  request.inputs[0].donated_to = 0;
  EXPECT_EQ(compiled(request), "arena of 0 bytes\n");
}

}  // namespace
}  // namespace shardwise::test
