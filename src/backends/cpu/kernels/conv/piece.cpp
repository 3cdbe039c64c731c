#include "backends/cpu/kernels/conv/piece.h"

#include <algorithm>

#include "ir/ops.h"

namespace shardwise::cpu {
namespace {

using Pass = onednn::Convolution::Pass;

constexpr size_t kFirstSpatial = 3;

void agree(Range& a, Range& b) { a = b = intersect(a, b); }

Range between(int64_t begin, int64_t end) { return {begin, std::max(begin, end)}; }

Pass pass_of(const ir::Node& node) {
  if (node.is(ir::ops::conv)) return Pass::Forward;
  return node.is(ir::ops::conv_input_grad) ? Pass::InputGrad : Pass::WeightGrad;
}

}  // namespace

ConvRoles roles_of(Pass pass) {
  if (pass == Pass::Forward) return {.x = 0, .w = 1, .y = 2};
  if (pass == Pass::InputGrad) return {.x = 2, .w = 1, .y = 0};
  return {.x = 0, .w = 2, .y = 1};
}

std::optional<ConvPiece> cut_conv_piece(const Binding& binding, const ConvBoxes& given) {
  const ir::Attrs& attrs = binding.node().attrs;
  ConvPiece piece;
  onednn::Convolution& convolution = piece.convolution;
  convolution.pass = pass_of(binding.node());
  const ConvRoles roles = roles_of(convolution.pass);
  ConvBoxes& boxes = piece.boxes = given;
  Box& x = boxes[roles.x];
  Box& w = boxes[roles.w];
  Box& y = boxes[roles.y];
  agree(x[0], y[0]);
  agree(x[1], y[1]);
  agree(x[1], w[0]);
  agree(x[1], y[1]);
  agree(x[2], w[2]);
  agree(y[2], w[1]);

  for (size_t dim = kFirstSpatial; dim < x.size(); ++dim) {
    const int64_t stride = attrs.ints("strides")[dim - kFirstSpatial];
    const int64_t dilation = attrs.ints("dilations")[dim - kFirstSpatial];
    const int64_t padding = attrs.ints("padding")[dim - kFirstSpatial];
    // y[o] reads x from o * stride + first to o * stride + last.
    const int64_t first = w[dim].begin * dilation - padding;
    const int64_t last = (w[dim].end - 1) * dilation - padding;
    y[dim] = intersect(y[dim], between(ceil_div(x[dim].begin - last, stride),
                                       ceil_div(x[dim].end - first, stride)));
    const Range window =
        between(y[dim].begin * stride + first, (y[dim].end - 1) * stride + last + 1);
    x[dim] = intersect(x[dim], window);
    convolution.strides.push_back(y[dim].size() > 1 ? stride : 1);
    convolution.dilations.push_back(w[dim].size() > 1 ? dilation : 1);
    convolution.before.push_back(x[dim].begin - window.begin);
    convolution.after.push_back(window.end - x[dim].end);
  }

  for (size_t i = 0; i < boxes.size(); ++i) {
    if (element_count(boxes[i]) == 0) return std::nullopt;
    const LocalView& view = i < 2 ? binding.operands[i] : binding.results[0];
    piece.arrays[i] = {extents(boxes[i]), view.strides,
                       offset_within(view.box, view.strides, boxes[i])};
  }
  convolution.x = extents(x);
  convolution.w = extents(w);
  convolution.y = extents(y);
  piece.fills_result = boxes[2] == given[2];
  return piece;
}

}  // namespace shardwise::cpu
