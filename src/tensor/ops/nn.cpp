#include "shardwise/nn.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "base/lists.h"
#include "ir/builder.h"
#include "tensor/ops/arguments.h"
#include "tensor/ops/batch_norm.h"
#include "tensor/ops/primitives.h"
#include "tensor/ops/promotion.h"
#include "tensor/ops/random_streams.h"

namespace shardwise::nn {
namespace {

namespace ops = ir::ops;
using prim::apply;

constexpr double kInfinity = std::numeric_limits<double>::infinity();

Tensor as_float(const Tensor& x) { return prim::convert(x, floating(x.dtype())); }

Tensor normalized_exponentials(const Tensor& x, int64_t axis, bool in_logs) {
  return record(ops::softmax, {as_float(x)},
                {{"axis", resolve_axis(axis, x.shape())}, {"log", int64_t{in_logs}}});
}

void require_row(const char* what, const std::optional<Tensor>& row, const Tensor& x) {
  if (row && row->shape() != Shape{x.shape().back()}) {
    refuse<ShapeError>("the input has shape {} and {} has {}. Give a {} of shape ({},).",
                       shape_text(x), what, shape_text(*row), what, x.shape().back());
  }
}

// The norms take a weight and perhaps a bias. One that is absent leaves the values as they are.
Tensor norm(const ir::Op& op, const Tensor& x, const std::vector<std::optional<Tensor>>& rows,
            double eps) {
  require_min_rank(x, 1);
  require_between("eps", eps, 0, kInfinity);
  DType dtype = x.dtype();
  for (size_t i = 0; i < rows.size(); ++i) {
    const std::optional<Tensor>& row = rows[i];
    require_row(i == 0 ? "weight" : "bias", row, x);
    if (row) dtype = promote(dtype, row->dtype());
  }
  dtype = floating(dtype);
  std::vector<Tensor> operands = {prim::convert(x, dtype)};
  for (const std::optional<Tensor>& row : rows) {
    const auto neutral = operands.size() == 1 ? ones : zeros;
    operands.push_back(row ? prim::convert(*row, dtype) : neutral({x.shape().back()}, dtype));
  }
  return record(op, operands, {{"eps", eps}});
}

// `vector` in the dtype and shape of `x`, along whose `axis` it runs.
Tensor per_feature(const Tensor& vector, const Tensor& x, int64_t axis) {
  return prim::broadcast(prim::convert(vector, x.dtype()), x.shape(), {axis});
}

void check_attention(const Tensor& q, const Tensor& k, const Tensor& v) {
  const auto demand = [&](bool holds, const char* way_out) {
    if (holds) return;
    refuse<ShapeError>("q, k and v have shapes {}, {} and {}. {}", shape_text(q), shape_text(k),
                       shape_text(v), way_out);
  };
  demand(q.ndim() == 4 && k.ndim() == 4 && v.ndim() == 4,
         "Give each as (batch, heads, sequence, width).");
  demand(q.shape()[0] == k.shape()[0] && q.shape()[3] == k.shape()[3],
         "Give q and k the same batch and width.");
  demand(std::equal(k.shape().begin(), k.shape().end() - 1, v.shape().begin()),
         "Give k and v the same batch, heads and sequence.");
  demand(k.shape()[1] > 0 && q.shape()[1] % k.shape()[1] == 0,
         "Give k and v a number of heads that divides q's.");
}

Tensor additive_mask(const Tensor& mask, DType dtype) {
  if (mask.dtype() == dtype) return mask;
  if (is_float(mask.dtype())) return prim::convert(mask, accumulator_of(dtype));
  if (mask.dtype() != DType::Bool) {
    refuse<DTypeError>(
        "the mask is {}. Convert it with astype: to bool, where True attends, or to a float that "
        "is added to the scores.",
        name_of(mask.dtype()));
  }
  return prim::select(mask, zeros(mask.shape(), dtype), -kInfinity);
}

// The segments of the queries, and those of the keys.
std::vector<Tensor> segment_operands(const Tensor& segments, const Tensor& q, const Tensor& k) {
  require_integers("segments", segments);
  const int64_t batch = k.shape()[0];
  const int64_t queries = q.shape()[2];
  const int64_t keys = k.shape()[2];
  if (segments.shape() != Shape{batch, keys} && segments.shape() != Shape{1, keys}) {
    refuse<ShapeError>(
        "segments has shape {}, and k has {}. Give one number for each key, in shape ({}, {}).",
        shape_text(segments), shape_text(k), batch, keys);
  }
  if (queries > keys) {
    refuse<ShapeError>(
        "there are {} queries and only {} keys, so segments cannot give each query's own. Use a "
        "mask instead.",
        queries, keys);
  }
  const Tensor of_keys = prim::broadcast(prim::convert(segments, DType::Int64), {batch, keys});
  if (queries == keys) return {of_keys, of_keys};
  const ir::Attrs last{
      {"starts", Ints{0, keys - queries}}, {"steps", Ints{1, 1}}, {"shape", Ints{batch, queries}}};
  return {record(ops::slice, {of_keys}, last), of_keys};
}

}  // namespace

Tensor relu(const Tensor& x) {
  const OpScope scope("relu");
  return prim::select(apply(ops::less_equal, x, 0), 0, x);
}

Tensor sigmoid(const Tensor& x) {
  const OpScope scope("sigmoid");
  return apply(ops::sigmoid, as_float(x));
}

Tensor silu(const Tensor& x) {
  const OpScope scope("silu");
  const Tensor wide = prim::widen(as_float(x));
  return prim::convert(wide * sigmoid(wide), floating(x.dtype()));
}

Tensor gelu(const Tensor& x, bool approximate) {
  const OpScope scope("gelu");
  return apply(approximate ? ops::gelu_tanh : ops::gelu, as_float(x));
}

Tensor softmax(const Tensor& x, int64_t axis) {
  const OpScope scope("softmax");
  return normalized_exponentials(x, axis, false);
}

Tensor log_softmax(const Tensor& x, int64_t axis) {
  const OpScope scope("log_softmax");
  return normalized_exponentials(x, axis, true);
}

Tensor layer_norm(const Tensor& x, const std::optional<Tensor>& weight,
                  const std::optional<Tensor>& bias, double eps) {
  const OpScope scope("layer_norm");
  return norm(ops::layer_norm, x, {weight, bias}, eps);
}

Tensor rms_norm(const Tensor& x, const std::optional<Tensor>& weight, double eps) {
  const OpScope scope("rms_norm");
  return norm(ops::rms_norm, x, {weight}, eps);
}

Tensor batch_norm(const Tensor& x, int64_t axis, const Tensor& mean, const Tensor& scale,
                  const std::optional<Tensor>& weight, const std::optional<Tensor>& bias) {
  const Tensor wide = prim::widen(x);
  const Tensor gain = weight ? prim::widen(scale) * *weight : scale;
  const Tensor y = (wide - per_feature(mean, wide, axis)) * per_feature(gain, wide, axis);
  return bias ? y + per_feature(*bias, wide, axis) : y;
}

std::vector<Tensor> batch_norm_gradients(const Tensor& dy, const Tensor& x, int64_t axis,
                                         const Tensor& mean, const Tensor& scale,
                                         const std::optional<Tensor>& weight, bool is_training) {
  const Ints others = ir::other_dims(x.ndim(), {axis});
  Tensor dx = prim::widen(dy);
  const Tensor centred = prim::widen(x) - per_feature(mean, dx, axis);
  const Tensor dbias = sum(dx, others);
  const Tensor dweight = sum(dx * centred, others) * scale;
  if (is_training) {
    const int64_t count = x.size() / std::max<int64_t>(x.shape()[axis], 1);
    dx = dx - (centred * per_feature(apply(ops::divide, dweight * scale, count), dx, axis) +
               per_feature(apply(ops::divide, dbias, count), dx, axis));
  }
  const Tensor gain = weight ? prim::widen(scale) * *weight : scale;
  return {dx * per_feature(gain, dx, axis), dweight, dbias};
}

Tensor dropout(const Tensor& x, const Operand& rate, const random::Seed& seed) {
  const OpScope scope("dropout");
  require_between("rate", rate, 0, 1);
  const Tensor draws =
      random::uniform_from(random::Stream::Dropout, seed, x.shape(), DType::Float32);
  // Outside jit the rate is a run-time input, and no value of it may change the Program.
  if (is_tracing() && rate.scalar() != nullptr && rate.scalar()->as<double>() == 0) {
    return prim::distinct(as_float(x), x);
  }
  const Tensor wide = prim::widen(as_float(x));
  const Tensor chance = typed(rate, wide.dtype());
  const Tensor kept = apply(ops::subtract, 1, chance);
  const Tensor scale = prim::select(apply(ops::equal, kept, 0), 0, reciprocal(kept));
  const Tensor is_dropped = draws < prim::convert(chance, DType::Float32);
  return prim::convert(prim::select(is_dropped, 0, wide * scale), floating(x.dtype()));
}

Tensor attention(const Tensor& q, const Tensor& k, const Tensor& v, bool causal,
                 const std::optional<Tensor>& mask, const std::optional<Operand>& scale,
                 std::optional<int64_t> window, const std::optional<Tensor>& segments) {
  const OpScope scope("attention");
  check_attention(q, k, v);
  if (window && *window < 1) {
    refuse<ShapeError>(
        "window is {}. It counts the query's own key, so give at least 1, or none to see all.",
        *window);
  }
  const DType dtype = floating(common_dtype({q, k, v}));
  std::vector<Tensor> operands = {prim::convert(q, dtype), prim::convert(k, dtype),
                                  prim::convert(v, dtype)};
  if (mask) {
    const Shape scores = {q.shape()[0], q.shape()[1], q.shape()[2], k.shape()[2]};
    require_broadcastable("the mask", mask->shape(), scores);
    operands.push_back(prim::broadcast(additive_mask(*mask, dtype), scores));
  }
  if (segments) append(operands, segment_operands(*segments, q, k));
  double factor = 1 / std::sqrt(std::max<int64_t>(q.shape()[3], 1));
  if (scale) {
    require_scalar("scale", *scale);
    factor = scale->scalar() != nullptr ? scale->scalar()->as<double>() : 1;
    if (scale->tensor() != nullptr) {
      const Tensor wide = prim::widen(operands[0]);
      operands[0] = prim::convert(wide * typed(*scale, wide.dtype()), dtype);
    }
  }
  ir::Attrs attrs{{"scale", factor}, {"causal", int64_t{causal || window}}};
  if (window) attrs = attrs.with("window", *window);
  if (mask && mask->dtype() == DType::Bool) attrs = attrs.with("boolean_mask", int64_t{1});
  return record_all(ops::attention, operands, attrs)[0];
}

Tensor cross_entropy(const Tensor& logits, const Tensor& labels,
                     const std::optional<Tensor>& weight, int64_t ignore_index) {
  const OpScope scope("cross_entropy");
  const Shape& shape = logits.shape();
  if (shape.empty() || shape.back() == 0 ||
      Shape(shape.begin(), shape.end() - 1) != labels.shape()) {
    refuse<ShapeError>(
        "logits have shape {} and labels {}. Put one or more classes on the last axis of the "
        "logits, and give one label for each of their rows.",
        shape_text(logits), shape_text(labels));
  }
  require_integers("labels", labels);
  require_row("weight", weight, logits);

  const Tensor given = prim::convert(labels, DType::Int64);
  const Tensor is_ignored = apply(ops::equal, given, ignore_index);
  const Tensor classes = prim::select(is_ignored, 0, given);
  Tensor losses = record_all(ops::cross_entropy, {as_float(logits), classes})[0];
  Tensor shares = prim::constant_like(1, losses);
  if (weight) {
    shares = prim::gather(prim::convert(*weight, losses.dtype()),
                          prim::along_axis(1, 0, classes, "fail"));
    losses = losses * shares;
  }
  const Tensor total = sum(prim::select(is_ignored, 0, losses));
  return prim::convert(total / sum(prim::select(is_ignored, 0, shares)), floating(logits.dtype()));
}

}  // namespace shardwise::nn
