#include "compiler/scheduling/rematerialize.h"

#include <algorithm>
#include <cmath>
#include <optional>
#include <utility>

#include "compiler/rewrite.h"
#include "compiler/scheduling/assign_buffers.h"
#include "compiler/scheduling/donation.h"
#include "ir/ops.h"
#include "program/work.h"

namespace shardwise::compiler {
namespace {

using namespace ir;
using Kind = Instruction::Kind;

// Writes the graph and the instructions of a schedule into a Program that has neither.
class ScheduleWriter {
 public:
  ScheduleWriter(const Operations& operations, const EvictedSchedule& schedule, Program& program)
      : operations_(operations),
        from_(operations.graph()),
        schedule_(schedule),
        program_(program),
        to_(program.graph),
        now_(from_.value_count(), kNoValue),
        written_(schedule.copies().size(), kNoValue) {}

  void write() {
    for (ValueId input : from_.inputs()) {
      now_[input] =
          to_.add_input(from_.type(input), from_.producer(input).attrs.flag("activation"));
      to_.set_layout(now_[input], from_.layout(input));
    }
    for (const EvictedSchedule::Run& run : schedule_.runs()) write(run);
    for (size_t copy = 0; copy < written_.size(); ++copy) {
      const std::vector<int>& reads = schedule_.copies()[copy].reads;
      if (!reads.empty() && reads.back() == std::ssize(schedule_.runs())) select(copy);
    }
    to_.set_outputs(translated(from_.outputs()));
  }

 private:
  void select(size_t copy) { now_[schedule_.copies()[copy].value] = written_[copy]; }

  // A view is written once for each copy of its operand, and a constant once.
  ValueId translated(ValueId value) {
    const Node& node = from_.producer(value);
    const bool is_view = node.op->has(kView);
    if (!is_view && !node.is(ops::constant)) return now_[operations_.first_equal(value)];
    const Values operands = translated(node.operands);
    if (now_[value] == kNoValue || to_.producer(now_[value]).operands != operands) {
      now_[value] = copy_node(from_, to_, node, operands)[0];
    }
    return now_[value];
  }

  Values translated(Values values) {
    for (ValueId& value : values) value = translated(value);
    return values;
  }

  void write(const EvictedSchedule::Run& run) {
    const Values& results = run.operation->results;
    Instruction instruction = run.operation->instruction;
    Values wanted;
    for (size_t i = 0; i < results.size(); ++i) {
      if (schedule_.copies()[run.first_result + i].written) wanted.push_back(results[i]);
    }
    if (wanted.size() < results.size()) instruction = part_of_fusion(from_, instruction, wanted);
    instruction.is_recomputation = run.is_recomputation;

    for (int copy : run.reads) select(copy);
    instruction.operands = translated(instruction.operands);
    for (NodeId& id : instruction.nodes) {
      const Node& node = from_.node(id);
      const Values made = copy_node(from_, to_, node, translated(node.operands));
      for (size_t i = 0; i < made.size(); ++i)
        now_[operations_.first_equal(node.results[i])] = made[i];
      id = to_.producer_id(made[0]);
    }
    instruction.results = translated(instruction.results);
    for (size_t i = 0; i < results.size(); ++i) written_[run.first_result + i] = now_[results[i]];

    program_.instructions.push_back(instruction);
    if (instruction.kind != Kind::ExchangeStart) return;
    instruction.kind = Kind::ExchangeWait;
    program_.instructions.push_back(std::move(instruction));
  }

  const Operations& operations_;
  const Graph& from_;
  const EvictedSchedule& schedule_;
  Program& program_;
  Graph& to_;
  Values now_;      // by value of `from_`
  Values written_;  // by copy
};

}  // namespace

Rematerializer::Rematerializer(Program program, Bodies bodies, const Target& target)
    : program_(std::move(program)),
      bodies_(std::move(bodies)),
      target_(target),
      operations_(program_, target),
      ladder_([&] {
        std::map<NodeId, const RematLadder*> ladders;
        for (const auto& [loop, body] : bodies_) ladders[loop] = &body->ladder_;
        return build_ladder(operations_, ladders);
      }()) {}

Program Rematerializer::after(int steps) const {
  const size_t evictions = steps == 0 ? 0 : ladder_.steps[steps - 1].evictions;
  const EvictedSchedule schedule(operations_, std::span(ladder_.evictions).first(evictions));
  Program program{.mesh = program_.mesh,
                  .inputs = program_.inputs,
                  .outputs = program_.outputs,
                  .packed_bytes = program_.packed_bytes,
                  .platform = program_.platform};
  ScheduleWriter(operations_, schedule, program).write();

  std::map<NodeId, int> steps_in;
  for (int step = 0; step < steps; ++step) ++steps_in[ladder_.steps[step].loop];
  std::map<std::pair<const Rematerializer*, int>, std::shared_ptr<const Program>> made;
  // Loops are neither moved nor repeated, so they come in the order of their slots.
  int slot = 0;
  for (Instruction& instruction : program.instructions) {
    if (instruction.kind != Kind::Repeat) continue;
    while (operations_.at(slot).instruction.kind != Kind::Repeat) ++slot;
    const NodeId loop = operations_.at(slot++).instruction.nodes[0];
    std::shared_ptr<const Program>& body = made[{bodies_.at(loop).get(), steps_in[loop]}];
    if (!body) body = std::make_shared<const Program>(bodies_.at(loop)->after(steps_in[loop]));
    instruction.body = body;
  }
  protect_donors(program);
  assign_buffers(program, target_);
  return program;
}

// A bisection on the exact peak, which holes in the arena keep from falling with every step. Two
// limits take the same turns until one way fits only the larger, which then looks before that way,
// and the smaller after it. Ways whose flops are out of order are passed over under every limit.
Program Rematerializer::within(int64_t limit) const {
  const double least_flops = total_flops(program_);
  double flops_before = least_flops;
  double flops_after = HUGE_VAL;
  std::optional<Program> best;
  for (int low = 0, high = static_cast<int>(ladder_.steps.size()); low <= high;) {
    const int steps = (low + high) / 2;
    Program program = after(steps);
    const double flops = total_flops(program);
    const int64_t peak = peak_bytes(program);
    const bool is_in_order = flops_before <= flops && flops <= flops_after;
    if (is_in_order ? peak <= limit : flops > flops_after) {
      high = steps - 1;
    } else {
      low = steps + 1;
    }
    if (!is_in_order) continue;
    (peak <= limit ? flops_after : flops_before) = flops;
    program.recomputed_flops = flops - least_flops;
    if (peak <= limit || !best || peak < peak_bytes(*best)) best = std::move(program);
  }
  return best ? std::move(*best) : after(0);
}

}  // namespace shardwise::compiler
