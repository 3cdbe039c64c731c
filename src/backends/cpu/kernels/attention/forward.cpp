#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>

#include "backends/cpu/kernels/attention/tiling.h"

namespace shardwise::cpu::attention {
namespace {

// A thread's scratch. Each of the first four members points to the first of a band's tiles.
struct Workspace {
  Workspace(const Tiling& t, std::byte* scratch)
      : arena(scratch),
        q(arena.take(t.width, t.queries, t.band_blocks)),
        sums(arena.take(t.value_width, t.queries, t.band_blocks)),
        largest(arena.take(1, t.queries, t.band_blocks)),
        total(arena.take(1, t.queries, t.band_blocks)),
        k(arena.take(t.keys, t.width)),
        v(arena.take(t.value_width, t.keys)),
        mask(arena.take(t.keys, t.queries)),
        scores(arena.take(t.keys, t.queries)) {}

  TileArena arena;
  Tile q, sums, largest, total;
  Tile k, v, mask, scores;
};

class ForwardKernel final : public Kernel {
 public:
  explicit ForwardKernel(const Binding& binding) : problem_(binding), tiling_(problem_, 2) {
    for (int thread = 0; thread < binding.threads; ++thread) products_.emplace_back(tiling_);
    divide_work(binding.threads);
  }

  int64_t scratch_bytes() const override {
    const Products& products = products_.front();
    return Workspace(tiling_, nullptr).arena.bytes() +
           std::max(products.scorer.scratch_bytes(), products.weigh.scratch_bytes());
  }

  void run(const Call& call) const override {
    const Workspace space(tiling_, call.scratch);
    const int64_t end = first_blocks_[call.thread + 1];
    const std::span<const Block> blocks = tiling_.query_blocks;
    for (int64_t next = first_blocks_[call.thread]; next < end;) {
      const int64_t block = next % std::ssize(blocks);
      const int64_t count = std::min({tiling_.band_blocks, std::ssize(blocks) - block, end - next});
      run_band(call, space, next / std::ssize(blocks), blocks.subspan(block, count));
      next += count;
    }
  }

 private:
  struct Products {
    explicit Products(const Tiling& t) : scorer(t), weigh(t.value_width, t.keys, t.queries, true) {}

    Scorer scorer;
    TileProduct weigh;
  };

  // Gives each thread a run of query blocks, counted over all heads, so that the threads see about
  // equally many keys.
  void divide_work(int threads) {
    Ints costs_before = {0};
    for (const Block& block : tiling_.query_blocks) {
      const int64_t seen = std::ssize(tiling_.keys_for(problem_, {&block, 1})) * tiling_.keys;
      costs_before.push_back(costs_before.back() + seen + kTileUnit);
    }
    const int64_t blocks = std::ssize(tiling_.query_blocks);
    const int64_t per_head = std::max<int64_t>(costs_before.back(), 1);
    const Range all = {0, problem_.head_count() * per_head};
    for (int thread = 0; thread < threads; ++thread) {
      const int64_t start = fair_share(all, thread, threads).begin;
      const auto block =
          std::lower_bound(costs_before.begin(), costs_before.end(), start % per_head);
      first_blocks_.push_back(start / per_head * blocks + (block - costs_before.begin()));
    }
    first_blocks_.push_back(problem_.head_count() * blocks);
  }

  void run_band(const Call& call, const Workspace& space, int64_t number,
                std::span<const Block> band) const {
    const Head head = problem_.head(call, number);
    const Products& products = products_[call.thread];
    for (int64_t i = 0; i < std::ssize(band); ++i) {
      load_as_columns(head.q, problem_.q.matrix, band[i].rows, nth(space.q, i));
      math_.scale(nth(space.q, i), problem_.scale);
      fill(nth(space.sums, i), 0);
      fill(nth(space.total, i), 0);
      fill(nth(space.largest, i), -std::numeric_limits<float>::infinity());
    }

    for (const Block& keys : tiling_.keys_for(problem_, band)) {
      bool is_loaded = false;
      for (int64_t i = 0; i < std::ssize(band); ++i) {
        if (!Scorer::may_see(problem_, head, band[i], keys)) continue;
        if (!std::exchange(is_loaded, true)) {
          load_rows(head.k, problem_.k.matrix, keys.rows, space.k);
          load_as_columns(head.v, problem_.v.matrix, keys.rows, space.v);
        }
        const Scorer::Tiles tiles = {space.k, nth(space.q, i), space.mask, space.scores};
        if (!products.scorer.run(problem_, head, band[i], keys, tiles, space.arena.rest())) {
          continue;
        }
        math_.absorb(space.scores, nth(space.largest, i).data, nth(space.total, i).data,
                     nth(space.sums, i));
        if (problem_.dropout) {
          math_.draw(space.mask, head.draws_for(band[i], keys), *problem_.dropout);
          math_.multiply(space.scores, space.mask.data);
        }
        products.weigh.run(space.v, space.scores, nth(space.sums, i), space.arena.rest());
      }
    }

    float* out = call.result<float>(0) + number * problem_.queries() * problem_.value_width();
    float* logsumexp = call.result<float>(1) + number * problem_.queries();
    for (int64_t i = 0; i < std::ssize(band); ++i) {
      const Range rows = band[i].rows;
      float* largest = space.scores.data;
      std::copy_n(nth(space.largest, i).data, rows.size(), largest);
      math_.finish(nth(space.sums, i), nth(space.largest, i).data, nth(space.total, i).data);
      store_from_columns(nth(space.sums, i), out, problem_.value_width(), rows);
      store_from_columns(nth(space.largest, i), logsumexp, 1, rows);
      for (int64_t j = 0; problem_.gives_totals && j < rows.size(); ++j) {
        const float total = nth(space.total, i).data[j];
        call.result<float>(2)[number * problem_.queries() + rows.begin + j] =
            total == 0 ? 0 : total * std::exp(largest[j] - logsumexp[rows.begin + j]);
      }
    }
  }

  const ScoreMath& math_ = score_math();
  Problem problem_;
  Tiling tiling_;
  std::vector<Products> products_;  // by thread
  Ints first_blocks_;               // by thread, then the end
};

}  // namespace

KernelPtr bind_forward(const Binding& binding) { return std::make_unique<ForwardKernel>(binding); }

}  // namespace shardwise::cpu::attention
