#include "compiler/fit.h"

#include <array>

#include "compiler/assign_buffers.h"
#include "compiler/donation.h"
#include "compiler/fuse.h"
#include "compiler/overlap.h"
#include "compiler/schedule.h"

namespace shardwise::compiler {
namespace {

struct Way {
  Order order;
  bool fuses;  // a loop holds all its operands at once, which a long sum of large terms cannot
               // afford
};

constexpr std::array<Way, 4> kWays = {{{Order::AsWritten, true},
                                       {Order::OnDemand, true},
                                       {Order::AsWritten, false},
                                       {Order::OnDemand, false}}};

void arrange(Program& program, const Bodies& bodies, Target target, const Way& way,
             int64_t budget) {
  if (!way.fuses) target.max_loop_nodes = 2;
  program.instructions = fuse(program.graph, target);
  for (Instruction& instruction : program.instructions) {
    instruction.body = bodies[instruction.nodes[0]];
  }
  schedule(program, way.order, budget);
  protect_donors(program);
  assign_buffers(program, target);
}

void arrange_within(Program& program, const Bodies& bodies, const Target& target, int64_t limit) {
  const Program bare = program;
  arrange(program, bodies, target, kWays[0], INT64_MAX);
  const int64_t budget = limit - peak_bytes(program) + program.classes[0].arena_bytes;
  for (const Way& way : kWays) {
    if (peak_bytes(program) <= limit) return;
    Program other = bare;
    arrange(other, bodies, target, way, std::max<int64_t>(budget, 0));
    if (peak_bytes(other) < peak_bytes(program)) program = std::move(other);
  }
}

// The overlap pass does not see holes in the arena, so the exact peak has the last word.
void overlap_within(Program& program, const Target& target, int64_t allowance) {
  const int64_t lean_peak = peak_bytes(program);
  const std::vector<Instruction> lean = program.instructions;
  bool has_changed = false;
  for (const int64_t part : {allowance, allowance / 2, int64_t{0}}) {
    program.instructions = lean;
    if (!overlap(program, target, part)) break;
    has_changed = true;
    assign_buffers(program, target);
    if (peak_bytes(program) - lean_peak <= allowance) return;
  }
  program.instructions = lean;
  if (has_changed) assign_buffers(program, target);
}

}  // namespace

void fit(Program& program, const Bodies& bodies, const Target& target,
         std::optional<int64_t> memory_limit) {
  if (memory_limit) {
    arrange_within(program, bodies, target, *memory_limit);
  } else {
    arrange(program, bodies, target, kWays[0], INT64_MAX);
  }
  const int64_t allowance =
      memory_limit ? *memory_limit - peak_bytes(program) : default_allowance(program);
  if (allowance >= 0) overlap_within(program, target, allowance);
  drop_idle_copies(program);
}

}  // namespace shardwise::compiler
