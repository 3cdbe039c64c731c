#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "shardwise/tensor.h"

// Functions of functions, over flat lists of tensors.
namespace shardwise {

using TensorFunction = std::function<std::vector<Tensor>(const std::vector<Tensor>&)>;

struct ValueAndGrad {
  std::vector<Tensor> values;     // all that the function returned
  std::vector<Tensor> gradients;  // one per argument, laid out like it
};

// Differentiates the first result of `f`, a floating scalar, by each of its arguments. Further
// results are auxiliary.
//
//   auto loss = [&](const std::vector<Tensor>& w) { return std::vector{sum(matmul(x, w[0]))}; };
//   auto [values, gradients] = value_and_grad(loss)({weight});
std::function<ValueAndGrad(const std::vector<Tensor>&)> value_and_grad(TensorFunction f);

// The gradients alone.
TensorFunction grad(TensorFunction f);

// A function that is traced once per shapes, dtypes and shardings of its arguments, and then costs
// one launch per call. Tensors that it closes over are captured when it is traced. Copies share
// their traces, and may be called from any thread.
class Jitted {
 public:
  explicit Jitted(TensorFunction f);

  std::vector<Tensor> operator()(const std::vector<Tensor>& arguments) const;

 private:
  struct State;
  std::shared_ptr<State> state_;
};

Jitted jit(TensorFunction f);

}  // namespace shardwise
