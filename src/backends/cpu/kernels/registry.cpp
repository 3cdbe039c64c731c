#include <algorithm>
#include <array>

#include "backends/cpu/kernels/kernels.h"
#include "base/dtype.h"
#include "base/error.h"
#include "ir/attention.h"
#include "ir/grouped.h"
#include "ir/ops.h"

namespace shardwise::cpu {
namespace {

namespace ops = ir::ops;

struct Entry {
  const ir::Op* op;
  KernelPtr (*bind)(const Binding&);
};

constexpr std::array kKernels = {
    Entry{&ops::iota, bind_iota},
    Entry{&ops::update_slice, bind_update_slice},
    Entry{&ops::gather, bind_gather},
    Entry{&ops::scatter, bind_scatter},
    Entry{&ops::cumulative, bind_cumulative},
    Entry{&ops::sort, bind_sort},
    Entry{&ops::top_k, bind_sort},
    Entry{&ops::dot, bind_dot},
    Entry{&ops::grouped_dot, bind_grouped},
    Entry{&ops::grouped_outer, bind_grouped},
    Entry{&ops::conv, bind_conv},
    Entry{&ops::conv_input_grad, bind_conv},
    Entry{&ops::conv_weight_grad, bind_conv},
    Entry{&ops::softmax, bind_softmax},
    Entry{&ops::softmax_grad, bind_softmax},
    Entry{&ops::cross_entropy, bind_cross_entropy},
    Entry{&ops::cross_entropy_grad, bind_cross_entropy},
    Entry{&ops::layer_norm, bind_norm},
    Entry{&ops::layer_norm_grad, bind_norm},
    Entry{&ops::rms_norm, bind_norm},
    Entry{&ops::rms_norm_grad, bind_norm},
    Entry{&ops::attention, bind_attention},
    Entry{&ops::attention_grad, bind_attention},
};

constexpr std::array kFusedComposites = {&ops::gelu, &ops::gelu_tanh, &ops::gelu_grad,
                                         &ops::gelu_tanh_grad};

const Entry* find_entry(const ir::Node& node) {
  for (const Entry& entry : kKernels) {
    if (entry.op == node.op) return &entry;
  }
  return nullptr;
}

// A kernel keeps whole rows in scratch that no plan counts. The temporaries of a decomposition are
// planned, and threads can share one of its rows.
bool has_long_rows(const ir::Graph& graph, const ir::Node& node) {
  if (contains(kFusedComposites, node.op)) return false;
  const auto width = [&](size_t operand) { return graph.shape(node.operands[operand]).back(); };
  if (ir::is_attention(node)) {
    return std::max(width(0), width(2)) > 1024;
  }
  const bool sums_columns = node.is(ops::layer_norm_grad) || node.is(ops::rms_norm_grad);
  return width(0) > (sums_columns ? 1 << 16 : 1 << 19);
}

}  // namespace

KernelPtr bind_kernel(const Binding& binding) {
  if (binding.instruction.kind == Instruction::Kind::Fused) return bind_fused(binding);
  const Entry* entry = find_entry(binding.node());
  if (entry == nullptr) {
    fail<Error>("{}: the CPU backend has no kernel for this op. This is a bug in Shardwise.",
                binding.node().op->name);
  }
  return entry->bind(binding);
}

Support support(const ir::Graph& graph, const ir::Node& node) {
  const TensorType& first = graph.type(node.operands.front());
  if (is_half(first.dtype)) return Support::Widened;
  if (node.op->decompose == nullptr) return Support::Native;
  const bool is_softmax = node.is(ops::softmax) || node.is(ops::softmax_grad);
  const bool has_kernel = is_softmax
                              ? node.attrs.integer("axis") == first.rank() - 1
                              : contains(kFusedComposites, node.op) || find_entry(node) != nullptr;
  const bool is_native = has_kernel && first.dtype == DType::Float32 && !has_long_rows(graph, node);
  return is_native ? Support::Native : Support::Decomposed;
}

}  // namespace shardwise::cpu
