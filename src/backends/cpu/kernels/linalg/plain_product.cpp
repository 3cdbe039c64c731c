#include "backends/cpu/kernels/linalg/plain_product.h"

#include <cstring>
#include <type_traits>

#include "backends/cpu/kernels/element.h"
#include "backends/cpu/kernels/simd/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/kernels/linalg/plain_product.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace shardwise::cpu::HWY_NAMESPACE {
namespace {

constexpr int kNarrowBytes = 16;
constexpr int kWideBytes = HWY_MAX(HWY_LANES(uint8_t), kNarrowBytes);

// These are the compiler's own vectors, as Highway cannot multiply integers of every size.
template <class T, int kBytes>
struct Lanes {
  using Lane = std::conditional_t<std::is_same_v<T, bool>, uint8_t, T>;
  using Vector [[gnu::vector_size(kBytes)]] = Lane;
  static constexpr int64_t kCount = kBytes / sizeof(T);

  static HWY_INLINE Vector Load(const T* in) {
    Vector vector;
    std::memcpy(&vector, in, kBytes);
    return vector;
  }

  template <class Factor>
  static HWY_INLINE Vector MulAdd(Factor a, Vector b, Vector sum) {
    if constexpr (std::is_same_v<T, bool>) {
      return sum | (a & b);
    } else {
      return sum + a * b;
    }
  }
};

template <class T>
class Multiplication {
 public:
  Multiplication(const Product& product, const void* a, const void* b, void* c, bool accumulate)
      : p_(product),
        a_(static_cast<const T*>(a)),
        b_(static_cast<const T*>(b)),
        c_(static_cast<T*>(c)),
        accumulate_(accumulate) {}

  void Run() const {
    int64_t column = 0;
    if (p_.b.column_stride == 1) {
      column = Strips<kWideBytes, 2>(column);
      column = Strips<kWideBytes, 1>(column);
      column = Strips<kNarrowBytes, 1>(column);
    }
    for (int64_t row = 0; row < p_.m(); ++row) {
      for (int64_t j = column; j < p_.n(); ++j) Element(row, j);
    }
  }

 private:
  // Does as many strips of this width as fit, and returns the column after them.
  template <int kBytes, int kVectors>
  int64_t Strips(int64_t column) const {
    constexpr int64_t kWidth = kVectors * Lanes<T, kBytes>::kCount;
    constexpr int kRows = 4;
    for (; column + kWidth <= p_.n(); column += kWidth) {
      int64_t row = 0;
      for (; row + kRows <= p_.m(); row += kRows) Tile<kBytes, kVectors, kRows>(row, column);
      for (; row < p_.m(); ++row) Tile<kBytes, kVectors, 1>(row, column);
    }
    return column;
  }

  template <int kBytes, int kVectors, int kRows>
  HWY_INLINE void Tile(int64_t row, int64_t column) const {
    using L = Lanes<T, kBytes>;
    typename L::Vector sums[kRows * kVectors];
    const auto result = [&](int i) {
      return c_ + (row + i / kVectors) * p_.result_stride + column + i % kVectors * L::kCount;
    };
#pragma GCC unroll 8
    for (int i = 0; i < kRows * kVectors; ++i) {
      sums[i] = accumulate_ ? L::Load(result(i)) : typename L::Vector{};
    }
    for (int64_t k = 0; k < p_.k(); ++k) {
      const T* b = b_ + k * p_.b.row_stride + column;
#pragma GCC unroll 8
      for (int i = 0; i < kRows * kVectors; ++i) {
        const typename L::Lane a = a_[p_.a.offset(row + i / kVectors, k)];
        sums[i] = L::MulAdd(a, L::Load(b + i % kVectors * L::kCount), sums[i]);
      }
    }
#pragma GCC unroll 8
    for (int i = 0; i < kRows * kVectors; ++i) {
      const typename L::Vector sum = sums[i];
      std::memcpy(result(i), &sum, kBytes);
    }
  }

  HWY_INLINE void Element(int64_t row, int64_t column) const {
    using L = Lanes<T, kWideBytes>;
    const T* a = a_ + row * p_.a.row_stride;
    const T* b = b_ + column * p_.b.column_stride;
    T& result = c_[row * p_.result_stride + column];
    T sum = accumulate_ ? result : T{};
    int64_t k = 0;
    if (p_.a.column_stride == 1 && p_.b.row_stride == 1 && p_.k() >= 2 * L::kCount) {
      typename L::Vector sums{};
      for (; k + L::kCount <= p_.k(); k += L::kCount) {
        sums = L::MulAdd(L::Load(a + k), L::Load(b + k), sums);
      }
      for (int64_t i = 0; i < L::kCount; ++i) sum = Plus()(sum, static_cast<T>(sums[i]));
    }
    for (; k < p_.k(); ++k) {
      sum = Plus()(sum, Times()(a[k * p_.a.column_stride], b[k * p_.b.row_stride]));
    }
    result = sum;
  }

  const Product p_;
  const T* a_;
  const T* b_;
  T* c_;
  bool accumulate_;
};

void PlainProduct(const Product& product, const void* a, const void* b, void* c, bool accumulate) {
  dispatch_arithmetic(product.dtype,
                      [&]<class T>(T) { Multiplication<T>(product, a, b, c, accumulate).Run(); });
}

}  // namespace
}  // namespace shardwise::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shardwise::cpu {

HWY_EXPORT(PlainProduct);

void plain_product(const Product& product, const void* a, const void* b, void* c, bool accumulate) {
  HWY_DYNAMIC_DISPATCH(PlainProduct)(product, a, b, c, accumulate);
}

}  // namespace shardwise::cpu
#endif
