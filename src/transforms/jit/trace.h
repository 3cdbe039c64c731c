#pragma once

#include <chrono>
#include <deque>
#include <optional>
#include <string>
#include <vector>

#include "base/hash.h"
#include "execution/computation.h"
#include "execution/donation.h"
#include "lazy/handle.h"
#include "shardwise/transforms.h"
#include "transforms/jit/call_inputs.h"

// One trace of a jitted function. The TraceCache decides which one a call uses.
namespace shardwise {

// Whether a jitted function must be called as a plain one, to become part of an enclosing jit or
// grad.
bool must_inline(const std::vector<Tensor>& arguments);

// Throws a StateError that starts with `name` if it must, as there is then no Program of its own.
void check_not_inlined(std::string_view name, const std::vector<Tensor>& arguments);

// What the traces of one jitted function share.
struct JitContext {
  // A Program that `compile` made. Calls bring their arguments to it, rather than compile another.
  struct Precompiled {
    Digest key;
    bool has_mesh = false;
    execution::CompiledPtr compiled;
  };

  execution::Fitting fitting;
  std::optional<Mesh> automatic;
  bool searches_inputs_only = false;    // see compiler::Request
  std::deque<Precompiled> precompiled;  // guarded by the graph's lock; newest first
};

// A trace, compiled for some arguments.
struct Staged {
  execution::CompiledPtr compiled;
  Plan plan;
  HeldTensors held;  // what a call with those arguments keeps alive beside the Program
  std::vector<Sharding> arguments;
  std::vector<Sharding> results;
};

// What a function did to arguments of one signature: their shapes, dtypes, annotations and meshes.
// Its const members are safe from any thread.
class Trace {
 public:
  // `donors` are positions among the arguments, in order. `names` are for messages and plans, and
  // have one entry per argument. `batch` has the positions of the batch's tensors, and counts only
  // if the context has microbatches.
  Trace(const TensorFunction& f, const std::vector<Tensor>& arguments,
        const std::vector<int>& donors, const std::vector<int>& batch,
        std::vector<std::string> names, std::shared_ptr<JitContext> context);

  // Gives each result a name for messages and plans, which otherwise number them.
  void name_results(std::vector<std::string> names) { result_names_ = std::move(names); }

  // What to tell the user, if there are donors that no result can use.
  const std::optional<std::string>& warning() const { return warning_; }

  // Whether a result depends on the arguments of a grad that another thread is taking. Launching
  // the trace would then cut that gradient, so the function must be called as a plain one.
  bool is_taped() const { return is_taped_; }

  // Launches the trace on arguments of its signature. If one is a placeholder, it only compiles.
  std::vector<Tensor> run(const std::vector<Tensor>& arguments) const;

  // Both compile for arguments of the trace's signature, and run nothing. `compile` also has the
  // plugin compile, enforces the memory limit, and keeps the Program for later calls.
  Staged stage(const std::vector<Tensor>& arguments) const;
  Staged compile(const std::vector<Tensor>& arguments) const;

  // Checks the arguments against `staged`, and launches its Program without compiling.
  std::vector<Tensor> run_staged(const Staged& staged, const std::vector<Tensor>& arguments) const;

 private:
  using Bindings = std::vector<lazy::Binding>;

  // Where a value comes from at each call.
  struct Origin {
    enum class Kind : uint8_t { Argument, Captured, Output };
    Kind kind = Kind::Captured;
    size_t index = 0;
    lazy::ValuePtr captured;
  };

  struct Argument {
    std::string name;
    TensorType type;
    std::optional<Sharding> annotation;
    std::optional<size_t> input;  // its position among the computation's inputs, if it is one
    bool is_batch = false;
  };

  struct Result {
    Origin origin;
    std::optional<Sharding> annotation;
    std::optional<int> donor;  // the position of the argument whose memory it takes
  };

