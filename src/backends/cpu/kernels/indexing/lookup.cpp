#include "backends/cpu/kernels/indexing/lookup.h"

#include <algorithm>
#include <array>

namespace shardwise::cpu {
namespace {

constexpr size_t kValues = 0;
constexpr size_t kTable = 1;
constexpr size_t kIndices = 2;

// Indices are resolved this many at a time, so that the loads that follow can overlap.
constexpr int64_t kBatch = 256;

}  // namespace

Lookup::Lookup(const Binding& binding, const LocalView& table, const Box& table_box,
               const LocalView& values, size_t first_index)
    : first_index_(first_index),
      clamps_(binding.node().attrs.text("bounds") == "clamp"),
      reports_(binding.node().attrs.text("bounds") == "fail") {
  const Ints& table_dims = binding.node().attrs.ints("table_dims");
  const Ints& index_dims = binding.node().attrs.ints("index_dims");
  const size_t arrays = kIndices + binding.operands.size() - first_index;
  const Ints table_strides = in_bytes(table.strides, table.dtype);

  Box walked = values.box;
  Nest nest(walked.size(), Axis{1, Ints(arrays, 0)});
  origins_.assign(arrays, 0);
  origins_[kTable] = offset_within(table.box, table_strides, table_box);
  for (size_t dim = 0; dim < table_dims.size(); ++dim) {
    if (table_dims[dim] < 0) {
      keys_.push_back({table.shape[dim], table_box[dim], table_strides[dim]});
    } else {
      walked[table_dims[dim]] = table_box[dim];
      nest[table_dims[dim]].strides[kTable] = table_strides[dim];
    }
  }
  for (size_t key = 0; key < keys_.size(); ++key) {
    const Ints strides = in_bytes(binding.operands[first_index + key].strides, DType::Int64);
    for (size_t dim = 0; dim < index_dims.size(); ++dim) {
      nest[index_dims[dim]].strides[kIndices + key] = strides[dim];
    }
  }
  for (size_t dim = 0; dim < nest.size(); ++dim) {
    Axis& axis = nest[dim];
    axis.extent = walked[dim].size();
    axis.strides[kValues] = values.strides[dim] * size_of(values.dtype);
    for (size_t array = 0; array < arrays; ++array) {
      const int64_t skipped = walked[dim].begin - values.box[dim].begin;
      if (array != kTable) origins_[array] += skipped * axis.strides[array];
    }
  }
  outer_ = merged(nest);
  inner_ = take_innermost(outer_, arrays);
  rows_share_indices_ = std::all_of(inner_.strides.begin() + kIndices, inner_.strides.end(),
                                    [](int64_t stride) { return stride == 0; });
}

// The table offsets of `count` values, from step `first` of the inner loop.
void Lookup::find(const Call& call, const int64_t* offsets, int64_t first, int64_t count,
                  int64_t* table_offsets, bool& reported) const {
  for (int64_t i = 0; i < count; ++i) {
    table_offsets[i] = offsets[kTable] + (first + i) * inner_.strides[kTable];
  }
  for (size_t k = 0; k < keys_.size(); ++k) {
    const Key key = keys_[k];
    const int64_t stride = inner_.strides[kIndices + k];
    const std::byte* indices = call.operands[first_index_ + k] + offsets[kIndices + k];
    for (int64_t i = 0; i < count; ++i) {
      int64_t index = *reinterpret_cast<const int64_t*>(indices + (first + i) * stride);
      if (index < 0 || index >= key.length) {
        if (reports_ && !reported) call.team.report_bad_index(index, key.length);
        reported = true;
        if (clamps_) index = index < 0 ? 0 : key.length - 1;
      }
      const bool held = index >= key.held.begin && index < key.held.end;
      table_offsets[i] = held && table_offsets[i] != kAbsent
                             ? table_offsets[i] + (index - key.held.begin) * key.stride
                             : kAbsent;
    }
  }
}

void Lookup::run(const Call& call, const Action& action, std::byte* out, const std::byte* in,
                 int part, int parts) const {
  const Range share = fair_share({0, step_count(outer_) * inner_.extent}, part, parts);
  const int64_t value_stride = inner_.strides[kValues];
  std::array<int64_t, kIndices + kMaxRank> offsets;
  std::array<int64_t, kBatch> table_offsets;
  bool reported = false;
  for (int64_t done = share.begin; done < share.end;) {
    std::copy(origins_.begin(), origins_.end(), offsets.begin());
    add_offsets(outer_, done / inner_.extent, offsets.data());
    const int64_t first = done % inner_.extent;
    const int64_t value_offset = offsets[kValues] + first * value_stride;
    int64_t count = std::min(inner_.extent - first, share.end - done);
    if (rows_share_indices_) {
      find(call, offsets.data(), first, 1, table_offsets.data(), reported);
      action.row(out, in,
                 {count, value_offset, value_stride, table_offsets[0], inner_.strides[kTable]});
    } else {
      count = std::min(count, kBatch);
      find(call, offsets.data(), first, count, table_offsets.data(), reported);
      action.scattered(out, in, {count, value_offset, value_stride, table_offsets.data()});
    }
    done += count;
  }
}

}  // namespace shardwise::cpu
