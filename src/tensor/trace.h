#pragma once

#include <optional>
#include <vector>

#include "base/hash.h"
#include "shardwise/transforms.h"
#include "tensor/computation.h"

// The parts of jit. A front end keeps traces by signature, and by whatever is static in its calls.
namespace shardwise {

// All that a function can see of its arguments while it is traced: types, annotations, meshes.
// Layouts that the compiler chose are not among it; they select the Program at each call.
Digest signature_of(const std::vector<Tensor>& arguments);

// Whether a jitted function must be called as a plain one, to become part of an enclosing jit or
// grad. It gets clones, so that it cannot change the caller's tensors.
bool must_inline(const std::vector<Tensor>& arguments);

// What a function did to arguments of one signature.
class Trace {
 public:
  Trace(const TensorFunction& f, const std::vector<Tensor>& arguments);

  // Launches it on arguments of that signature. Safe from any thread.
  std::vector<Tensor> run(const std::vector<Tensor>& arguments) const;

 private:
  // Where a value comes from at each call.
  struct Origin {
    enum class Kind : uint8_t { Argument, Captured, Output };
    Kind kind = Kind::Captured;
    size_t index = 0;
    lazy::ValuePtr captured;
  };

  struct Result {
    Origin origin;
    std::optional<Sharding> annotation;
  };

  std::optional<lazy::Computation> computation_;  // none if no result needs computing
  std::vector<Origin> inputs_;
  std::vector<std::optional<Mesh>> output_meshes_;
  std::vector<Result> results_;
};

}  // namespace shardwise