  // The values of one call.
  struct Call {
    Bindings arguments;
    const std::vector<Tensor>* tensors = nullptr;  // the handles of the arguments
    lazy::Values inputs;
    bool is_dry = false;  // an argument or input is a placeholder, so nothing will run
    std::chrono::steady_clock::time_point start = std::chrono::steady_clock::now();
  };

  const std::optional<int64_t>& memory_limit() const { return computation_->memory_limit(); }

  // In trace.cpp.
  void note_batch(const std::vector<int>& batch);
  std::vector<compiler::Input> wishes() const;
  std::optional<execution::Search> search() const;
  void warn_of_unpaired(const std::vector<int>& donors);

  // In trace_launch.cpp.
  Call gather(const std::vector<Tensor>& arguments) const;
  void renew_call_inputs(Call& call) const;
  std::vector<lazy::Contents> foresee(const Call& call) const;
  Call gather_in_layouts(const execution::Compiled& compiled, const std::vector<Tensor>& arguments,
                         Call call) const;
  execution::CompiledPtr find_precompiled(const Call& call) const;
  execution::CompiledPtr program_for(const Call& call,
                                     const std::vector<lazy::Contents>& contents) const;
  bool is_spent(const Call& call, int donor, const lazy::ValuePtr& holder) const;
  std::vector<bool> spent_inputs(const Call& call) const;
  std::vector<bool> take_donors(const std::vector<Tensor>& arguments, const Call& call,
                                execution::Handover& handover) const;
  std::vector<Tensor> pass_through(const std::vector<Tensor>& arguments, const Call& call) const;
  std::vector<Tensor> bring_and_launch(std::string_view name, execution::CompiledPtr compiled,
                                       const std::vector<Tensor>& arguments, Call call) const;
  std::vector<lazy::ResidentPtr> launch(const execution::Compiled& compiled,
                                        const std::vector<Tensor>& arguments,
                                        const Call& call) const;
  std::vector<Tensor> results_of(const Call& call,
                                 const std::vector<lazy::ResidentPtr>& outputs) const;

  // In trace_staging.cpp.
  std::string input_name(size_t input) const;
  PortNames port_names() const;
  Staged staged_with(const execution::CompiledPtr& compiled, const Call& call,
                     const HeldTensors& held) const;
  void check_argument(const Staged& staged, size_t index, const lazy::Binding& given) const;

  // In trace_memory.cpp. `contents` are those of the call's inputs, now or as foreseen.
  static Sharding layout_beside(const Mesh& mesh, const lazy::Binding& binding);
  HeldTensors unread_arguments(const Mesh& mesh, const Call& call,
                               const std::vector<lazy::Contents>& contents) const;
  HeldTensors moved_inputs(const execution::Compiled& compiled, const Call& call,
                           const std::vector<lazy::Contents>& contents) const;
  HeldTensors copied_donors(const execution::Compiled& compiled, const Call& call,
                            const std::vector<lazy::Contents>& contents) const;
  HeldTensors planned_beside(const execution::Compiled& compiled, const Call& call,
                             const std::vector<lazy::Contents>& contents) const;
  execution::CompiledPtr within_limit(execution::CompiledPtr compiled, const Call& call,
                                      const std::vector<lazy::Contents>& contents,
                                      bool is_alone) const;
  int64_t early_bytes(const execution::Compiled& compiled, const Call& call) const;
  int64_t peak_of_call(std::string_view name, const execution::Compiled& compiled,
                       const Call& call) const;

  std::shared_ptr<JitContext> context_;
  std::vector<Argument> arguments_;
  std::optional<execution::Computation> computation_;  // always set; may have no outputs
  std::vector<Origin> inputs_;
  std::vector<CallInput> call_inputs_;
  std::vector<std::optional<Mesh>> output_meshes_;
  std::vector<Result> results_;
  std::vector<std::string> result_names_;
  bool has_donors_ = false;  // whether any result takes a donor's memory
  std::optional<std::string> warning_;
  bool is_taped_ = false;
};

}  // namespace shardwise
