// The call's tensors are (batch, sequence, heads, width), as a projection leaves them, so the
// plugin need not copy any.
#include "backends/pjrt/module/cudnn_call.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>

#include "base/lists.h"

namespace shardwise::pjrt {
namespace {

constexpr double kMinusInfinity = -std::numeric_limits<double>::infinity();

// cuDNN's limits. Other widths and lengths are padded to these.
constexpr int kAmpere = 80;
constexpr int kHopper = 90;
constexpr int64_t kWidthMultiple = 8;
constexpr int64_t kMaxWidthOnAmpere = 128;
constexpr int64_t kMaxWidth = 256;
constexpr int64_t kLengthMultipleWithBias = 2;

// A mask at least this large leaves nothing of a float32 score that it is added to but rounding.
constexpr double kAbsorbingMask = 1 << 20;

int64_t rounded_up(int64_t value, int64_t multiple) { return ceil_div(value, multiple) * multiple; }

Val heads_swapped(const Val& x) { return transpose(x, {kBatch, kRows, kHeads, kColumns}); }

// ---- The call

std::string quoted_list(const Ints& values) {
  std::string text;
  for (int64_t value : values) text += fmt::format("{}\"{}\"", text.empty() ? "" : ", ", value);
  return "[" + text + "]";
}

// The dimension numbers of one of the products inside the call. The right operand is one of the
// call's tensors; the left is another, or else the scores.
std::string product_config(std::string_view name, bool has_scores, int64_t left, int64_t right) {
  return fmt::format(R"("{}_dot_dimension_numbers": {{"lhs_contracting_dimensions": {}, )"
                     R"("rhs_contracting_dimensions": {}, "lhs_batch_dimensions": {}, )"
                     R"("rhs_batch_dimensions": ["0", "2"]}})",
                     name, quoted_list({left}), quoted_list({right}),
                     quoted_list({0, has_scores ? 1 : 2}));
}

std::string config_of(const CudnnCall& call, const Shape& scores) {
  const std::string products =
      call.dout ? fmt::format("{}, {}, {}, {}", product_config("bmm1_grad_gemm1", true, 2, 1),
                              product_config("bmm1_grad_gemm2", true, 3, 1),
                              product_config("bmm2_grad_gemm1", true, 2, 1),
                              product_config("bmm2_grad_gemm2", false, 3, 3))
                : fmt::format("{}, {}", product_config("bmm1", false, 3, 3),
                              product_config("bmm2", true, 3, 1));
  return fmt::format(
      R"({{"operation_queue_id": "0", "cudnn_fmha_backend_config": {{"algorithm": {{)"
      R"("algo_id": "0", "math_type": "TENSOR_OP_MATH", "tuning_knobs": {{"17": "1", "24": "0"}}, )"
      R"("is_cudnn_frontend": true, "workspace_size": "0"}}, "fmha_scale": {}, )"
      R"("intermediate_tensor_shape": {{"element_type": "{}", "dimensions": {}, )"
      R"("layout": {{"minor_to_major": ["3", "2", "1", "0"]}}, )"
      R"("is_dynamic_dimension": [false, false, false, false]}}, "is_flash_attention": true, )"
      R"("mask_type": "{}", {}, "dropout_rate": 0.0, "seed": 42, "sliding_window_length": {}, )"
      R"("max_seg_per_batch": 1, "is_paged_attention": false}}}})",
      call.scale, call.q.dtype() == DType::BFloat16 ? "BF16" : "F16", quoted_list(scores),
      call.is_causal ? "CAUSAL" : "NO_MASK", products, call.window);
}

// Operands are row-major. A result with heads has the shape (batch, heads, sequence, width), but
// lies in memory as the operands do.
std::string layouts_of(const ir::Types& types, bool are_results) {
  std::string text;
  for (const TensorType& type : types) {
    Ints order = sequence(type.rank());
    std::reverse(order.begin(), order.end());
    if (are_results && type.rank() == 4) std::swap(order[1], order[2]);
    text += fmt::format("{}dense<[{}]> : tensor<{}xindex>", text.empty() ? "" : ", ",
                        list_text(order), type.rank());
  }
  return "[" + text + "]";
}

Vals custom_call(const std::string& target, const Vals& operands, ir::Types results,
                 const std::string& config) {
  std::string escaped;
  for (char c : config) escaped += c == '"' ? std::string("\\22") : std::string(1, c);
  results.push_back({DType::UInt8, {0}});  // the workspace, whose size the plugin fills in
  return operands[0].writer->emit_all(
      "stablehlo.custom_call", operands, results,
      fmt::format(R"(call_target_name = "{}", api_version = 2 : i32, backend_config = "{}", )"
                  "operand_layouts = {}, result_layouts = {}",
                  target, escaped, layouts_of(types_of(operands), false),
                  layouts_of(results, true)));
}

// ---- Masks

// A mask as cuDNN's bias, which is finite and has 16 bits. Each row has its
// largest entry taken off, which changes no weight, and keeps the entries that matter exact.
class Bias {
 public:
  Bias(const Val& mask, Shape per_query) : per_query_(std::move(per_query)) {
    largest_ = reduce(mask, {kColumns}, Reducer::Max);
    const Val largest = broadcast(largest_, mask.shape(), sequence(3));
    shifted_ = select(compare(largest, "EQ", kMinusInfinity), full_like(mask, 0), mask - largest);
  }

