#include "compiler/simplify/recompute_stacks.h"

#include <algorithm>
#include <map>
#include <memory>
#include <utility>

#include "base/lists.h"
#include "compiler/rewrite.h"
#include "ir/region.h"

namespace shardwise::compiler {
namespace {

using namespace ir;

const Graph& body_of(const Node& loop) { return *loop.attrs.get<Region>("body"); }

bool is_zeros(const Graph& graph, ValueId x) {
  const Node& node = graph.producer(x);
  if (node.is(ops::broadcast)) return is_zeros(graph, node.operands[0]);
  return node.is(ops::constant) && node.attrs.integer("bits") == 0;
}

// Whether the lookup, whose last operand is its only index, takes one row along dimension 0.
bool takes_a_row(const Graph& graph, const Node& lookup) {
  Ints table_dims = sequence(graph.type(lookup.operands[0]).rank());
  if (table_dims.empty()) return false;
  table_dims[0] = -1;
  return lookup.attrs.ints("table_dims") == table_dims &&
         graph.shape(lookup.operands.back()) == Shape{1};
}

Attrs row_lookup(Val stack, const Attrs& like) {
  Ints table_dims = sequence(stack.rank());
  table_dims[0] = -1;
  return like.with("table_dims", table_dims);
}

// Whether the value is only read row by row, by the bodies of loops.
bool is_read_by_rows(const Graph& graph, ValueId stack, const std::vector<NodeId>& users) {
  const auto reads_rows = [&](NodeId id) {
    const Node& loop = graph.node(id);
    const int64_t index = index_of(loop.operands, stack);
    if (!loop.is(ops::repeat) || index < std::ssize(loop.results) ||
        std::ranges::count(loop.operands, stack) > 1)
      return false;
    const Graph& body = body_of(loop);
    const ValueId input = body.inputs()[index];
    return !contains(body.outputs(), input) &&
           std::ranges::all_of(body.nodes(), [&](const Node& node) {
             return !contains(node.operands, input) ||
                    (node.is(ops::gather) && node.operands.back() != input &&
                     takes_a_row(body, node));
           });
  };
  return !users.empty() && !contains(graph.outputs(), stack) &&
         std::ranges::all_of(users, reads_rows);
}

// What one loop will stack in place of its residuals.
struct Restacking {
  const Node* loop = nullptr;
  const Node* write = nullptr;  // of one residual; all have its index and bounds
  Values residuals;             // among the loop's results
  Graph rows;                   // the body, with the residuals' rows as its outputs
  Ints carries;                 // from which those follow

