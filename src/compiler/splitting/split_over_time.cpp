#include "compiler/splitting/split_over_time.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "base/dtype.h"
#include "base/lists.h"
#include "compiler/sharding/tensor_axes.h"
#include "compiler/value_kinds.h"
#include "ir/experts.h"

namespace shardwise::compiler {
namespace {

using namespace ir;

// By value, the axes over which it stays split even if weights are gathered once: tokens travel to
// a mixture's params along the axes of their experts, and so its gradients are made there.
std::vector<AxisSet> axes_kept_by_mixtures(const Graph& graph) {
  std::vector<AxisSet> kept(graph.value_count());
  for (NodeId id = graph.node_count(); id-- > 0;) {
    const Node& node = graph.node(id);
    if (is_mixture(*node.op)) {
      for (int64_t i = kFirstParam; has_experts(node.attrs, i); ++i) {
        kept[node.operands[i]] |= graph.layout(node.operands[i]).dims[0].axis_set();
      }
    } else if (is_light(node)) {
      for (ValueId x : node.operands) kept[x] |= kept[node.results[0]];
    }
  }
  std::vector<bool> is_gradient(graph.value_count());
  for (const Node& node : graph.nodes()) {
    for (size_t i = 0; i < node.results.size(); ++i) {
      const ValueId y = node.results[i];
      is_gradient[y] = is_mixture(*node.op)
                           ? has_experts(node.attrs, operand_like(*node.op, node.attrs, i))
                           : is_light(node) && std::ranges::any_of(node.operands, [&](ValueId x) {
                               return is_gradient[x];
                             });
      if (is_gradient[y])
        kept[y] = graph.layout(y).dims.empty() ? 0 : graph.layout(y).dims[0].axis_set();
    }
  }
  return kept;
}

// The axes along which devices have different tokens of the loop's batch: those that cut its rows,
// and those that cut its sequence and are not `tensor_axes`. A float's last dimension has features.
AxisSet token_axes(const Graph& graph, const PartLoop& loop, const Cuts& rows,
                   AxisSet tensor_axes) {
  AxisSet axes = 0;
  for (const auto& [value, share] : loop.work.inputs) {
    if (!share.is_rows()) continue;
    const std::vector<Cuts>& dims = graph.layout(value).dims;
    const size_t count = dims.size() - (is_float(graph.dtype(value)) ? 1 : 0);
    for (size_t dim = 0; dim < count; ++dim) axes |= dims[dim].axis_set();
  }
  return rows.axis_set() | (axes & ~tensor_axes);
}

AxisSet tensor_axes_of(const Graph& graph) {
  return tensor_parallel_axes(graph, value_kinds(graph));
}

class TimeSplitter {
 public:
  TimeSplitter(const Graph& graph, const LoopPlan& plan, const TimeSplitOptions& options)
      : graph_(graph),
        plan_(plan),
        options_(options),
        runs_(PartRun::of(options.mesh, options.cuts, options.parts)),
        kept_(axes_kept_by_mixtures(graph)),
        tensor_axes_(options.gathers_over_sequence ? tensor_axes_of(graph) : 0),
        builder_(result_),
        now_(graph.value_count(), kNoValue) {
    layouts_.has_stages = options.has_stages;
    for (const ValueKind kind : value_kinds(graph)) {
      layouts_.is_activation.push_back(kind == ValueKind::Activation);
    }
  }

  Graph run() {
    for (ValueId input : graph_.inputs()) {
      now_[input] =
          result_.add_input(graph_.type(input), graph_.producer(input).attrs.flag("activation"));
    }
    for (ValueId value = 0; value < graph_.value_count(); ++value) {
      if (plan_.is_wanted[value] && plan_.loop_of[value] == kOutside) emit(value);
    }
    for (ValueId output : graph_.outputs()) emit(output);
    result_.set_outputs(translated(graph_.outputs()));
    return std::move(result_);
  }

 private:
  Values translated(Values values) const {
    for (ValueId& value : values) value = now_[value];
    return values;
  }

  // Nodes keep their order, but for those that a loop needs before their turn.
  void emit(ValueId value) {
    for (Values path = {value}; !path.empty();) {
      if (now_[path.back()] != kNoValue) {
        path.pop_back();
        continue;
      }
      const NodeId id = graph_.producer_id(path.back());
      const int index = plan_.loop_of[path.back()];
      const Values inputs = index == kOutside ? operands_outside(graph_, plan_, id)
                                              : values_of(plan_.loops[index].work.inputs);
      const size_t depth = path.size();
      std::copy_if(inputs.rbegin(), inputs.rend(), std::back_inserter(path),
                   [&](ValueId input) { return input != kNoValue && now_[input] == kNoValue; });
      if (path.size() > depth) continue;
      if (index == kOutside) {
        emit_node(graph_.node(id), inputs);
      } else {
        emit_loop(plan_.loops[index], builder_.wrap(translated(inputs)));
      }
    }
  }

