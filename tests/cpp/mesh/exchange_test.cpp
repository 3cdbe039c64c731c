#include "mesh/exchange.h"

#include <gtest/gtest.h>

#include <numeric>
#include <random>
#include <utility>

#include "shardwise/sharding.h"

namespace shardwise {
namespace {

// One device's copy of a whole matrix, with kAbsent wherever it holds nothing.
using Memory = std::vector<int64_t>;
constexpr int64_t kAbsent = -1;

Ints offsets_of(const Box& box, const Shape& shape) {
  Ints offsets;
  for (int64_t row = box[0].begin; row < box[0].end; ++row) {
    for (int64_t column = box[1].begin; column < box[1].end; ++column) {
      offsets.push_back(row * shape[1] + column);
    }
  }
  return offsets;
}

class Chance {
 public:
  explicit Chance(int seed) : engine_(seed) {}

  int64_t below(int64_t limit) { return static_cast<int64_t>(engine_() % limit); }

  // Over some of the first 18 devices, in any order.
  Mesh mesh() {
    const std::vector<Mesh::Axis> axes = {
        {"x", 1 + below(3)}, {"y", 1 + below(3)}, {"z", 1 + below(2)}};
    std::vector<int> devices = shuffled(18);
    devices.resize(Mesh(axes).size());
    return Mesh(axes, devices);
  }

  Layout layout(const Mesh& mesh, const Shape& shape, bool may_overlap) {
    std::vector<std::vector<int>> axes(shape.size() + 1);  // the last are left unused
    for (int axis : shuffled(3)) axes[below(std::ssize(axes))].push_back(axis);
    Layout layout{mesh, {}};
    for (size_t dim = 0; dim < shape.size(); ++dim) {
      Ints bounds = {0, shape[dim]};
      while (bounds.size() <= part_count(mesh, axes[dim])) bounds.push_back(below(shape[dim] + 1));
      std::sort(bounds.begin(), bounds.end());
      std::vector<Range> parts;
      for (size_t i = 1; i < bounds.size(); ++i) {
        parts.push_back({may_overlap ? below(bounds[i] + 1) : bounds[i - 1], bounds[i]});
      }
      layout.dims.emplace_back(axes[dim], parts);
    }
    return layout;
  }

 private:
  std::vector<int> shuffled(int count) {
    std::vector<int> values(count);
    std::iota(values.begin(), values.end(), 0);
    for (int i = count; i > 1; --i) std::swap(values[i - 1], values[below(i)]);
    return values;
  }

  std::mt19937 engine_;
};

// Carries out an exchange element by element, and checks it against the definition.
class Simulation {
 public:
  Simulation(const Exchange& exchange, const Shape& shape) : exchange_(exchange), shape_(shape) {
    const Mesh& mesh = exchange.from.mesh;
    const Memory empty(element_count(shape), kAbsent);
    operands_.assign(mesh.size(), empty);
    results_.assign(exchange.to.mesh.size(), empty);
    for (int position = 0; position < mesh.size(); ++position) {
      const int64_t term = part_at(mesh, axes_in(exchange.reduced), position);
      for (int64_t offset : offsets_of(exchange.from.box(position), shape)) {
        operands_[position][offset] = (offset + 1) << term;
      }
    }
  }

  void check() {
    const int count = exchange_.to.mesh.size();
    for (int position = 0; position < count; ++position) {
      take(position, exchange_.pieces(position), operands_, exchange_.from.mesh);
    }
    const std::vector<Memory> after_first_phase = results_;
    for (int position = 0; position < count; ++position) {
      const std::vector<Piece> pieces = exchange_.second_phase(position);
      ASSERT_TRUE(pieces.empty() || exchange_.has_second_phase());
      take(position, pieces, after_first_phase, exchange_.to.mesh);
    }

    // Term t is (offset + 1) * 2^t, so only a sum of each term once is right.
    const int64_t terms = part_count(exchange_.from.mesh, axes_in(exchange_.reduced));
    for (int position = 0; position < count; ++position) {
      Memory expected(element_count(shape_), kAbsent);
      for (int64_t offset : offsets_of(exchange_.to.box(position), shape_)) {
        expected[offset] = (offset + 1) * ((int64_t{1} << terms) - 1);
      }
      ASSERT_EQ(results_[position], expected) << "at position " << position;
    }
    EXPECT_EQ(exchange_.elements_received(), received_);
    if (exchange_.reduced == 0) {
      EXPECT_EQ(received_, lacking());
    }
  }

