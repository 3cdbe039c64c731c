#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "shardwise/plan.h"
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

struct Vjp {
  std::vector<Tensor> values;  // all that the function returned

  // Takes a cotangent for each value, of its shape and dtype, and returns one for each primal, laid
  // out like it. Those of values that are not floating are ignored. It may be called many times.
  TensorFunction pullback;
};

// Calls `f` on floating `primals`, and keeps what its gradient needs.
//
//   auto [values, pullback] = vjp(layer, {x, w});
//   Tensor dw = pullback({ones_like(values[0])})[1];
Vjp vjp(const TensorFunction& f, const std::vector<Tensor>& primals);

struct ResultsAndSaved {
  std::vector<Tensor> results;
  std::vector<Tensor> saved;
};

using ForwardRule = std::function<ResultsAndSaved(const std::vector<Tensor>& arguments)>;
using BackwardRule = std::function<std::vector<Tensor>(const std::vector<Tensor>& saved,
                                                       const std::vector<Tensor>& cotangents)>;

// A function that gives the results of `forward`, and whose gradient is what `backward` returns:
// one tensor for each argument, of its shape and dtype. Those for arguments that are not floating
// are ignored. A gradient by a tensor that `forward` closes over is an Error.
//
//   auto forward = [](const auto& x) { return ResultsAndSaved{{round(x[0])}}; };
//   auto straight_through = custom_vjp(forward, [](const auto&, const auto& dy) { return dy; });
TensorFunction custom_vjp(ForwardRule forward, BackwardRule backward);

// For each tensor, the dimension along which its examples lie, which may count from the end, or
// nothing if all examples share it. A single entry stands for all tensors.
using MappedAxes = std::vector<std::optional<int64_t>>;

// A function that gives the stacked results of `f` on each example. `f` is traced once per call,
// and the examples are computed together. A mapped dimension may be split, evenly or not.
//
//   Tensor per_example = vmap(grad(loss), {std::nullopt, 0})({weight, rows})[0];
TensorFunction vmap(TensorFunction f, MappedAxes in_axes = {0}, MappedAxes out_axes = {0});

// A positive number of bytes, which may be written as text: "16GiB", "1.5 GB". ShapeError if it is
// anything else.
class ByteCount {
 public:
  ByteCount(int64_t bytes);
  ByteCount(std::string_view text);
  template <size_t N>
  ByteCount(const char (&text)[N]) : ByteCount(std::string_view(text)) {}

  int64_t bytes() const { return bytes_; }

 private:
  int64_t bytes_;
};

// A positive count of microbatches, or "auto" for the fastest that meets the memory limit.
// ShapeError if it is anything else.
class Microbatches {
 public:
  Microbatches(int64_t count);
  Microbatches(std::string_view text);
  template <size_t N>
  Microbatches(const char (&text)[N]) : Microbatches(std::string_view(text)) {}

  std::optional<int64_t> count() const { return count_; }

 private:
  std::optional<int64_t> count_;
};

struct JitOptions {
  // The positions of arguments whose memory the results may take. They pair, in order, with results
  // of equal shape and dtype, which take their layout and annotation. After a call they are
  // TensorState::Donated. One that no result can use is kept, with a warning on stderr.
  std::vector<int> donate;

  // Per device. What cannot meet it is refused with MemoryLimitError before anything runs.
  std::optional<ByteCount> memory_limit;

  // Searches for the layout, on this mesh, of everything that is not annotated. Python's `auto`.
  std::optional<Mesh> automatic;

  // Has each device work through its rows of the batch in parts. The answer is the whole batch's.
  std::optional<Microbatches> microbatches;

  // How many of the last arguments are the batch, with its rows on their dimension 0.
  int batch_arguments = 1;

  // On a mesh with stages: "gpipe", "1f1b", "interleaved" or "zero-bubble". By default, the fastest
  // that meets the memory limit.
  std::optional<std::string> schedule;
};

// A function that is traced once per shapes, dtypes and shardings of its arguments, and then costs
// one launch per call. Tensors that it closes over are captured when it is traced. Copies share
// their traces, and may be called from any thread.
//
//   Jitted step = jit(f, {.donate = {0}, .memory_limit = "16GiB"});
//   Jitted::Program program = step.compile({placeholder({8, 768}, DType::Float32)});
//   std::cout << program.plan().to_string();
class Jitted {
 public:
  // The function, compiled for one kind of arguments.
  class Program {
   public:
    // Never compiles. Arguments with no annotation are brought to the layouts of the plan; any
    // other difference is an error, raised before anything is donated.
    std::vector<Tensor> operator()(const std::vector<Tensor>& arguments) const;

    const Plan& plan() const;

    // The module that each device would run under a PJRT plugin, as text.
    std::string to_stablehlo() const;

    // What one device needs by the plugin's own compiler: arguments + results - aliases +
    // temporaries. For a PjrtBackend, or for named Hardware with the CUDA plugin installed, which
    // needs no GPU. Otherwise a StateError.
    int64_t vendor_peak_bytes() const;

    // By argument and by result. The plan's own lists go by what the devices read and write.
    const std::vector<Sharding>& input_shardings() const;
    const std::vector<Sharding>& output_shardings() const;

   private:
    friend class Jitted;
    struct Data;
    explicit Program(std::shared_ptr<const Data> data) : data_(std::move(data)) {}
    std::shared_ptr<const Data> data_;
  };

  explicit Jitted(TensorFunction f, JitOptions options = {});

  // On placeholders, it compiles and gives placeholders.
  std::vector<Tensor> operator()(const std::vector<Tensor>& arguments) const;

  // For placeholders or real tensors. Changes, runs and allocates nothing.
  Program compile(const std::vector<Tensor>& arguments) const;

 private:
  struct State;
  std::shared_ptr<State> state_;
};

Jitted jit(TensorFunction f, JitOptions options = {});

}  // namespace shardwise
