#pragma once

#include <cstdint>

#include "shardwise/dtype.h"

namespace shardwise::cpu {

// The sizes of a matrix, and its strides in elements, which may be anything.
struct Matrix {
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t row_stride = 0;
  int64_t column_stride = 0;

  static Matrix dense(int64_t rows, int64_t columns) { return {rows, columns, columns, 1}; }

  Matrix transposed() const { return {columns, rows, column_stride, row_stride}; }
  Matrix resized(int64_t new_rows, int64_t new_columns) const {
    return {new_rows, new_columns, row_stride, column_stride};
  }
  int64_t offset(int64_t row, int64_t column) const {
    return row * row_stride + column * column_stride;
  }

  bool is_row_major() const {
    return (columns == 1 || column_stride == 1) && (rows == 1 || row_stride >= columns);
  }
  bool is_column_major() const { return transposed().is_row_major(); }

  // Whether BLAS can take it as it is, and with which stride.
  bool suits_blas() const { return is_row_major() || is_column_major(); }
  int64_t leading_dimension() const {
    if (is_row_major()) return rows == 1 ? columns : row_stride;
    return columns == 1 ? rows : column_stride;
  }
};

// c = a b, where c is row-major.
struct Product {
  DType dtype = DType::Float32;
  DType result_dtype = DType::Float32;  // the same, or float32 for a 16-bit float
  Matrix a;
  Matrix b;
  int64_t result_stride = 0;  // between rows

  int64_t m() const { return a.rows; }
  int64_t k() const { return a.columns; }
  int64_t n() const { return b.columns; }
  Matrix c() const { return {m(), n(), result_stride, 1}; }

  // The product of a block of a and a block of b.
  Product resized(int64_t new_m, int64_t new_k, int64_t new_n) const {
    return {dtype, result_dtype, a.resized(new_m, new_k), b.resized(new_k, new_n), result_stride};
  }
};

}  // namespace shardwise::cpu
