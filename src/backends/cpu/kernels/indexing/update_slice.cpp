#include <optional>

#include "backends/cpu/kernels/kernels.h"
#include "backends/cpu/kernels/nest.h"
#include "runtime/strided_copy.h"

namespace shardwise::cpu {
namespace {

class UpdateSliceKernel final : public Kernel {
 public:
  explicit UpdateSliceKernel(const Binding& binding) : threads_(binding.threads) {
    const LocalView& result = binding.results[0];
    const Ints result_strides = dense_strides(extents(result.box), size_of(result.dtype));
    int64_t covered = 0;
    for (size_t operand = 1; operand < binding.operands.size(); ++operand) {
      covered += add_piece(binding, operand, result_strides);
    }
    if (covered < element_count(result.box)) {
      base_.emplace(result_strides, in_bytes(binding.operands[0].strides, result.dtype),
                    extents(result.box), size_of(result.dtype));
    }
  }

  void run(const Call& call) const override {
    std::byte* result = call.results[0];
    if (base_ && result != call.operands[0]) {
      base_->run(result, call.operands[0], call.thread, threads_);
      if (threads_ > 1) call.team.barrier();
    }
    for (const Piece& piece : pieces_) {
      piece.copy.run(result + piece.result_offset, call.operands[piece.operand], call.thread,
                     threads_);
    }
  }

 private:
  struct Piece {
    size_t operand = 0;
    int64_t result_offset = 0;
    StridedCopy copy;
  };

  // Returns how many elements it writes.
  int64_t add_piece(const Binding& binding, size_t operand, const Ints& result_strides) {
    const LocalView& piece = binding.operands[operand];
    const int64_t count = element_count(piece.box);
    if (count == 0) return 0;
    const size_t rank = piece.box.size();
    const int64_t* starts = binding.node().attrs.ints("starts").data() + (operand - 1) * rank;
    const int64_t* steps = binding.node().attrs.ints("steps").data() + (operand - 1) * rank;
    int64_t offset = 0;
    Ints strides(rank);
    for (size_t dim = 0; dim < rank; ++dim) {
      const int64_t first = starts[dim] + piece.box[dim].begin * steps[dim];
      offset += (first - binding.results[0].box[dim].begin) * result_strides[dim];
      // The step of a lone element may be too large to multiply.
      strides[dim] = (piece.box[dim].size() > 1 ? steps[dim] : 1) * result_strides[dim];
    }
    pieces_.push_back({operand, offset,
                       StridedCopy(strides, in_bytes(piece.strides, piece.dtype),
                                   extents(piece.box), size_of(piece.dtype))});
    return count;
  }

  int threads_;
  std::optional<StridedCopy> base_;  // unless the pieces hide all of it
  std::vector<Piece> pieces_;
};

}  // namespace

KernelPtr bind_update_slice(const Binding& binding) {
  return std::make_unique<UpdateSliceKernel>(binding);
}

}  // namespace shardwise::cpu
