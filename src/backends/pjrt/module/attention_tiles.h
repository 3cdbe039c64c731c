#pragma once

#include <functional>
#include <optional>

#include "backends/pjrt/module/attention.h"

// Loops over the tiles of attention's scores, which pass by those in which nothing is seen.
namespace shardwise::pjrt {

// Equal blocks that cover a length. The last may begin early, and so repeat a few of the rows.
struct Blocks {
  // If the length is that of `groups` equal parts, each part has about whole blocks.
  Blocks(int64_t length, int64_t longest, int64_t groups = 1);

  bool repeat_rows() const { return count * size != length; }

  int64_t length, count, size;
};

// Blocks of a node's queries. Where a device has two runs of them, each run gets its own.
Blocks query_blocks(const ir::Graph& graph, const ir::Node& node, int64_t longest);

// One of those blocks, by its number.
class Block {
 public:
  Block(const Blocks& blocks, const Val& number);

  // `x` where the rows along `dim` are in no earlier block, and `other` where they are.
  Val if_new(const Val& x, int64_t dim, const Val& other) const;

  // A dimension along which `x` is broadcast stays as it is.
  Val of(const Val& x, int64_t dim) const;
  Val written(const Val& whole, const Val& part, int64_t dim) const;

 private:
  bool is_whole() const { return blocks_.count == 1; }
  Vals starts(const Val& x, int64_t dim) const;

  Blocks blocks_;
  Val first_new_;
  Val begin_;
};

class Tiles {
 public:
  using Body = std::function<Vals(const Block&, const Vals&)>;

  // Blocks of keys, by what a block of queries sees of them. What is unsure counts as a part.
  enum class Seen : uint8_t { AtAll, Wholly, InPart };

  Tiles(const Attention& attention, const Blocks& queries, const Blocks& keys)
      : attention_(attention), queries_(queries), keys_(keys) {}

  const Blocks& keys() const { return keys_; }

  Vals over_queries(const Vals& first, const Body& body) const;

  // A loop runs only if `is_needed`. A lone block of keys always counts as seen in part, and
  // needed.
  Vals over_keys(const Block& rows, Seen seen, const Vals& first, const Body& body,
                 const std::optional<Val>& is_needed = {}) const;

  // The scores of a tile, with -inf for what the sight hides, and for keys of an earlier block.
  Val hide(const Val& scores, const Block& rows, const Block& keys) const;

 private:
  // These give a flag for each block of keys, and the least and most of each along `dim`.
  Val are_seen(const Block& rows, Seen seen) const;
  std::pair<Val, Val> extremes(const Val& per_key, int64_t dim) const;

  const Attention& attention_;
  Blocks queries_;
  Blocks keys_;
};

// The largest score of each row, or 0 for a row that has seen no key yet and so has -inf.
Val finite(const Val& largest);

}  // namespace shardwise::pjrt
