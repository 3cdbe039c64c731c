#include <nanobind/stl/tuple.h>

#include <tuple>

#include "ops_arguments.h"
#include "shardwise/optim.h"

namespace shardwise::python {
namespace {

using namespace nb::literals;
using Tensors = std::vector<Tensor>;

void bind_layers(nb::module_& m) {
  const auto weight = "weight"_a = nb::none();
  const auto bias = "bias"_a = nb::none();
  define(m, "relu", nn::relu, "x"_a, "`maximum(x, 0)`, with a gradient of 0 at 0.");
  define(m, "sigmoid", nn::sigmoid, "x"_a, "`1 / (1 + exp(-x))`.");
  define(m, "silu", nn::silu, "x"_a, "`x * sigmoid(x)`.");
  define(m, "gelu", nn::gelu, "x"_a, "approximate"_a = false,
         "The Gaussian error linear unit; `approximate` picks its tanh form.");
  define(m, "softmax", nn::softmax, "x"_a, "axis"_a = -1, "`exp(x)`, scaled to sum to 1.");
  define(m, "log_softmax", nn::log_softmax, "x"_a, "axis"_a = -1, "The logarithm of `softmax`.");
  define(m, "layer_norm", nn::layer_norm, "x"_a, weight, bias, "eps"_a = 1e-5,
         "Gives the last axis mean 0 and variance 1, then scales and shifts it.");
  define(m, "rms_norm", nn::rms_norm, "x"_a, weight, "eps"_a = 1e-6,
         "Divides the last axis by its root mean square, then scales it.");
  define(m, "dropout", nn::dropout, "x"_a, "rate"_a, "seed"_a,
         "Zeroes each element with probability `rate`, and scales up the others.");
  define(m, "attention", nn::attention, "q"_a, "k"_a, "v"_a, "causal"_a = false,
         "mask"_a = nb::none(), "scale"_a = nb::none(), "window"_a = nb::none(),
         "segments"_a = nb::none(),
         "Scaled dot-product attention on (batch, heads, sequence, width).\n\n"
         "Keys and values may have fewer heads. `mask` broadcasts, and is additive or boolean\n"
         "(True attends). `causal` aligns the last query with the last key. A row that sees no\n"
         "key gives zeros.\n\n"
         "With `window`, a query sees its own key and the `window - 1` before it, so that implies\n"
         "`causal`. `segments` is (batch, keys), of integers: a query sees only the keys of its\n"
         "own segment. If there are fewer queries than keys, they are the last ones.");
  define(m, "cross_entropy", nn::cross_entropy, "logits"_a, "labels"_a, weight,
         "ignore_index"_a = -100,
         "The mean loss over the labels that are not ignored, weighted by class.\n\n"
         "Classes are on the last axis of `logits`.");
  define(m, "conv2d", nn::conv2d, "input"_a, "weight"_a, bias, "stride"_a = 1, "padding"_a = 0,
         "dilation"_a = 1, "groups"_a = 1,
         "Cross-correlates ([batch,] channels, height, width), as PyTorch does.");
  define(m, "max_pool2d", nn::max_pool2d, "input"_a, "kernel_size"_a, "stride"_a = nb::none(),
         "padding"_a = 0, "dilation"_a = 1, "ceil_mode"_a = false,
         "The maximum of each window of ([batch,] channels, height, width), as in PyTorch.");
}

void bind_random(nb::module_& m) {
  const auto dtype = "dtype"_a = nb::none();
  define(m, "uniform", random::uniform, "seed"_a, "shape"_a, dtype, "Floats in [0, 1).");
  define(m, "normal", random::normal, "seed"_a, "shape"_a, dtype,
         "Floats with mean 0 and variance 1.");
  define(m, "integers", random::integers, "seed"_a, "shape"_a, "low"_a, "high"_a, dtype,
         "Integers in [low, high).");
}

// These optimizers take flat lists, and shardwise.optim adds the trees. A state is (step, moments).
template <class Optimizer>
nb::class_<Optimizer> bind_optimizer(nb::module_& m, const char* name) {
  return nb::class_<Optimizer>(m, name)
      .def("init",
           [](const Optimizer& self, Given<Tensors> params) {
             optim::State state = self.init(params.get());
             return std::tuple(std::move(state.step), std::move(state.moments));
           })
      .def(
          "update",
          [](const Optimizer& self, Given<Tensors> params, Given<Tensors> grads, Given<Tensor> step,
             const nb::typed<nb::list, nb::any>& moments, Given<std::optional<Operand>> lr) {
            optim::State state{step.get(), {}};
            for (nb::handle moment : moments) state.moments.push_back(from_python<Tensors>(moment));
            auto [updated, next] = self.update(params.get(), grads.get(), state, lr.get());
            return std::tuple(std::move(updated), std::move(next.step), std::move(next.moments));
          },
          "params"_a, "grads"_a, "step"_a, "moments"_a, "lr"_a.none());
}

}  // namespace

void bind_nn(nb::module_& module) {
  bind_layers(module);
  bind_random(module);
  bind_optimizer<optim::SGD>(module, "FlatSGD")
      .def("__init__", [](optim::SGD* self, Given<Operand> lr, double momentum) {
        new (self) optim::SGD(lr.get(), momentum);
      });
  bind_optimizer<optim::AdamW>(module, "FlatAdamW")
      .def("__init__", [](optim::AdamW* self, Given<Operand> lr, std::pair<double, double> betas,
                          double eps, Given<std::vector<Operand>> weight_decay) {
        new (self) optim::AdamW(lr.get(), betas, eps, weight_decay.get());
      });
}

}  // namespace shardwise::python
