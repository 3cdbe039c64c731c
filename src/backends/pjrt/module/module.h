#pragma once

#include <string>
#include <vector>

#include "program/program.h"
#include "runtime/faults.h"

namespace shardwise::pjrt {

constexpr int64_t kNoBadIndex = INT64_MAX;

// StableHLO for some replicas of one partition. Arguments and results are padded: see padding.h.
struct Module {
  std::string text;
  std::vector<int> devices;  // by replica
  size_t results = 0;

  // If there are any, a last result has an int64 for each: the smallest bad index that the replica
  // met there, or kNoBadIndex. That index itself is reported as one less.
  std::vector<BadIndex> checks;

  // Whether it computes values again to meet a memory limit, which only its barriers keep apart.
  bool recomputes = false;
};

// Takes the Program's inputs that are not packed, then the packed ones as one vector if there
// are any, and returns its outputs. With `shares_checks`, all replicas report what any of them met.
Module module_of(const Program& program, bool shares_checks = false);

// Takes a tensor from one layout to another, on the devices of both. If it `reuses`, a second
// argument in the new layout gives the result its memory.
Module transfer_module(DType dtype, const Layout& from, const Layout& to, bool reuses);

// Gives the blocks of each device in `from` to the one at its position in `to`. Those must pass
// blocks too, which are not read.
Module send_module(const ir::Types& blocks, const std::vector<int>& from,
                   const std::vector<int>& to);

// Takes nothing, and gives each of `devices` blocks of zeros.
Module blank_module(const ir::Types& blocks, const std::vector<int>& devices);

}  // namespace shardwise::pjrt
