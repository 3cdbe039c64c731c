#pragma once

#include <cstdint>
#include <functional>
#include <random>
#include <utility>
#include <vector>

#include "ir/ops.h"
#include "mesh/box.h"

// Runs one node's kernel on boxes of arrays, with random strides, team size and SIMD target.
namespace shardwise::cpu::harness {

inline const std::vector<DType> kAllDTypes = {
    DType::Bool,     DType::Int8,    DType::Int16,  DType::Int32,  DType::Int64,
    DType::UInt8,    DType::UInt16,  DType::UInt32, DType::UInt64, DType::Float16,
    DType::BFloat16, DType::Float32, DType::Float64};

// A whole tensor, in row-major order.
struct Array {
  Array(DType dtype, Shape shape);

  double& operator[](const Ints& index) { return values[flat(index)]; }
  double operator[](const Ints& index) const { return values[flat(index)]; }
  int64_t flat(const Ints& index) const;

  DType dtype;
  Shape shape;
  std::vector<double> values;
};

// In row-major order.
void for_each_index(const Box& box, const std::function<void(const Ints&)>& visit);

bool holds(const Box& box, const Ints& index);

// What a device holds of an operand, or should come to hold of a result.
struct Part {
  const Array& array;
  Box box;
};

class Bench {
 public:
  explicit Bench(int seed) : random_(seed) {}

  int64_t between(int64_t low, int64_t high);  // both included
  bool one_in(int64_t n) { return between(1, n) == 1; }
  template <class T>
  T pick(const std::vector<T>& choices) {
    return choices[between(0, static_cast<int64_t>(choices.size()) - 1)];
  }
  Ints permutation(int64_t count);
  Shape shape(int64_t rank, int64_t longest);

  // Often all of it, and now and then nothing.
  Range part_of(int64_t length);
  Box part_of(const Shape& shape);

  // Whole numbers from `low` to `high`, as far as the dtype has them. Now and then they repeat
  // along a dimension, which then gets a stride of zero.
  Array integers(DType dtype, const Shape& shape, int64_t low, int64_t high);

  // Expects the kernel to write `results`, and nothing around them.
  void check(const ir::Op& op, const ir::Attrs& attrs, const std::vector<Part>& operands,
             const std::vector<Part>& results, double tolerance = 0);

  bool in_place = false;  // result 0 is the memory of operand 0
  bool dense = false;     // no operand is rearranged

  // What the last check was told about, as (index, length).
  std::vector<std::pair<int64_t, int64_t>> bad_indices;

 private:
  Ints strides_for(const Part& part);

  std::mt19937_64 random_;
};

}  // namespace shardwise::cpu::harness
