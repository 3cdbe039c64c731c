#include <gtest/gtest.h>

#include "kernel_harness.h"

namespace shardwise::cpu::harness {
namespace {

// A random convolution, and boxes of x, w and y that agree on the batch, groups and channels.
class RandomConv {
 public:
  RandomConv(Bench& bench, int64_t most_channels) : bench_(bench) {
    const int64_t batch = bench.between(1, 3);
    const int64_t groups = bench.one_in(2) ? 1 : bench.between(2, 4);
    const int64_t in = bench.between(1, most_channels);
    const int64_t out = bench.between(1, most_channels);
    x_shape = {batch, groups, in};
    w_shape = {groups, out, in};
    y_shape = {batch, groups, out};
    const int64_t spatial = bench.between(1, most_channels > 4 ? 2 : 3);
    for (int64_t dim = 0; dim < spatial; ++dim) {
      strides_.push_back(bench.one_in(2) ? 1 : bench.between(2, 4));
      dilations_.push_back(bench.one_in(2) ? 1 : bench.between(2, 3));
      padding_.push_back(bench.between(0, 4));
      x_shape.push_back(bench.between(1, 24 / spatial));
      w_shape.push_back(bench.between(1, 3));
      y_shape.push_back(bench.between(1, x_shape.back() / strides_.back() + 3));
    }
    x_box = bench.part_of(x_shape);
    y_box = bench.part_of(y_shape);
    y_box[0] = x_box[0];
    y_box[1] = x_box[1];
    w_box = whole_box(w_shape);
    w_box[0] = x_box[1];
    w_box[1] = y_box[2];
    w_box[2] = x_box[2];
  }

  // Operands are zero outside their boxes, so the boxes need not be each other's windows.
  void check(const ir::Op& op, DType dtype) {
    const auto make = [&](const Shape& shape, const ir::Op& producer) {
      return &op == &producer ? Array(dtype, shape) : bench_.integers(dtype, shape, -3, 3);
    };
    Array x = make(x_shape, ir::ops::conv_input_grad);
    Array w = make(w_shape, ir::ops::conv_weight_grad);
    Array y = make(y_shape, ir::ops::conv);
    std::vector<Part> parts = {{x, x_box}, {w, w_box}, {y, y_box}};
    const auto run = [&](int first, int second, int result) {
      bench_.check(op,
                   {{"strides", strides_},
                    {"dilations", dilations_},
                    {"padding", padding_},
                    {"shape", parts[result].array.shape}},
                   {parts[first], parts[second]}, {parts[result]});
    };
    if (&op == &ir::ops::conv) {
      for_each_term([&](auto& xi, auto& wi, auto& yi) { y[yi] += x[xi] * w[wi]; });
      run(0, 1, 2);
    } else if (&op == &ir::ops::conv_input_grad) {
      for_each_term([&](auto& xi, auto& wi, auto& yi) { x[xi] += y[yi] * w[wi]; });
      run(2, 1, 0);
    } else {
      for_each_term([&](auto& xi, auto& wi, auto& yi) { w[wi] += x[xi] * y[yi]; });
      run(0, 2, 1);
    }
  }

  Shape x_shape, w_shape, y_shape;
  Box x_box, w_box, y_box;

 private:
  void for_each_term(const std::function<void(const Ints&, const Ints&, const Ints&)>& add) const {
    for_each_index(y_box, [&](const Ints& yi) {
      Box taps = w_box;
      taps[0] = {yi[1], yi[1] + 1};
      taps[1] = {yi[2], yi[2] + 1};
      Ints xi = yi;
      for_each_index(taps, [&](const Ints& wi) {
        xi[2] = wi[2];
        for (size_t i = 0; i < strides_.size(); ++i) {
          xi[3 + i] = yi[3 + i] * strides_[i] + wi[3 + i] * dilations_[i] - padding_[i];
        }
        if (holds(x_box, xi)) add(xi, wi, yi);
      });
    });
  }

  Bench& bench_;
  Ints strides_, dilations_, padding_;
};

void check_random(const ir::Op& op) {
  for (int seed = 0; seed < 300; ++seed) {
    SCOPED_TRACE(seed);
    Bench bench(seed);
    RandomConv(bench, seed % 4 == 0 ? 36 : 4)
        .check(op, bench.one_in(4) ? DType::Float64 : DType::Float32);
  }
}

TEST(Conv, Forward) { check_random(ir::ops::conv); }
TEST(Conv, InputGradient) { check_random(ir::ops::conv_input_grad); }
TEST(Conv, WeightGradient) { check_random(ir::ops::conv_weight_grad); }

}  // namespace
}  // namespace shardwise::cpu::harness
