#pragma once

#include <optional>
#include <utility>
#include <vector>

#include "shardwise/ops.h"

// Optimizers with PyTorch's arithmetic. They hold only their settings: an update takes parameters
// and state, and returns new ones with the same layouts and annotations.
//
//   const optim::AdamW optimizer(1e-3);
//   optim::State state = optimizer.init(params);
//   std::tie(params, state) = optimizer.update(params, grads, state);
namespace shardwise::optim {

struct State {
  Tensor step;  // an int32 scalar: the updates so far

  // Lists shaped and laid out like the parameters, in float32 for 16-bit ones. AdamW has two, the
  // running means of the gradient and of its square. SGD has one if it has momentum.
  std::vector<std::vector<Tensor>> moments;
};

class SGD {
 public:
  explicit SGD(Operand lr, double momentum = 0);

  State init(const std::vector<Tensor>& params) const;

  // `lr` replaces the learning rate for this update.
  std::pair<std::vector<Tensor>, State> update(const std::vector<Tensor>& params,
                                               const std::vector<Tensor>& grads, const State& state,
                                               const std::optional<Operand>& lr = {}) const;

 private:
  Operand lr_;
  double momentum_;
};

class AdamW {
 public:
  // `weight_decay` has one entry for all parameters, or one for each.
  explicit AdamW(Operand lr, std::pair<double, double> betas = {0.9, 0.999}, double eps = 1e-8,
                 std::vector<Operand> weight_decay = {0.01});

  State init(const std::vector<Tensor>& params) const;

  // `lr` replaces the learning rate for this update.
  std::pair<std::vector<Tensor>, State> update(const std::vector<Tensor>& params,
                                               const std::vector<Tensor>& grads, const State& state,
                                               const std::optional<Operand>& lr = {}) const;

 private:
  Operand lr_;
  std::pair<double, double> betas_;
  double eps_;
  std::vector<Operand> weight_decay_;
};

}  // namespace shardwise::optim
