#include "compiler/sharding/sequence/split_attention.h"

#include <algorithm>
#include <limits>
#include <utility>

#include "base/lists.h"
#include "ir/attention.h"

namespace shardwise::compiler {
namespace {

using namespace ir;

constexpr size_t kHeads = 1;
constexpr size_t kRows = 2;

// Each turn, and each device that a halo reaches, adds nodes to every layer.
constexpr int64_t kMostTurns = 16;
constexpr int64_t kWidestHalo = 32;

constexpr double kMinusInfinity = -std::numeric_limits<double>::infinity();

// Each run of `count` parts as one, over these axes.
Cuts joined_parts(const Cuts& cuts, std::vector<int> axes, int64_t count) {
  std::vector<Range> parts;
  for (size_t first = 0; first < cuts.parts().size(); first += count) {
    parts.push_back({cuts.parts()[first].begin, cuts.parts()[first + count - 1].end});
  }
  return {std::move(axes), std::move(parts)};
}

// Each part cut in `count`, between units of that length, over further axes.
Cuts divided_parts(const Cuts& cuts, const std::vector<int>& axes, int64_t count, int64_t unit) {
  Ints sizes;
  for (const Range& part : cuts.parts()) {
    for (int64_t i = 0; i < count; ++i) {
      sizes.push_back(fair_share({0, part.size() / unit}, i, count).size() * unit);
    }
  }
  return Cuts::of_sizes(joined(cuts.axes(), axes), sizes);
}

// The same boxes, on a mesh in which `axis` has become two.
Layout on_finer_mesh(const Layout& layout, const Mesh& mesh, int axis) {
  Layout finer{mesh, {}};
  for (const Cuts& cuts : layout.dims) {
    std::vector<int> axes;
    for (const int own : cuts.axes()) {
      if (own <= axis) axes.push_back(own);
      if (own >= axis) axes.push_back(own + 1);
    }
    finer.dims.emplace_back(std::move(axes), cuts.parts());
  }
  return finer;
}

class Writer {
 public:
  Writer(RowMover& mover, const SplitAttention& node, const Platform& platform)
      : mover_(mover),
        graph_(mover.graph()),
        node_(node),
        platform_(platform),
        at_(*node.op, graph_.types(node.operands)),
        visibility_(node.attrs, graph_.shape(node.operands[0]), graph_.shape(node.operands[1])),
        is_gradient_(node.op == &ops::attention_grad),
        operands_(node.operands),
        attrs_(node.attrs) {}

  Values write(const Meeting& meeting) {
    Values results =
        rows_of(0).axes() == rows_of(1).axes() ? among_groups(meeting) : where_the_keys_are();
    for (size_t i = 0; i < results.size(); ++i) {
      results[i] = mover_.relabeled(mover_.converted(results[i], node_.types[i].dtype),
                                    node_.types[i].shape, node_.layouts[i]);
    }
    return results;
  }

 private:
  // An operand, and its dimension of queries or keys.
  struct Rows {
    size_t operand = 0;
    size_t dim = kRows;
  };

  const Cuts& rows_of(size_t operand) const { return mover_.cuts(operands_[operand], kRows); }
  bool mask_varies(size_t dim) const {
    const int64_t length =
        dim == 3 ? visibility_.keys.original_length() : graph_.shape(operands_[0])[dim];
    return at_.mask && graph_.shape(operands_[*at_.mask])[dim] == length;
  }

  std::vector<Rows> by_query() const {
    std::vector<Rows> all = {{0}};
    if (is_gradient_) append(all, {{3}, {4}, {5}});
    if (at_.mask && mask_varies(kRows)) all.push_back({*at_.mask});
    if (at_.segments) all.push_back({*at_.segments, 1});
    return all;
  }

  std::vector<Rows> by_key() const {
    std::vector<Rows> all = {{1}, {2}};
    if (at_.segments) all.push_back({*at_.segments + 1, 1});
    return all;
  }

  size_t results_by_query() const { return is_gradient_ ? 1 : 2; }

