#pragma once

#include <cstdint>

// The vector arithmetic of attention.
namespace shardwise::cpu::attention {

// Both sides of a tile are multiples of this, so that no loop has a remainder.
constexpr int64_t kTileUnit = 16;

// A dense block with one *column* per query, aligned to 64 bytes. A softmax then runs down the
// columns, many queries to a vector, and never adds across lanes. "Per query" arrays are aligned
// likewise and as long as a row.
struct Tile {
  float* data = nullptr;
  int64_t rows = 0;
  int64_t columns = 0;

  int64_t size() const { return rows * columns; }
};

// The random numbers of a tile: that of row r and column c has the counter first + r + c * stride.
struct Draws {
  uint64_t key = 0;
  uint64_t first = 0;
  uint64_t stride = 0;
};

struct ScoreMath {
  void (*scale)(Tile tile, float factor);
  void (*add)(Tile tile, const float* other);
  void (*multiply)(Tile tile, const float* other);
  bool (*is_all_hidden)(Tile mask);

  // Writes what dropout multiplies each weight by.
  void (*draw)(Tile factors, Draws draws, double rate);

  // Applies the causal mask: in column c, the rows from min(horizon + c, rows) on become -inf.
  void (*hide)(Tile scores, int64_t horizon, int64_t rows);

  // One step of the online softmax. Turns scores into e^(score - largest so far), updates `largest`
  // and `total` per query, and rescales `sums` of the earlier values to match.
  void (*absorb)(Tile scores, float* largest, float* total, Tile sums);

  // Divides `sums` by `total`, and turns `largest` into the logsumexp.
  void (*finish)(Tile sums, float* largest, const float* total);

  // Per query, the sum of its column in `tile` times that in `other`.
  void (*column_dots)(Tile tile, const float* other, float* dots);

  // Turns scores into probabilities p, and the gradient by p into `scale` times that by the scores.
  // `dots` are those of the output with its gradient.
  void (*differentiate)(Tile scores, float* gradient, const float* logsumexp, const float* dots,
                        float scale);

  // Here the tile holds the scores of a single query. Turns them into probabilities, and returns
  // their logsumexp.
  float (*softmax)(Tile scores);
};

// The functions for this processor's instruction set.
const ScoreMath& score_math();

}  // namespace shardwise::cpu::attention
