#include <algorithm>
#include <cmath>
#include <limits>

#include "backends/cpu/kernels/attention/problem.h"
#include "backends/cpu/kernels/attention/scores.h"
#include "backends/cpu/kernels/linalg/gemm.h"
#include "backends/cpu/kernels/nest.h"

namespace shardwise::cpu::attention {
namespace {

constexpr float kHidden = -std::numeric_limits<float>::infinity();

Product row_times(const Matrix& row, const Matrix& matrix) {
  return {DType::Float32, DType::Float32, row.resized(1, matrix.rows), matrix, matrix.columns};
}

// Each query reads the keys and values where they lie: for so few queries, packing them would not
// pay.
class RowByRowKernel final : public Kernel {
 public:
  explicit RowByRowKernel(const Binding& binding)
      : problem_(binding),
        threads_(binding.threads),
        score_(row_times(problem_.q.matrix, problem_.k.matrix.transposed())),
        weigh_(row_times(Matrix::dense(1, problem_.keys()), problem_.v.matrix)),
        score_gemm_(score_),
        weigh_gemm_(weigh_),
        score_bytes_(whole_lines(problem_.keys() * int64_t{sizeof(float)})) {}

  int64_t scratch_bytes() const override {
    return score_bytes_ + std::max(score_gemm_.scratch_bytes(), weigh_gemm_.scratch_bytes());
  }

  void run(const Call& call) const override {
    const int64_t queries = problem_.queries();
    const Range share = fair_share({0, problem_.head_count() * queries}, call.thread, threads_);
    for (int64_t row = share.begin; row < share.end; ++row) {
      float* out = call.result<float>(0) + row * problem_.value_width();
      float* total = problem_.gives_totals ? call.result<float>(2) + row : nullptr;
      call.result<float>(1)[row] =
          attend(problem_.head(call, row / queries), row % queries, out, total, call.scratch);
    }
  }

 private:
  // Returns the logsumexp. `total` may be null.
  float attend(const Head& head, int64_t query, float* out, float* total,
               std::byte* scratch) const {
    const int64_t first_key = problem_.key_runs.empty() ? 0 : problem_.key_runs[0].indices.begin;
    const auto mask_at = [&](int64_t key) {
      return head.mask[problem_.mask_offset(query, first_key + key)];
    };
    const auto is_foreign = [&](int64_t key) {
      return head.key_segments.first != nullptr &&
             head.key_segments[key] != head.query_segments[query];
    };
    const auto is_hidden = [&](int64_t key) {
      return is_foreign(key) || (problem_.mask && mask_at(key) == kHidden);
    };
    // The unused end of a key-value cache is never read, nor is the start that a window has left.
    const int64_t index = problem_.query_runs[0].indices.begin + query;
    const Range seen = problem_.visibility.seen_by({index, index + 1});
    Range keys = {std::clamp<int64_t>(seen.begin - first_key, 0, problem_.keys()),
                  std::clamp<int64_t>(seen.end - first_key, 0, problem_.keys())};
    while (!keys.empty() && is_hidden(keys.end - 1)) --keys.end;
    while (!keys.empty() && is_hidden(keys.begin)) ++keys.begin;

    const Tile scores = {reinterpret_cast<float*>(scratch), ceil_div(keys.size(), kTileUnit),
                         kTileUnit};
    std::fill(scores.data + keys.size(), scores.data + scores.size(), 0.0F);
    score_gemm_.run(
        score_.resized(1, score_.k(), keys.size()), head.q + problem_.q.matrix.offset(query, 0),
        head.k + problem_.k.matrix.offset(keys.begin, 0), scores.data, scratch + score_bytes_);
    math_.scale(scores, problem_.scale);
    std::fill(scores.data + keys.size(), scores.data + scores.size(), kHidden);
    if (problem_.mask) {
      for (int64_t i = 0; i < keys.size(); ++i) scores.data[i] += mask_at(keys.begin + i);
    }
    for (int64_t i = 0; head.key_segments.first != nullptr && i < keys.size(); ++i) {
      if (is_foreign(keys.begin + i)) scores.data[i] = kHidden;
    }
    const float* best = total != nullptr && !keys.empty()
                            ? std::max_element(scores.data, scores.data + keys.size())
                            : &kHidden;
    const float largest = *best;
    const float logsumexp = math_.softmax(scores);
    if (total != nullptr) *total = largest == kHidden ? 0 : std::exp(largest - logsumexp) / *best;
    weigh_gemm_.run(weigh_.resized(1, keys.size(), weigh_.n()), scores.data,
                    head.v + problem_.v.matrix.offset(keys.begin, 0), out, scratch + score_bytes_);
    return logsumexp;
  }

  const ScoreMath& math_ = score_math();
  Problem problem_;
  int threads_;
  Product score_;
  Product weigh_;
  Gemm score_gemm_;
  Gemm weigh_gemm_;
  int64_t score_bytes_;
};

}  // namespace

KernelPtr bind_row_by_row(const Binding& binding) {
  return std::make_unique<RowByRowKernel>(binding);
}

}  // namespace shardwise::cpu::attention
