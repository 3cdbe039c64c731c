// Passes over a dense float32 row, a vector at a time. A pass is written once, as a function of
// `at`, which loads and stores either a whole vector or the few lanes at the end of the row:
//
//   for_each_vector(width, [&](auto at) { at.store(hn::Neg(at.load(x)), y); });

#if defined(SHARDWISE_ROWS_PASSES_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef SHARDWISE_ROWS_PASSES_INL_H
#undef SHARDWISE_ROWS_PASSES_INL_H
#else
#define SHARDWISE_ROWS_PASSES_INL_H
#endif

#include <algorithm>
#include <cstdint>

#include "backends/cpu/kernels/simd/math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shardwise::cpu::HWY_NAMESPACE::rows {

using Floats = hn::ScalableTag<float>;
using Vector = hn::Vec<Floats>;

inline constexpr int64_t kLanes = hn::MaxLanes(Floats());

HWY_INLINE Vector splat(float value) { return hn::Set(Floats(), value); }

struct WholeVector {
  int64_t index;

  HWY_INLINE Vector load(const float* row) const { return hn::LoadU(Floats(), row + index); }
  HWY_INLINE void store(Vector v, float* row) const { hn::StoreU(v, Floats(), row + index); }
  HWY_INLINE void prefetch(const float* row) const { __builtin_prefetch(row + index, 0, 2); }
};

// The lanes past the end load as zero.
struct PartVector {
  int64_t index;
  int64_t count;

  HWY_INLINE Vector load(const float* row) const {
#if HWY_MEM_OPS_MIGHT_FAULT
    HWY_ALIGN float lanes[kLanes] = {};
    std::copy_n(row + index, count, lanes);
    return hn::Load(Floats(), lanes);
#else
    return hn::MaskedLoad(hn::FirstN(Floats(), count), Floats(), row + index);
#endif
  }

  HWY_INLINE void store(Vector v, float* row) const {
#if HWY_MEM_OPS_MIGHT_FAULT
    HWY_ALIGN float lanes[kLanes];
    hn::Store(v, Floats(), lanes);
    std::copy_n(lanes, count, row + index);
#else
    hn::BlendedStore(v, hn::FirstN(Floats(), count), Floats(), row + index);
#endif
  }

  HWY_INLINE void prefetch(const float* /*row*/) const {}
};

template <class Pass>
HWY_INLINE void for_each_vector(int64_t width, const Pass& pass) {
  int64_t i = 0;
  for (; i + kLanes <= width; i += kLanes) pass(WholeVector{i});
  if (i < width) pass(PartVector{i, width - i});
}

// Combines the vectors that `pass` gives for [begin, end) into one, in two chains.
template <class Combine, class Pass>
HWY_INLINE Vector fold_vectors(int64_t begin, int64_t end, Vector identity, const Combine& combine,
                               const Pass& pass) {
  Vector even = identity;
  Vector odd = identity;
  int64_t i = begin;
  for (; i + 2 * kLanes <= end; i += 2 * kLanes) {
    even = combine(even, pass(WholeVector{i}));
    odd = combine(odd, pass(WholeVector{i + kLanes}));
  }
  if (i + kLanes <= end) {
    even = combine(even, pass(WholeVector{i}));
    i += kLanes;
  }
  if (i < end) {
    const Vector last = pass(PartVector{i, end - i});
    odd = combine(odd, hn::IfThenElse(hn::FirstN(Floats(), end - i), last, identity));
  }
  return combine(even, odd);
}

// The sum of all that `pass` gives. Blocks are added in float64, so long rows lose no accuracy.
template <class Pass>
HWY_INLINE double sum_over(int64_t width, const Pass& pass) {
  constexpr int64_t kBlock = 64 * kLanes;
  const auto add = [](Vector a, Vector b) { return hn::Add(a, b); };
  double total = 0;
  for (int64_t begin = 0; begin < width; begin += kBlock) {
    const Vector block = fold_vectors(begin, std::min(width, begin + kBlock), splat(0), add, pass);
    total += hn::GetLane(hn::SumOfLanes(Floats(), block));
  }
  return total;
}

}  // namespace shardwise::cpu::HWY_NAMESPACE::rows
HWY_AFTER_NAMESPACE();

#endif
