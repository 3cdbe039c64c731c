#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "backends/cpu/kernels/attention/problem.h"
#include "backends/cpu/kernels/attention/scores.h"
#include "backends/cpu/kernels/linalg/onednn.h"

// What the forward and backward kernels share. Both go through the scores a tile at a time, so
// their scratch does not grow with the sequence. A *band* of query blocks is packed once and stays
// in the cache while each block of keys is packed and multiplied with all of them. Blocks are
// padded to one size, so that oneDNN generates code for each product only once.
namespace shardwise::cpu::attention {

struct Tiling {
  // `copies` is how many arrays with a row of q's or v's width the kernel keeps per query.
  Tiling(const Problem& problem, int64_t copies);

  // The sides of tiles, padded.
  int64_t queries;
  int64_t keys;
  int64_t width;
  int64_t value_width;

  std::vector<Block> query_blocks;
  std::vector<Block> key_blocks;  // their indices rise
  int64_t band_blocks;

  // The blocks of keys that the causal rule and the window leave for any of these queries.
  std::span<const Block> keys_for(const Problem& problem, std::span<const Block> band) const;
};

// Lays out a thread's scratch. Without any memory, it only measures.
class TileArena {
 public:
  explicit TileArena(std::byte* scratch = nullptr) : scratch_(scratch) {}

  // Reserves `count` consecutive tiles, and returns the first.
  Tile take(int64_t rows, int64_t columns, int64_t count = 1);

  std::byte* rest() const { return scratch_ + bytes_; }
  int64_t bytes() const { return bytes_; }

 private:
  std::byte* scratch_;
  int64_t bytes_ = 0;
};

inline Tile nth(Tile first, int64_t n) {
  return {first.data + n * first.size(), first.rows, first.columns};
}

void fill(Tile tile, float value);

// Copies some rows of a matrix to a tile, as its rows or as its columns, and pads it with zeros.
void load_rows(const float* in, const Matrix& matrix, Range rows, Tile tile);
void load_as_columns(const float* in, const Matrix& matrix, Range rows, Tile tile);

// These copy a tile back, into a dense matrix with rows of `width`.
void store_rows(Tile tile, float* out, int64_t width, Range rows);
void store_from_columns(Tile tile, float* out, int64_t width, Range rows);

// c = a b, or c += a b, on tiles of these sizes. Only one thread may use it at a time.
class TileProduct {
 public:
  TileProduct(int64_t m, int64_t k, int64_t n, bool accumulate);

  int64_t scratch_bytes() const { return primitive_ ? primitive_->scratch_bytes() : 0; }
  void run(Tile a, Tile b, Tile c, std::byte* scratch) const;

 private:
  Product product_;
  bool accumulate_;
  onednn::PrimitivePtr primitive_;
};

// Computes tiles of scaled and masked scores. Only one thread may use it at a time.
class Scorer {
 public:
  struct Tiles {
    Tile k;  // keys by width
    Tile q;  // width by queries, scaled
    Tile mask;
    Tile scores;
  };

  explicit Scorer(const Tiling& tiling);

  int64_t scratch_bytes() const { return product_.scratch_bytes(); }

  // Returns false if none of the queries sees any of the keys. It is quick, so it does not read a
  // mask that has a row for each query.
  static bool may_see(const Problem& problem, const Head& head, const Block& queries,
                      const Block& keys);

  // Takes blocks that pass `may_see`. Returns false, with nothing computed, if the mask hides all.
  bool run(const Problem& problem, const Head& head, const Block& queries, const Block& keys,
           const Tiles& tiles, std::byte* scratch) const;

 private:
  const ScoreMath& math_ = score_math();
  TileProduct product_;
};

}  // namespace shardwise::cpu::attention
