#include "backends/cpu/kernels/attention/tiling.h"

#include <algorithm>
#include <limits>

#include "backends/cpu/kernels/linalg/panel.h"

namespace shardwise::cpu::attention {
namespace {

constexpr float kHidden = -std::numeric_limits<float>::infinity();

constexpr int64_t kMaxQueries = 64;  // what oneDNN's AVX-512 kernel covers at once
constexpr int64_t kBandBytes = 512 << 10;
constexpr int64_t kLeastBand = 16;  // with fewer blocks, packing keys costs more than cache misses
constexpr int64_t kMostBandBytes = 4 << 20;

int64_t padded(int64_t length) {
  return ceil_div(std::max<int64_t>(length, 1), kTileUnit) * kTileUnit;
}

// The side of equal blocks, at most `limit`, that cover the longest run with the least padding.
int64_t block_side(const std::vector<ir::Run>& runs, int64_t limit) {
  int64_t length = 1;
  for (const ir::Run& run : runs) length = std::max(length, run.rows.size());
  return padded(ceil_div(length, ceil_div(length, limit)));
}

std::vector<Block> blocks_of(const std::vector<ir::Run>& runs, int64_t side) {
  std::vector<Block> blocks;
  for (const auto& [rows, indices] : runs) {
    for (int64_t begin = 0; begin < rows.size(); begin += side) {
      const int64_t end = std::min(begin + side, rows.size());
      blocks.push_back(
          {{rows.begin + begin, rows.begin + end}, {indices.begin + begin, indices.begin + end}});
    }
  }
  return blocks;
}

struct Extremes {
  Extremes(const Segments& segments, const Range& rows) : least(segments[rows.begin]), most(least) {
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      least = std::min(least, segments[row]);
      most = std::max(most, segments[row]);
    }
  }

  int64_t least, most;
};

void hide_other_segments(const Head& head, const Range& queries, const Range& keys, Tile scores) {
  const Extremes of_queries(head.query_segments, queries);
  for (int64_t row = 0; row < keys.size(); ++row) {
    const int64_t segment = head.key_segments[keys.begin + row];
    if (of_queries.least == segment && of_queries.most == segment) continue;
    float* x = scores.data + row * scores.columns;
    for (int64_t column = 0; column < queries.size(); ++column) {
      x[column] = head.query_segments[queries.begin + column] == segment ? x[column] : kHidden;
    }
  }
}

// In row r, the columns from first + r on have left that key behind.
void hide_before_window(Tile scores, int64_t first) {
  for (int64_t row = 0; row < std::min(scores.rows, scores.columns - first); ++row) {
    float* x = scores.data + row * scores.columns;
    std::fill(x + std::max<int64_t>(first + row, 0), x + scores.columns, kHidden);
  }
}

void load(const float* in, const Matrix& matrix, Tile tile, float padding) {
  if (matrix.rows < tile.rows || matrix.columns < tile.columns) fill(tile, padding);
  pack_panel(DType::Float32, in, matrix, tile.data, tile.columns);
}

}  // namespace

Tiling::Tiling(const Problem& problem, int64_t copies)
    : queries(block_side(problem.query_runs, kMaxQueries)),
      // Short blocks waste less along the diagonal, and long ones less between products.
      keys(block_side(problem.key_runs, problem.keys() <= 1024 ? 64 : 128)),
      width(padded(problem.width())),
      value_width(padded(problem.value_width())),
      query_blocks(blocks_of(problem.query_runs, queries)),
      key_blocks(blocks_of(problem.key_runs, keys)) {
  const int64_t block_bytes = copies * queries * (width + value_width) / 2 * int64_t{sizeof(float)};
  const int64_t least = std::clamp<int64_t>(kMostBandBytes / block_bytes, 1, kLeastBand);
  band_blocks =
      std::clamp<int64_t>(std::ssize(query_blocks), 1, std::max(kBandBytes / block_bytes, least));
}

std::span<const Block> Tiling::keys_for(const Problem& problem, std::span<const Block> band) const {
  Range hull = band.front().indices;
  for (const Block& block : band) {
    hull = {std::min(hull.begin, block.indices.begin), std::max(hull.end, block.indices.end)};
  }
  const Range seen = problem.visibility.seen_by(hull);
  const auto first =
      std::partition_point(key_blocks.begin(), key_blocks.end(),
                           [&](const Block& block) { return block.indices.end <= seen.begin; });
  return {first, std::partition_point(first, key_blocks.end(), [&](const Block& block) {
            return block.indices.begin < seen.end;
          })};
}

