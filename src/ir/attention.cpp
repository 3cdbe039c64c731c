#include "ir/attention.h"

#include <algorithm>
#include <utility>

#include "ir/ops.h"

namespace shardwise::ir {
namespace {

template <class T>
T attribute_or_zero(const Attrs& attrs, std::string_view name) {
  for (const auto& [own, value] : attrs.entries()) {
    if (own == name) return std::get<T>(value);
  }
  return {};
}

// How many pairs of a query i and a key j have j <= i + lead.
double pairs_up_to(const Range& queries, const Range& keys, int64_t lead) {
  const auto triangle = [&](int64_t query, int64_t key) {
    const auto side = static_cast<double>(std::max<int64_t>(query + lead - key, 0));
    return side * (side + 1) / 2;
  };
  return (triangle(queries.end, keys.begin) - triangle(queries.begin, keys.begin)) -
         (triangle(queries.end, keys.end) - triangle(queries.begin, keys.end));
}

}  // namespace

AttentionOperands::AttentionOperands(const Op& op, const Types& operands)
    : required(&op == &ops::attention ? 3 : 6) {
  size_t count = operands.size();
  const auto ends_with = [&](DType dtype, int rank) {
    return count > required && operands[count - 1].dtype == dtype &&
           operands[count - 1].rank() == rank;
  };
  if (ends_with(DType::Int64, 1)) row_numbers = --count;
  if (ends_with(DType::UInt64, 0)) key = --count;
  if (count > required + 1 && ends_with(DType::Int64, 2)) segments = count -= 2;
  if (count > required) mask = required;
}

bool is_attention(const Node& node) {
  return node.is(ops::attention) || node.is(ops::attention_grad);
}

RowOrder::RowOrder(int64_t length, Ints runs)
    : length_(runs.empty() ? length : runs[0]), runs_(std::move(runs)) {}

Ints RowOrder::attribute(int64_t length, const std::vector<Range>& runs) {
  Ints numbers = {length};
  for (const Range& run : runs) {
    if (run.empty()) continue;
    if (numbers.size() > 1 && numbers.back() == run.begin) {
      numbers.back() = run.end;
    } else {
      numbers.insert(numbers.end(), {run.begin, run.end});
    }
  }
  return numbers;
}

std::vector<Run> RowOrder::runs_in(const Range& box) const {
  if (box.empty()) return {};
  if (is_original()) return {{{0, box.size()}, box}};
  std::vector<Run> runs;
  int64_t row = 0;
  for (size_t i = 1; i < runs_.size() && row < box.end; i += 2) {
    const int64_t shift = runs_[i] - row;
    const Range own = intersect({row, runs_[i + 1] - shift}, box);
    row = runs_[i + 1] - shift;
    if (own.empty()) continue;
    runs.push_back(
        {{own.begin - box.begin, own.end - box.begin}, {own.begin + shift, own.end + shift}});
  }
  return runs;
}

Visibility::Visibility(const Attrs& attrs, const Shape& q, const Shape& k)
    : queries(q[2], attribute_or_zero<Ints>(attrs, "query_order")),
      keys(k[2], attribute_or_zero<Ints>(attrs, "key_order")),
      is_causal(attrs.flag("causal")),
      window(attribute_or_zero<int64_t>(attrs, "window")),
      is_partial(attribute_or_zero<int64_t>(attrs, "partial") != 0) {
  if (window >= keys.original_length()) window = 0;
}

Range Visibility::seen_by(const Range& some_queries) const {
  if (some_queries.empty()) return {};
  const Range all = {0, keys.original_length()};
  if (!is_causal) return all;
  const int64_t end = std::max<int64_t>(some_queries.end + lead(), 0);
  return intersect({window > 0 ? some_queries.begin + lead() + 1 - window : 0, end}, all);
}

double Visibility::pairs(const Range& some_queries, const Range& some_keys) const {
  if (!is_causal) {
    return static_cast<double>(some_queries.size()) * static_cast<double>(some_keys.size());
  }
  return pairs_up_to(some_queries, some_keys, lead()) -
         (window > 0 ? pairs_up_to(some_queries, some_keys, lead() - window) : 0);
}

bool has_additive_mask(const Graph& graph, const Node& node) {
  return AttentionOperands(graph, node).mask &&
         attribute_or_zero<int64_t>(node.attrs, "boolean_mask") == 0;
}

bool sums_head_groups(const Graph& graph, const Node& node) {
  return node.is(ops::attention_grad) &&
         graph.shape(node.results[1])[1] != graph.shape(node.results[0])[1];
}

}  // namespace shardwise::ir
