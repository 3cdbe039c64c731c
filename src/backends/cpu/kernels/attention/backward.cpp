#include <algorithm>
#include <cmath>
#include <exception>
#include <limits>
#include <utility>

#include "backends/cpu/kernels/attention/tiling.h"

namespace shardwise::cpu::attention {
namespace {

// Past this size, rounding a logsumexp changes the probabilities by more than 1e-5.
constexpr float kLargestExactLogsumexp = 256;

// A thread's scratch. Each of the first seven members points to the first of a band's tiles. A name
// that ends in _t is the transpose of the operand or result.
struct Workspace {
  Workspace(const Tiling& t, std::byte* scratch)
      : arena(scratch),
        q(arena.take(t.queries, t.width, t.band_blocks)),
        q_t(arena.take(t.width, t.queries, t.band_blocks)),
        dq_t(arena.take(t.width, t.queries, t.band_blocks)),
        dout(arena.take(t.queries, t.value_width, t.band_blocks)),
        dout_t(arena.take(t.value_width, t.queries, t.band_blocks)),
        logsumexp(arena.take(1, t.queries, t.band_blocks)),
        dots(arena.take(1, t.queries, t.band_blocks)),
        out_t(arena.take(t.value_width, t.queries)),
        total(arena.take(1, t.queries)),
        k(arena.take(t.keys, t.width)),
        k_t(arena.take(t.width, t.keys)),
        dk(arena.take(t.keys, t.width)),
        v(arena.take(t.keys, t.value_width)),
        dv(arena.take(t.keys, t.value_width)),
        mask(arena.take(t.keys, t.queries)),
        scores(arena.take(t.keys, t.queries)),
        dscores(arena.take(t.keys, t.queries)) {}

  TileArena arena;
  Tile q, q_t, dq_t, dout, dout_t, logsumexp, dots;
  Tile out_t, total, k, k_t, dk, v, dv, mask, scores, dscores;
};

// Recomputes the probabilities from the logsumexp. A query head belongs to one thread. Where the
// heads of several threads add to one key head's gradients, the blocks of keys are dealt into as
// many stripes, and those threads take turns at them. So the order of all sums is fixed.
class BackwardKernel final : public Kernel {
 public:
  explicit BackwardKernel(const Binding& binding)
      : problem_(binding),
        out_(binding, 3),
        logsumexp_(binding, 4),
        dout_(binding, 5),
        tiling_(problem_, 5),
        sums_groups_(binding.results[1].shape[1] != binding.results[0].shape[1]) {
    for (int thread = 0; thread < binding.threads; ++thread) products_.emplace_back(tiling_);
    int64_t sharers = 1;
    for (int thread = 1; thread < binding.threads; ++thread) {
      const Range heads = heads_of(thread);
      if (heads.empty()) break;
      const int64_t first = gradient_head(heads.begin);
      const bool is_shared = gradient_head(heads.begin - 1) == first;
      stripes_ = std::max(stripes_, is_shared ? ++sharers : 1);
      if (!is_shared || gradient_head(heads.end - 1) != first) sharers = 1;
    }
  }

  int64_t scratch_bytes() const override {
    const Products& p = products_.front();
    return Workspace(tiling_, nullptr).arena.bytes() +
           std::max({p.scorer.scratch_bytes(), p.dscores.scratch_bytes(), p.dq.scratch_bytes(),
                     p.dk.scratch_bytes(), p.dv.scratch_bytes()});
  }

  void run(const Call& call) const override {
    const Workspace space(tiling_, call.scratch);
    const Range heads = heads_of(call.thread);
    std::exception_ptr error;
    for (int64_t turn = 0; turn < stripes_; ++turn) {
      if (stripes_ > 1 && turn == 0) {
        for (int64_t number = heads.begin; number < heads.end; ++number)
          clear_if_first(call, number);
      }
      if (stripes_ > 1) call.team.barrier();
      try {
        for (int64_t number = heads.begin; !error && number < heads.end; ++number) {
          if (stripes_ == 1) clear_if_first(call, number);
          run_head(call, space, number, turn);
        }
      } catch (...) {
        error = std::current_exception();
      }
    }
    if (error) std::rethrow_exception(error);
  }

