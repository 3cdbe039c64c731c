// Loads float32 and the 16-bit floats as vectors of float32.
//
// Include this after hwy/foreach_target.h.

#if defined(SHARDWISE_LINALG_WIDEN_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef SHARDWISE_LINALG_WIDEN_INL_H
#undef SHARDWISE_LINALG_WIDEN_INL_H
#else
#define SHARDWISE_LINALG_WIDEN_INL_H
#endif

#include "backends/cpu/kernels/simd/targets.h"
#include "base/half.h"

// After targets.h.
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace shardwise::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

// Weights come from memory in short runs, too short for the processor to prefetch by itself.
HWY_INLINE void PrefetchToL2(const void* address) { __builtin_prefetch(address, 0, 2); }

template <class D>
HWY_INLINE hn::Vec<D> LoadWidened(D d, const float* in) {
  return hn::LoadU(d, in);
}

template <class D>
HWY_INLINE hn::Vec<D> LoadWidened(D d, const BFloat16* in) {
  const auto bits = hn::LoadU(hn::Rebind<uint16_t, D>(), &in->bits);
  return hn::BitCast(d, hn::ShiftLeft<16>(hn::PromoteTo(hn::RebindToUnsigned<D>(), bits)));
}

template <class D>
HWY_INLINE hn::Vec<D> LoadWidened(D d, const Float16* in) {
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2
  const hn::Rebind<hwy::float16_t, D> halves;
  return hn::PromoteTo(d, hn::LoadU(halves, reinterpret_cast<const hwy::float16_t*>(in)));
#else
  // Where Highway has no instruction for this, it turns infinities and NaN into numbers.
  HWY_ALIGN float lanes[hn::MaxLanes(D())];
  for (size_t i = 0; i < hn::Lanes(d); ++i) lanes[i] = in[i];
  return hn::Load(d, lanes);
#endif
}

}  // namespace shardwise::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
