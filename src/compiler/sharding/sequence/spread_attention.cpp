#include "compiler/sharding/sequence/spread_attention.h"

#include <algorithm>
#include <cmath>
#include <unordered_map>

#include "base/dtype.h"
#include "compiler/rewrite.h"
#include "compiler/sharding/sequence/split_attention.h"
#include "ir/attention.h"
#include "program/cost.h"
#include "program/views.h"

namespace shardwise::compiler {
namespace {

using namespace ir;

// A way that needs this many times the least memory is as good as the leanest.
constexpr double kNearlyLeanest = 1.05;

bool has_split_keys(const Graph& graph, const Node& node) {
  return is_attention(node) && graph.layout(node.operands[1]).dims[2].is_split();
}

// The mask with length 1 in the dimensions along which it is broadcast, so that those never travel.
ValueId compact_mask(RowMover& mover, ValueId mask) {
  const Graph& graph = mover.graph();
  ValueId wide = mask;
  while (graph.producer(wide).is(ops::narrow)) wide = graph.producer(wide).operands[0];
  const Node& view = graph.producer(wide);
  Shape shape = graph.shape(mask);
  if (view.is(ops::broadcast)) {
    shape.assign(4, 1);
    const Shape& source = graph.shape(view.operands[0]);
    for (size_t i = 0; i < source.size(); ++i) shape[view.attrs.ints("dims")[i]] = source[i];
  }
  const auto compact = [&](Layout layout) {
    for (size_t dim = 0; dim < shape.size(); ++dim) {
      if (shape[dim] != graph.shape(mask)[dim]) layout.dims[dim] = Cuts::whole(1);
    }
    return layout;
  };
  const ValueId small = view.is(ops::broadcast) ? mover.emit(ops::broadcast, view.operands,
                                                             view.attrs.with("shape", shape),
                                                             compact(graph.layout(wide)))
                                                : mask;
  return mover.moved(small, compact(graph.layout(mask)));
}

// The node of `graph`, with its operands in the mover's.
SplitAttention described(const Graph& graph, const Node& node, Values operands, RowMover& mover) {
  if (const std::optional<size_t> mask = AttentionOperands(graph, node).mask) {
    operands[*mask] = compact_mask(mover, operands[*mask]);
  }
  SplitAttention described{node.op, node.attrs, std::move(operands), graph.types(node.results)};
  for (ValueId y : node.results) described.layouts.push_back(graph.layout(y));
  described.has_additive_mask = has_additive_mask(graph, node);
  return described;
}

struct Option {
  Meeting meeting;
  double seconds = 0;
  double bytes = 0;
};

// Judges each way by writing it into a graph of its own. Like layers are judged once.
class Chooser {
 public:
  Chooser(const Target& target, Thrift thrift, int devices)
      : target_(target), thrift_(thrift), costs_(with_a_core_each(target.rates, devices)) {}

  const Option& choose(const Graph& graph, const SplitAttention& node) {
    Hasher hasher;
    hasher.add(node.attrs.hash()).add(node.op->name);
    for (ValueId x : node.operands) {
      hasher.add(graph.layout(x).hash()).add(static_cast<uint64_t>(graph.dtype(x)));
    }
    const auto [entry, is_new] = chosen_.try_emplace(hasher.digest());
    if (!is_new) return entry->second;

    std::vector<Option> options;
    for (const Meeting& meeting : meetings_for(graph, node)) {
      if (meeting.turns == 1 || thrift_ != Thrift::Fastest)
        options.push_back(judged(graph, node, meeting));
    }
    const auto fastest = [&] { return std::ranges::min(options, {}, &Option::seconds); };
    if (thrift_ != Thrift::Fastest) {
      const double least = kNearlyLeanest * std::ranges::min(options, {}, &Option::bytes).bytes;
      const double most =
          thrift_ == Thrift::Lean ? std::max(least, std::sqrt(least * fastest().bytes)) : least;
      std::erase_if(options, [&](const Option& option) { return option.bytes > most; });
    }
    return entry->second = fastest();
  }