 private:
  struct Products {
    explicit Products(const Tiling& t)
        : scorer(t),
          dscores(t.keys, t.value_width, t.queries, false),
          dq(t.width, t.keys, t.queries, true),
          dk(t.keys, t.queries, t.width, true),
          dv(t.keys, t.queries, t.value_width, true) {}

    Scorer scorer;
    TileProduct dscores, dq, dk, dv;
  };

  struct Gradients {
    float* dq;
    float* dk;
    float* dv;
  };

  Range heads_of(int thread) const {
    return fair_share({0, problem_.head_count()}, thread, std::ssize(products_));
  }

  // The head of dk and dv that a query head adds to.
  int64_t gradient_head(int64_t number) const {
    return sums_groups_ ? problem_.key_head(number) : number;
  }

  Gradients gradients_of(const Call& call, int64_t number) const {
    const int64_t first_key = gradient_head(number) * problem_.keys();
    return {call.result<float>(0) + number * problem_.queries() * problem_.width(),
            call.result<float>(1) + first_key * problem_.width(),
            call.result<float>(2) + first_key * problem_.value_width()};
  }

  // Zeroes the head of dk and dv that this query head is the first to add to.
  void clear_if_first(const Call& call, int64_t number) const {
    if (number > 0 && gradient_head(number - 1) == gradient_head(number)) return;
    const Gradients gradients = gradients_of(call, number);
    std::fill_n(gradients.dk, problem_.keys() * problem_.width(), 0.0F);
    std::fill_n(gradients.dv, problem_.keys() * problem_.value_width(), 0.0F);
  }

  void run_head(const Call& call, const Workspace& space, int64_t number, int64_t turn) const {
    const Head head = problem_.head(call, number);
    const Gradients gradients = gradients_of(call, number);
    const Matrix dq = Matrix::dense(problem_.queries(), problem_.width());
    for (std::span<const Block> rest = tiling_.query_blocks; !rest.empty();) {
      const auto band = rest.first(std::min(tiling_.band_blocks, std::ssize(rest)));
      rest = rest.subspan(band.size());
      load_band(call, space, head, band);
      for (int64_t i = 0; i < std::ssize(band); ++i) {
        load_as_columns(gradients.dq, dq, turn > 0 ? band[i].rows : Range{}, nth(space.dq_t, i));
      }
      for (const Block& keys : tiling_.keys_for(problem_, band)) {
        if ((&keys - tiling_.key_blocks.data()) % stripes_ != (call.thread + turn) % stripes_)
          continue;
        run_keys(products_[call.thread], space, head, band, keys, gradients);
      }
      for (int64_t i = 0; i < std::ssize(band); ++i) {
        store_from_columns(nth(space.dq_t, i), gradients.dq, problem_.width(), band[i].rows);
      }
    }
  }

  void load_band(const Call& call, const Workspace& space, const Head& head,
                 std::span<const Block> band) const {
    const float* out = out_.at(call, head.batch, head.index);
    const float* dout = dout_.at(call, head.batch, head.index);
    const float* logsumexp = logsumexp_.at(call, head.batch, head.index);
    for (int64_t i = 0; i < std::ssize(band); ++i) {
      const Range queries = band[i].rows;
      load_rows(head.q, problem_.q.matrix, queries, nth(space.q, i));
      transpose(nth(space.q, i), nth(space.q_t, i));
      math_.scale(nth(space.q_t, i), problem_.scale);
      load_rows(dout, dout_.matrix, queries, nth(space.dout, i));
      transpose(nth(space.dout, i), nth(space.dout_t, i));
      load_as_columns(logsumexp, logsumexp_.matrix, queries, nth(space.logsumexp, i));
      if (!problem_.visibility.is_partial && is_coarse(nth(space.logsumexp, i))) {
        renormalize(call, space, head, i, band[i]);
      }
      load_as_columns(out, out_.matrix, queries, space.out_t);
      math_.column_dots(space.out_t, nth(space.dout_t, i).data, nth(space.dots, i).data);
    }
  }

  static bool is_coarse(Tile logsumexp) {
    return std::any_of(logsumexp.data, logsumexp.data + logsumexp.size(), [](float x) {
      return std::isfinite(x) && std::abs(x) > kLargestExactLogsumexp;
    });
  }

