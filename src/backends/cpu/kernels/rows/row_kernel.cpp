#include "backends/cpu/kernels/rows/row_kernel.h"

#include <algorithm>

namespace shardwise::cpu {
namespace {

// With fewer than this each, threads lose more by sharing data than they gain.
constexpr int64_t kElementsPerThread = 4096;

}  // namespace

RowKernel::RowKernel(const Binding& binding, std::initializer_list<size_t> weights) {
  const Box& box = binding.operands.front().box;
  const size_t last = box.size() - 1;
  width_ = box[last].size();
  for (size_t axis = 0; axis < last; ++axis) rows_ *= box[axis].size();
  workers_ = static_cast<int>(std::clamp<int64_t>(
      std::min(rows_, rows_ * width_ / kElementsPerThread), 1, binding.threads));

  for (size_t i = 0; i < binding.operands.size(); ++i) {
    const Ints& strides = binding.operands[i].strides;
    const bool is_weight = contains(weights, i);
    Operand& operand = operands_.emplace_back();
    for (size_t axis = 0; axis < last && !is_weight; ++axis) {
      operand.outer.push_back({box[axis].size(), {strides[axis]}});
    }
    operand.outer = merged(operand.outer);
    if (width_ > 1 && (is_weight || strides.size() == box.size()) && strides.back() != 1) {
      operand.stride = strides.back();
      operand.staging = staging_bytes_;
      staging_bytes_ += whole_lines(width_ * sizeof(float));
    }
  }
}

Range RowKernel::rows_of(const Call& call) const {
  return call.thread < workers_ ? fair_share({0, rows_}, call.thread, workers_) : Range{};
}

int64_t RowKernel::offset(size_t operand, int64_t index) const {
  int64_t total = 0;
  add_offsets(operands_[operand].outer, index, &total);
  return total;
}

const float* RowKernel::row(const Call& call, size_t operand, int64_t index) const {
  const float* first = call.operand<float>(operand) + offset(operand, index);
  const int64_t stride = operands_[operand].stride;
  if (stride == 1) return first;
  auto* staged = reinterpret_cast<float*>(call.scratch + operands_[operand].staging);
  for (int64_t i = 0; i < width_; ++i) staged[i] = first[i * stride];
  return staged;
}

const float* RowKernel::following_row(const Call& call, size_t operand, int64_t index) const {
  if (operands_[operand].stride != 1) {
    return reinterpret_cast<const float*>(call.scratch + operands_[operand].staging);
  }
  return call.operand<float>(operand) + offset(operand, std::min(index + 1, rows_ - 1));
}

}  // namespace shardwise::cpu
