#include "backends/cpu/kernels/attention/problem.h"

#include <algorithm>

#include "backends/cpu/kernels/kernels.h"
#include "ir/ops.h"

namespace shardwise::cpu {
namespace attention {

PerHead::PerHead(const Binding& binding, size_t operand) : operand(operand) {
  const LocalView& view = binding.operands[operand];
  const bool has_columns = view.box.size() == 4;
  batch_stride = view.strides[0];
  head_stride = view.strides[1];
  matrix = {view.box[2].size(), has_columns ? view.box[3].size() : 1, view.strides[2],
            has_columns ? view.strides[3] : 1};
}

Problem::Problem(const Binding& binding)
    : visibility(binding.node().attrs, binding.operands[0].shape, binding.operands[1].shape),
      query_runs(visibility.queries.runs_in(binding.operands[0].box[2])),
      key_runs(visibility.keys.runs_in(binding.operands[1].box[2])),
      q(binding, 0),
      k(binding, 1),
      v(binding, 2),
      scale(static_cast<float>(binding.node().attrs.real("scale"))),
      at_(binding.graph, binding.node()) {
  gives_totals = binding.node().is(ir::ops::attention) && binding.results.size() == 3;
  if (at_.key) dropout = binding.node().attrs.real("dropout");
  if (at_.row_numbers) row_number_stride_ = binding.operands[*at_.row_numbers].strides[0];
  if (at_.mask) {
    mask.emplace(binding, *at_.mask);
    first_mask_column_ = binding.operands[*at_.mask].box[3].begin;
  }
  if (at_.segments) {
    query_segment_strides_ = binding.operands[*at_.segments].strides;
    key_segment_strides_ = binding.operands[*at_.segments + 1].strides;
  }
  const LocalView& queries = binding.operands[0];
  const LocalView& keys = binding.operands[1];
  batch_ = queries.box[0].size();
  first_row_ = queries.box[0].begin;
  heads_ = queries.box[1].size();
  all_heads_ = queries.shape[1];
  kv_heads_ = keys.box[1].size();
  first_head_ = queries.box[1].begin;
  first_kv_head_ = keys.box[1].begin;
  group_ = queries.shape[1] / std::max<int64_t>(keys.shape[1], 1);
}

int64_t Problem::key_head(int64_t number) const {
  return number / heads_ * kv_heads_ + (first_head_ + number % heads_) / group_ - first_kv_head_;
}

Head Problem::head(const Call& call, int64_t number) const {
  const int64_t batch = number / heads_;
  const int64_t index = number % heads_;
  const int64_t kv_index = key_head(index);
  Head head{batch,
            index,
            q.at(call, batch, index),
            k.at(call, batch, kv_index),
            v.at(call, batch, kv_index),
            mask ? mask->at(call, batch, index) : nullptr};
  if (at_.segments) {
    const auto row_of = [&](size_t operand, const Ints& strides) {
      return Segments{call.operand<int64_t>(operand) + batch * strides[0], strides[1]};
    };
    head.query_segments = row_of(*at_.segments, query_segment_strides_);
    head.key_segments = row_of(*at_.segments + 1, key_segment_strides_);
  }
  if (at_.key) {
    const uint64_t row = at_.row_numbers
                             ? call.operand<int64_t>(*at_.row_numbers)[batch * row_number_stride_]
                             : first_row_ + batch;
    const uint64_t keys = visibility.keys.original_length();
    const uint64_t matrix = row * all_heads_ + first_head_ + index;
    head.draws = {*call.operand<uint64_t>(*at_.key),
                  matrix * visibility.queries.original_length() * keys, keys};
  }
  return head;
}

}  // namespace attention

KernelPtr bind_attention(const Binding& binding) {
  if (binding.node().is(ir::ops::attention_grad)) return attention::bind_backward(binding);
  constexpr int64_t kFewQueries = 3;
  constexpr int64_t kMostKeys = 1 << 20;  // the row-by-row kernel keeps a score for each in scratch
  const ir::Visibility visibility(binding.node().attrs, binding.operands[0].shape,
                                  binding.operands[1].shape);
  const bool goes_by_rows = !ir::AttentionOperands(binding.graph, binding.node()).key &&
                            visibility.queries.is_original() && visibility.keys.is_original() &&
                            binding.operands[0].box[2].size() <= kFewQueries &&
                            binding.operands[1].box[2].size() <= kMostKeys;
  return goes_by_rows ? attention::bind_row_by_row(binding) : attention::bind_forward(binding);
}

}  // namespace shardwise::cpu
