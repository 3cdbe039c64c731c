#pragma once

#include "backends/cpu/kernels/kernel.h"
#include "program/target.h"

// The kernel of each instruction. registry.cpp maps ops to these.
namespace shardwise::cpu {

KernelPtr bind_kernel(const Binding& binding);  // any Kernel or Fused instruction

// How this backend runs a composite or a convolution. Their kernels, fused or not, take no 16-bit
// floats.
Support support(const ir::Graph& graph, const ir::Node& node);

KernelPtr bind_fused(const Binding& binding);

KernelPtr bind_iota(const Binding& binding);
KernelPtr bind_update_slice(const Binding& binding);
KernelPtr bind_gather(const Binding& binding);
KernelPtr bind_scatter(const Binding& binding);
KernelPtr bind_cumulative(const Binding& binding);
KernelPtr bind_sort(const Binding& binding);  // and top_k

KernelPtr bind_dot(const Binding& binding);
KernelPtr bind_adding_dot(const Binding& binding);  // adds to its result; null if it cannot
KernelPtr bind_grouped(const Binding& binding);     // grouped_dot and grouped_outer
KernelPtr bind_conv(const Binding& binding);        // and its two gradients

// These take float32 only, and work over the last axis. Each also binds its op's gradient.
KernelPtr bind_softmax(const Binding& binding);
KernelPtr bind_cross_entropy(const Binding& binding);
KernelPtr bind_norm(const Binding& binding);  // layer_norm and rms_norm
KernelPtr bind_attention(const Binding& binding);

}  // namespace shardwise::cpu
