#include "backends/cpu/kernels/linalg/gemm.h"

#include <algorithm>
#include <cstring>

#include "backends/cpu/kernels/linalg/onednn.h"
#include "backends/cpu/kernels/linalg/panel.h"
#include "backends/cpu/kernels/linalg/plain_product.h"
#include "backends/cpu/kernels/nest.h"
#include "base/dtype.h"

namespace shardwise::cpu {
namespace {

constexpr int64_t kTinyMultiplies = 2048;

// oneDNN's kernels cover 48 columns at a time with AVX-512, and 24 with AVX2.
constexpr int64_t kColumnUnit = 48;

// The length of equal blocks, a multiple of `unit`, that cover `length` and stay within `limit`.
int64_t even_block(int64_t length, int64_t limit, int64_t unit) {
  if (length <= limit) return std::max<int64_t>(length, 1);
  return ceil_div(ceil_div(length, ceil_div(length, limit)), unit) * unit;
}

// An odd number of cache lines, so that the rows of a panel spread over all sets of the cache.
int64_t padded_stride(int64_t columns, int64_t element_size) {
  return (ceil_div(columns * element_size, 64) | 1) * 64 / element_size;
}

}  // namespace

Gemm::Gemm(const Product& product)
    : product_(product),
      compute_dtype_(accumulator_of(product.dtype)),
      element_size_(size_of(product.dtype)),
      compute_size_(size_of(compute_dtype_)) {
  const int64_t m = product.m();
  const int64_t k = product.k();
  const int64_t n = product.n();
  const bool widens = compute_dtype_ != product.dtype;
  const bool narrows = compute_dtype_ != product.result_dtype;
  const bool is_tiny = m * n <= kTinyMultiplies / std::max<int64_t>(k, 1);
  is_plain_ = is_tiny || compute_dtype_ != DType::Float32;
  is_one_block_ = is_tiny && !widens;
  if (is_one_block_) return;

  bool packs_a = widens;
  bool packs_b = widens;
  if (is_plain_) {
    packs_b |= m >= 8;
  } else {
    packs_a |= !product.a.suits_blas() || (!product.a.is_row_major() && n >= 256);
    packs_b |= !product.b.suits_blas() || m >= 64;
  }
  tile_rows_ = even_block(m, 512, 8);
  tile_columns_ = narrows ? even_block(n, 1536, kColumnUnit) : n;
  depth_ = even_block(k, is_plain_ ? 128 : 384, 16);
  width_ = even_block(tile_columns_, 384, kColumnUnit);

  const auto bytes = [&](int64_t rows, int64_t columns) {
    return rows * padded_stride(columns, compute_size_) * compute_size_;
  };
  a_bytes_ = packs_a ? bytes(tile_rows_, depth_) : 0;
  b_bytes_ = packs_b ? bytes(depth_, width_) : 0;
  c_bytes_ = narrows ? bytes(tile_rows_, tile_columns_) : 0;
}

void Gemm::run(const Product& part, const void* a, const void* b, void* c,
               std::byte* scratch) const {
  if (is_one_block_) return plain_product(part, a, b, c, false);
  const int64_t result_size = c_bytes_ > 0 ? element_size_ : compute_size_;
  for (int64_t row = 0; row < part.m(); row += tile_rows_) {
    for (int64_t column = 0; column < part.n(); column += tile_columns_) {
      Product tile = part.resized(std::min(tile_rows_, part.m() - row), part.k(),
                                  std::min(tile_columns_, part.n() - column));
      const auto* tile_a = static_cast<const std::byte*>(a) + part.a.offset(row, 0) * element_size_;
      const auto* tile_b =
          static_cast<const std::byte*>(b) + part.b.offset(0, column) * element_size_;
      auto* tile_c = static_cast<std::byte*>(c) + part.c().offset(row, column) * result_size;
      if (c_bytes_ == 0) {
        run_tile(tile, tile_a, tile_b, tile_c, scratch);
        continue;
      }
      std::byte* sums = scratch + a_bytes_ + b_bytes_;
      tile.result_stride = padded_stride(tile.n(), compute_size_);
      run_tile(tile, tile_a, tile_b, sums, scratch);
      narrow_panel(part.result_dtype, reinterpret_cast<const float*>(sums), tile.c(), tile_c,
                   part.result_stride);
    }
  }
}

// Writes c in the compute dtype.
void Gemm::run_tile(const Product& tile, const std::byte* a, const std::byte* b, std::byte* c,
                    std::byte* scratch) const {
  const auto pack = [&](const std::byte* in, Matrix& matrix, std::byte* out) {
    const int64_t stride = padded_stride(matrix.columns, compute_size_);
    pack_panel(tile.dtype, in, matrix, out, stride);
    matrix = {matrix.rows, matrix.columns, stride, 1};
    return out;
  };
  if (tile.k() == 0) {
    for (int64_t row = 0; row < tile.m(); ++row) {
      std::memset(c + row * tile.result_stride * compute_size_, 0, tile.n() * compute_size_);
    }
  }
  Product block{compute_dtype_, compute_dtype_, {}, {}, tile.result_stride};
  for (int64_t k = 0; k < tile.k(); k += depth_) {
    block.a = tile.a.resized(tile.m(), std::min(depth_, tile.k() - k));
    const std::byte* block_a = a + tile.a.offset(0, k) * element_size_;
    if (a_bytes_ > 0) block_a = pack(block_a, block.a, scratch);
    for (int64_t column = 0; column < tile.n(); column += width_) {
      block.b = tile.b.resized(block.k(), std::min(width_, tile.n() - column));
      const std::byte* block_b = b + tile.b.offset(k, column) * element_size_;
      if (b_bytes_ > 0) block_b = pack(block_b, block.b, scratch + a_bytes_);
      std::byte* block_c = c + column * compute_size_;
      if (is_plain_) {
        plain_product(block, block_a, block_b, block_c, k > 0);
      } else {
        onednn::sgemm(block, reinterpret_cast<const float*>(block_a),
                      reinterpret_cast<const float*>(block_b), reinterpret_cast<float*>(block_c),
                      k > 0);
      }
    }
  }
}

}  // namespace shardwise::cpu