  // In the new graph: a stack for each of the carries and one that says which rows were written,
  // and then the loop's invariants.
  Values sources;
};

std::optional<Restacking> restacking_of(const Graph& graph, const Node& loop,
                                        const std::vector<std::vector<NodeId>>& users) {
  const Graph& body = body_of(loop);
  const std::vector<int> uses = use_counts(body);
  Restacking found{&loop};
  Values rows;
  int64_t saved_bytes = 0;
  for (size_t i = 0; i < loop.results.size(); ++i) {
    const Node& write = body.producer(body.outputs()[i]);
    if (!write.is(ops::scatter) || write.attrs.text("combiner") != "set" ||
        write.operands[0] != body.inputs()[i] || uses[write.operands[0]] > 1 ||
        uses[write.results[0]] > 1 || !takes_a_row(body, write) ||
        !is_zeros(graph, loop.operands[i]) ||
        !is_read_by_rows(graph, loop.results[i], users[loop.results[i]])) {
      continue;
    }
    const Node& first = found.write != nullptr ? *found.write : write;
    if (write.operands[2] != first.operands[2] ||
        write.attrs.text("bounds") != first.attrs.text("bounds") ||
        body.shape(write.results[0])[0] != body.shape(first.results[0])[0]) {
      continue;
    }
    found.write = &first;
    found.residuals.push_back(loop.results[i]);
    rows.push_back(write.operands[1]);
    saved_bytes += body.type(write.operands[1]).bytes();
  }
  if (rows.empty()) return std::nullopt;
  found.rows = body;
  found.rows.set_outputs(std::move(rows));
  const std::vector<int> needs = use_counts(found.rows);
  for (int64_t i = 0; i < std::ssize(loop.results); ++i) {
    if (needs[body.inputs()[i]] == 0) continue;
    found.carries.push_back(i);
    saved_bytes -= body.type(body.inputs()[i]).bytes();
  }
  return saved_bytes > 0 ? std::optional(std::move(found)) : std::nullopt;
}

// A loop with more carries, or more invariants, whose body is yet to be written.
struct WiderLoop {
  WiderLoop(const Node& loop, const Vals& given, const Vals& carries, const Vals& invariants)
      : loop(loop), builder(body), operands(given) {
    const int64_t own = std::ssize(loop.results);
    operands.insert(operands.begin() + own, carries.begin(), carries.end());
    append(operands, invariants);
    const Graph& old = body_of(loop);
    for (int64_t i = 0; i < std::ssize(operands); ++i) {
      const bool is_carry = i >= own && i < own + std::ssize(carries);
      const bool is_added = is_carry || i >= std::ssize(given) + std::ssize(carries);
      const bool is_activation =
          is_added ? is_carry : old.producer(old.inputs()[inputs.size()]).attrs.flag("activation");
      (is_added ? added : inputs)
          .emplace_back(builder, body.add_input(operands[i].type(), is_activation));
    }
    builder.set_source(loop.source);
  }

  Values emit(Builder& outer, const Vals& next) {
    const Attrs attrs = loop.attrs.with("body", make_region(std::move(body), next));
    return ids_of(outer.emit_all(ops::repeat, operands, attrs));
  }

  const Node& loop;
  Graph body;
  Builder builder;
  Vals operands;
  Vals inputs;  // for those of the old body
  Vals added;
};

class StackRewriter {
 public:
  explicit StackRewriter(const Graph& graph)
      : graph_(graph), users_(graph.users()), builder_(result_) {}

  std::optional<Graph> run() {
    rewrite(graph_, result_, [this](const Node& node, const Values& operands) {
      return node.is(ops::repeat) ? visit_loop(node, operands)
                                  : copy_node(graph_, result_, node, operands);
    });
    return has_changed_ ? std::optional(std::move(result_)) : std::nullopt;
  }

 private:
  Values visit_loop(const Node& loop, const Values& operands) {
    builder_.set_source(loop.source);
    for (const Restacking& stacks : restackings_) {
      if (std::ranges::find_first_of(loop.operands, stacks.residuals) != loop.operands.end()) {
        return read_again(loop, builder_.wrap(operands), stacks);
      }
    }
    if (std::optional<Restacking> stacks = restacking_of(graph_, loop, users_)) {
      return stack_carries(builder_.wrap(operands), restackings_.emplace_back(std::move(*stacks)));
    }
    Node same = loop;
    if (std::optional<Graph> body = recompute_stacks(body_of(loop))) {
      same.attrs = loop.attrs.with("body", std::make_shared<const Graph>(std::move(*body)));
      has_changed_ = true;
    }
    return copy_node(graph_, result_, same, operands);
  }

  // The old stacks stay, and are pruned once nothing reads them.
  Values stack_carries(const Vals& operands, Restacking& stacks) {
    const Node& loop = *stacks.loop;
    Graph with_index = body_of(loop);
    with_index.set_outputs(joined(with_index.outputs(), {stacks.write->operands[2]}));
    const Shape length = {with_index.shape(stacks.write->results[0])[0]};
    Vals empty;
    for (int64_t i : stacks.carries)
      empty.push_back(builder_.full({operands[i].dtype(), joined(length, operands[i].shape())}, 0));
    empty.push_back(builder_.full({DType::Bool, length}, 0));

    WiderLoop wider(loop, operands, empty, {});
    Vals next = inline_body(wider.builder, with_index, wider.inputs);
    const Val index = next.back();
    next.pop_back();
    for (size_t i = 0; i < empty.size(); ++i) {
      const Val row = i < stacks.carries.size() ? wider.inputs[stacks.carries[i]]
                                                : wider.builder.full({DType::Bool, {}}, 1);
      next.push_back(wider.builder.emit(
          ops::scatter, {wider.added[i], reshape(row, joined({1}, row.shape())), index},
          row_lookup(wider.added[i], stacks.write->attrs)));
    }
    Values results = wider.emit(builder_, next);
    const int64_t own = std::ssize(loop.results);
    stacks.sources = joined({results.begin() + own, results.end()},
                            ids_of({operands.begin() + own, operands.end()}));
    results.resize(own);
    return results;
  }

