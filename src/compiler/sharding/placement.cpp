#include "compiler/sharding/placement.h"

#include <algorithm>
#include <utility>

namespace shardwise::compiler {
namespace {

using ir::DimRule;
using ir::Factor;
using ir::kWhole;
using ir::TensorRule;
using ir::Window;

bool is_direct(const Window& window, int64_t length, int64_t size) {
  return length == size && window == Window{};
}

// The cuts of a factor that leave most elements of the dimension where they are.
Cuts factor_cuts(const Cuts& cuts, const Window& window, int64_t size) {
  std::vector<Range> parts;
  parts.reserve(cuts.parts().size());
  int64_t begin = 0;
  for (const Range& part : cuts.parts()) {
    const int64_t end =
        part.empty() ? begin : std::clamp(window.nearest_boundary(part.end), begin, size);
    parts.push_back({begin, end});
    begin = end;
  }
  // What lies beyond the dimension, such as padding, goes to the last device that holds any of it.
  size_t last = parts.size() - 1;
  while (last > 0 && cuts.parts()[last].empty()) parts[last--] = {size, size};
  parts[last].end = size;
  return {cuts.axes(), std::move(parts)};
}

bool in_proportion(const Cuts& a, int64_t a_length, const Cuts& b, int64_t b_length) {
  for (size_t part = 0; part < a.parts().size(); ++part) {
    if (static_cast<__int128>(a.parts()[part].size()) * b_length !=
        static_cast<__int128>(b.parts()[part].size()) * a_length) {
      return false;
    }
  }
  return true;
}

}  // namespace

Placement::Placement(const ir::FactorRule& rule, Mesh mesh)
    : rule_(&rule), mesh_(std::move(mesh)), cuts_(rule.factors.size()), is_weak_(cuts_.size()) {}

Placement::Placement(const ir::FactorRule& rule, const Layout& factor_layout)
    : Placement(rule, factor_layout.mesh) {
  for (size_t factor = 0; factor < cuts_.size(); ++factor) {
    if (factor_layout.dims[factor].is_split())
      propose(static_cast<int>(factor), factor_layout.dims[factor], false);
  }
}

Layout Placement::factor_layout() const {
  Layout layout{mesh_, {}};
  for (size_t factor = 0; factor < cuts_.size(); ++factor) {
    layout.dims.push_back(cuts_[factor] ? *cuts_[factor]
                                        : Cuts::whole(rule_->factors[factor].size));
  }
  return layout;
}

void Placement::follow(const TensorRule& tensor, const Shape& shape, const Layout& layout,
                       Scope scope, DimSet weak) {
  if (axes_ != 0 && layout.mesh != mesh_) return;
  const bool only_free = scope == Scope::Kept || scope == Scope::Free;
  const bool only_kept = scope == Scope::Kept || scope == Scope::KeptOfAnyKind;
  for (size_t dim = 0; dim < tensor.size(); ++dim) {
    const auto& [factor, window] = tensor[dim];
    const Cuts& cuts = layout.dims[dim];
    if (factor == kWhole || !cuts.is_split()) continue;
    if (only_free && rule_->factors[factor].kind != Factor::Kind::Free) continue;
    if (only_kept && !ir::has_factor(rule_->results[0], factor)) continue;

    if (axes_ == 0) mesh_ = layout.mesh;
    const int64_t size = rule_->factors[factor].size;
    const bool is_weak = (weak & dim_bit(dim)) != 0;
    if (is_direct(window, shape[dim], size)) {
      propose(factor, cuts, is_weak);
    } else if (shape[dim] > 0) {
      const Cuts shifted = factor_cuts(cuts, window, size);
      propose(factor, shifted, is_weak || !in_proportion(cuts, shape[dim], shifted, size));
    }
  }
}

void Placement::match(const TensorRule& tensor, const Layout& layout) {
  mesh_ = layout.mesh;
  axes_ = layout.axis_set();
  for (size_t dim = 0; dim < tensor.size(); ++dim) cuts_[tensor[dim].factor] = layout.dims[dim];
}

void Placement::propose(int factor, Cuts cuts, bool is_weak) {
  if (const std::optional<Cuts>& held = cuts_[factor]) {
    const bool is_better = !is_weak || cuts.largest_part() < held->largest_part();
    const bool replaces = is_weak_[factor] && held->axis_set() == cuts.axis_set() && is_better;
    const AxisSet more = cuts.axis_set() & ~held->axis_set();
    const bool refines = more != 0 && (more & axes_) == 0 &&
                         (held->axis_set() & ~cuts.axis_set()) == 0 &&
                         covers({mesh_, {*held}}, {mesh_, {cuts}});
    if (!replaces && !refines) return;
  } else if ((cuts.axis_set() & axes_) != 0) {
    std::vector<int> free = cuts.axes();
    std::erase_if(free, [&](int axis) { return (axes_ >> axis & 1U) != 0; });
    if (free.empty()) return;
    cuts = Cuts::even(mesh_, std::move(free), rule_->factors[factor].size);
    is_weak = true;
  }
  axes_ |= cuts.axis_set();
  cuts_[factor] = std::move(cuts);
  is_weak_[factor] = is_weak;
}

void Placement::rehome_axes(const TensorRule& tensor, const Shape& shape, const Layout& layout) {
  if (axes_ != 0 && layout.mesh != mesh_) return;
  for (size_t dim = 0; dim < tensor.size(); ++dim) {
    const Cuts& lost = layout.dims[dim];
    if (tensor[dim].factor != kWhole || !lost.is_split() || shape[dim] <= 1) continue;

    // The factor whose largest part shrinks most. One that is already cut would move twice. The
    // last dimension is worse still: matmuls, norms and losses reduce it.
    std::optional<Cuts> best;
    int home = kWhole;
    double best_gain = 1;
    for (const DimRule& other : tensor) {
      if (other.factor == kWhole || rule_->factors[other.factor].size == 0) continue;
      const int64_t size = rule_->factors[other.factor].size;
      const Cuts held = cuts_[other.factor].value_or(Cuts::whole(size));
      std::vector<int> axes = held.axes();
      axes.insert(axes.end(), lost.axes().begin(), lost.axes().end());
      Cuts cuts = Cuts::even(layout.mesh, std::move(axes), size);
      const double gain = static_cast<double>(held.largest_part()) /
                          static_cast<double>(cuts.largest_part()) * (held.is_split() ? 0.9 : 1) *
                          (&other == &tensor.back() ? 0.8 : 1);
      if (gain <= best_gain * (best ? 1.05 : 1)) continue;
      best = std::move(cuts);
      best_gain = gain;
      home = other.factor;
    }
    if (!best) continue;
    mesh_ = layout.mesh;
    axes_ |= best->axis_set();
    cuts_[home] = std::move(best);
    is_weak_[home] = true;
  }
}

void Placement::release(int factor) {
  if (const auto cuts = std::exchange(cuts_[factor], std::nullopt)) axes_ &= ~cuts->axis_set();
  is_weak_[factor] = false;
}

void Placement::even_out_weak_cuts(const Balance& balance) {
  for (size_t factor = 0; factor < cuts_.size(); ++factor) {
    std::optional<Cuts>& cuts = cuts_[factor];
    const int64_t size = rule_->factors[factor].size;
    if (cuts && is_weak_[factor] && balance.is_lopsided(mesh_, *cuts, size)) {
      cuts = Cuts::even(mesh_, cuts->axes(), size);
    }
  }
}

bool Placement::splits(Factor::Kind kind) const {
  for (size_t factor = 0; factor < cuts_.size(); ++factor) {
    if (cuts_[factor] && rule_->factors[factor].kind == kind) return true;
  }
  return false;
}

bool Placement::agrees_on(AxisSet axes, const Placement& other) const {
  const auto used = [&](const std::optional<Cuts>& cuts) {
    return cuts ? cuts->axis_set() & axes : 0;
  };
  return std::ranges::equal(cuts_, other.cuts_, {}, used, used);
}

Layout Placement::layout_of(const TensorRule& tensor, const Shape& shape) const {
  Layout layout{mesh_, {}};
  layout.dims.reserve(tensor.size());
  for (size_t dim = 0; dim < tensor.size(); ++dim) {
    const auto& [factor, window] = tensor[dim];
    if (factor == kWhole) {
      layout.dims.push_back(Cuts::whole(shape[dim]));
      continue;
    }
    const int64_t size = rule_->factors[factor].size;
    Cuts cuts = cuts_[factor] ? *cuts_[factor] : Cuts::whole(size);
    if (!is_direct(window, shape[dim], size)) {
      std::vector<Range> parts = cuts.parts();
      for (Range& part : parts) part = window.image(part, shape[dim]);
      cuts = Cuts(cuts.axes(), std::move(parts));
    }
    layout.dims.push_back(std::move(cuts));
  }
  return layout;
}

Placement::Terms Placement::terms_of(const TensorRule& result) const {
  Terms terms;
  for (int factor = 0; factor < std::ssize(cuts_); ++factor) {
    if (!cuts_[factor] || rule_->factors[factor].kind != Factor::Kind::Free ||
        ir::has_factor(result, factor)) {
      continue;
    }
    terms.axes |= cuts_[factor]->axis_set();
    terms.reducer = rule_->factors[factor].reducer;
  }
  return terms;
}

double Placement::largest_share() const {
  double share = 1;
  for (size_t factor = 0; factor < cuts_.size(); ++factor) {
    share *= static_cast<double>(cuts_[factor] ? cuts_[factor]->largest_part()
                                               : rule_->factors[factor].size);
  }
  return share;
}

}  // namespace shardwise::compiler