  void emit_node(const Node& node, Values operands) {
    builder_.set_source(node.source);
    for (size_t i = 0; i < operands.size(); ++i) {
      operands[i] = operands[i] != kNoValue ? now_[operands[i]]
                                            : builder_.full(graph_.type(node.operands[i]), 0).id();
    }
    const NodeId id =
        result_.add(*node.op, operands, node.attrs, graph_.types(node.results), node.source);
    for (size_t i = 0; i < node.results.size(); ++i) {
      if (plan_.loop_of[node.results[i]] == kOutside)
        now_[node.results[i]] = result_.node(id).results[i];
    }
  }

  static Values values_of(const std::vector<Need>& needs) {
    Values values;
    for (const Need& need : needs) values.push_back(need.value);
    return values;
  }

  void emit_loop(const PartLoop& loop, Vals inputs) {
    // Over the rows' axes that split no weight, as with split optimizer state, sums stay local.
    AxisSet local = options_.gathers_over_sequence
                        ? token_axes(graph_, loop, options_.cuts, tensor_axes_)
                        : options_.cuts.axis_set();
    for (size_t i = 0; i < inputs.size(); ++i) {
      const auto& [value, share] = loop.work.inputs[i];
      const Layout& layout = graph_.layout(value);
      if (share.is_rows()) {
        layouts_.rows.emplace(value, layout);
      } else if (!options_.gathers_once) {
        if (!layouts_.is_activation[value]) local &= ~layout.axis_set();
      } else if (const AxisSet axes = local & ~kept_[value]; (layout.axis_set() & axes) != 0) {
        builder_.set_source(graph_.producer(value).source);
        const Sharding gathered(without_axes(layout, graph_.shape(value), axes));
        // The first constraint has a cast made before the gather, and not after it.
        inputs[i] = constrained_to(constrained_to(inputs[i], Sharding(layout)), gathered);
      }
    }
    for (const auto& [value, share] : loop.results) {
      const Layout& layout = graph_.layout(value);
      if (share.is_rows()) {
        layouts_.rows.emplace(value, layout);
      } else if (options_.lays_out_sums) {
        layouts_.sums.emplace(value,
                              without_axes(layout, graph_.shape(value), local & ~kept_[value]));
      }
    }
    const Vals results = emit_loops(builder_, graph_, loop, runs_, layouts_, inputs);
    for (size_t i = 0; i < results.size(); ++i) {
      const ValueId value = loop.results[i].value;
      const auto sum = layouts_.sums.find(value);
      const bool moves = sum != layouts_.sums.end() && sum->second != graph_.layout(value);
      builder_.set_source(graph_.producer(value).source);
      now_[value] =
          (moves ? constrained_to(results[i], Sharding(graph_.layout(value))) : results[i]).id();
    }
  }

  const Graph& graph_;
  const LoopPlan& plan_;
  const TimeSplitOptions& options_;
  const std::vector<PartRun> runs_;
  const std::vector<AxisSet> kept_;
  const AxisSet tensor_axes_;
  LoopLayouts layouts_;
  Graph result_;
  Builder builder_;
  Values now_;  // by value
};

}  // namespace

Graph split_over_time(const Graph& graph, const LoopPlan& plan, const TimeSplitOptions& options) {
  return TimeSplitter(graph, plan, options).run();
}

int64_t bytes_of_gathering_once(const Graph& graph, const LoopPlan& plan, const Cuts& cuts) {
  const std::vector<AxisSet> kept = axes_kept_by_mixtures(graph);
  const AxisSet tensor_axes = tensor_axes_of(graph);
  int64_t bytes = 0;
  for (const PartLoop& loop : plan.loops) {
    const AxisSet axes = token_axes(graph, loop, cuts, tensor_axes);
    int64_t weights = 0;
    int64_t sums = 0;
    for (const auto& [value, share] : joined(loop.work.inputs, loop.results)) {
      if (share.is_rows()) continue;
      const Layout& layout = graph.layout(value);
      const int64_t gathered =
          without_axes(layout, graph.shape(value), axes & ~kept[value]).largest_box();
      const DType dtype = share.is_term() ? accumulator_of(graph.dtype(value)) : graph.dtype(value);
      (share.is_term() ? sums : weights) += (gathered - layout.largest_box()) * size_of(dtype);
    }
    if (weights > 0) bytes = std::max(bytes, weights + sums);
  }
  return bytes;
}

int64_t bytes_of_casting_once(const Graph& graph, const LoopPlan& plan) {
  const std::vector<ValueKind> kinds = value_kinds(graph);
  int64_t bytes = 0;
  for (const PartLoop& loop : plan.loops) {
    int64_t copies = 0;
    for (const auto& [value, share] : loop.work.inputs) {
      if (share.is_whole() && kinds[value] == ValueKind::Weight &&
          graph.producer(value).is(ops::convert)) {
        copies += graph.layout(value).largest_box() * size_of(graph.dtype(value));
      }
    }
    bytes = std::max(bytes, copies);
  }
  return bytes;
}

}  // namespace shardwise::compiler
