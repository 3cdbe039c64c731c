#pragma once

#include <cstddef>

#include "backends/cpu/kernels/linalg/gemm.h"
#include "mesh/box.h"

namespace shardwise::cpu {

// A product whose sizes are known only in a run, and the first elements of its matrices.
struct Operands {
  Product product;
  const std::byte* a = nullptr;
  const std::byte* b = nullptr;
  std::byte* c = nullptr;

  Operands block(const Range& rows, const Range& columns) const {
    const int64_t size = size_of(product.dtype);
    return {product.resized(rows.size(), product.k(), columns.size()),
            a + product.a.offset(rows.begin, 0) * size,
            b + product.b.offset(0, columns.begin) * size,
            c + product.c().offset(rows.begin, columns.begin) * size_of(product.result_dtype)};
  }

  // A Gemm generates no code and takes no memory, so one is made for each product.
  void multiply(std::byte* scratch) const {
    if (product.m() > 0 && product.n() > 0) Gemm(product).run(a, b, c, scratch);
  }
};

}  // namespace shardwise::cpu
