#pragma once

#include <optional>
#include <vector>

#include "backends/cpu/kernels/linalg/onednn.h"
#include "backends/cpu/kernels/linalg/operands.h"

namespace shardwise::cpu {

// Products whose rows, or whose depth, change from run to run, on oneDNN's matmul, which has code
// for one shape at a time. It is how a grouped product reaches the processor's bfloat16
// instructions. The length that varies is covered by powers of two, each with a primitive that is
// made beforehand. A Gemm does what fits no primitive. It serves one thread at a time.
//
//   300 rows are rows [0, 256), and then rows [236, 300).
//   A depth of 300 is 256 and 32, and then 12 that are copied in front of zeros.
class VaryingMatmul {
 public:
  enum class Varies : uint8_t { Rows, Depth };

  static constexpr int64_t kShortest = 32;

  // `largest` has the most that the length can be. If the depth varies, a is column-major and b is
  // row-major. Gives nothing for other strides, for thin matrices, and where oneDNN has no code.
  static std::optional<VaryingMatmul> make(const Product& largest, Varies varies);

  int64_t scratch_bytes() const;

  // Threads that share a product should cut its rows at multiples of this.
  int64_t row_unit() const { return varies_ == Varies::Rows ? kShortest : tile_rows_; }

  // `operands` are a block of the largest product, with any value of the length that varies.
  void run(const Operands& operands, std::byte* scratch) const;

 private:
  VaryingMatmul(const Product& largest, Varies varies);

  Product piece(int64_t length) const;
  Product padded_rest() const;
  void cover_rows(const Operands& tile, std::byte* scratch) const;
  void cover_depth(const Operands& tile, std::byte* scratch) const;

  Product largest_;
  Varies varies_;
  int64_t tile_rows_;  // if the depth varies
  int64_t tile_columns_;
  std::vector<onednn::PrimitivePtr> pieces_;  // number i is for a length of kShortest << i
  onednn::PrimitivePtr padded_rest_;          // if the depth varies
  int64_t own_bytes_ = 0;                     // of the scratch, before what primitives take
};

}  // namespace shardwise::cpu
