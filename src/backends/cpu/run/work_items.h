#pragma once

#include <memory>
#include <span>
#include <vector>

#include "backends/cpu/run/engine.h"

// The launches and copies that go through the work queue. An error in one fails the arrays that it
// writes. If other processes would be left waiting, it ends the job instead.
namespace shardwise::cpu {

struct CpuExecutable final : Executable {
  CpuExecutable(std::shared_ptr<const Program> program, const Engine& engine);
  const Program& program() const override { return *source; }

  std::shared_ptr<const Program> source;
  double nanoseconds = 0;  // on one thread
  bool is_brief = false;
  bool has_local_devices = false;
  std::vector<int> partners;  // see partners_on
  int64_t needed_bytes = 0;   // arenas and outputs that have no donor, over this process's devices

  // Only the running work item may touch these.
  std::vector<Allocation> arenas;       // by position; they have blocks only during a run
  std::unique_ptr<BoundProgram> bound;  // made by the first run
};

// Runs a Program now, for the running work item, and returns the bad indices that it met. All
// arrays have their memory.
std::vector<BadIndex> run_program(Engine& engine, CpuExecutable& executable,
                                  std::span<const ArrayPtr> inputs,
                                  std::span<const ArrayPtr> outputs, const std::byte* packed);

void submit_launch(Engine& engine, std::shared_ptr<CpuExecutable> executable,
                   std::vector<ArrayPtr> inputs, std::vector<std::byte> packed,
                   std::vector<ArrayPtr> outputs);

void submit_transfer(Engine& engine, const ArrayPtr& source, const ArrayPtr& destination);

// Writes the whole array to `out` in every process, and returns once it has, or throws its failure.
void gather_to_host(Engine& engine, const ArrayPtr& array, std::byte* out,
                    const Ints& byte_strides);

}  // namespace shardwise::cpu
