#include "backends/cpu/kernels/linalg/gemm.h"

#include <algorithm>
#include <cstring>

#include "backends/cpu/kernels/linalg/few_rows.h"
#include "backends/cpu/kernels/linalg/onednn.h"
#include "backends/cpu/kernels/linalg/panel.h"
#include "backends/cpu/kernels/linalg/plain_product.h"
#include "backends/cpu/threads/work_stealing.h"
#include "base/dtype.h"
#include "base/shape.h"

namespace shardwise::cpu {
namespace {

using Blocking = Gemm::Blocking;
using Routine = Gemm::Routine;

// oneDNN's kernels cover 48 columns at a time with AVX-512, and 24 with AVX2.
constexpr int64_t kColumnUnit = 48;

constexpr int64_t kFewRows = 8;

// A panel with fewer multiplications is done before another core could fetch its operands.
constexpr int64_t kWorthStealing = int64_t{4} << 20;

bool is_tiny(const Product& p) {
  const int64_t multiplies = p.b.column_stride == 1 ? 4096 : 1024;
  return !is_half(p.dtype) && p.m() * p.n() <= multiplies / std::max<int64_t>(p.k(), 1);
}

// Packing a column-major b for only some rows takes as long as multiplying it. As the first factor
// it streams from memory while the arithmetic goes on.
bool is_faster_transposed(const Product& p) {
  return p.dtype == DType::Float32 && p.m() > kFewRows && p.m() <= 192 && p.n() >= 4 * p.m() &&
         p.k() >= 128 && !p.b.is_row_major() && p.b.is_column_major();
}

Product transposed(const Product& p) {
  return {p.dtype, p.result_dtype, p.b.transposed(), p.a.transposed(), p.result_stride};
}

// Rows that start in few of the cache's sets evict each other, and those a page apart are not
// prefetched.
bool has_awkward_stride(const Matrix& matrix) {
  const int64_t bytes = matrix.leading_dimension() * int64_t{sizeof(float)};
  return bytes >= 4096 || bytes % 2048 == 0;
}

// The sizes keep a panel of b under 400 KiB, for an L2 cache of 512 KiB or more. They also keep
// sgemm on its path that packs nothing: the other takes buffers from the heap, and is no faster.
Blocking blocking_for(const Product& p) {
  const bool widens = is_half(p.dtype);
  if (accumulator_of(p.dtype) != DType::Float32) {
    const bool packs_a = !p.a.is_row_major() && p.n() >= 32;
    return {Routine::Plain, 96, 1536, 256, 192, packs_a, p.m() >= kFewRows};
  }
  const bool b_streams = p.b.is_row_major() && !widens;
  if (p.m() <= (b_streams ? 3 : kFewRows) && p.b.suits_blas()) {
    return {Routine::FewRows, kFewRows, 3072, 4096, 3072, widens || !p.a.is_row_major(), false};
  }
  const bool packs_a = widens || !p.a.suits_blas() || (!p.a.is_row_major() && p.n() >= 96);
  if (b_streams && p.m() < 96 && p.n() > 192) {
    // Over shallow panels, sgemm fetches b from memory while it multiplies.
    const bool is_thin = p.m() <= 16;
    return {Routine::Sgemm, 96, 3072, is_thin ? 32 : 64, is_thin ? 3072 : 384, packs_a, false};
  }
  // As in a weight's gradient, many rows pay for packing a b whose stride is only a little awkward.
  const bool is_reused = packs_a && p.m() >= 384 && p.b.leading_dimension() % 256 == 0;
  if (b_streams && !has_awkward_stride(p.b) && !is_reused) {
    return {Routine::Sgemm, 768, 3072, 256, 384, packs_a, false};
  }
  const int64_t depth = packs_a ? 256 : p.n() <= 96 ? 768 : 384;
  return {Routine::Sgemm, 768, 1536, depth, 192, packs_a, true};
}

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
      compute_size_(size_of(compute_dtype_)),
      is_tiny_(is_tiny(product)),
      transposes_(is_faster_transposed(product)) {
  if (is_tiny_) return;
  const Product p = transposes_ ? transposed(product) : product;
  Blocking& b = blocking_ = blocking_for(p);
  b.tile_rows = even_block(p.m(), b.tile_rows, 8);
  b.tile_columns = even_block(p.n(), b.tile_columns, b.width);
  b.depth = even_block(p.k(), b.depth, 16);
  b.width = even_block(b.tile_columns, b.width, kColumnUnit);

  const auto bytes = [&](int64_t rows, int64_t columns) {
    return rows * padded_stride(columns, compute_size_) * compute_size_;
  };
  a_bytes_ = b.packs_a ? bytes(b.tile_rows, b.depth) : 0;
  b_bytes_ = b.packs_b ? bytes(b.depth, b.width) : 0;
  c_bytes_ = transposes_ || is_half(p.result_dtype) ? bytes(b.tile_rows, b.tile_columns) : 0;
}

// The largest blocks of blocking_for. A result that is computed transposed has few columns.
int64_t Gemm::most_scratch_bytes(DType result_dtype) {
  const auto bytes = [](int64_t columns) {
    return 768 * padded_stride(columns, sizeof(float)) * int64_t{sizeof(float)};
  };
  return bytes(256) + bytes(192) + bytes(is_half(result_dtype) ? 1536 : 192);
}

void Gemm::run(const Product& part, const void* a, const void* b, void* c, std::byte* scratch,
               Offer* offer) const {
  if (is_tiny_) return plain_product(part, a, b, c, false);
  run_tiles(transposes_ ? transposed(part) : part,
            static_cast<const std::byte*>(transposes_ ? b : a),
            static_cast<const std::byte*>(transposes_ ? a : b), static_cast<std::byte*>(c), scratch,
            offer);
}

bool Gemm::can_add() const {
  constexpr int64_t kWholeDepth = 256;  // sgemm may cut a longer sum itself
  return !is_tiny_ && c_bytes_ == 0 && blocking_.routine == Routine::Sgemm && product_.k() > 0 &&
         product_.k() <= std::min(blocking_.depth, kWholeDepth);
}

void Gemm::run_tiles(const Product& p, const std::byte* a, const std::byte* b, std::byte* c,
                     std::byte* scratch, Offer* offer, bool adds) const {
  const int64_t result_size = size_of(p.result_dtype);
  for (int64_t row = 0; row < p.m(); row += blocking_.tile_rows) {
    for (int64_t column = 0; column < p.n(); column += blocking_.tile_columns) {
      Product tile = p.resized(std::min(blocking_.tile_rows, p.m() - row), p.k(),
                               std::min(blocking_.tile_columns, p.n() - column));
      const int64_t at = transposes_ ? p.c().offset(column, row) : p.c().offset(row, column);
      std::byte* result = c + at * result_size;
      std::byte* sums = c_bytes_ > 0 ? scratch + a_bytes_ + b_bytes_ : result;
      if (c_bytes_ > 0) tile.result_stride = padded_stride(tile.n(), compute_size_);
      run_tile(tile, a + p.a.offset(row, 0) * element_size_,
               b + p.b.offset(0, column) * element_size_, sums, scratch, offer, adds);
      if (transposes_) {
        pack_panel(compute_dtype_, sums, tile.c().transposed(), result, p.result_stride);
      } else if (c_bytes_ > 0) {
        narrow_panel(p.result_dtype, reinterpret_cast<const float*>(sums), tile.c(), result,
                     p.result_stride);
      }
    }
  }
}

// Writes c in the compute dtype.
void Gemm::run_tile(const Product& tile, const std::byte* a, const std::byte* b, std::byte* c,
                    std::byte* scratch, Offer* offer, bool adds) const {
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
  Product block = tile;
  for (int64_t k = 0; k < tile.k(); k += blocking_.depth) {
    block.a = tile.a.resized(tile.m(), std::min(blocking_.depth, tile.k() - k));
    const std::byte* block_a = a + tile.a.offset(0, k) * element_size_;
    if (blocking_.packs_a) block_a = pack(block_a, block.a, scratch);
    const auto multiply_panel = [&](int index, std::byte* own_scratch) {
      const int64_t column = index * blocking_.width;
      Product panel = block;
      panel.b = tile.b.resized(block.k(), std::min(blocking_.width, tile.n() - column));
      const std::byte* panel_b = b + tile.b.offset(k, column) * element_size_;
      if (blocking_.packs_b) panel_b = pack(panel_b, panel.b, own_scratch + a_bytes_);
      multiply(panel, block_a, panel_b, c + column * compute_size_, adds || k > 0);
    };
    const auto panels = static_cast<int>(ceil_div(tile.n(), blocking_.width));
    if (offer != nullptr && panels > 1 &&
        block.m() * block.k() * blocking_.width >= kWorthStealing) {
      offer->run(panels, scratch, multiply_panel);
    } else {
      for (int index = 0; index < panels; ++index) multiply_panel(index, scratch);
    }
  }
}

void Gemm::multiply(const Product& block, const void* a, const void* b, void* c,
                    bool accumulate) const {
  switch (blocking_.routine) {
    case Routine::Sgemm:
      return onednn::sgemm(block, static_cast<const float*>(a), static_cast<const float*>(b),
                           static_cast<float*>(c), accumulate);
    case Routine::FewRows:
      return few_rows_product(block, static_cast<const float*>(a), b, static_cast<float*>(c),
                              accumulate);
    case Routine::Plain:
      return plain_product(block, a, b, c, accumulate);
  }
}

}  // namespace shardwise::cpu