  // The operands, with the mask broadcast to the scores again.
  Values with_full_mask(Values operands) {
    const ValueId q = operands[0];
    if (at_.mask) {
      ValueId& mask = operands[*at_.mask];
      Shape shape = graph_.shape(q);
      Layout layout = mover_.layout(q);
      shape[3] = visibility_.keys.original_length();
      layout.dims[3] = mask_varies(3) ? mover_.cuts(mask, 3) : Cuts::whole(shape[3]);
      if (shape != graph_.shape(mask) || layout != mover_.layout(mask)) {
        mask =
            mover_.emit(ops::broadcast, {mask}, {{"shape", shape}, {"dims", sequence(4)}}, layout);
      }
    }
    return operands;
  }

  // The op itself, on what each device holds.
  Values attend(const Values& operands, const Attrs& attrs) {
    const ValueId q = operands[0];
    Types types = node_.types;
    std::vector<Layout> layouts;
    for (size_t i = 0; i < types.size(); ++i) {
      const ValueId model = operands[is_gradient_ ? i : 0];
      Shape& shape = types[i].shape;
      Layout& layout = layouts.emplace_back(mover_.layout(model));
      shape[kRows] = graph_.shape(model)[kRows];
      if (shape[kHeads] == graph_.shape(q)[kHeads]) layout.dims[kHeads] = mover_.cuts(q, kHeads);
      layout.dims.pop_back();
      if (shape.size() == 4) layout.dims.push_back(Cuts::whole(shape[3]));
    }
    return mover_.emit(*node_.op, with_full_mask(operands), attrs, types, layouts);
  }

  // ---- Log-sums

  ValueId with_replaced(ValueId x, double value, double other) {
    const ValueId is_it = mover_.apply(ops::equal, {x, mover_.full_like(x, value)});
    return mover_.apply(ops::select, {is_it, mover_.full_like(x, other), x});
  }

  // A row that sees no key has a log-sum of -inf, which must not be subtracted.
  ValueId finite(ValueId logsumexp) { return with_replaced(logsumexp, kMinusInfinity, 0); }

  ValueId exp_of_difference(ValueId a, ValueId b) {
    return mover_.apply(ops::exp, {mover_.apply(ops::subtract, {a, b})});
  }

  ValueId weighted(ValueId out, ValueId weights) {
    const ValueId spread =
        mover_.emit(ops::broadcast, {weights},
                    {{"shape", graph_.shape(out)}, {"dims", sequence(3)}}, mover_.layout(out));
    return mover_.apply(ops::multiply, {mover_.widened(out), spread});
  }

  // The (out, logsumexp) over two sets of keys, from those over each.
  Values merged(const Values& a, const Values& b) {
    const ValueId shift = finite(mover_.apply(ops::maximum, {a[1], b[1]}));
    const ValueId total =
        mover_.apply(ops::add, {exp_of_difference(a[1], shift), exp_of_difference(b[1], shift)});
    const ValueId logsumexp = mover_.apply(ops::add, {shift, mover_.apply(ops::log, {total})});
    const ValueId divisor = with_replaced(total, 0, 1);
    const auto share = [&](const Values& part) {
      return weighted(part[0],
                      mover_.apply(ops::divide, {exp_of_difference(part[1], shift), divisor}));
    };
    return {mover_.apply(ops::add, {share(a), share(b)}), logsumexp};
  }

  // The (out, logsumexp, total) over each device's own keys, also for a gradient.
  Values forward_with_totals() {
    Values operands = with_full_mask(operands_);
    operands.erase(operands.begin() + 3, operands.begin() + static_cast<int64_t>(at_.required));
    Types types = is_gradient_ ? graph_.types({operands_[3], operands_[4]}) : node_.types;
    std::vector<Layout> layouts = node_.layouts;
    if (is_gradient_) layouts = {mover_.layout(operands_[3]), mover_.layout(operands_[4])};
    return mover_.emit(ops::attention, operands, attrs_, joined(types, {types[1]}),
                       joined(layouts, {layouts[1]}));
  }

