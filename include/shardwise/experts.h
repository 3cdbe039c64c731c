#pragma once

#include <functional>
#include <vector>

#include "shardwise/tensor.h"

namespace shardwise::nn {

// One expert: its own slice of each param, and rows of shape (n, width), give a row for each.
using Expert = std::function<Tensor(const std::vector<Tensor>& params, const Tensor& rows)>;

// A mixture of experts: the sum over j of weights[..., j, None] * f(params[chosen[..., j]], x).
// Each param has the experts on dimension 0, x is (..., width), and `chosen` and `weights` are
// (..., k). `f` is traced once, and must treat each row alone. No token is dropped.
//
//   auto f = [](const auto& p, const Tensor& rows) {
//     return matmul(gelu(matmul(rows, p[0])), p[1]);
//   };
//   Tensor y = experts(f, {up, down}, x, chosen, weights);
Tensor experts(const Expert& f, const std::vector<Tensor>& params, const Tensor& x,
               const Tensor& chosen, const Tensor& weights);

}  // namespace shardwise::nn
