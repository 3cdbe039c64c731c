#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "ir/graph.h"
#include "program/program.h"

namespace shardwise::cpu {

// One instruction on one device: all that a kernel knows before it runs. A kernel copies what it
// needs; only the graph outlives the binding. Any box may be empty.
struct Binding {
  const ir::Graph& graph;
  const Instruction& instruction;
  std::vector<LocalView> operands;  // in the instruction's order
  std::vector<LocalView> results;
  int threads = 1;  // how many will run the kernel together

  const ir::Node& node() const { return graph.node(instruction.nodes.back()); }
};

class Offer;

// The threads of one device.
class Team {
 public:
  virtual ~Team() = default;

  // Returns once all the team's threads have called it. A kernel needs no barrier at its end, since
  // the executor adds one.
  virtual void barrier() = 0;

  // Notes that the running node found `index` outside [0, length). The kernel carries on.
  virtual void report_bad_index(int64_t index, int64_t length) = 0;
};

// One thread's share of one run of a kernel.
struct Call {
  std::span<const std::byte* const> operands;  // the first element of each box
  std::span<std::byte* const> results;
  int thread = 0;  // of Binding::threads
  Team& team;
  std::byte* scratch = nullptr;         // this thread's, aligned to 64 bytes
  std::byte* shared_scratch = nullptr;  // the team's, likewise
  Offer* offer = nullptr;  // through which idle cores may take pieces of this thread's work

  template <class T>
  const T* operand(size_t i) const {
    return reinterpret_cast<const T*>(operands[i]);
  }
  template <class T>
  T* result(size_t i) const {
    return reinterpret_cast<T*>(results[i]);
  }
};

// Bound once, then run any number of times by every thread of the team. Running takes no memory but
// the scratch, and the same inputs give the same bits. It throws only what a library reports, and
// only once this thread has passed all the kernel's barriers.
//
// Scratch that is not in the plan is bounded by a few MiB, whatever the operands' sizes.
class Kernel {
 public:
  virtual ~Kernel() = default;
  virtual void run(const Call& call) const = 0;
  virtual int64_t scratch_bytes() const { return 0; }
  virtual int64_t shared_scratch_bytes() const { return 0; }
};

using KernelPtr = std::unique_ptr<Kernel>;

}  // namespace shardwise::cpu
