#include "compiler/splitting/part_loop.h"

#include <utility>

#include "base/dtype.h"
#include "base/lists.h"
#include "compiler/splitting/part_writer.h"
#include "ir/region.h"

namespace shardwise::compiler {
namespace {

using namespace ir;

const Op& combiner_of(Reducer reducer) {
  if (reducer == Reducer::Max) return ops::maximum;
  if (reducer == Reducer::Min) return ops::minimum;
  return reducer == Reducer::Product ? ops::multiply : ops::add;
}

Val identity_of(Builder& builder, Reducer reducer, const TensorType& type) {
  if (reducer == Reducer::Sum) return builder.full(type, 0);
  return broadcast(reduce(builder.full({type.dtype, {0}}, 0), {0}, reducer), type.shape, {});
}

class LoopWriter {
 public:
  LoopWriter(Builder& outer, const Graph& graph, const PartLoop& loop, const LoopLayouts& layouts)
      : outer_(outer), graph_(graph), loop_(loop), layouts_(layouts) {}

  // The state of each result before the run: the sum so far, or empty tables.
  std::vector<Vals> start(const PartRun& run, std::vector<Vals> before) const {
    before.resize(loop_.results.size());
    for (size_t i = 0; i < before.size(); ++i) {
      const auto& [value, share] = loop_.results[i];
      const TensorType& type = graph_.type(value);
      outer_.set_source(graph_.producer(value).source);
      if (share.is_rows()) {
        before[i].clear();
        for (const Stretch& stretch : run.stretches()) {
          before[i].push_back(
              outer_.full({type.dtype, run.table_shape(type.shape, share, stretch)}, 0));
        }
      } else if (before[i].empty()) {
        const TensorType sum{accumulator_of(type.dtype), type.shape};
        before[i] = {as_sum(value, identity_of(outer_, share.reducer, sum))};
      }
    }
    return before;
  }

  // Emits the run's loop, and returns the state of each result after it.
  std::vector<Vals> emit(const PartRun& run, std::vector<Vals> states, const Vals& inputs) const {
    Graph body;
    Builder builder(body);
    Vals operands;
    const auto pass = [&](const Vals& values, bool is_activation) {
      Vals inside;
      for (const Val& value : values)
        inside.emplace_back(builder, body.add_input(value.type(), is_activation));
      append(operands, values);
      return inside;
    };
    std::vector<Vals> carries;
    carries.reserve(states.size());
    for (size_t i = 0; i < states.size(); ++i)
      carries.push_back(pass(states[i], loop_.results[i].share.is_rows()));
    const Source source = graph_.producer(loop_.results[0].value).source;
    outer_.set_source(source);
    builder.set_source(source);
    const Val trip = pass({outer_.full({DType::Int64, {}}, 0)}, false)[0];
    const auto part_of = [&](Val whole, const Share& rows, bool is_activation) {
      return run.take_part(pass(run.tables_of(whole, rows), is_activation), rows, trip);
    };

    PartWriter writer(graph_, run,
                      part_of(outer_.indices({run.all_rows()}, 0), Share::rows(0), false));
    for (size_t i = 0; i < inputs.size(); ++i) {
      const Need& need = loop_.work.inputs[i];
      const bool is_activation = layouts_.is_activation[need.value];
      if (need.share.is_rows()) {
        writer.give(need, as_part(need, run, part_of(inputs[i], need.share, is_activation)));
      } else {
        writer.give({need.value}, pass({inputs[i]}, is_activation)[0]);
      }
    }
    writer.write(loop_.work);

    Vals next;
    for (size_t i = 0; i < carries.size(); ++i) {
      const Need& result = loop_.results[i];
      builder.set_source(graph_.producer(result.value).source);
      const Val part = writer.get(result);
      if (result.share.is_rows()) {
        append(next, run.put_part(carries[i], result.share, trip, as_part(result, run, part)));
      } else {
        const Val sum = carries[i][0];
        next.push_back(as_sum(result.value, apply(combiner_of(result.share.reducer), sum,
                                                  convert(part, sum.dtype()))));
      }
    }
    next.push_back(trip + 1.0);

    Attrs attrs{{"body", make_region(std::move(body), next)}, {"trips", run.trips()}};
    if (layouts_.has_stages) attrs = attrs.with("first_part", run.first_part());
    const Vals results = outer_.emit_all(ops::repeat, operands, attrs);
    auto result = results.begin();
    for (Vals& state : states) {
      for (Val& value : state) value = *result++;
    }
    return states;
  }

  Val as_sum(ValueId value, Val sum) const {
    const auto layout = layouts_.sums.find(value);
    return layout == layouts_.sums.end() ? sum : constrained_to(sum, Sharding(layout->second));
  }

 private:
  Val as_part(const Need& need, const PartRun& run, Val part) const {
    const auto layout = layouts_.rows.find(need.value);
    if (layout == layouts_.rows.end() || !layout->second.dims[need.share.dim].is_split())
      return part;
    return constrained_to(part,
                          run.sharding_of(only_along(layout->second, need.share.dim), need.share));
  }

  Builder& outer_;
  const Graph& graph_;
  const PartLoop& loop_;
  const LoopLayouts& layouts_;
};

}  // namespace

Vals emit_loops(Builder& builder, const Graph& graph, const PartLoop& loop,
                const std::vector<PartRun>& runs, const LoopLayouts& layouts, const Vals& inputs) {
  const LoopWriter writer(builder, graph, loop, layouts);
  std::vector<Vals> states;
  std::vector<std::vector<Vals>> tables(loop.results.size());  // by result and run
  for (const PartRun& run : runs) {
    states = writer.emit(run, writer.start(run, std::move(states)), inputs);
    for (size_t i = 0; i < states.size(); ++i) tables[i].push_back(states[i]);
  }
  Vals results;
  for (const auto& [value, share] : loop.results) {
    builder.set_source(graph.producer(value).source);
    if (!share.is_rows()) {
      // What reads the sum must not have a say in the layout of the accumulator.
      results.push_back(
          convert(writer.as_sum(value, states[results.size()][0]), graph.dtype(value)));
      continue;
    }
    const Val whole = PartRun::join(runs, tables[results.size()], share);
    const auto layout = layouts.rows.find(value);
    const bool is_cut = layout != layouts.rows.end() && layout->second.dims[share.dim].is_split();
    results.push_back(is_cut ? constrained_to(whole, only_along(layout->second, share.dim))
                             : whole);
  }
  return results;
}

std::optional<int64_t> first_part_of(const Node& node) {
  for (const auto& [name, value] : node.attrs.entries()) {
    if (name == "first_part") return std::get<int64_t>(value);
  }
  return std::nullopt;
}

}  // namespace shardwise::compiler
