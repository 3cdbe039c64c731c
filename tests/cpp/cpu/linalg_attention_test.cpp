#include <gtest/gtest.h>

#include <cmath>
#include <limits>
#include <optional>

#include "kernel_harness.h"

namespace shardwise::cpu::harness {
namespace {

constexpr double kHidden = -std::numeric_limits<double>::infinity();
constexpr double kTolerance = 2e-5;

struct Sizes {
  int64_t batch, kv_heads, group, queries, keys, width, value_width;
};

// Attention and its gradient by the definition, on some of the batch, heads and queries.
class Reference {
 public:
  Reference(Bench& bench, const Sizes& s, bool causal, bool masked)
      : bench_(bench),
        s_(s),
        causal_(causal),
        scale_(1 / std::sqrt(static_cast<double>(s.width + 1))),
        q_(random(shape(s.queries, s.width))),
        k_(random({s.batch, s.kv_heads, s.keys, s.width})),
        v_(random({s.batch, s.kv_heads, s.keys, s.value_width})),
        dout_(random(shape(s.queries, s.value_width))),
        out_(DType::Float32, dout_.shape),
        logsumexp_(DType::Float32, {s.batch, s.kv_heads * s.group, s.queries}),
        dq_(DType::Float32, q_.shape),
        dk_(DType::Float32, shape(s.keys, s.width)),
        dv_(DType::Float32, shape(s.keys, s.value_width)) {
    if (masked) make_mask();
  }

  void check(const Box& rows) {
    for_each_index(rows, [&](const Ints& row) { attend(row[0], row[1], row[2]); });
    const Range kv_heads = rows[1].empty()
                               ? Range{}
                               : Range{rows[1].begin / s_.group, ceil_div(rows[1].end, s_.group)};
    const auto by_query = [&](const Array& a) {
      return Part{a, {rows[0], rows[1], rows[2], {0, a.shape[3]}}};
    };
    const auto by_key = [&](const Array& a, Range heads) {
      return Part{a, {rows[0], heads, {0, s_.keys}, {0, a.shape[3]}}};
    };
    const ir::Attrs attrs = {{"scale", scale_}, {"causal", int64_t{causal_}}};
    std::vector<Part> forward = {by_query(q_), by_key(k_, kv_heads), by_key(v_, kv_heads)};
    std::vector<Part> backward = {forward[0],     forward[1],         forward[2],
                                  by_query(out_), {logsumexp_, rows}, by_query(dout_)};
    if (mask_) {
      forward.push_back(by_query(*mask_));
      backward.push_back(by_query(*mask_));
    }
    bench_.check(ir::ops::attention, attrs, forward, {by_query(out_), {logsumexp_, rows}},
                 kTolerance);
    bench_.check(ir::ops::attention_grad, attrs.with("per_query_head", int64_t{1}), backward,
                 {by_query(dq_), by_key(dk_, rows[1]), by_key(dv_, rows[1])}, kTolerance);
    if (rows[1].begin % s_.group != 0 || rows[1].end % s_.group != 0) return;
    const Array dk = summed_over_groups(dk_);
    const Array dv = summed_over_groups(dv_);
    bench_.check(ir::ops::attention_grad, attrs.with("per_query_head", int64_t{0}), backward,
                 {by_query(dq_), by_key(dk, kv_heads), by_key(dv, kv_heads)}, kTolerance);
  }

  void check_all() { check(whole_box(logsumexp_.shape)); }
  void check_some() { check(bench_.part_of(logsumexp_.shape)); }

 private:
  Shape shape(int64_t rows, int64_t columns) const {
    return {s_.batch, s_.kv_heads * s_.group, rows, columns};
  }

  Array summed_over_groups(Array terms) const {
    Array sums(DType::Float32, {s_.batch, s_.kv_heads, s_.keys, terms.shape[3]});
    for_each_index(whole_box(terms.shape), [&](const Ints& index) {
      sums[{index[0], index[1] / s_.group, index[2], index[3]}] += terms[index];
    });
    return sums;
  }

  Array random(const Shape& shape) {
    Array array = bench_.integers(DType::Float32, shape, -24, 24);
    for (double& value : array.values) value /= 16;
    return array;
  }

  // Hides single scores, which may be all of a row, and both ends of the keys.
  void make_mask() {
    mask_ = random(shape(s_.queries, s_.keys));
    const Range window = bench_.part_of(s_.keys);
    for_each_index(whole_box(mask_->shape), [&](const Ints& index) {
      double& value = (*mask_)[index];
      if (value < -1 || index[3] < window.begin || index[3] >= window.end) value = kHidden;
    });
  }

