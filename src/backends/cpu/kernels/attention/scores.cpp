#include "backends/cpu/kernels/attention/scores.h"

#include <algorithm>
#include <cmath>

#include "backends/cpu/kernels/simd/targets.h"
#include "backends/cpu/kernels/simd/threefry.h"
#include "ir/attention.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/kernels/attention/scores.cpp"
#include <hwy/foreach_target.h>

// After foreach_target.h.
#include "backends/cpu/kernels/simd/math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shardwise::cpu::HWY_NAMESPACE {
namespace {

using attention::Tile;
using Floats = hn::CappedTag<float, attention::kTileUnit>;
using V = hn::Vec<Floats>;

constexpr Floats d;
constexpr int64_t kLanes = hn::MaxLanes(d);

// What to subtract before exponentiating. While every score is -inf, that must not be -inf too.
HWY_INLINE V ShiftFor(V largest) {
  return hn::IfThenZeroElse(hn::Eq(largest, hn::Set(d, -kInfinity)), largest);
}

void ScaleTile(Tile tile, float factor) {
  for (float* x = tile.data; x != tile.data + tile.size(); x += kLanes) {
    hn::Store(hn::Mul(hn::Load(d, x), hn::Set(d, factor)), d, x);
  }
}

void AddTile(Tile tile, const float* other) {
  for (int64_t i = 0; i < tile.size(); i += kLanes) {
    hn::Store(hn::Add(hn::Load(d, tile.data + i), hn::Load(d, other + i)), d, tile.data + i);
  }
}

void MultiplyTile(Tile tile, const float* other) {
  for (int64_t i = 0; i < tile.size(); i += kLanes) {
    hn::Store(hn::Mul(hn::Load(d, tile.data + i), hn::Load(d, other + i)), d, tile.data + i);
  }
}

void Draw(Tile factors, attention::Draws draws, double rate) {
  const float threshold = std::ldexp(static_cast<float>(rate), ir::kUniformBits);
  const auto kept = static_cast<float>(ir::dropout_scale(rate));
  for (int64_t row = 0; row < factors.rows; ++row) {
    float* x = factors.data + row * factors.columns;
    uint64_t counter = draws.first + row;
    for (int64_t column = 0; column < factors.columns; ++column, counter += draws.stride) {
      const auto top =
          static_cast<int32_t>(Threefry()(draws.key, counter) >> (64 - ir::kUniformBits));
      x[column] = static_cast<float>(top) < threshold ? 0 : kept;
    }
  }
}

bool IsAllHidden(Tile mask) {
  for (int64_t i = 0; i < mask.size(); i += kLanes) {
    if (!hn::AllTrue(d, hn::Eq(hn::Load(d, mask.data + i), hn::Set(d, -kInfinity)))) return false;
  }
  return true;
}

void Hide(Tile scores, int64_t horizon, int64_t rows) {
  for (int64_t row = std::max<int64_t>(std::min(horizon, rows), 0); row < scores.rows; ++row) {
    const int64_t hidden =
        row < rows ? std::min(row - horizon + 1, scores.columns) : scores.columns;
    float* x = scores.data + row * scores.columns;
    for (int64_t column = 0; column < hidden; column += kLanes) {
      const auto chosen = hn::FirstN(d, std::min(hidden - column, kLanes));
      hn::Store(hn::IfThenElse(chosen, hn::Set(d, -kInfinity), hn::Load(d, x + column)), d,
                x + column);
    }
  }
}

// Max may drop a NaN, but that comes back through the exponential.
void Absorb(Tile scores, float* largest, float* total, Tile sums) {
  const int64_t stride = scores.columns;
  for (int64_t column = 0; column < stride; column += kLanes) {
    float* const begin = scores.data + column;
    float* const end = begin + scores.size();
    const V before = hn::Load(d, largest + column);
    V now = before;
    for (const float* x = begin; x != end; x += 4 * stride) {
      now =
          hn::Max(now, hn::Max(hn::Max(hn::Load(d, x), hn::Load(d, x + stride)),
                               hn::Max(hn::Load(d, x + 2 * stride), hn::Load(d, x + 3 * stride))));
    }
    const V shift = ShiftFor(now);
    V sum = hn::Zero(d);
    for (float* x = begin; x != end; x += stride) {
      const V e = ExpOfNonPositive(d, hn::Sub(hn::Load(d, x), shift));
      hn::Store(e, d, x);
      sum = hn::Add(sum, e);
    }
    const V decay = ExpOfNonPositive(d, hn::Sub(before, shift));
    hn::Store(now, d, largest + column);
    hn::Store(hn::MulAdd(hn::Load(d, total + column), decay, sum), d, total + column);
    for (int64_t i = column; i < sums.size(); i += stride) {
      hn::Store(hn::Mul(hn::Load(d, sums.data + i), decay), d, sums.data + i);
    }
  }
}

void Finish(Tile sums, float* largest, const float* total) {
  for (int64_t column = 0; column < sums.columns; column += kLanes) {
    const V sum = hn::Load(d, total + column);
    const auto saw_nothing = hn::Eq(sum, hn::Zero(d));
    const V factor = hn::Div(hn::Set(d, 1.0F), sum);
    for (int64_t i = column; i < sums.size(); i += sums.columns) {
      hn::Store(hn::IfThenZeroElse(saw_nothing, hn::Mul(hn::Load(d, sums.data + i), factor)), d,
                sums.data + i);
    }
    hn::Store(hn::Add(hn::Load(d, largest + column), Log(d, sum)), d, largest + column);
  }
}

void ColumnDots(Tile tile, const float* other, float* dots) {
  for (int64_t column = 0; column < tile.columns; column += kLanes) {
    V sum = hn::Zero(d);
    for (int64_t i = column; i < tile.size(); i += tile.columns) {
      sum = hn::MulAdd(hn::Load(d, tile.data + i), hn::Load(d, other + i), sum);
    }
    hn::Store(sum, d, dots + column);
  }
}

void Differentiate(Tile scores, float* gradient, const float* logsumexp, const float* dots,
                   float scale) {
  const V factor = hn::Set(d, scale);
  for (int64_t column = 0; column < scores.columns; column += kLanes) {
    const V shift = ShiftFor(hn::Load(d, logsumexp + column));
    const V mean = hn::Mul(hn::Load(d, dots + column), factor);
    for (int64_t i = column; i < scores.size(); i += scores.columns) {
      const V p = ExpOfNonPositive(d, hn::Sub(hn::Load(d, scores.data + i), shift));
      hn::Store(p, d, scores.data + i);
      hn::Store(hn::Mul(p, hn::MulSub(hn::Load(d, gradient + i), factor, mean)), d, gradient + i);
    }
  }
}

float Softmax(Tile scores) {
  float* const end = scores.data + scores.size();
  V largest = hn::Set(d, -kInfinity);
  for (const float* x = scores.data; x != end; x += kLanes) {
    largest = hn::Max(largest, hn::Load(d, x));
  }
  const V shift = ShiftFor(hn::Set(d, hn::GetLane(hn::MaxOfLanes(d, largest))));
  V sums = hn::Zero(d);
  for (float* x = scores.data; x != end; x += kLanes) {
    const V e = ExpOfNonPositive(d, hn::Sub(hn::Load(d, x), shift));
    hn::Store(e, d, x);
    sums = hn::Add(sums, e);
  }
  const float total = hn::GetLane(hn::SumOfLanes(d, sums));
  if (total != 0) ScaleTile(scores, 1 / total);
  return hn::GetLane(shift) + std::log(total);
}

const attention::ScoreMath* ScoreMathTable() {
  static constexpr attention::ScoreMath kTable = {
      .scale = ScaleTile,
      .add = AddTile,
      .multiply = MultiplyTile,
      .is_all_hidden = IsAllHidden,
      .draw = Draw,
      .hide = Hide,
      .absorb = Absorb,
      .finish = Finish,
      .column_dots = ColumnDots,
      .differentiate = Differentiate,
      .softmax = Softmax,
  };
  return &kTable;
}

}  // namespace
}  // namespace shardwise::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shardwise::cpu {

HWY_EXPORT(ScoreMathTable);

const attention::ScoreMath& attention::score_math() {
  return *HWY_DYNAMIC_DISPATCH(ScoreMathTable)();
}

}  // namespace shardwise::cpu
#endif
