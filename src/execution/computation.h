#pragma once

#include <functional>
#include <optional>

#include "execution/program_cache.h"
#include "lazy/value.h"

namespace shardwise::execution {

using namespace lazy;

// Tiny host values are *packed* into one buffer that travels with the launch. So are those up to
// this size, if a launch has at least kPackedCrowd of them. A few are better uploaded, since they
// then stay on the devices.
constexpr int64_t kMaxPackedBytes = 4096;
constexpr int kPackedCrowd = 8;

// Asks for the layouts of a Computation to be searched for.
struct Search {
  // By input: whether the search may move it from where it lies, as far as its wish allows. An
  // input that is bound to no mesh may always be moved.
  std::vector<bool> is_movable;
  bool is_of_inputs_only = false;
};

// How a Computation is made to fit; see compiler::Request. What is left open here is taken from
// the graph's `batch` markers.
struct Fitting {
  std::optional<int64_t> memory_limit;
  std::optional<int64_t> microbatches;
  bool may_recompute = true;
  std::optional<Schedule> schedule;
  std::vector<std::optional<int>> output_stages;
};

// A graph that can be compiled for any values of its inputs' types, from any thread.
class Computation {
 public:
  // Without a mesh, it runs where its largest input lies, or else on one device. `wishes`, one per
  // input, name the outputs that donors go to, and any layout that an input must be brought to.
  Computation(ir::Graph graph, const std::optional<Mesh>& mesh, std::vector<compiler::Input> wishes,
              Fitting fitting = {}, const std::optional<Search>& search = std::nullopt);

  // The cache key of its Programs. It leaves out the mesh and the inputs' layouts.
  const Digest& key() const { return key_; }
  const std::optional<Mesh>& mesh() const { return mesh_; }
  const std::optional<int64_t>& memory_limit() const { return request_.memory_limit; }

  // The Program for inputs, not aliases, that have these contents. Before it compiles one, it asks
  // `substitute`, if there is one, for another that will do. Changes no value.
  CompiledPtr program_for(const Values& inputs, const std::vector<Contents>& contents,
                          const std::function<CompiledPtr()>& substitute = nullptr) const;

  // The same, for a plan: the Program has this very graph's source lines. It leaves `reserved`
  // bytes of the memory limit unused.
  CompiledPtr own_program_for(const Values& inputs, const std::vector<Contents>& contents,
                              int64_t reserved = 0) const;

 private:
  struct Placed {
    Mesh mesh;
    std::vector<compiler::Input> inputs;
  };

  Placed place(const Values& inputs, const std::vector<Contents>& contents) const;
  Digest key_for(int64_t reserved) const;
  CompiledPtr own_program_for(const Placed& placed, int64_t reserved = 0) const;
  CompiledPtr compile(const Placed& placed, int64_t reserved = 0) const;

  compiler::Request request_;  // with the wishes for inputs, and no mesh
  Digest key_;
  std::optional<Mesh> mesh_;
  std::vector<bool> is_movable_;  // empty unless there is a search

  // Under the lock. A loop keeps its Program, however much else is compiled meanwhile.
  mutable CompiledPtr last_;
};

}  // namespace shardwise::execution
