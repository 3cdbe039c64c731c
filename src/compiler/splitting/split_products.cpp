#include "compiler/splitting/split_products.h"

#include <algorithm>
#include <functional>
#include <utility>

#include "base/dtype.h"
#include "compiler/splitting/split_over_time.h"
#include "ir/ops.h"

namespace shardwise::compiler {
namespace {

using namespace ir;

constexpr int64_t kWidening = 8;    // a wide product has this many times the elements of an operand
constexpr size_t kMaxProducts = 8;  // each takes a pass over the graph

struct WideProduct {
  ValueId value = kNoValue;
  int64_t bytes = 0;
};

int64_t elements_of(const Graph& graph, ValueId value) { return element_count(graph.shape(value)); }

int64_t large_elements(const Graph& graph, ValueId product) {
  return ceil_div(elements_of(graph, product), 2);
}

int64_t local_bytes(const Graph& graph, ValueId value, DType dtype) {
  return graph.layout(value).largest_box() * size_of(dtype);
}

// A loop holds the sum of the larger operand's gradient beside each part's term, so a product that
// is no larger than those two gains nothing.
bool widens(const Graph& graph, const Node& node) {
  if (!node.is(ops::dot)) return false;
  const ValueId product = node.results[0];
  const auto elements = [&](ValueId value) { return elements_of(graph, value); };
  const auto is_small = [&](ValueId operand) {
    return local_bytes(graph, operand, accumulator_of(graph.dtype(operand))) <
           local_bytes(graph, product, graph.dtype(product)) / 2;
  };
  return std::min(elements(node.operands[0]), elements(node.operands[1])) <=
             elements(product) / kWidening &&
         std::ranges::all_of(node.operands, is_small);
}

// The largest come first. A product is left out if something as large follows from it and is an
// output, as a weight's update does from its gradient.
std::vector<WideProduct> wide_products(const Graph& graph) {
  // For each value, the most elements that all values on some path to an output have.
  Ints kept_elements(graph.value_count());
  for (ValueId output : graph.outputs()) kept_elements[output] = elements_of(graph, output);
  std::vector<WideProduct> products;
  for (NodeId id = graph.node_count(); id-- > 0;) {
    const Node& node = graph.node(id);
    int64_t kept = 0;
    for (ValueId result : node.results) kept = std::max(kept, kept_elements[result]);
    for (ValueId operand : node.operands) {
      kept_elements[operand] =
          std::max(kept_elements[operand], std::min(kept, elements_of(graph, operand)));
    }
    const ValueId value = node.results[0];
    if (widens(graph, node) && kept < large_elements(graph, value)) {
      products.push_back({value, local_bytes(graph, value, graph.dtype(value))});
    }
  }
  std::ranges::stable_sort(products, std::greater(), &WideProduct::bytes);
  return products;
}

// The product and the readers of large values that follow from it are required. Light work on the
// way from one of them to another may share their loop, as the maximum of a softmax does.
std::vector<Role> roles_for(const Graph& graph, ValueId product) {
  std::vector<Role> roles(graph.node_count(), Role::Outside);
  std::vector<bool> is_large(graph.value_count());
  const int64_t large = large_elements(graph, product);
  for (NodeId id = graph.producer_id(product); id < graph.node_count(); ++id) {
    const Node& node = graph.node(id);
    if (node.results[0] != product &&
        std::ranges::none_of(node.operands, [&](ValueId value) { return is_large[value]; })) {
      continue;
    }
    roles[id] = Role::Required;
    for (ValueId result : node.results) is_large[result] = elements_of(graph, result) >= large;
  }
  for (NodeId id = graph.node_count(); id-- > 0;) {
    if (roles[id] == Role::Outside) continue;
    for (ValueId operand : graph.node(id).operands) {
      Role& role = roles[graph.producer_id(operand)];
      if (role == Role::Outside && !graph.producer(operand).op->has(kHeavy)) role = Role::Optional;
    }
  }
  return roles;
}

// The fewest parts that have at most 1 / `least_parts` of the rows, or twice as many if that makes
// them equal. There are none if a device has too few rows.
std::optional<int64_t> parts_for(const Cuts& cuts, int64_t least_parts) {
  const int64_t rows = cuts.largest_part();
  if (rows < least_parts) return std::nullopt;
  const int64_t parts = ceil_div(rows, rows / least_parts);
  for (int64_t equal = parts; equal <= 2 * parts; ++equal) {
    const auto divides = [&](const Range& range) { return range.size() % equal == 0; };
    if (std::ranges::all_of(cuts.parts(), divides)) return equal;
  }
  return parts;
}

std::optional<Graph> split_product(const Graph& graph, ValueId product, int64_t least_parts) {
  LoopRequest request{.roles = roles_for(graph, product), .reads_stored_weights = false};
  for (int64_t dim = 0; dim < graph.type(product).rank(); ++dim) {
    const Cuts& cuts = graph.layout(product).dims[dim];
    const std::optional<int64_t> parts = parts_for(cuts, least_parts);
    if (!parts) continue;
    request.rows = graph.shape(product)[dim];
    request.starts = {{product, Share::rows(dim)}};
    const LoopPlan plan = plan_loops(graph, request);
    if (!plan.obstacle)
      return split_over_time(graph, plan, {graph.layout(product).mesh, cuts, *parts, true});
  }
  return std::nullopt;
}

}  // namespace

int64_t widest_product(const Graph& graph) {
  const std::vector<WideProduct> products = wide_products(graph);
  return products.empty() ? 0 : products[0].bytes;
}

std::optional<Graph> split_products(const Graph& graph, int64_t part_bytes,
                                    const std::function<Graph(Graph)>& lay_out) {
  std::optional<Graph> result;
  for (size_t tried = 0, refused = 0; tried < kMaxProducts; ++tried) {
    const Graph& current = result ? *result : graph;
    const std::vector<WideProduct> products = wide_products(current);
    if (refused >= products.size() || products[refused].bytes <= part_bytes) break;
    const auto [value, bytes] = products[refused];
    if (std::optional<Graph> split = split_product(current, value, ceil_div(bytes, part_bytes))) {
      result = lay_out(std::move(*split));
    } else {
      ++refused;
    }
  }
  return result;
}

}  // namespace shardwise::compiler