  // The residuals' rows that this lookup would find. A row that was never written is zeros.
  static Vals rows_at(const Node& lookup, Val index, const Restacking& stacks,
                      const Vals& sources) {
    Builder& builder = index.builder();
    const auto row_of = [&](Val stack) {
      const Val row = builder.emit(ops::gather, {stack, index}, row_lookup(stack, lookup.attrs));
      return reshape(row, {row.shape().begin() + 1, row.shape().end()});
    };
    Vals inputs;
    for (int64_t i = 0; i < std::ssize(stacks.loop->results); ++i) {
      inputs.push_back(contains(stacks.carries, i)
                           ? row_of(sources[index_of(stacks.carries, i)])
                           : builder.full(stacks.rows.type(stacks.rows.inputs()[i]), 0));
    }
    inputs.insert(inputs.end(), sources.begin() + std::ssize(stacks.carries) + 1, sources.end());
    const Val is_written = row_of(sources[stacks.carries.size()]);
    Vals rows = inline_body(builder, stacks.rows, inputs);
    for (Val& row : rows) row = select(broadcast(is_written, row.shape(), {}), row, 0);
    return rows;
  }

  Values read_again(const Node& loop, const Vals& operands, const Restacking& stacks) {
    has_changed_ = true;
    WiderLoop wider(loop, operands, {}, builder_.wrap(stacks.sources));
    const Graph& old = body_of(loop);
    Values now(old.value_count(), kNoValue);
    for (size_t i = 0; i < old.inputs().size(); ++i) now[old.inputs()[i]] = wider.inputs[i].id();
    const auto translated = [&](Values values) {
      for (ValueId& value : values) value = now[value];
      return wider.builder.wrap(values);
    };
    std::map<std::pair<ValueId, std::string>, Vals> rows;  // by index and bounds
    for (const Node& node : old.nodes()) {
      if (node.is(ops::parameter)) continue;
      wider.builder.set_source(node.source);
      const Vals given = translated(node.operands);
      const bool reads_input =
          node.is(ops::gather) && old.producer(node.operands[0]).is(ops::parameter);
      const ValueId table =
          reads_input ? loop.operands[index_of(old.inputs(), node.operands[0])] : kNoValue;
      if (contains(stacks.residuals, table)) {
        const auto [entry, is_new] =
            rows.try_emplace({node.operands[1], node.attrs.text("bounds")});
        if (is_new) entry->second = rows_at(node, given[1], stacks, wider.added);
        now[node.results[0]] = entry->second[index_of(stacks.residuals, table)].id();
        continue;
      }
      const Vals results = wider.builder.emit_all(*node.op, given, node.attrs);
      for (size_t i = 0; i < results.size(); ++i) now[node.results[i]] = results[i].id();
    }
    return wider.emit(builder_, translated(old.outputs()));
  }

  const Graph& graph_;
  const std::vector<std::vector<NodeId>> users_;
  Graph result_;
  Builder builder_;
  std::vector<Restacking> restackings_;
  bool has_changed_ = false;
};

}  // namespace

std::optional<Graph> recompute_stacks(const Graph& graph) {
  const auto is_loop = [](const Node& node) { return node.is(ops::repeat); };
  return std::ranges::any_of(graph.nodes(), is_loop) ? StackRewriter(graph).run() : std::nullopt;
}

}  // namespace shardwise::compiler
