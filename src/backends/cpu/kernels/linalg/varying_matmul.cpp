#include "backends/cpu/kernels/linalg/varying_matmul.h"

#include <algorithm>
#include <cstring>

#include "backends/cpu/kernels/linalg/panel.h"
#include "backends/cpu/kernels/nest.h"
#include "base/dtype.h"

namespace shardwise::cpu {
namespace {

constexpr int64_t kLongest = 512;
constexpr int64_t kMostPrimitiveScratch = int64_t{8} << 20;

// The side of a tile: one that divides `length` if that is not too small.
int64_t tile_side(int64_t length, int64_t most) {
  for (int64_t side = std::min(length, most); side >= most / 4; --side) {
    if (length % side == 0) return side;
  }
  return std::min(length, most / 2);
}

// Copies `count` rows, and fills up to kShortest with zeros.
void pad_rows(std::byte* out, const std::byte* in, int64_t count, int64_t row_bytes,
              int64_t stride_bytes) {
  for (int64_t row = 0; row < count; ++row) {
    std::memcpy(out + row * row_bytes, in + row * stride_bytes, row_bytes);
  }
  std::memset(out + count * row_bytes, 0, (VaryingMatmul::kShortest - count) * row_bytes);
}

}  // namespace

VaryingMatmul::VaryingMatmul(const Product& largest, Varies varies)
    : largest_(largest),
      varies_(varies),
      tile_rows_(tile_side(largest.m(), 256)),
      tile_columns_(tile_side(largest.n(), 512)) {}

std::optional<VaryingMatmul> VaryingMatmul::make(const Product& largest, Varies varies) {
  const bool has_fit_strides = varies == Varies::Rows
                                   ? largest.a.is_row_major() && largest.b.suits_blas()
                                   : largest.a.is_column_major() && largest.b.is_row_major();
  if (!has_fit_strides || std::min({largest.m(), largest.k(), largest.n()}) < kShortest) {
    return std::nullopt;
  }
  VaryingMatmul made(largest, varies);
  const auto is_usable = [](const onednn::PrimitivePtr& primitive) {
    return primitive && primitive->scratch_bytes() <= kMostPrimitiveScratch;
  };
  const int64_t most = std::min(varies == Varies::Rows ? largest.m() : largest.k(), kLongest);
  for (int64_t length = kShortest; length <= most; length *= 2) {
    made.pieces_.push_back(onednn::matmul(made.piece(length), varies == Varies::Depth));
    if (!is_usable(made.pieces_.back())) return std::nullopt;
  }
  if (varies == Varies::Rows) return made;
  made.padded_rest_ = onednn::matmul(made.padded_rest(), true);
  if (!is_usable(made.padded_rest_)) return std::nullopt;
  made.own_bytes_ =
      whole_lines(made.tile_rows_ * made.tile_columns_ * int64_t{sizeof(float)} +
                  kShortest * (made.tile_rows_ + made.tile_columns_) * size_of(largest.dtype));
  return made;
}

// Pieces of the depth are added up in a dense float32 tile.
Product VaryingMatmul::piece(int64_t length) const {
  if (varies_ == Varies::Rows) return largest_.resized(length, largest_.k(), tile_columns_);
  Product product = largest_.resized(tile_rows_, length, tile_columns_);
  product.result_dtype = DType::Float32;
  product.result_stride = tile_columns_;
  return product;
}

Product VaryingMatmul::padded_rest() const {
  Product product = piece(kShortest);
  product.a = Matrix::dense(kShortest, tile_rows_).transposed();
  product.b = Matrix::dense(kShortest, tile_columns_);
  return product;
}

int64_t VaryingMatmul::scratch_bytes() const {
  int64_t most = padded_rest_ ? padded_rest_->scratch_bytes() : 0;
  for (const onednn::PrimitivePtr& piece : pieces_) most = std::max(most, piece->scratch_bytes());
  return std::max(own_bytes_ + most, Gemm::most_scratch_bytes(largest_.result_dtype));
}

void VaryingMatmul::run(const Operands& operands, std::byte* scratch) const {
  const Product& p = operands.product;
  const bool rows_vary = varies_ == Varies::Rows;
  if ((rows_vary ? p.m() : p.k()) < kShortest) return operands.multiply(scratch);
  const int64_t height = rows_vary ? p.m() : tile_rows_;
  const int64_t rows = p.m() / height * height;
  const int64_t columns = p.n() / tile_columns_ * tile_columns_;
  for (int64_t row = 0; row < rows; row += height) {
    for (int64_t column = 0; column < columns; column += tile_columns_) {
      const Operands tile = operands.block({row, row + height}, {column, column + tile_columns_});
      rows_vary ? cover_rows(tile, scratch) : cover_depth(tile, scratch);
    }
  }
  operands.block({0, rows}, {columns, p.n()}).multiply(scratch);
  operands.block({rows, p.m()}, {0, p.n()}).multiply(scratch);
}

// The last piece reaches back over fewer than kShortest rows that are done.
void VaryingMatmul::cover_rows(const Operands& tile, std::byte* scratch) const {
  const int64_t rows = tile.product.m();
  for (int64_t done = 0; done < rows;) {
    size_t i = pieces_.size() - 1;
    while ((kShortest << i) > std::min(rows, rows - done + kShortest - 1)) --i;
    done = std::min(done + (kShortest << i), rows);
    const Operands part = tile.block({done - (kShortest << i), done}, {0, tile_columns_});
    pieces_[i]->run(part.a, part.b, part.c, scratch);
  }
}

void VaryingMatmul::cover_depth(const Operands& tile, std::byte* scratch) const {
  const Product& p = tile.product;
  const int64_t size = size_of(p.dtype);
  const int64_t a_stride = p.a.column_stride * size;
  const int64_t b_stride = p.b.row_stride * size;
  const int64_t sum_bytes = tile_rows_ * tile_columns_ * int64_t{sizeof(float)};
  std::byte* sums = scratch;
  std::memset(sums, 0, sum_bytes);
  int64_t done = 0;
  for (size_t i = pieces_.size(); i-- > 0;) {
    for (; done + (kShortest << i) <= p.k(); done += kShortest << i) {
      pieces_[i]->run(tile.a + done * a_stride, tile.b + done * b_stride, sums,
                      scratch + own_bytes_);
    }
  }
  if (done < p.k()) {
    std::byte* a = sums + sum_bytes;
    std::byte* b = a + kShortest * tile_rows_ * size;
    pad_rows(a, tile.a + done * a_stride, p.k() - done, tile_rows_ * size, a_stride);
    pad_rows(b, tile.b + done * b_stride, p.k() - done, tile_columns_ * size, b_stride);
    padded_rest_->run(a, b, sums, scratch + own_bytes_);
  }
  const Matrix dense = Matrix::dense(tile_rows_, tile_columns_);
  if (is_half(p.result_dtype)) {
    narrow_panel(p.result_dtype, reinterpret_cast<const float*>(sums), dense, tile.c,
                 p.result_stride);
  } else {
    pack_panel(DType::Float32, sums, dense, tile.c, p.result_stride);
  }
}

}  // namespace shardwise::cpu
