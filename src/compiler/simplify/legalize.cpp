#include "compiler/simplify/legalize.h"

#include <algorithm>

#include "compiler/rewrite.h"
#include "ir/experts.h"
#include "ir/grouped.h"
#include "ir/widen.h"

namespace shardwise::compiler {
namespace {

using namespace ir;

bool is_up_to_target(const Op& op) {
  const bool is_product =
      &op == &ops::dot || &op == &ops::grouped_dot || &op == &ops::grouped_outer;
  return op.decompose != nullptr || (op.has(kHeavy) && !is_product && !is_mixture(op));
}

// The value that `x` is a view of, or `x` itself.
Val viewed_by(Val x) {
  while (x.producer().op->has(kView)) x = {x.builder(), x.producer().operands[0]};
  return x;
}

// Applies to `base` the chain of views that led to `x`.
Val same_view(Val x, Val base) {
  const Node& node = x.producer();
  if (!node.op->has(kView)) return base;
  return x.builder().emit(*node.op, {same_view({x.builder(), node.operands[0]}, base)}, node.attrs);
}

// The 16-bit floats that `x` is a float32 copy of.
std::optional<Val> narrow_original(Val x) {
  const Node& node = viewed_by(x).producer();
  if (!node.is(ops::convert) || x.dtype() != DType::Float32) return std::nullopt;
  const Val original(x.builder(), node.operands[0]);
  return is_half(original.dtype()) ? std::optional(same_view(x, original)) : std::nullopt;
}

// A node that is replaced by others stays in the graph, unused.
class Legalizer final : public Builder {
 public:
  Legalizer(Graph& graph, const Target& target) : Builder(graph), target_(target) {}

  bool has_changed() const { return has_changed_; }

  Vals emit_all(const Op& op, const Vals& operands, const Attrs& attrs) override {
    if (&op == &ops::cross_entropy) {
      if (const std::optional<Vals> results = on_narrow_logits(op, operands)) return *results;
    }
    if (&op == &ops::convert) {
      const std::optional<Val> rounded = narrow_gradient(operands[0], attrs.get<DType>("dtype"));
      if (rounded) return {*rounded};
    }
    Vals results = Builder::emit_all(op, operands, attrs);
    const Support support = is_up_to_target(op) ? support_of(results[0]) : Support::Native;
    if (support == Support::Native) return results;
    has_changed_ = true;
    if (support == Support::Decomposed) return op.decompose(*this, operands, attrs);
    const Vals wide = emit_all(op, widened(operands), attrs);
    for (size_t i = 0; i < wide.size(); ++i) results[i] = convert(wide[i], results[i].dtype());
    return results;
  }

 private:
  Support support_of(Val result) const { return target_.support(graph(), result.producer()); }

  std::optional<Vals> on_narrow_logits(const Op& op, Vals operands) {
    const std::optional<Val> logits = narrow_original(operands[0]);
    if (!logits) return std::nullopt;
    operands[0] = *logits;
    Vals results = Builder::emit_all(op, operands, {});
    if (support_of(results[0]) != Support::Native) return std::nullopt;
    has_changed_ = true;
    return results;
  }

  // If `x` is the gradient by a float32 copy of 16-bit logits, and is about to be rounded to their
  // dtype, computes it from the 16-bit logits instead.
  std::optional<Val> narrow_gradient(Val x, DType dtype) {
    const Node& node = viewed_by(x).producer();
    if (!node.is(ops::cross_entropy_grad)) return std::nullopt;
    const std::optional<Vals> results = on_narrow_logits(*node.op, wrap(node.operands));
    if (!results || results->front().dtype() != dtype) return std::nullopt;
    return same_view(x, results->front());
  }

  const Target& target_;
  bool has_changed_ = false;
};

}  // namespace

std::optional<Graph> legalize(const Graph& graph, const Target& target) {
  const auto may_change = [&](const Node& node) {
    if (node.is(ops::cross_entropy) || node.is(ops::cross_entropy_grad)) return true;
    return is_up_to_target(*node.op) && target.support(graph, node) != Support::Native;
  };
  if (std::none_of(graph.nodes().begin(), graph.nodes().end(), may_change)) return std::nullopt;

  Graph result;
  Legalizer legalizer(result, target);
  rewrite(graph, result, [&](const Node& node, const Values& operands) {
    legalizer.set_source(node.source);
    return ids_of(legalizer.emit_all(*node.op, legalizer.wrap(operands), node.attrs));
  });
  return legalizer.has_changed() ? std::optional(std::move(result)) : std::nullopt;
}

}  // namespace shardwise::compiler
