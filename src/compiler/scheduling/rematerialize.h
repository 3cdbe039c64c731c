#pragma once

#include <map>
#include <memory>

#include "compiler/scheduling/operations.h"
#include "compiler/scheduling/remat_ladder.h"

namespace shardwise::compiler {

// Trades work for memory in a scheduled Program: it frees values between their uses, and computes
// them again. Recomputed values have the bits of their originals, random ones included.
class Rematerializer {
 public:
  using Bodies = std::map<ir::NodeId, std::shared_ptr<const Rematerializer>>;

  // `program` has its buffers, and no overlap yet. `bodies` has an entry for each of its loops.
  Rematerializer(Program program, Bodies bodies, const Target& target);
  Rematerializer(const Rematerializer&) = delete;
  Rematerializer& operator=(const Rematerializer&) = delete;

  // The Program as it was given.
  const Program& program() const { return program_; }

  // The Program with the least recomputation that was found within `limit`, or else the leanest,
  // whose peak is then a limit that is met. A larger limit never gives more flops.
  Program within(int64_t limit) const;

 private:
  Program after(int steps) const;

  const Program program_;
  const Bodies bodies_;
  const Target& target_;
  const Operations operations_;
  const RematLadder ladder_;
};

}  // namespace shardwise::compiler