  // Mends rows whose logsumexp has lost the sum to rounding, as when a mask of -1e9 hides every
  // key. The largest score takes its place, and dout, in which all gradients are linear, is divided
  // by the sum.
  void renormalize(const Call& call, const Workspace& space, const Head& head, int64_t i,
                   const Block& queries) const {
    const Tile largest = nth(space.logsumexp, i);
    fill(largest, -std::numeric_limits<float>::infinity());
    fill(space.total, 0);
    const Scorer& scorer = products_[call.thread].scorer;
    const Scorer::Tiles tiles = {space.k, nth(space.q_t, i), space.mask, space.scores};
    for (const Block& keys : tiling_.keys_for(problem_, {&queries, 1})) {
      if (!Scorer::may_see(problem_, head, queries, keys)) continue;
      load_rows(head.k, problem_.k.matrix, keys.rows, space.k);
      if (!scorer.run(problem_, head, queries, keys, tiles, space.arena.rest())) continue;
      math_.absorb(space.scores, largest.data, space.total.data, {});
    }
    const Tile unused = nth(space.dots, i);
    fill(unused, 0);
    math_.finish(nth(space.dout_t, i), unused.data, space.total.data);
    transpose(nth(space.dout_t, i), nth(space.dout, i));
  }

  // Adds one block of keys to the band's dq, and the band to that block of dk and dv.
  void run_keys(const Products& products, const Workspace& space, const Head& head,
                std::span<const Block> band, const Block& keys, const Gradients& gradients) const {
    const Matrix dk = Matrix::dense(problem_.keys(), problem_.width());
    const Matrix dv = Matrix::dense(problem_.keys(), problem_.value_width());
    bool is_loaded = false;
    for (int64_t i = 0; i < std::ssize(band); ++i) {
      if (!Scorer::may_see(problem_, head, band[i], keys)) continue;
      if (!std::exchange(is_loaded, true)) {
        load_rows(head.k, problem_.k.matrix, keys.rows, space.k);
        transpose(space.k, space.k_t);
        load_rows(head.v, problem_.v.matrix, keys.rows, space.v);
        load_rows(gradients.dk, dk, keys.rows, space.dk);
        load_rows(gradients.dv, dv, keys.rows, space.dv);
      }
      run_tile(products, space, head, i, band[i], keys);
    }
    if (!is_loaded) return;
    store_rows(space.dk, gradients.dk, dk.columns, keys.rows);
    store_rows(space.dv, gradients.dv, dv.columns, keys.rows);
  }

  // A padded query has a dout of zero, and so adds nothing.
  void run_tile(const Products& products, const Workspace& space, const Head& head, int64_t i,
                const Block& queries, const Block& keys) const {
    std::byte* scratch = space.arena.rest();
    const Scorer::Tiles tiles = {space.k, nth(space.q_t, i), space.mask, space.scores};
    if (!products.scorer.run(problem_, head, queries, keys, tiles, scratch)) return;
    products.dscores.run(space.v, nth(space.dout_t, i), space.dscores, scratch);
    if (problem_.dropout) {
      math_.draw(space.mask, head.draws_for(queries, keys), *problem_.dropout);
      math_.multiply(space.dscores, space.mask.data);
    }
    math_.differentiate(space.scores, space.dscores.data, nth(space.logsumexp, i).data,
                        nth(space.dots, i).data, problem_.scale);
    if (problem_.dropout) math_.multiply(space.scores, space.mask.data);
    products.dv.run(space.scores, nth(space.dout, i), space.dv, scratch);
    products.dk.run(space.dscores, nth(space.q, i), space.dk, scratch);
    products.dq.run(space.k_t, space.dscores, nth(space.dq_t, i), scratch);
  }

  static void transpose(Tile from, Tile to) {
    load_as_columns(from.data, Matrix::dense(from.rows, from.columns), {0, from.rows}, to);
  }

  const ScoreMath& math_ = score_math();
  Problem problem_;
  PerHead out_;
  PerHead logsumexp_;
  PerHead dout_;
  Tiling tiling_;
  bool sums_groups_;
  int64_t stripes_ = 1;
  std::vector<Products> products_;  // by thread
};

}  // namespace

KernelPtr bind_backward(const Binding& binding) {
  return std::make_unique<BackwardKernel>(binding);
}

}  // namespace shardwise::cpu::attention