  // Each device attends to its own keys, as suits a few queries and a split cache. At large scores
  // a log-sum has lost its sum, so the gradient counts that again, and divides dout by it.
  Values where_the_keys_are() {
    mover_.explain("attention's keys are split, so devices merge what their own gave");
    const auto reduced = [&](ValueId x, Reducer reducer = Reducer::Sum) {
      return mover_.moved(x, mover_.layout(x), rows_of(1).axis_set(), reducer);
    };
    attrs_ = attrs_.with("partial", int64_t{1});
    const Values own = forward_with_totals();
    const ValueId shift = finite(is_gradient_ ? operands_[4] : reduced(own[1], Reducer::Max));
    const ValueId weights = mover_.apply(ops::multiply, {exp_of_difference(own[1], shift), own[2]});
    const ValueId total = reduced(weights);
    const auto over_total = [&](ValueId x) {
      return mover_.apply(ops::divide, {x, with_replaced(total, 0, 1)});
    };
    if (!is_gradient_) {
      return {reduced(weighted(own[0], over_total(weights))),
              mover_.apply(ops::add, {shift, mover_.apply(ops::log, {total})})};
    }
    ValueId& dout = operands_[5];
    dout = mover_.converted(weighted(dout, over_total(mover_.full_like(total, 1))),
                            graph_.dtype(dout));
    const Values gradients = attend(operands_, attrs_);
    return {reduced(mover_.widened(gradients[0])), gradients[1], gradients[2]};
  }

  // ---- Heads for rows

  // The last axes of the sequence, which have `count` parts together. One may have to become two.
  std::vector<int> take_inner_axes(int64_t count) {
    const Mesh mesh = mover_.layout(operands_[0]).mesh;
    std::vector<int> axes = rows_of(0).axes();
    while (part_count(mesh, {axes.begin() + 1, axes.end()}) >= count) axes.erase(axes.begin());
    const int64_t spare = part_count(mesh, axes) / count;
    if (spare == 1) return axes;

    const int axis = axes[0];
    std::vector<Mesh::Axis> shape = mesh.shape();
    const Mesh::Axis whole = shape[axis];
    shape[axis] = {whole.name + "[inner]", whole.size / static_cast<int>(spare)};
    shape.insert(shape.begin() + axis, {whole.name + "[outer]", static_cast<int>(spare)});
    const Mesh finer = mesh.reshape(std::move(shape));
    for (ValueId& x : operands_) {
      x = mover_.relabeled(x, graph_.shape(x), on_finer_mesh(mover_.layout(x), finer, axis));
    }
    return take_inner_axes(count);
  }

  Values among_groups(const Meeting& meeting) {
    const int64_t count = meeting.head_parts;
    if (count == 1) return balanced(meeting);
    const std::vector<int> inner = take_inner_axes(count);
    std::vector<int> outer = rows_of(0).axes();
    outer.resize(outer.size() - inner.size());
    const Layout queries = mover_.layout(operands_[0]);
    const Layout keys = mover_.layout(operands_[1]);
    const int64_t key_heads = graph_.shape(operands_[1])[kHeads];

    const char* const reason = "attention over a split sequence exchanges heads for rows";
    mover_.explain(reason);
    for (size_t i = 0; i < operands_.size(); ++i) {
      ValueId& x = operands_[i];
      const Shape& shape = graph_.shape(x);
      Layout layout = mover_.layout(x);
      for (const Rows& rows : joined(by_query(), by_key())) {
        if (rows.operand == i)
          layout.dims[rows.dim] = joined_parts(layout.dims[rows.dim], outer, count);
      }
      if (i < at_.required || (i == at_.mask && mask_varies(kHeads))) {
        layout.dims[kHeads] =
            divided_parts(layout.dims[kHeads], inner, count, shape[kHeads] / key_heads);
      }
      x = mover_.moved(x, layout);
    }

    Values results = outer.empty() ? attend(operands_, attrs_) : balanced(meeting);
    mover_.explain(reason);
    for (size_t i = 0; i < results.size(); ++i) {
      const ValueId y = mover_.converted(results[i], node_.types[i].dtype);
      Layout layout = mover_.layout(y);
      layout.dims[kHeads] = (graph_.shape(y)[kHeads] == key_heads ? keys : queries).dims[kHeads];
      layout.dims[kRows] = (i < results_by_query() ? queries : keys).dims[kRows];
      results[i] = mover_.moved(y, layout);
    }
    return results;
  }

