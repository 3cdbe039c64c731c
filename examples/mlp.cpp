// Trains a two-layer network on a data x model mesh, to imitate a random one. The network is
// written for one device; three annotations make it data-parallel and tensor-parallel.

#include <shardwise/shardwise.h>

#include <cstdlib>
#include <iostream>
#include <vector>

namespace sw = shardwise;

namespace {

using Tensors = std::vector<sw::Tensor>;

constexpr int64_t kRows = 255;  // none of these need divide by the mesh
constexpr int64_t kInputs = 16;
constexpr int64_t kHidden = 100;
constexpr int kSteps = 200;

Tensors random_weights(int seed) {
  return {sw::random::normal({seed, 0}, {kInputs, kHidden}) * 0.25,
          sw::random::normal({seed, 1}, {kHidden, 1}) * 0.1};
}

sw::Tensor predict(const Tensors& weights, const sw::Tensor& x) {
  return sw::matmul(sw::nn::relu(sw::matmul(x, weights[0])), weights[1]);
}

// Whether the loss fell to a tenth of its first value.
bool train() {
  const sw::Mesh mesh({{"data", 2}, {"model", 3}});
  const sw::Split whole, over_data{{"data"}}, over_model{{"model"}};

  const sw::Tensor x = sw::shard(sw::random::normal(0, {kRows, kInputs}), mesh, {over_data, whole});
  const sw::Tensor y = predict(random_weights(1), x);
  Tensors weights = random_weights(2);
  sw::mark_sharding(weights[0], mesh, {whole, over_model});
  sw::mark_sharding(weights[1], mesh, {over_model, whole});
  std::cout << sw::visualize(weights[0]) << '\n';

  const auto loss_and_gradients = sw::value_and_grad(
      [&](const Tensors& w) { return Tensors{sw::mean(sw::square(predict(w, x) - y))}; });

  // Returns the new weights, and then the loss.
  const auto step = sw::jit([&](const Tensors& w) {
    const sw::ValueAndGrad loss = loss_and_gradients(w);
    return Tensors{sw::shard_like(w[0] - 0.05 * loss.gradients[0], w[0]),
                   sw::shard_like(w[1] - 0.05 * loss.gradients[1], w[1]), loss.values[0]};
  });

  std::vector<double> losses;
  for (int number = 1; number <= kSteps; ++number) {
    const Tensors results = step(weights);
    weights = {results[0], results[1]};
    losses.push_back(results[2].item().as<double>());
    if (number == 1 || number % 50 == 0) {
      std::cout << "step " << number << ": loss " << losses.back() << '\n';
    }
  }
  return losses.back() < losses.front() / 10;
}

}  // namespace

int main() {
  try {
    return train() ? EXIT_SUCCESS : EXIT_FAILURE;
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return EXIT_FAILURE;
  }
}