Tile TileArena::take(int64_t rows, int64_t columns, int64_t count) {
  const Tile tile{scratch_ == nullptr ? nullptr : reinterpret_cast<float*>(rest()), rows, columns};
  bytes_ += count * tile.size() * int64_t{sizeof(float)};
  return tile;
}

void fill(Tile tile, float value) {
  pack_panel(DType::Float32, &value, {1, tile.size(), 0, 0}, tile.data, tile.size());
}

void load_rows(const float* in, const Matrix& matrix, Range rows, Tile tile) {
  load(in + matrix.offset(rows.begin, 0), matrix.resized(rows.size(), matrix.columns), tile, 0);
}

void load_as_columns(const float* in, const Matrix& matrix, Range rows, Tile tile) {
  load(in + matrix.offset(rows.begin, 0), matrix.resized(rows.size(), matrix.columns).transposed(),
       tile, 0);
}

void store_rows(Tile tile, float* out, int64_t width, Range rows) {
  pack_panel(DType::Float32, tile.data, {rows.size(), width, tile.columns, 1},
             out + rows.begin * width, width);
}

void store_from_columns(Tile tile, float* out, int64_t width, Range rows) {
  pack_panel(DType::Float32, tile.data, {rows.size(), width, 1, tile.columns},
             out + rows.begin * width, width);
}

TileProduct::TileProduct(int64_t m, int64_t k, int64_t n, bool accumulate)
    : product_{DType::Float32, DType::Float32, Matrix::dense(m, k), Matrix::dense(k, n), n},
      accumulate_(accumulate),
      primitive_(onednn::matmul(product_, accumulate)) {}

void TileProduct::run(Tile a, Tile b, Tile c, std::byte* scratch) const {
  if (primitive_) {
    primitive_->run(a.data, b.data, c.data, scratch);
  } else {
    onednn::sgemm(product_, a.data, b.data, c.data, accumulate_);
  }
}

Scorer::Scorer(const Tiling& tiling) : product_(tiling.keys, tiling.width, tiling.queries, false) {}

bool Scorer::may_see(const Problem& problem, const Head& head, const Block& queries,
                     const Block& keys) {
  if (intersect(problem.visibility.seen_by(queries.indices), keys.indices).empty()) return false;
  if (head.key_segments.first != nullptr) {
    const Extremes of_queries(head.query_segments, queries.rows);
    const Extremes of_keys(head.key_segments, keys.rows);
    if (of_queries.most < of_keys.least || of_keys.most < of_queries.least) return false;
  }
  if (!problem.mask || problem.mask->matrix.row_stride != 0) return true;
  for (int64_t key = keys.indices.begin; key < keys.indices.end; ++key) {
    if (head.mask[problem.mask_offset(0, key)] != kHidden) return true;
  }
  return false;
}

bool Scorer::run(const Problem& problem, const Head& head, const Block& queries, const Block& keys,
                 const Tiles& tiles, std::byte* scratch) const {
  const int64_t count = keys.rows.size();
  if (problem.mask) {
    load(head.mask + problem.mask_offset(queries.rows.begin, keys.indices.begin),
         problem.mask->matrix.resized(queries.rows.size(), count).transposed(), tiles.mask,
         kHidden);
    if (math_.is_all_hidden(tiles.mask)) return false;
  }
  product_.run(tiles.k, tiles.q, tiles.scores, scratch);
  if (problem.mask) math_.add(tiles.scores, tiles.mask.data);
  const ir::Visibility& visibility = problem.visibility;
  const int64_t horizon = queries.indices.begin + visibility.lead() + 1 - keys.indices.begin;
  math_.hide(tiles.scores, visibility.is_causal ? horizon : count, count);
  if (visibility.window > 0) hide_before_window(tiles.scores, visibility.window + 1 - horizon);
  if (head.key_segments.first != nullptr) {
    hide_other_segments(head, queries.rows, keys.rows, tiles.scores);
  }
  return true;
}

}  // namespace shardwise::cpu::attention