  // ---- The zigzag

  Values balanced(const Meeting& meeting) {
    if (meeting.fetches_halo) return with_halo();
    if (!meeting.is_zigzag) return in_turns(meeting.turns);
    const std::vector<Range> parts = rows_of(0).parts();
    Ints kept;
    std::vector<Range> runs;
    for (size_t i = 0; i < parts.size(); ++i) {
      const Range own = fair_share(parts[i], 0, 2);
      kept.push_back(own.size());
      append(runs, {own, fair_share(parts[parts.size() - 1 - i], 1, 2)});
    }
    attrs_ = attrs_.with("query_order", RowOrder::attribute(parts.back().end, runs));

    const char* const reason = "causal attention swaps early and late queries, to balance its work";
    mover_.explain(reason);
    for (const auto& [operand, dim] : by_query()) {
      operands_[operand] = mover_.with_tails_swapped(operands_[operand], dim, kept);
    }
    Values results = in_turns(meeting.turns);
    mover_.explain(reason);
    for (size_t i = 0; i < results_by_query(); ++i) {
      results[i] = mover_.with_tails_swapped(mover_.converted(results[i], node_.types[i].dtype),
                                             kRows, kept);
    }
    return results;
  }

  // ---- The keys

  Values with_halo() {
    mover_.explain("attention over a split sequence sends the halo of its window");
    const Cuts home = rows_of(1);
    std::vector<Range> seen = rows_of(0).parts();
    for (Range& part : seen) part = visibility_.seen_by(part);
    const Cuts needed(home.axes(), std::move(seen));
    for (const auto& [operand, dim] : by_key()) {
      operands_[operand] = mover_.moved(operands_[operand], dim, needed);
    }
    Values results = attend(operands_, attrs_);
    for (size_t i = results_by_query(); i < results.size(); ++i) {
      results[i] = mover_.summed_into(results[i], kRows, home);
    }
    return results;
  }

  // Attends to these slices of the devices' keys. Their gradients go back to where they came from.
  Values one_turn(const Cuts& slices, const Attrs& attrs) {
    const Cuts packed = Cuts::of_sizes(slices.axes(), slices.sizes());
    Values operands = operands_;
    for (const auto& [operand, dim] : by_key()) {
      const ValueId own = mover_.packed(mover_.moved(operands[operand], dim, slices), dim);
      operands[operand] = mover_.moved(own, dim, Cuts::whole(packed.parts().back().end));
    }
    Values results = attend(operands, attrs);
    for (size_t i = results_by_query(); i < results.size(); ++i) {
      // As with other activations, an accelerator's terms travel in 16 bits.
      const ValueId terms = platform_.is_accelerator() ? results[i] : mover_.widened(results[i]);
      const ValueId sum = mover_.moved(terms, kRows, packed, slices.axis_set());
      results[i] = mover_.relabeled(mover_.converted(sum, node_.types[i].dtype), kRows,
                                    visibility_.keys.original_length(), slices);
    }
    return results;
  }

