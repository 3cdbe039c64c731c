// What the machine can do with no library in the way. with_floor.py compiles this for the host, and
// calls a function on several pinned threads at once.

#include <atomic>
#include <cstdint>
#include <cstring>
#include <thread>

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

using Vector = float __attribute__((vector_size(kLanes * sizeof(float)), may_alias));

// For two threads. It yields now and then, in case they have one core.
void meet() {
  alignas(128) static std::atomic<int64_t> arrivals = 0;
  const int64_t both = (arrivals++ | 1) + 1;
  for (int spins = 1; arrivals.load(std::memory_order_acquire) < both; ++spins) {
    if (spins % 4096 == 0) std::this_thread::yield();
  }
}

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

// Reads `count` aligned floats as eight streams, since one leaves much of the bandwidth unused.
extern "C" float read_all(const float* data, int64_t count) {
  constexpr int kStreams = 8;
  const auto* vectors = reinterpret_cast<const Vector*>(data);
  const int64_t length = count / kLanes / kStreams;
  Vector sums[kStreams] = {};
  for (int64_t i = 0; i < length; ++i) {
#pragma GCC unroll 8
    for (int stream = 0; stream < kStreams; ++stream) sums[stream] += vectors[stream * length + i];
  }
  for (int stream = 1; stream < kStreams; ++stream) sums[0] += sums[stream];
  return sums[0][0];
}

// Copies rows [begin, end) of a square matrix into its left and right halves, which follow each
// other in `halves`.
extern "C" void rows_to_columns(const float* matrix, float* halves, int64_t side, int64_t begin,
                                int64_t end) {
  const int64_t half = side / 2;
  for (int64_t row = begin; row < end; ++row) {
    for (int64_t part = 0; part < 2; ++part) {
      std::memcpy(halves + (part * side + row) * half, matrix + row * side + part * half,
                  half * sizeof(float));
    }
  }
}

// Each of two threads writes its term of `count` aligned floats, and then adds half of both.
extern "C" void all_reduce(float* terms, int64_t count, int64_t thread, int64_t trips) {
  const int64_t length = count / kLanes;
  auto* first = reinterpret_cast<Vector*>(terms);
  Vector* second = first + length;
  for (int64_t trip = 0; trip < trips; ++trip) {
    std::memset(terms + thread * count, 0, count * sizeof(float));
    meet();
    for (int64_t i = thread * length / 2; i < (thread + 1) * length / 2; ++i) {
      first[i] = second[i] = first[i] + second[i];
    }
    meet();
  }
}
