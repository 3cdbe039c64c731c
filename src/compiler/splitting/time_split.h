#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <tuple>
#include <vector>

#include "ir/graph.h"

// A split over time cuts some *rows* into parts that run one after another. It passes through nodes
// by their factors, as a mesh axis does. Nothing here depends on which rows a part has.
namespace shardwise::compiler {

// What one part has of a value.
struct Share {
  enum class Kind : uint8_t {
    Whole,  // all of it
    Zeros,  // all of it, which can also stand for a term of a sum
    Rows,   // its own rows
    Term,   // its term: the value is what `reducer` makes of the terms of all parts
  };

  // The dimension `dim` merges (outer, rows, inner).
  //
  //   (8, 6, 5) has 8 rows as rows(0, 1). Reshaped to (48, 5), it has them as rows(0, 6).
  static Share rows(int64_t dim, int64_t inner = 1) { return {Kind::Rows, dim, inner}; }
  static Share term(Reducer reducer = Reducer::Sum) { return {Kind::Term, 0, 1, reducer}; }

  bool is_rows() const { return kind == Kind::Rows; }
  bool is_term() const { return kind == Kind::Term; }
  bool is_whole() const { return !is_rows() && !is_term(); }
  bool operator==(const Share&) const = default;

  Kind kind = Kind::Whole;
  int64_t dim = 0;
  int64_t inner = 1;
  Reducer reducer = Reducer::Sum;
};

using Shares = std::vector<Share>;

struct BodySplit;

// How one part of a node is computed: what it needs of each operand, and has of each result.
struct NodeSplit {
  // The split of a node that every part computes in full.
  static NodeSplit whole(const ir::Node& node);

  Shares operands;
  Shares results;
  std::shared_ptr<const BodySplit> body;  // for a `repeat` that the split passes through
};

// A share of a value.
struct Need {
  ir::ValueId value = ir::kNoValue;
  Share share;

  auto key() const { return std::tuple(value, share.kind, share.dim, share.inner, share.reducer); }
  bool operator==(const Need&) const = default;
  bool operator<(const Need& other) const { return key() < other.key(); }
};

// The work of one part.
struct PartWork {
  std::multimap<ir::NodeId, NodeSplit> nodes;
  std::vector<Need> inputs;  // what those nodes need, and do not give
};

// The work that leads to `wanted`. `split_for` says how the producer of a need gives it, or nothing
// if it is to be an input.
PartWork work_for(const ir::Graph& graph, const std::vector<Need>& wanted,
                  const std::function<std::optional<NodeSplit>(const Need&)>& split_for);

// The part of a loop's body. It has the rows of a whole value by looking them up.
struct BodySplit {
  PartWork work;
  std::vector<Need> outputs;
};

// Follows a split of `rows` rows through the nodes of a graph.
class Follower {
 public:
  Follower(const ir::Graph& graph, int64_t rows) : graph_(graph), rows_(rows) {}

  // The split of a node whose operands have these shares. There is none if they are all whole, if
  // the node needs all rows at once, or if it is not linear in a term. A whole value may be needed
  // as a term: it is then that of the first part.
  std::optional<NodeSplit> forwards(const ir::Node& node, const Shares& operands) const;

  // The split that gives these rows of a result.
  std::optional<NodeSplit> backwards(const Need& result) const;

  // The share of the results of a node that is not split.
  Share unsplit(const ir::Node& node, const Shares& operands) const;

 private:
  std::optional<NodeSplit> along(const ir::Node& node, bool is_operand, size_t index,
                                 const Share& rows) const;
  std::optional<NodeSplit> along_pieces(const ir::Node& node, const Share& rows) const;
  std::optional<NodeSplit> through_loop(const ir::Node& node, const Shares& operands) const;

  const ir::Graph& graph_;
  const int64_t rows_;
};

// The shares of these values, from those of all values.
Shares shares_of(const ir::Values& values, const Shares& all);

// The first node that needs more than one of the rows of the first input at once, or null.
const ir::Node* first_to_mix_rows(const ir::Graph& graph, int64_t rows);

// Whether the node is a heavy one, or a loop that has one.
bool has_heavy_work(const ir::Node& node);

}  // namespace shardwise::compiler
