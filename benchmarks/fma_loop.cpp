// The fastest that one core can multiply and add. with_floor.py compiles it for the host.

#include <cstdint>

namespace {

// As many independent chains as hide the latency and still fit in registers.
#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif
#if defined(__AVX512F__) || defined(__aarch64__)
constexpr int kChains = 24;
#else
constexpr int kChains = 12;
#endif

using Vector = float __attribute__((vector_size(kLanes * sizeof(float))));

}  // namespace

// Does about `flops` float32 operations. The arguments and the result keep them from being folded.
extern "C" float fma_loop(int64_t flops, float factor, float term) {
  Vector chains[kChains];
  for (int i = 0; i < kChains; ++i) chains[i] = Vector{} + static_cast<float>(i);
  for (int64_t left = flops / (2 * kLanes * kChains); left > 0; --left) {
#pragma GCC unroll 24
    for (Vector& chain : chains) chain = chain * factor + term;
  }
  float sum = 0;
  for (const Vector& chain : chains) {
    for (int lane = 0; lane < kLanes; ++lane) sum += chain[lane];
  }
  return sum;
}
