#pragma once

#include <cstdint>

#include "solver/model.h"

namespace shardwise::solver {

// Branch and bound, for small models. Improves `best`, and returns whether it finished within
// `budget` work, which proves that nothing is better.
bool solve_exactly(const Model& model, const Arcs& arcs, int64_t budget, Answer& best);

}  // namespace shardwise::solver
