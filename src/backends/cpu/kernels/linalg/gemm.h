#pragma once

#include <cstddef>
#include <cstdint>

#include "backends/cpu/kernels/linalg/matrix.h"

namespace shardwise::cpu {

class Offer;

// One matrix product on one thread, of any dtype and strides. It is cut into blocks that fit the
// cache, and a block that lies badly for the routine that multiplies it is packed into scratch.
class Gemm {
 public:
  enum class Routine : uint8_t { Sgemm, FewRows, Plain };

  // The result is cut into tiles. Within one, a is taken `depth` columns at a time, and b in panels
  // of `depth` by `width`. All four are upper limits.
  struct Blocking {
    Routine routine = Routine::Sgemm;
    int64_t tile_rows = 0;
    int64_t tile_columns = 0;
    int64_t depth = 0;
    int64_t width = 0;
    bool packs_a = false;
    bool packs_b = false;
  };

  explicit Gemm(const Product& product);

  int64_t scratch_bytes() const { return a_bytes_ + b_bytes_ + c_bytes_; }

  // The most scratch that a product with such a result takes, whatever its sizes and strides.
  static int64_t most_scratch_bytes(DType result_dtype);

  // With an `offer`, other threads may multiply some of the panels.
  void run(const void* a, const void* b, void* c, std::byte* scratch,
           Offer* offer = nullptr) const {
    run(product_, a, b, c, scratch, offer);
  }

  // This one computes `part`, which is the product resized to something no larger.
  void run(const Product& part, const void* a, const void* b, void* c, std::byte* scratch,
           Offer* offer = nullptr) const;

  // Adds the product to c. It can if each sum is finished before it meets c, so that this rounds
  // as a separate addition would.
  bool can_add() const;
  void add(const std::byte* a, const std::byte* b, std::byte* c, std::byte* scratch,
           Offer* offer = nullptr) const {
    run_tiles(product_, a, b, c, scratch, offer, true);
  }

 private:
  void run_tiles(const Product& product, const std::byte* a, const std::byte* b, std::byte* c,
                 std::byte* scratch, Offer* offer, bool adds = false) const;
  void run_tile(const Product& tile, const std::byte* a, const std::byte* b, std::byte* c,
                std::byte* scratch, Offer* offer, bool adds) const;
  void multiply(const Product& block, const void* a, const void* b, void* c, bool accumulate) const;

  Product product_;
  DType compute_dtype_;
  int64_t element_size_;
  int64_t compute_size_;
  bool is_tiny_;
  bool transposes_;  // computes b' a' in scratch, and turns that round
  Blocking blocking_;

  // The scratch that each matrix takes, which is zero for one that is used in place.
  int64_t a_bytes_ = 0;
  int64_t b_bytes_ = 0;
  int64_t c_bytes_ = 0;
};

}  // namespace shardwise::cpu
