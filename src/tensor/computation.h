#pragma once

#include <optional>

#include "tensor/program_cache.h"
#include "tensor/value.h"

namespace shardwise::lazy {

// A graph that can be launched on any values of its inputs' types, from any thread.
class Computation {
 public:
  // Without a mesh, it runs where its largest input lies, or else on one device.
  Computation(ir::Graph graph, std::optional<Mesh> mesh);

  // Queues a run and returns its outputs. Inputs are resident or virtual, and not aliases. Those
  // that are not yet on its devices go to the layout that the Program wants, and stay there.
  std::vector<ResidentPtr> launch(const Values& inputs) const;

 private:
  std::shared_ptr<const Compiled> program_for(const Mesh& mesh,
                                              const std::vector<compiler::Input>& inputs) const;

  ir::Graph graph_;
  Digest key_;
  std::optional<Mesh> mesh_;

  // Under the lock. A loop keeps its Program, however much else is compiled meanwhile.
  mutable std::shared_ptr<const Compiled> last_;
};

// Puts `value`, which has these contents, in `sharding`, where it then stays.
ResidentPtr settle(const ValuePtr& value, const Contents& contents, const Sharding& sharding);

}  // namespace shardwise::lazy
