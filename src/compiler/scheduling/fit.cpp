#include "compiler/scheduling/fit.h"

#include <algorithm>
#include <array>
#include <map>
#include <memory>
#include <utility>

#include "compiler/scheduling/assign_buffers.h"
#include "compiler/scheduling/donation.h"
#include "compiler/scheduling/fuse.h"
#include "compiler/scheduling/overlap.h"
#include "compiler/scheduling/rematerialize.h"
#include "compiler/scheduling/schedule.h"
#include "ir/ops.h"

namespace shardwise::compiler {
namespace {

using Bodies = std::map<ir::NodeId, std::shared_ptr<const Program>>;

struct Policy {
  Order order;
  // A fusion needs all its operands at once, which a long sum of large terms cannot afford.
  bool fuses;
};

// No policy depends on the limit, so a peak that was once reported is a limit that can be met.
constexpr Policy kUsualPolicy = {Order::AsWritten, true};
constexpr std::array<Policy, 4> kLeanerPolicies = {{{Order::Frugal, true},
                                                    {Order::OnDemand, true},
                                                    {Order::Frugal, false},
                                                    {Order::OnDemand, false}}};

// Recomputation starts from a leaner policy only if that saves more than this share of the arena,
// since the usual one gives the fastest code.
constexpr double kWorthwhileShare = 0.125;

void arrange(Program& program, const Bodies& bodies, Target target, const Policy& policy) {
  if (!policy.fuses) target.max_fusion_nodes = 2;
  program.instructions = fuse(program.graph, target);
  for (Instruction& instruction : program.instructions) {
    if (instruction.kind != Instruction::Kind::Repeat) continue;
    instruction.body = bodies.at(instruction.nodes[0]);
  }
  schedule(program, policy.order);
  protect_donors(program);
  assign_buffers(program, target);
}

// The overlap pass does not see holes in the arena, so the exact peak has the last word.
void overlap_within(Program& program, const Target& target, int64_t allowance) {
  const int64_t limit = peak_bytes(program) + allowance;
  const auto attempt = [&](const auto& move, int64_t room) {
    const std::vector<Instruction> before = program.instructions;
    bool has_changed = false;
    for (const int64_t part : {room, room / 2, int64_t{0}}) {
      if (!move(program, target, part)) break;
      has_changed = true;
      assign_buffers(program, target);
      if (peak_bytes(program) <= limit) return;
      program.instructions = before;
    }
    if (has_changed) assign_buffers(program, target);
  };
  attempt(overlap, allowance);
  attempt(defer_work, limit - peak_bytes(program));
  attempt(sink_waits, limit - peak_bytes(program));
}

template <class Change>
void change_bodies(Program& program, const Change& change) {
  std::map<std::shared_ptr<const Program>, std::shared_ptr<const Program>> changed;
  for (Instruction& instruction : program.instructions) {
    if (!instruction.body) continue;
    std::shared_ptr<const Program>& after = changed[instruction.body];
    if (!after) {
      Program body = *instruction.body;
      change(body);
      after = std::make_shared<const Program>(std::move(body));
    }
    instruction.body = after;
  }
}

bool has_exchanges_in_loops(const Program& program) {
  return std::ranges::any_of(program.instructions, [](const Instruction& instruction) {
    return instruction.body && has_exchanges(*instruction.body);
  });
}

// Spends the allowance on loops, where it counts for every trip. Even with none, a body can hide
// the exchanges that lie away from its peak.
void overlap_bodies_within(Program& program, const Target& target, int64_t allowance) {
  if (!has_exchanges_in_loops(program)) return;
  const int64_t limit = peak_bytes(program) + allowance;
  const std::vector<Instruction> lean = program.instructions;
  for (const int64_t part : {allowance, int64_t{0}}) {
    change_bodies(program, [&](Program& body) {
      const int64_t lean_peak = peak_bytes(body);
      overlap_bodies_within(body, target, part);
      overlap_within(body, target, std::max<int64_t>(lean_peak + part - peak_bytes(body), 0));
    });
    assign_buffers(program, target);
    if (peak_bytes(program) <= limit) return;
    program.instructions = lean;
  }
  assign_buffers(program, target);
}

void drop_all_idle_copies(Program& program) {
  change_bodies(program, drop_all_idle_copies);
  drop_idle_copies(program);
}

void arrange_freely(Program& program, const Bodies& bodies, const Target& target) {
  arrange(program, bodies, target, kUsualPolicy);
  overlap_within(program, target, default_allowance(program));
}

void arrange_within(Program& program, const Bodies& bodies, const Target& target, int64_t limit) {
  const Program bare = program;
  const auto keep_if_leaner = [&](Program& other) {
    if (peak_bytes(other) < peak_bytes(program)) program = std::move(other);
  };
  arrange(program, bodies, target, kUsualPolicy);
  for (const Policy& policy : kLeanerPolicies) {
    if (peak_bytes(program) <= limit) break;
    Program other = bare;
    arrange(other, bodies, target, policy);
    keep_if_leaner(other);
  }
  if (peak_bytes(program) <= limit) {
    overlap_within(program, target, limit - peak_bytes(program));
    return;
  }
  // Overlap may happen to leave fewer holes in the arena.
  Program other = bare;
  arrange_freely(other, bodies, target);
  keep_if_leaner(other);
}

// Gives `make(body)` for each loop, by its node. Loops that share a body share that too.
template <class Map, class Make>
Map for_each_body(const Unscheduled& parent, const Make& make) {
  const ir::Graph& graph = parent.program.graph;
  Map made;
  std::map<const Unscheduled*, ir::NodeId> first_loops;
  auto body = parent.bodies.begin();
  for (ir::NodeId id = 0; id < graph.node_count(); ++id) {
    if (!graph.node(id).is(ir::ops::repeat)) continue;
    const auto [first, is_new] = first_loops.try_emplace(body->get(), id);
    made.emplace(id, is_new ? make(**body) : made.at(first->second));
    ++body;
  }
  return made;
}

Program reorder(Unscheduled unscheduled, const Target& target, std::optional<int64_t> limit);

Program reorder_around(Unscheduled unscheduled, const Target& target, std::optional<int64_t> limit,
                       std::optional<int64_t> limit_of_bodies) {
  const auto bodies = for_each_body<Bodies>(unscheduled, [&](const Unscheduled& body) {
    return std::make_shared<const Program>(reorder(body, target, limit_of_bodies));
  });
  Program program = std::move(unscheduled.program);
  if (limit) {
    arrange_within(program, bodies, target, *limit);
  } else {
    arrange_freely(program, bodies, target);
  }
  return program;
}

// Fits by the order of the work alone. The bodies of loops are arranged freely, and if the whole
// then does not fit, as lean as they can be.
Program reorder(Unscheduled unscheduled, const Target& target, std::optional<int64_t> limit) {
  if (!limit || unscheduled.bodies.empty()) {
    return reorder_around(std::move(unscheduled), target, limit, std::nullopt);
  }
  Program program = reorder_around(unscheduled, target, limit, std::nullopt);
  if (peak_bytes(program) <= *limit) {
    overlap_bodies_within(program, target, *limit - peak_bytes(program));
    return program;
  }
  Program lean = reorder_around(std::move(unscheduled), target, limit, 0);
  if (peak_bytes(lean) <= *limit) {
    overlap_bodies_within(lean, target, *limit - peak_bytes(lean));
    return lean;
  }
  return std::move(peak_bytes(lean) < peak_bytes(program) ? lean : program);
}

std::shared_ptr<const Rematerializer> rematerializer_for(const Unscheduled& unscheduled,
                                                         const Target& target) {
  auto inner = for_each_body<Rematerializer::Bodies>(
      unscheduled, [&](const Unscheduled& body) { return rematerializer_for(body, target); });
  Bodies bodies;
  for (const auto& [loop, body] : inner) bodies[loop] = {body, &body->program()};
  const auto arena_of = [](const Program& program) {
    return static_cast<double>(
        std::ranges::max(program.classes, {}, &DeviceClass::arena_bytes).arena_bytes);
  };
  Program start = unscheduled.program;
  arrange(start, bodies, target, kUsualPolicy);
  for (const Policy& policy : kLeanerPolicies) {
    Program other = unscheduled.program;
    arrange(other, bodies, target, policy);
    if (arena_of(other) < (1 - kWorthwhileShare) * arena_of(start)) start = std::move(other);
  }
  return std::make_shared<const Rematerializer>(std::move(start), std::move(inner), target);
}

Program reorder_or_recompute(const Unscheduled& unscheduled, const Target& target, int64_t limit) {
  Program reordered = reorder(unscheduled, target, limit);
  if (peak_bytes(reordered) <= limit) return reordered;

  Program program = rematerializer_for(unscheduled, target)->within(limit);
  if (peak_bytes(program) >= peak_bytes(reordered)) return reordered;
  if (peak_bytes(program) > limit) return program;
  overlap_bodies_within(program, target, limit - peak_bytes(program));
  overlap_within(program, target, limit - peak_bytes(program));
  return program;
}

}  // namespace

Program fit(Unscheduled unscheduled, const Target& target, std::optional<int64_t> memory_limit,
            bool may_recompute) {
  Program program = memory_limit && may_recompute
                        ? reorder_or_recompute(unscheduled, target, *memory_limit)
                        : reorder(std::move(unscheduled), target, memory_limit);
  drop_all_idle_copies(program);
  return program;
}

}  // namespace shardwise::compiler
