#include "compiler/simplify/counting_indices.h"

#include <algorithm>

#include "base/dtype.h"
#include "ir/reshape_groups.h"

namespace shardwise::compiler {
namespace {

using namespace ir;

// Front ends wrap and clamp an index in a few ops. Longer chains are not looked into.
constexpr int kMostNodes = 128;

// All elements of some integers or bools lie in [low, high]. If there is a `dim`, each equals its
// own index along it.
struct Known {
  int64_t low = 0;
  int64_t high = 0;
  std::optional<int64_t> dim;

  bool is(int64_t number) const { return low == number && high == number; }
};

using Fact = std::optional<Known>;

Known truth(bool is_true) { return {is_true, is_true}; }

class IndexReader {
 public:
  explicit IndexReader(const Graph& graph) : graph_(graph) {}

  Fact read(ValueId value) {
    const DType dtype = graph_.dtype(value);
    const bool is_plain = dtype == DType::Int64 || dtype == DType::Int32 || dtype == DType::Bool;
    if (!is_plain || ++nodes_ > kMostNodes || element_count(graph_.shape(value)) == 0) return {};
    const Fact fact = read(graph_.producer(value));
    return fact && fact->low > INT32_MIN && fact->high < INT32_MAX ? fact : Fact();
  }

 private:
  Fact read(const Node& node) {
    if (node.is(ops::iota)) return Known{0, node.attrs.integer("length") - 1, 0};
    if (node.is(ops::constant)) {
      const double number =
          element_value(node.attrs.get<DType>("dtype"), node.attrs.integer("bits"));
      const auto clamped = static_cast<int64_t>(std::clamp<double>(number, INT32_MIN, INT32_MAX));
      return Known{clamped, clamped};
    }
    if (node.is(ops::slice)) return piece_of(node);
    if (node.is(ops::select)) {
      const Fact choice = read(node.operands[0]);
      return choice && choice->low == choice->high ? read(node.operands[choice->is(1) ? 1 : 2])
                                                   : Fact();
    }
    if (node.operands.size() == 1) return unary(node, read(node.operands[0]));
    if (node.operands.size() != 2 || !node.op->has(kElementwise)) return {};
    const Fact a = read(node.operands[0]);
    const Fact b = a ? read(node.operands[1]) : Fact();
    return b ? binary(node, *a, *b) : Fact();
  }

  Fact unary(const Node& node, Fact x) const {
    if (!x) return {};
    if (node.is(ops::barrier)) return x;
    if (node.is(ops::convert)) return graph_.dtype(node.results[0]) != DType::Bool ? x : Fact();
    if (node.is(ops::negate)) return Known{-x->high, -x->low};
    const Shape& from = graph_.shape(node.operands[0]);
    const Shape& to = graph_.shape(node.results[0]);
    Known moved{x->low, x->high};
    if (node.is(ops::broadcast)) {
      if (x->dim && from[*x->dim] > 1) moved.dim = node.attrs.ints("dims")[*x->dim];
      return moved;
    }
    if (!node.is(ops::reshape)) return {};
    for (const ReshapeGroup& group : reshape_groups(from, to)) {
      if (x->dim && group.from == Ints{*x->dim} && group.to.size() == 1) moved.dim = group.to[0];
    }
    return moved;
  }

  Fact binary(const Node& node, const Known& a, const Known& b) const {
    if (node.is(ops::less) && (a.high < b.low || a.low >= b.high)) return truth(a.high < b.low);
    if (node.is(ops::less_equal) && (a.high <= b.low || a.low > b.high))
      return truth(a.high <= b.low);
    if (node.is(ops::bit_and) && (a.is(0) || b.is(0))) return truth(false);
    if (node.is(ops::add) && (a.is(0) || b.is(0))) return a.is(0) ? b : a;
    const bool is_maximum = node.is(ops::maximum);
    if (!is_maximum && !node.is(ops::minimum)) return {};
    if (a.low >= b.high) return is_maximum ? a : b;
    if (b.low >= a.high) return is_maximum ? b : a;
    return {};
  }

  // StableHLO has the indices concatenated, and its importer takes them apart again.
  Fact piece_of(const Node& slice) {
    const Node& whole = graph_.producer(slice.operands[0]);
    if (!whole.is(ops::update_slice)) return {};
    const Shape& shape = graph_.shape(slice.results[0]);
    const auto has_same = [&](const char* list, size_t piece) {
      const Ints& own = slice.attrs.ints(list);
      const auto first = whole.attrs.ints(list).begin() + static_cast<int64_t>(piece * own.size());
      return std::equal(own.begin(), own.end(), first);
    };
    for (size_t i = 0; i + 1 < whole.operands.size(); ++i) {
      const ValueId piece = whole.operands[i + 1];
      if (graph_.shape(piece) == shape && has_same("starts", i) && has_same("steps", i))
        return read(piece);
    }
    return {};
  }

  const Graph& graph_;
  int nodes_ = 0;
};

}  // namespace

std::optional<Vals> share_counted_dimension(const Candidate& node) {
  const bool is_sum = &node.op == &ops::scatter_sum;
  if (&node.op != &ops::gather && &node.op != &ops::scatter && !is_sum) return std::nullopt;
  Ints table_dims = node.attrs.ints("table_dims");
  const int64_t indices = std::ranges::count(table_dims, -1);
  if (indices < 2) return std::nullopt;
  const Shape& table = is_sum ? node.attrs.ints("shape") : node.operands[0].shape();
  int64_t position = std::ssize(node.operands) - indices - 1;
  for (size_t dim = 0; dim < table.size(); ++dim) {
    if (table_dims[dim] != -1) continue;
    const Val index = node.operands[++position];
    const Fact fact = IndexReader(node.builder.graph()).read(index.id());
    if (!fact || !fact->dim || index.shape()[*fact->dim] != table[dim]) continue;
    const int64_t shared = node.attrs.ints("index_dims")[*fact->dim];
    if (contains(table_dims, shared)) continue;
    table_dims[dim] = shared;
    Vals operands = node.operands;
    operands.erase(operands.begin() + position);
    return node.builder.emit_all(node.op, operands, node.attrs.with("table_dims", table_dims));
  }
  return std::nullopt;
}

}  // namespace shardwise::compiler
