#include "backends/cpu/kernels/conv/direct.h"

#include <algorithm>

namespace shardwise::cpu {
namespace {

constexpr size_t kFirstSpatial = 3;

// All three passes add up the same triples of elements, and differ in which of them is the sum.
template <class T>
class DirectConv {
 public:
  DirectConv(const ConvPiece& piece, const std::byte* first, const std::byte* second,
             std::byte* result)
      : piece_(piece),
        conv_(piece.convolution),
        roles_(roles_of(conv_.pass)),
        first_(reinterpret_cast<const T*>(first) + piece.arrays[0].offset),
        second_(reinterpret_cast<const T*>(second) + piece.arrays[1].offset),
        result_(reinterpret_cast<T*>(result) + piece.arrays[2].offset) {}

  void run() const {
    const Ints& x = piece_.arrays[roles_.x].strides;
    const Ints& w = piece_.arrays[roles_.w].strides;
    const Ints& y = piece_.arrays[roles_.y].strides;
    for (int64_t item = 0; item < conv_.x[0]; ++item) {
      for (int64_t group = 0; group < conv_.w[0]; ++group) {
        for (int64_t out = 0; out < conv_.w[1]; ++out) {
          for (int64_t in = 0; in < conv_.w[2]; ++in) {
            Offsets at{};
            at[roles_.x] = item * x[0] + group * x[1] + in * x[2];
            at[roles_.w] = group * w[0] + out * w[1] + in * w[2];
            at[roles_.y] = item * y[0] + group * y[1] + out * y[2];
            slide(kFirstSpatial, at);
          }
        }
      }
    }
  }

 private:
  using Offsets = std::array<int64_t, 3>;

  void slide(size_t dim, const Offsets& origin) const {
    const int64_t stride = conv_.strides[dim - kFirstSpatial];
    const int64_t x_stride = piece_.arrays[roles_.x].strides[dim];
    Offsets step{};
    step[roles_.x] = stride * x_stride;
    step[roles_.y] = piece_.arrays[roles_.y].strides[dim];
    const bool is_innermost = dim + 1 == conv_.x.size();
    for (int64_t tap = 0; tap < conv_.w[dim]; ++tap) {
      const int64_t shift =
          tap * conv_.dilations[dim - kFirstSpatial] - conv_.before[dim - kFirstSpatial];
      const int64_t begin = std::max<int64_t>(0, ceil_div(-shift, stride));
      const int64_t end = std::min(conv_.y[dim], ceil_div(conv_.x[dim] - shift, stride));
      Offsets base = origin;
      base[roles_.x] += shift * x_stride;
      base[roles_.w] += tap * piece_.arrays[roles_.w].strides[dim];
      for (int64_t o = begin; o < end; ++o) {
        const Offsets at = {base[0] + o * step[0], base[1] + o * step[1], base[2] + o * step[2]};
        if (is_innermost) {
          result_[at[2]] += first_[at[0]] * second_[at[1]];
        } else {
          slide(dim + 1, at);
        }
      }
    }
  }

  const ConvPiece& piece_;
  const onednn::Convolution& conv_;
  ConvRoles roles_;
  const T* first_;
  const T* second_;
  T* result_;
};

}  // namespace

void add_direct_conv(const ConvPiece& piece, DType dtype, const std::byte* first,
                     const std::byte* second, std::byte* result) {
  if (dtype == DType::Float32) {
    DirectConv<float>(piece, first, second, result).run();
  } else {
    DirectConv<double>(piece, first, second, result).run();
  }
}

}  // namespace shardwise::cpu