  static double* row(Array& array, int64_t batch, int64_t head, int64_t index) {
    const Shape& shape = array.shape;
    return array.values.data() + ((batch * shape[1] + head) * shape[2] + index) * shape[3];
  }

  static double dot(const double* a, const double* b, int64_t count) {
    double sum = 0;
    for (int64_t i = 0; i < count; ++i) sum += a[i] * b[i];
    return sum;
  }

  static void add(double* to, double factor, const double* from, int64_t count) {
    for (int64_t i = 0; i < count; ++i) to[i] += factor * from[i];
  }

  void attend(int64_t b, int64_t h, int64_t i) {
    const int64_t kv = h / s_.group;
    std::vector<double> p(s_.keys);
    double total = 0;
    for (int64_t j = 0; j < s_.keys; ++j) {
      if (causal_ && j > i + s_.keys - s_.queries) break;
      const double score = scale_ * dot(row(q_, b, h, i), row(k_, b, kv, j), s_.width);
      p[j] = std::exp(score + (mask_ ? row(*mask_, b, h, i)[j] : 0));
      total += p[j];
    }
    logsumexp_[{b, h, i}] = std::log(total);
    if (total == 0) return;
    for (int64_t j = 0; j < s_.keys; ++j) {
      add(row(out_, b, h, i), p[j] /= total, row(v_, b, kv, j), s_.value_width);
    }
    const double* dout = row(dout_, b, h, i);
    const double mean = dot(dout, row(out_, b, h, i), s_.value_width);
    for (int64_t j = 0; j < s_.keys; ++j) {
      const double dscore = scale_ * p[j] * (dot(dout, row(v_, b, kv, j), s_.value_width) - mean);
      add(row(dq_, b, h, i), dscore, row(k_, b, kv, j), s_.width);
      add(row(dk_, b, h, j), dscore, row(q_, b, h, i), s_.width);
      add(row(dv_, b, h, j), p[j], dout, s_.value_width);
    }
  }

  Bench& bench_;
  Sizes s_;
  bool causal_;
  double scale_;
  Array q_, k_, v_, dout_, out_, logsumexp_, dq_, dk_, dv_;
  std::optional<Array> mask_;
};

TEST(Attention, PartsOfRandomProblems) {
  for (int seed = 0; seed < 150; ++seed) {
    SCOPED_TRACE(seed);
    Bench bench(seed);
    const Sizes sizes = {bench.between(1, 2),
                         bench.between(1, 2),
                         bench.between(1, 3),
                         bench.between(1, bench.one_in(3) ? 4 : 140),
                         bench.between(1, bench.one_in(3) ? 10 : 200),
                         bench.pick<int64_t>({1, 7, 16, 40}),
                         bench.pick<int64_t>({3, 32})};
    Reference(bench, sizes, seed % 2 == 0, seed % 3 == 0).check_some();
  }
}

TEST(Attention, SeveralBandsOfQueriesAndLongBlocksOfKeys) {
  Bench bench(0);
  Reference(bench, {1, 1, 1, 1150, 1100, 64, 60}, true, false).check_all();
  Reference(bench, {1, 1, 1, 400, 70, 200, 200}, false, true).check_all();
}

TEST(Attention, EmptyDimensions) {
  Bench bench(0);
  for (const int64_t queries : {0, 1, 20}) {
    Reference(bench, {1, 1, 2, queries, 0, 4, 4}, false, false).check_all();
    Reference(bench, {1, 1, 2, queries, 5, 0, 4}, false, false).check_all();
    Reference(bench, {1, 1, 2, queries, 5, 4, 0}, true, true).check_all();
  }
}

TEST(Attention, HugeScoresDoNotOverflowAndNaNIsKept) {
  for (const int64_t queries : {2, 40}) {
    Bench bench(0);
    Array q(DType::Float32, {1, 1, queries, 1});
    Array k(DType::Float32, {1, 1, 100, 1});
    Array out = q;
    Array logsumexp(DType::Float32, {1, 1, queries});
    for (int64_t j = 0; j < 100; ++j) k.values[j] = static_cast<double>(j);
    q.values.assign(queries, 1000);
    out.values.assign(queries, 99);
    logsumexp.values.assign(queries, 99000);
    q.values[1] = out.values[1] = logsumexp.values[1] = std::nan("");
    const auto whole = [](const Array& array) { return Part{array, whole_box(array.shape)}; };
    bench.check(ir::ops::attention, {{"scale", 1.0}, {"causal", int64_t{0}}},
                {whole(q), whole(k), whole(k)}, {whole(out), whole(logsumexp)});
  }
}

}  // namespace
}  // namespace shardwise::cpu::harness
