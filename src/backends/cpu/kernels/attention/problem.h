#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "backends/cpu/kernels/attention/scores.h"
#include "backends/cpu/kernels/kernel.h"
#include "backends/cpu/kernels/linalg/matrix.h"
#include "ir/attention.h"

namespace shardwise::cpu::attention {

// An array of (batch, heads, rows[, columns]), as one matrix per head.
struct PerHead {
  size_t operand = 0;
  int64_t batch_stride = 0;
  int64_t head_stride = 0;
  Matrix matrix;

  PerHead() = default;
  PerHead(const Binding& binding, size_t operand);

  const float* at(const Call& call, int64_t batch, int64_t head) const {
    return call.operand<float>(operand) + batch * batch_stride + head * head_stride;
  }
};

// The segments of one row of the batch.
struct Segments {
  const int64_t* first = nullptr;
  int64_t stride = 0;

  int64_t operator[](int64_t row) const { return first[row * stride]; }
};

// Some consecutive queries or keys, which also have consecutive original indices.
using Block = ir::Run;

// Where one head finds its operands.
struct Head {
  int64_t batch = 0;
  int64_t index = 0;
  const float* q = nullptr;
  const float* k = nullptr;
  const float* v = nullptr;
  const float* mask = nullptr;
  Segments query_segments;
  Segments key_segments;
  Draws draws;  // of all its original queries and keys

  Draws draws_for(const Block& queries, const Block& keys) const {
    return {draws.key, draws.first + keys.indices.begin + queries.indices.begin * draws.stride,
            draws.stride};
  }
};

// One device's part of an attention or of its gradient. Heads and rows count from the start of
// its box.
class Problem {
 public:
  explicit Problem(const Binding& binding);

  int64_t head_count() const { return batch_ * heads_; }  // over the whole batch
  int64_t queries() const { return q.matrix.rows; }
  int64_t keys() const { return k.matrix.rows; }
  int64_t width() const { return q.matrix.columns; }
  int64_t value_width() const { return v.matrix.columns; }

  Head head(const Call& call, int64_t number) const;

  // The number of the key head that a head uses, likewise over the whole batch.
  int64_t key_head(int64_t number) const;

  // Where the mask's entry for a query's row and a key's original index is.
  int64_t mask_offset(int64_t row, int64_t key) const {
    return mask->matrix.offset(row, key - first_mask_column_);
  }

  ir::Visibility visibility;
  std::vector<ir::Run> query_runs;
  std::vector<ir::Run> key_runs;
  PerHead q;
  PerHead k;
  PerHead v;
  std::optional<PerHead> mask;
  float scale;
  std::optional<double> dropout;
  bool gives_totals = false;  // the third result of a forward node

 private:
  int64_t batch_;
  int64_t heads_;
  int64_t kv_heads_;
  int64_t first_head_;
  int64_t first_kv_head_;
  int64_t group_;  // query heads per kv head
  int64_t first_mask_column_ = 0;
  int64_t first_row_;  // of the batch
  int64_t all_heads_;
  ir::AttentionOperands at_;
  int64_t row_number_stride_ = 0;
  Ints query_segment_strides_;
  Ints key_segment_strides_;
};

// The three kernels. The first is for a few queries, as when decoding.
KernelPtr bind_row_by_row(const Binding& binding);
KernelPtr bind_forward(const Binding& binding);
KernelPtr bind_backward(const Binding& binding);

}  // namespace shardwise::cpu::attention