  Values in_turns(int64_t turns) {
    const Cuts home = rows_of(1);
    if (turns == 1) {
      mover_.explain("attention over a split sequence gathers its keys and values");
      return one_turn(home, attrs_);
    }
    mover_.explain("attention over a split sequence passes its keys and values round a ring");
    Values so_far;
    Values dk;
    Values dv;
    for (int64_t turn = 0; turn < turns; ++turn) {
      std::vector<Range> slices = home.parts();
      for (Range& slice : slices) slice = fair_share(slice, turn, turns);
      const Attrs attrs =
          attrs_.with("partial", int64_t{1})
              .with("key_order", RowOrder::attribute(home.parts().back().end, slices));
      const Values own = one_turn({home.axes(), slices}, attrs);
      if (is_gradient_) {
        dk.push_back(own[1]);
        dv.push_back(own[2]);
      }
      if (turn == 0) {
        so_far = own;
        continue;
      }
      so_far =
          is_gradient_
              ? Values{mover_.apply(ops::add, {mover_.widened(so_far[0]), mover_.widened(own[0])})}
              : merged(so_far, own);
      if (turn + 1 == turns) break;
      for (ValueId& x : so_far) x = mover_.stored(x);
    }
    if (!is_gradient_) return so_far;
    return {so_far[0], mover_.assembled(dk, kRows, home), mover_.assembled(dv, kRows, home)};
  }

  RowMover& mover_;
  const Graph& graph_;
  const SplitAttention& node_;
  const Platform& platform_;
  const AttentionOperands at_;
  const Visibility visibility_;
  const bool is_gradient_;
  Values operands_;  // as they lie now
  Attrs attrs_;
};

// The sizes of the groups that can exchange heads for rows: the last axes of the sequence, and a
// divisor of the one before. Query heads stay with their key head.
Ints head_parts_for(const Graph& graph, const SplitAttention& node) {
  const Layout& queries = graph.layout(node.operands[0]);
  const Cuts& heads = graph.layout(node.operands[1]).dims[kHeads];
  const int64_t key_heads = graph.shape(node.operands[1])[kHeads];
  const int64_t group = graph.shape(node.operands[0])[kHeads] / key_heads;
  Ints counts = {1};
  Ints sizes = heads.sizes();
  for (int64_t& size : sizes) size *= group;
  if (!heads.tiles(key_heads) || sizes != queries.dims[kHeads].sizes()) return counts;
  const std::vector<int>& axes = queries.dims[kRows].axes();
  int64_t inner = 1;
  for (auto axis = axes.rbegin(); axis != axes.rend(); ++axis) {
    const int64_t size = queries.mesh.shape()[*axis].size;
    for (int64_t count = 2; count <= size && inner * count <= heads.largest_part(); ++count) {
      if (size % count == 0) counts.push_back(inner * count);
    }
    inner *= size;
  }
  return counts;
}

}  // namespace

std::vector<Meeting> meetings_for(const Graph& graph, const SplitAttention& node) {
  const Cuts& queries = graph.layout(node.operands[0]).dims[kRows];
  const Cuts& keys = graph.layout(node.operands[1]).dims[kRows];
  if (queries.axes() != keys.axes()) return {Meeting{}};
  const Visibility visibility(node.attrs, graph.shape(node.operands[0]),
                              graph.shape(node.operands[1]));
  std::vector<Meeting> meetings;
  for (const int64_t head_parts : head_parts_for(graph, node)) {
    const int64_t groups = std::ssize(keys.parts()) / head_parts;
    const int64_t rows = keys.largest_part() * head_parts;
    if (groups > 1 && visibility.window > 0 &&
        visibility.window + std::abs(visibility.lead()) <= kWidestHalo * rows) {
      meetings.push_back({.head_parts = head_parts, .fetches_halo = true});
    }
    const int64_t most =
        node.has_additive_mask ? 1 : std::min({kMostTurns, 2 * groups - 1, keys.largest_part()});
    for (int64_t turns = 1; turns <= most; turns *= 2) {
      meetings.push_back({.head_parts = head_parts, .turns = turns});
      if (groups > 1 && visibility.is_causal && queries.largest_part() > 1) {
        meetings.push_back({.head_parts = head_parts, .is_zigzag = true, .turns = turns});
      }
    }
  }
  return meetings;
}

Values write_split_attention(RowMover& mover, const SplitAttention& node, const Meeting& meeting,
                             const Platform& platform) {
  return Writer(mover, node, platform).write(meeting);
}

}  // namespace shardwise::compiler