 private:
  Option judged(const Graph& graph, SplitAttention node, const Meeting& meeting) {
    Graph trial;
    for (ValueId& x : node.operands) {
      const ValueId input = trial.add_input(graph.type(x));
      trial.set_layout(input, graph.layout(x));
      x = input;
    }
    RowMover mover(trial);
    trial.set_outputs(write_split_attention(mover, node, meeting, target_.platform));

    // A value is in memory unless only elementwise nodes read it, and one made it.
    std::vector<NodeId> last_use(trial.value_count());
    std::vector<bool> is_stored(trial.value_count());
    for (NodeId id = 0; id < trial.node_count(); ++id) {
      const Node& step = trial.node(id);
      for (ValueId y : step.results) last_use[y] = id;
      for (ValueId x : step.operands) {
        last_use[base_of(trial, x)] = id;
        if (!step.op->has(kElementwise)) is_stored[x] = true;
      }
    }
    for (ValueId y : trial.outputs()) last_use[base_of(trial, y)] = trial.node_count() - 1;

    Option option{meeting};
    std::vector<double> freed(trial.node_count());
    double live = 0;
    for (NodeId id = 0; id < trial.node_count(); ++id) {
      const Node& step = trial.node(id);
      const bool is_fused = step.op->has(kElementwise) && !is_stored[step.results[0]];
      if (!step.operands.empty() && !step.op->has(kView) && !is_fused) {
        double written = 0;
        for (ValueId y : step.results) {
          const double bytes =
              static_cast<double>(trial.layout(y).largest_box()) * size_of(trial.dtype(y));
          written += bytes;
          freed[last_use[y]] += bytes;
        }
        live += written;
        option.seconds += seconds_of(trial, id, written);
        const int64_t scratch = target_.scratch_bytes != nullptr
                                    ? target_.scratch_bytes(target_.platform, trial, step)
                                    : 0;
        option.bytes = std::max(option.bytes, live + static_cast<double>(scratch));
      }
      live -= freed[id];
    }
    return option;
  }

  double seconds_of(const Graph& graph, NodeId id, double written_bytes) {
    const Node& node = graph.node(id);
    if (node.is(ops::exchange))
      return costs_.seconds(exchange_of(graph, node), graph.dtype(node.results[0]));
    if (!is_attention(node)) return copy_seconds(costs_.rates(), written_bytes);
    return costs_.seconds(graph, {Instruction::Kind::Kernel, {id}, node.operands, node.results});
  }

  const Target& target_;
  const Thrift thrift_;
  CostModel costs_;
  std::unordered_map<Digest, Option, DigestHash> chosen_;
};

struct Spread {
  Graph graph;
  double bytes = 0;
};

std::optional<Spread> spread(const Graph& graph, const Target& target, Thrift thrift) {
  const auto first = std::ranges::find_if(
      graph.nodes(), [&](const Node& node) { return has_split_keys(graph, node); });
  if (first == graph.nodes().end()) return std::nullopt;
  Chooser chooser(target, thrift, graph.layout(first->results[0]).mesh.size());
  Spread result;
  RowMover mover(result.graph);
  rewrite(graph, result.graph, [&](const Node& node, const Values& operands) {
    if (!has_split_keys(graph, node)) return copy_node(graph, result.graph, node, operands);
    mover.set_source(node.source);
    mover.explain("attention needs its mask");
    const SplitAttention split = described(graph, node, operands, mover);
    const Option& option = chooser.choose(result.graph, split);
    result.bytes = std::max(result.bytes, option.bytes);
    return write_split_attention(mover, split, option.meeting, target.platform);
  });
  return result;
}

}  // namespace

std::optional<Graph> spread_attention(const Graph& graph, const Target& target, Thrift thrift) {
  const std::optional<Spread> result = spread(graph, target, thrift);
  return result ? std::optional(without_dead_nodes(result->graph)) : std::nullopt;
}

int64_t spread_attention_bytes(const Graph& graph, const Target& target, Thrift thrift) {
  const std::optional<Spread> own = spread(graph, target, thrift);
  auto bytes = static_cast<int64_t>(own ? std::min(own->bytes, 9e18) : 0);
  for (const Node& node : graph.nodes()) {
    if (!node.is(ops::repeat)) continue;
    bytes =
        std::max(bytes, spread_attention_bytes(*node.attrs.get<Region>("body"), target, thrift));
  }
  return bytes;
}

}  // namespace shardwise::compiler
