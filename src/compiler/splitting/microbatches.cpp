#include "compiler/splitting/microbatches.h"

#include <algorithm>
#include <functional>
#include <numeric>

#include "base/error.h"
#include "compiler/rewrite.h"
#include "compiler/sharding/propagate.h"
#include "compiler/simplify/simplify.h"
#include "ir/batch.h"

namespace shardwise::compiler {
namespace {

using namespace ir;

bool is_marker(const Node& node) { return node.is(ops::batch); }

Graph without_markers(const Graph& graph, const std::function<bool(const Node&)>& is_dropped) {
  Graph result;
  rewrite(graph, result, [&](const Node& node, const Values& operands) {
    return is_marker(node) && is_dropped(node) ? operands
                                               : copy_node(graph, result, node, operands);
  });
  return result;
}

// The batch's inputs and the results of markers, with the most rows first.
Values batch_of(const Request& request) {
  const Graph& graph = request.graph;
  Values batch;
  for (size_t i = 0; i < request.inputs.size(); ++i) {
    if (request.inputs[i].is_batch) batch.push_back(graph.inputs()[i]);
  }
  for (const Node& node : graph.nodes()) {
    if (is_marker(node)) batch.push_back(node.results[0]);
  }
  std::ranges::stable_sort(batch, std::greater(), [&](ValueId x) { return graph.shape(x)[0]; });
  return batch;
}

// A marker on what is computed from the batch, as an inner model's may be, says nothing new.
Graph without_inner_markers(const Request& request) {
  const Graph& graph = request.graph;
  std::vector<bool> follows(graph.value_count());
  for (ValueId value : batch_of(request)) follows[value] = true;
  for (const Node& node : graph.nodes()) {
    if (std::ranges::none_of(node.operands, [&](ValueId x) { return follows[x]; })) continue;
    for (ValueId y : node.results) follows[y] = true;
  }
  return without_markers(graph,
                         [&](const Node& marker) -> bool { return follows[marker.operands[0]]; });
}

// A broadcast that is laid out like another value does not need that value, but would have it
// computed whole, or wait for it. So it gets the layout itself or, ahead of a search, none.
Graph with_broadcasts_unhooked(const Graph& graph, bool is_automatic) {
  Graph result;
  rewrite(graph, result, [&](const Node& node, const Values& operands) -> Values {
    if (!node.is(ops::shard_like) || !graph.producer(node.operands[0]).is(ops::broadcast) ||
        graph.producer(node.operands[1]).is(ops::parameter)) {
      return copy_node(graph, result, node, operands);
    }
    if (is_automatic) return {operands[0]};
    const Attrs attrs{{"sharding", Sharding(graph.layout(node.results[0]))}};
    return copy_node(graph, result, {&ops::constrain, {}, attrs, node.results, node.source},
                     {operands[0]});
  });
  return without_dead_nodes(result);
}

// The cuts of the rows in that value, if devices have different rows, and each in one piece.
std::optional<Cuts> cuts_of_rows(const Graph& graph, const Need& rows, int64_t count) {
  const auto& [value, share] = rows;
  if (!share.is_rows() || graph.shape(value)[share.dim] != count * share.inner) return std::nullopt;
  const Cuts& cuts = graph.layout(value).dims[share.dim];
  Ints sizes = cuts.sizes();
  for (int64_t& size : sizes) {
    if (size % share.inner != 0) return std::nullopt;
    size /= share.inner;
  }
  return cuts.is_split() ? std::optional(Cuts::of_sizes(cuts.axes(), sizes)) : std::nullopt;
}

}  // namespace

Microbatcher::Microbatcher(const Request& request, bool has_stages)
    : request_(request), has_stages_(has_stages) {
  Graph& graph = request_.graph;
  graph = simplify(graph);
  graph = without_inner_markers(request_);
  propagate(graph, request_.inputs, request_.mesh);
  graph = with_broadcasts_unhooked(graph, request_.is_automatic);

  const Values batch = batch_of(request_);
  if (batch.empty()) return;
  batch_rows_ = rows_.rows = graph.shape(batch[0])[0];
  if (batch_rows_ < 2) return;
  for (ValueId value : batch) {
    if (graph.shape(value)[0] == batch_rows_) rows_.starts.emplace(value, Share::rows(0));
  }
  rows_.roles.assign(graph.node_count(), Role::Optional);
  plan_ = plan_loops(graph, rows_);
  for (ValueId value = 0; value < graph.value_count() && !cuts_; ++value) {
    cuts_ = cuts_of_rows(graph, {value, plan_.shares[value]}, rows_.rows);
    mesh_ = graph.layout(value).mesh;
  }
  if (!cuts_ && !request_.is_automatic) cuts_ = Cuts::whole(rows_.rows);
  if (plan_.obstacle && cuts_ && cuts_->is_split()) try_rows_of_one_device();
  if (has_stages) keep_terms_of_tables_apart();
}

// A table that is tied to the head gets terms of its gradient on the first stage and on the last.
// Each adds up its own, so that they meet once for the whole batch.
void Microbatcher::keep_terms_of_tables_apart() {
  const Graph& graph = request_.graph;
  std::vector<bool> is_of_table(graph.value_count());
  bool has_any = false;
  for (NodeId id = 0; id < graph.node_count(); ++id) {
    const Node& node = graph.node(id);
    const ValueId y = node.results[0];
    if (!plan_.shares[y].is_term()) continue;
    is_of_table[y] = node.is(ops::scatter_sum) ||
                     std::ranges::any_of(node.operands, [&](ValueId x) { return is_of_table[x]; });
    if (!is_of_table[y] || !node.is(ops::add)) continue;
    rows_.roles[id] = Role::Outside;
    has_any = true;
  }
  if (has_any) plan_ = plan_loops(graph, rows_);
}

// If devices have equally many rows, the batch is also one set of rows for each device. Those pass
// through a shard_map, which views the batch in that way.
void Microbatcher::try_rows_of_one_device() {
  const Cuts cuts = cuts_.value();
  LoopRequest own = rows_;
  own.rows = cuts.largest_part();
  if (own.rows < 2 || own.rows * std::ssize(cuts.parts()) != batch_rows_) return;
  LoopPlan plan = plan_loops(request_.graph, own);
  if (plan.obstacle) return;
  cuts_ = Cuts(cuts.axes(), {Range{0, own.rows}});
  rows_ = std::move(own);
  plan_ = std::move(plan);
}

int64_t Microbatcher::most_parts() const { return cuts_ ? cuts_->largest_part() : rows_.rows; }

int64_t Microbatcher::checked_count(int64_t count) const {
  const bool is_capped = std::ranges::none_of(request_.inputs, &Input::is_batch);
  const int64_t rows = is_capped ? most_parts() : most_rows_given();
  if (count > rows && !is_capped) {
    fail<ShapeError>(
        "jit: microbatches is {}, but no device has more than {} of the batch's rows. Give at "
        "most that, or a larger batch.",
        count, rows);
  }
  if (rows > 1) check_can_split();
  return std::clamp<int64_t>(rows, 1, count);
}

Ints Microbatcher::counts_to_try() const {
  const int64_t rows = can_split() ? most_parts() : 1;
  Ints counts = {1};
  while (counts.back() < rows) {
    const int64_t most = std::min(2 * counts.back(), rows);
    int64_t count = counts.back() + 1;
    while (count < most && rows % count != 0) ++count;
    counts.push_back(count);
  }
  return counts;
}

// As the batch arrives, which may be before it is cut.
int64_t Microbatcher::most_rows_given() const {
  if (rows_.starts.empty() || rows_.rows != batch_rows_) return rows_.rows;
  const bool is_cut = request_.graph.layout(rows_.starts.begin()->first).dims[0].is_split();
  return is_cut ? most_parts() : batch_rows_;
}

// For a search, each part takes its rows from as many equal blocks as it can, so that whichever
// cuts are chosen, few rows have to move.
Cuts Microbatcher::cuts_for(int64_t parts) const {
  if (cuts_) return parts <= most_parts() ? *cuts_ : Cuts::whole(rows_.rows);
  int64_t blocks = std::gcd<int64_t>(rows_.rows, request_.mesh.size());
  while (rows_.rows % blocks != 0 || rows_.rows / blocks < parts) --blocks;
  return Cuts::of_sizes({}, Ints(blocks, rows_.rows / blocks));
}

void Microbatcher::check_can_split() const {
  if (!plan_.obstacle) return;
  const Node& node = request_.graph.node(*plan_.obstacle);
  fail<ShardingError>(
      "microbatches: the {}{} needs all {} rows of the batch before heavy work can go on. That is "
      "so for batch norm in training, for a slice of the rows, and for a loop that works with a "
      "statistic of them. Use microbatches=\"auto\" or none, or an op that treats each row alone.",
      node.is(ops::repeat) ? "loop" : fmt::format("`{}`", node.op->name),
      node.source.is_known() ? " at " + node.source.to_string() : "", batch_rows_);
}

// Weights are then cast before the loops, so that it is the narrow copy that is gathered.
LoopPlan Microbatcher::plan_to_gather_once() const {
  LoopRequest rows = rows_;
  rows.reads_stored_weights = false;
  return plan_loops(request_.graph, std::move(rows));
}

Request Microbatcher::split(int64_t parts, bool gathers_once) const {
  const TimeSplitOptions options{mesh_,        cuts_for(parts),        parts,
                                 gathers_once, !request_.is_automatic, has_stages_,
                                 gathers_once};
  Request request = request_;
  request.graph =
      split_over_time(request_.graph, gathers_once ? plan_to_gather_once() : plan_, options);
  for (Input& input : request.inputs) input.is_batch = false;

  // A marker of this batch that is left outside the loops has done its work.
  request.graph = without_markers(request.graph, [&](const Node& marker) {
    return request.graph.shape(marker.results[0])[0] == batch_rows_;
  });
  if (batch_of(request).empty()) return request;
  const Microbatcher other(request, has_stages_);
  if (!other.can_split() || other.most_parts() < 2) return request;
  return other.split(std::min(parts, other.most_parts()), gathers_once);
}

int64_t Microbatcher::bytes_of_gathering_once() const {
  if (!cuts_ || request_.is_automatic) return 0;
  return compiler::bytes_of_gathering_once(request_.graph, plan_to_gather_once(), *cuts_);
}

int64_t Microbatcher::bytes_of_casting_once() const {
  if (!cuts_ || request_.is_automatic) return 0;
  return compiler::bytes_of_casting_once(request_.graph, plan_to_gather_once());
}

std::optional<Graph> without_batch_markers(const Graph& graph) {
  if (std::ranges::none_of(graph.nodes(), is_marker)) return std::nullopt;
  return without_markers(graph, [](const Node& /*marker*/) { return true; });
}

}  // namespace shardwise::compiler