 private:
  void take(int position, const std::vector<Piece>& pieces, const std::vector<Memory>& memories,
            const Mesh& source_mesh) {
    for (const Piece& piece : pieces) {
      ASSERT_GT(element_count(piece.box), 0);
      for (int64_t offset : offsets_of(piece.box, shape_)) {
        ASSERT_EQ(std::exchange(results_[position][offset], 0), kAbsent) << "it is written twice";
        for (int source : piece.sources) {
          ASSERT_NE(memories[source][offset], kAbsent) << "the source does not hold it";
          results_[position][offset] += memories[source][offset];
          received_ += source_mesh.devices()[source] != exchange_.to.mesh.devices()[position];
        }
      }
    }
  }

  int64_t lacking() const {
    const std::vector<int>& holders = exchange_.from.mesh.devices();
    int64_t total = 0;
    for (int position = 0; position < exchange_.to.mesh.size(); ++position) {
      const int device = exchange_.to.mesh.devices()[position];
      const size_t home = std::find(holders.begin(), holders.end(), device) - holders.begin();
      for (int64_t offset : offsets_of(exchange_.to.box(position), shape_)) {
        total += home == holders.size() || operands_[home][offset] == kAbsent;
      }
    }
    return total;
  }

  const Exchange& exchange_;
  const Shape& shape_;
  std::vector<Memory> operands_;
  std::vector<Memory> results_;
  int64_t received_ = 0;
};

Exchange random_exchange(Chance& chance, const Shape& shape, bool reduces) {
  const Mesh mesh = chance.mesh();
  const std::vector<Mesh> targets = {mesh, mesh, chance.mesh(),
                                     mesh.reshape({{"a", 1}, {"b", mesh.size()}, {"c", 1}})};
  Exchange exchange{chance.layout(mesh, shape, false),
                    chance.layout(targets[chance.below(4)], shape, chance.below(3) == 0)};
  if (reduces) exchange.reduced = ~exchange.from.axis_set() & (1 + chance.below(7));
  return exchange;
}

TEST(Exchange, SendsEachDeviceWhatItLacksOnce) {
  for (int seed = 0; seed < 1000 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    Chance chance(seed);
    const Shape shape = {chance.below(9), chance.below(9)};
    Simulation(random_exchange(chance, shape, false), shape).check();
  }
}

TEST(Exchange, ReducesEachTermOnce) {
  int with_second_phase = 0;
  for (int seed = 0; seed < 600 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    Chance chance(seed);
    const int64_t rows = 1 + chance.below(9);
    const Shape shape = {rows, seed % 2 == 0 ? chance.below(9) : 20000 / rows};
    const Exchange exchange = random_exchange(chance, shape, true);
    Simulation(exchange, shape).check();
    with_second_phase += exchange.has_second_phase();
  }
  EXPECT_GT(with_second_phase, 10);
}

TEST(Exchange, ALargeAllReduceMovesWhatARingWould) {
  const Layout whole = Layout::replicated(Mesh({Mesh::Axis{"x", 4}}), {1001, 100});
  EXPECT_EQ((Exchange{whole, whole, 1}).elements_received(), 2 * (4 - 1) * 1001 * 100);
}

TEST(Exchange, IsNamedForItsPattern) {
  const Mesh mesh({{"x", 2}, {"y", 2}});
  const Split whole, x{{"x"}}, y{{"y"}};
  const auto kind = [&](const Spec& from, const Spec& to, AxisSet reduced = 0) {
    const Shape shape = {8, 8};
    return Exchange{Sharding(mesh, from, shape).layout(), Sharding(mesh, to, shape).layout(),
                    reduced}
        .kind();
  };
  EXPECT_EQ(kind({}, {}, 1), "all_reduce");
  EXPECT_EQ(kind({}, {x, whole}, 1), "reduce_scatter");
  EXPECT_EQ(kind({x, y}, {x, whole}), "all_gather");
  EXPECT_EQ(kind({x, whole}, {whole, x}), "all_to_all");
  EXPECT_EQ(kind({x, y}, {y, x}), "permute");
  EXPECT_EQ(kind({x, whole}, {Split{.axes = {"x"}, .sizes = Ints{3, 5}}, whole}), "exchange");
}

}  // namespace
}  // namespace shardwise
