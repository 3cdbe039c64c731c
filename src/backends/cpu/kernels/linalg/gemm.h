#pragma once

#include <cstddef>
#include <cstdint>

#include "backends/cpu/kernels/linalg/matrix.h"

namespace shardwise::cpu {

// One matrix product on one thread, of any dtype and strides. It is cut into blocks that fit the
// cache, and each goes to oneDNN, or to plain_product; a block that lies badly for them is packed
// into scratch first. Planning takes only arithmetic.
class Gemm {
 public:
  explicit Gemm(const Product& product);

  int64_t scratch_bytes() const { return a_bytes_ + b_bytes_ + c_bytes_; }

  void run(const void* a, const void* b, void* c, std::byte* scratch) const {
    run(product_, a, b, c, scratch);
  }

  // The same for `part`, which is the product resized to something no larger.
  void run(const Product& part, const void* a, const void* b, void* c, std::byte* scratch) const;

 private:
  void run_tile(const Product& tile, const std::byte* a, const std::byte* b, std::byte* c,
                std::byte* scratch) const;

  Product product_;
  DType compute_dtype_;
  int64_t element_size_;
  int64_t compute_size_;
  bool is_plain_ = false;
  bool is_one_block_ = false;

  // The result is cut into tiles. Within one, a is taken `depth_` columns at a time, and b in
  // panels of `depth_` by `width_`.
  int64_t tile_rows_ = 0;
  int64_t tile_columns_ = 0;
  int64_t depth_ = 0;
  int64_t width_ = 0;

  // Zero for what is used in place.
  int64_t a_bytes_ = 0;
  int64_t b_bytes_ = 0;
  int64_t c_bytes_ = 0;
};

}  // namespace shardwise::cpu
