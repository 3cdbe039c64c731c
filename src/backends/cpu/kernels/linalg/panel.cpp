#include "backends/cpu/kernels/linalg/panel.h"

#include <algorithm>

#include "backends/cpu/kernels/element.h"
#include "backends/cpu/kernels/simd/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/kernels/linalg/panel.cpp"
#include <hwy/foreach_target.h>

// After foreach_target.h.
#include "backends/cpu/kernels/linalg/widen-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shardwise::cpu::HWY_NAMESPACE {
namespace {

using Floats = hn::ScalableTag<float>;
constexpr int64_t kLanes = hn::MaxLanes(Floats());

template <class In, class Out>
void CopyElements(const In* in, const Matrix matrix, Out* out, int64_t out_stride) {
  for (int64_t row = 0; row < matrix.rows; ++row) {
    for (int64_t column = 0; column < matrix.columns; ++column) {
      out[row * out_stride + column] = in[matrix.offset(row, column)];
    }
  }
}

template <class T>
void CopyRows(const T* in, const Matrix matrix, float* out, int64_t out_stride) {
  constexpr int64_t kRowsAhead = 4;
  const Floats d;
  for (int64_t row = 0; row < matrix.rows; ++row, in += matrix.row_stride, out += out_stride) {
    const T* ahead = row + kRowsAhead < matrix.rows ? in + kRowsAhead * matrix.row_stride : in;
    int64_t column = 0;
    for (; column + kLanes <= matrix.columns; column += kLanes) {
      PrefetchToL2(ahead + column);
      hn::StoreU(LoadWidened(d, in + column), d, out + column);
    }
    for (; column < matrix.columns; ++column) out[column] = in[column];
  }
}

template <class T>
void FillRows(const T* in, const Matrix matrix, float* out, int64_t out_stride) {
  const Floats d;
  for (int64_t row = 0; row < matrix.rows; ++row, out += out_stride) {
    const float value = in[row * matrix.row_stride];
    int64_t column = 0;
    for (; column + kLanes <= matrix.columns; column += kLanes) {
      hn::StoreU(hn::Set(d, value), d, out + column);
    }
    for (; column < matrix.columns; ++column) out[column] = value;
  }
}

#if HWY_TARGET != HWY_SCALAR
// Each block of four lanes comes from `stride` elements after the one before.
template <class D, class T>
HWY_INLINE hn::Vec<D> LoadQuads(D d, const T* in, int64_t stride) {
  constexpr int64_t kQuads = hn::MaxLanes(D()) / 4;
  if constexpr (kQuads == 1) {
    return LoadWidened(d, in);
  } else {
    const hn::Half<D> half;
    return hn::Combine(d, LoadQuads(half, in + kQuads / 2 * stride, stride),
                       LoadQuads(half, in, stride));
  }
}

// Four rows of one vector each, from columns that are `stride` elements apart.
template <class T>
HWY_INLINE void TransposeTile(const T* in, int64_t stride, float* out, int64_t out_stride) {
  const Floats d;
  const auto c0 = LoadQuads(d, in, 4 * stride);
  const auto c1 = LoadQuads(d, in + stride, 4 * stride);
  const auto c2 = LoadQuads(d, in + 2 * stride, 4 * stride);
  const auto c3 = LoadQuads(d, in + 3 * stride, 4 * stride);
  const auto even_top = hn::InterleaveLower(d, c0, c2);
  const auto even_bottom = hn::InterleaveUpper(d, c0, c2);
  const auto odd_top = hn::InterleaveLower(d, c1, c3);
  const auto odd_bottom = hn::InterleaveUpper(d, c1, c3);
  hn::StoreU(hn::InterleaveLower(d, even_top, odd_top), d, out);
  hn::StoreU(hn::InterleaveUpper(d, even_top, odd_top), d, out + out_stride);
  hn::StoreU(hn::InterleaveLower(d, even_bottom, odd_bottom), d, out + 2 * out_stride);
  hn::StoreU(hn::InterleaveUpper(d, even_bottom, odd_bottom), d, out + 3 * out_stride);
}

template <class T>
void CopyColumns(const T* in, const Matrix matrix, float* out, int64_t out_stride) {
  const int64_t stride = matrix.column_stride;
  const int64_t rows = matrix.rows / 4 * 4;
  const int64_t columns = matrix.columns / kLanes * kLanes;
  for (int64_t column = 0; column < columns; column += kLanes) {
    const T* strip = in + column * stride;
    const T* next = column + kLanes < columns ? strip + kLanes * stride : strip;
    for (int64_t row = 0; row < rows; row += 4) {
      for (int64_t i = 0; i < kLanes; i += 4) PrefetchToL2(next + (i + row / 4 % 4) * stride + row);
      TransposeTile(strip + row, stride, out + row * out_stride + column, out_stride);
    }
  }
  CopyElements(in + rows, matrix.resized(matrix.rows - rows, columns), out + rows * out_stride,
               out_stride);
  CopyElements(in + columns * stride, matrix.resized(matrix.rows, matrix.columns - columns),
               out + columns, out_stride);
}
#endif

template <class T>
void PackFloats(const void* bytes, const Matrix& matrix, void* out_bytes, int64_t out_stride) {
  const auto* in = static_cast<const T*>(bytes);
  auto* out = static_cast<float*>(out_bytes);
  if (matrix.column_stride == 1) return CopyRows(in, matrix, out, out_stride);
  if (matrix.column_stride == 0) return FillRows(in, matrix, out, out_stride);
#if HWY_TARGET != HWY_SCALAR
  if (matrix.row_stride == 1) return CopyColumns(in, matrix, out, out_stride);
#endif
  CopyElements(in, matrix, out, out_stride);
}

void Pack(DType dtype, const void* in, const Matrix& matrix, void* out, int64_t out_stride) {
  if (dtype == DType::Float32) return PackFloats<float>(in, matrix, out, out_stride);
  if (dtype == DType::BFloat16) return PackFloats<BFloat16>(in, matrix, out, out_stride);
  if (dtype == DType::Float16) return PackFloats<Float16>(in, matrix, out, out_stride);
  dispatch_bits(dtype, [&]<class T>(T) {
    CopyElements(static_cast<const T*>(in), matrix, static_cast<T*>(out), out_stride);
  });
}

template <class T>
void NarrowRows(const float* HWY_RESTRICT in, const Matrix matrix, T* HWY_RESTRICT out,
                int64_t out_stride) {
  constexpr int64_t kRun = 32;  // compilers vectorise a loop of a fixed length
  for (int64_t row = 0; row < matrix.rows; ++row, in += matrix.row_stride, out += out_stride) {
    int64_t column = 0;
    for (; column + kRun <= matrix.columns; column += kRun) {
      for (int64_t i = 0; i < kRun; ++i) out[column + i].bits = T(in[column + i]).bits;
    }
    for (; column < matrix.columns; ++column) out[column] = T(in[column]);
  }
}

void Narrow(DType dtype, const float* in, const Matrix& matrix, void* out, int64_t out_stride) {
  if (dtype == DType::BFloat16) {
    NarrowRows(in, matrix, static_cast<BFloat16*>(out), out_stride);
  } else {
    NarrowRows(in, matrix, static_cast<Float16*>(out), out_stride);
  }
}

}  // namespace
}  // namespace shardwise::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shardwise::cpu {

HWY_EXPORT(Pack);
HWY_EXPORT(Narrow);

void pack_panel(DType dtype, const void* in, const Matrix& matrix, void* out, int64_t out_stride) {
  HWY_DYNAMIC_DISPATCH(Pack)(dtype, in, matrix, out, out_stride);
}

void narrow_panel(DType dtype, const float* in, const Matrix& matrix, void* out,
                  int64_t out_stride) {
  HWY_DYNAMIC_DISPATCH(Narrow)(dtype, in, matrix, out, out_stride);
}

}  // namespace shardwise::cpu
#endif