  // Padded keys are hidden, by a number that is far below any score and cannot overflow.
  Val values(DType dtype, const Shape& scores) const {
    Shape shape = scores;
    for (int64_t dim : {kBatch, kHeads}) shape[dim] = shifted_.shape()[dim];
    Val bias = resized(shifted_, shape);
    const Val hidden = full_like(bias, std::ldexp(-1.0, dtype == DType::BFloat16 ? 41 : 15));
    if (const int64_t keys = shifted_.shape()[kColumns]; keys < shape[kColumns]) {
      const Val is_key =
          compare(iota(*bias.writer, shape, kColumns), "LT", static_cast<double>(keys));
      bias = select(is_key, bias, hidden);
    }
    return convert(apply("maximum", bias, hidden), dtype);
  }

  // `x`, with zeros for the queries that see no key.
  Val for_seeing(const Val& x) const {
    return zeros_where(compare(largest_, "EQ", kMinusInfinity), x);
  }

  // Where the mask absorbs the scores, the keys that it favours get equal weights.
  Val queries(const Val& q) const { return zeros_where(absorbs(), q); }

  // The logsumexp, from cuDNN's of the shifted scores; and the way back.
  Val logsumexp(const Val& statistics) const { return statistics + per_query(largest_); }
  Val statistics(const Val& logsumexp) const {
    const Val of_bias =
        apply("log", reduce(apply("exponential", shifted_), {kColumns}, Reducer::Sum));
    return select(per_query(absorbs()), per_query(of_bias), logsumexp - per_query(largest_));
  }

 private:
  Val absorbs() const { return compare(apply("abs", largest_), "GE", kAbsorbingMask); }
  Val per_query(const Val& x) const { return broadcast(x, per_query_, sequence(3)); }

  static Val zeros_where(const Val& condition, const Val& x) {
    return select(broadcast(condition, x.shape(), sequence(3)), full_like(x, 0), x);
  }

  Shape per_query_;
  Val largest_;
  Val shifted_;
};

// The width that the call pads heads to.
int64_t cudnn_width(int64_t key_width, int64_t value_width) {
  return rounded_up(std::max(key_width, value_width), kWidthMultiple);
}

}  // namespace

bool cudnn_takes(const Platform& platform, const ir::Graph& graph, const ir::Node& node) {
  const int64_t width =
      cudnn_width(graph.shape(node.operands[1])[kColumns], graph.shape(node.operands[2])[kColumns]);
  // cuDNN's dropout draws other numbers than the seed gives on any other backend.
  return platform.kind == Platform::Kind::Cuda && platform.compute_capability >= kAmpere &&
         is_half(graph.dtype(node.operands[0])) && !ir::AttentionOperands(graph, node).key &&
         std::isfinite(node.attrs.real("scale")) && width > 0 &&
         width <= (platform.compute_capability >= kHopper ? kMaxWidth : kMaxWidthOnAmpere);
}

Vals CudnnCall::write() const {
  const DType dtype = q.dtype();
  Shape scores = q.shape();
  scores[kColumns] = k.shape()[kRows];
  const Shape per_query(scores.begin(), scores.end() - 1);
  std::optional<Bias> bias;
  if (mask) {
    bias.emplace(*mask, per_query);
    for (int64_t dim : {kRows, kColumns}) {
      scores[dim] = rounded_up(scores[dim], kLengthMultipleWithBias);
    }
  }
  const int64_t width = cudnn_width(k.shape()[kColumns], v.shape()[kColumns]);
  const TensorType of_queries{dtype, {scores[kBatch], scores[kHeads], scores[kRows], width}};
  const TensorType of_keys{dtype, {scores[kBatch], k.shape()[kHeads], scores[kColumns], width}};
  const TensorType statistics{DType::Float32, {scores.begin(), scores.end() - 1}};
  const auto operand = [](const Val& x, const TensorType& type) {
    return heads_swapped(resized(x, type.shape));
  };

  Vals operands = {operand(bias ? bias->queries(q) : q, of_queries), operand(k, of_keys),
                   operand(v, of_keys)};
  if (dout) {
    operands.push_back(resized(bias ? bias->statistics(logsumexp) : logsumexp, statistics.shape));
    operands.push_back(operand(bias ? bias->for_seeing(*dout) : *dout, of_queries));
  }
  if (bias) operands.push_back(bias->values(dtype, scores));
  if (dout) operands.push_back(operand(out, of_queries));

  const Vals results = custom_call(
      fmt::format("__cudnn$fmha{}Softmax{}", bias ? "ScaleBias" : "", dout ? "Backward" : ""),
      operands, dout ? ir::Types{of_queries, of_keys, of_keys} : ir::Types{of_queries, statistics},
      config_of(*this, scores));
  if (dout) {
    return {resized(results[0], q.shape()), resized(results[1], k.shape()),
            resized(results[2], v.shape())};
  }
  const Val mixed = resized(results[0], joined(per_query, {v.shape()[kColumns]}));
  const Val sums = resized(results[1], per_query);
  return bias ? Vals{bias->for_seeing(mixed), bias->logsumexp(sums)} : Vals{mixed, sums};
}

}  // namespace shardwise::pjrt
