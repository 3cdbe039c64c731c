#include <algorithm>
#include <array>
#include <utility>

#include "backends/cpu/kernels/conv/direct.h"
#include "backends/cpu/kernels/conv/piece.h"
#include "backends/cpu/kernels/kernels.h"
#include "backends/cpu/kernels/nest.h"
#include "base/dtype.h"
#include "base/error.h"
#include "ir/ops.h"
#include "runtime/strided_copy.h"

namespace shardwise::cpu {
namespace {

constexpr size_t kResult = 2;

// Dense strides for (batch, group, channel, spatial...), with group and channel innermost.
Ints channels_last_strides(Shape shape) {
  std::rotate(shape.begin() + 1, shape.begin() + 3, shape.end());
  Ints strides = dense_strides(shape);
  std::rotate(strides.begin() + 1, strides.end() - 2, strides.end());
  return strides;
}

bool has_strides(const ConvPiece::Array& array, const Ints& strides) {
  for (size_t dim = 0; dim < strides.size(); ++dim) {
    if (array.shape[dim] > 1 && array.strides[dim] != strides[dim]) return false;
  }
  return true;
}

// One thread's box of the result.
class Share {
 public:
  Share(const Binding& binding, const Box& box)
      : dtype_(binding.results[0].dtype), piece_(cut_conv_piece(binding, box)) {
    if (piece_ && dtype_ == DType::Float32) primitive_ = onednn::convolution(piece_->convolution);
    if (primitive_) plan_staging();
    if (!primitive_ || !piece_->fills_result) {
      const LocalView& result = binding.results[0];
      const Ints strides = in_bytes(result.strides, dtype_);
      clear_ = StridedCopy(strides, Ints(box.size(), 0), extents(box), size_of(dtype_));
      clear_offset_ = offset_within(result.box, strides, box);
    }
  }

  int64_t scratch_bytes() const {
    return primitive_ ? staging_bytes_ + primitive_->scratch_bytes() : 0;
  }

  void run(const Call& call) const {
    constexpr std::array<std::byte, sizeof(double)> kZero{};
    clear_.run(call.results[0] + clear_offset_, kZero.data());
    if (primitive_) {
      run_primitive(call);
    } else if (piece_) {
      add_direct_conv(*piece_, dtype_, call.operands[0], call.operands[1], call.results[0]);
    }
  }

 private:
  // For an array that is not laid out as oneDNN wants it.
  struct Staging {
    int64_t offset = 0;
    StridedCopy copy;
  };

  void plan_staging() {
    const size_t weights = roles_of(piece_->convolution.pass).w;
    for (size_t i = 0; i < staging_.size(); ++i) {
      const ConvPiece::Array& array = piece_->arrays[i];
      const Ints wanted =
          i == weights ? dense_strides(array.shape) : channels_last_strides(array.shape);
      if (has_strides(array, wanted)) continue;
      Ints to = in_bytes(wanted, dtype_);
      Ints from = in_bytes(array.strides, dtype_);
      if (i == kResult) std::swap(to, from);
      staging_[i] = {staging_bytes_, StridedCopy(to, from, array.shape, size_of(dtype_))};
      staging_bytes_ += whole_lines(element_count(array.shape) * size_of(dtype_));
    }
  }

  const std::byte* staged_operand(const Call& call, size_t i) const {
    const std::byte* operand = call.operands[i] + piece_->arrays[i].offset * size_of(dtype_);
    if (!staging_[i]) return operand;
    staging_[i]->copy.run(call.scratch + staging_[i]->offset, operand);
    return call.scratch + staging_[i]->offset;
  }

  void run_primitive(const Call& call) const {
    std::byte* result = call.results[0] + piece_->arrays[kResult].offset * size_of(dtype_);
    const auto& staging = staging_[kResult];
    std::byte* written = staging ? call.scratch + staging->offset : result;
    primitive_->run(staged_operand(call, 0), staged_operand(call, 1), written,
                    call.scratch + staging_bytes_);
    if (staging) staging->copy.run(result, written);
  }

  DType dtype_;
  std::optional<ConvPiece> piece_;
  onednn::PrimitivePtr primitive_;
  std::array<std::optional<Staging>, 3> staging_;
  int64_t staging_bytes_ = 0;
  StridedCopy clear_;
  int64_t clear_offset_ = 0;
};

class ConvKernel final : public Kernel {
 public:
  explicit ConvKernel(const Binding& binding) {
    ensure(!is_half(binding.results[0].dtype), "a convolution accumulates in a 16-bit float");
    // Threads divide the batch, the channels or the first spatial dimension, but not the kernel.
    const size_t dims = binding.node().is(ir::ops::conv_weight_grad) ? 3 : 4;
    for (int thread = 0; thread < binding.threads; ++thread) {
      shares_.emplace_back(binding,
                           share_of(binding.results[0].box, dims, thread, binding.threads));
    }
  }

  int64_t scratch_bytes() const override {
    int64_t bytes = 0;
    for (const Share& share : shares_) bytes = std::max(bytes, share.scratch_bytes());
    return bytes;
  }

  void run(const Call& call) const override { shares_[call.thread].run(call); }

 private:
  std::vector<Share> shares_;
};

}  // namespace

KernelPtr bind_conv(const Binding& binding) { return std::make_unique<ConvKernel>(binding); }

}  // namespace shardwise::cpu
