#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "program/program.h"
#include "program/target.h"

namespace shardwise::compiler {

// A Program that has only its lowered graph and its ports, and the like for each of its loops.
struct Unscheduled {
  Program program;
  // In the order of their `repeat` nodes. Loops that are alike share one.
  std::vector<std::shared_ptr<const Unscheduled>> bodies;
};

// Completes the Program: fuses, schedules and assigns buffers.
//
// With a limit, it tries ever leaner schedules until the exact peak meets it. If none does and
// `may_recompute`, it rematerializes as little as it must. If that fails too, it keeps the leanest.
// Then it spends what memory is left, or with no limit the default allowance, on overlap.
Program fit(Unscheduled unscheduled, const Target& target, std::optional<int64_t> memory_limit,
            bool may_recompute);

}  // namespace shardwise::compiler
