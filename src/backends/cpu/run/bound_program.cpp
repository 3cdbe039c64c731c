#include "backends/cpu/run/bound_program.h"

#include <algorithm>
#include <unordered_map>
#include <utility>

#include "backends/cpu/exchange/remote.h"
#include "backends/cpu/kernels/kernels.h"
#include "backends/cpu/memory/body_frame.h"
#include "backends/cpu/run/accumulation.h"
#include "base/job.h"
#include "base/saturating.h"
#include "ir/grouped.h"
#include "ir/ops.h"
#include "ir/while_loop.h"
#include "mesh/residence.h"
#include "program/work.h"

namespace shardwise::cpu {
namespace {

using Purpose = BoundProgram::Purpose;
using Role = BoundProgram::Role;

constexpr int kNoStep = -1;

struct KernelPlan {
  const BodyFrame* body_frame = nullptr;
  const Instruction* instruction = nullptr;
  int step = 0;

  // For a dot that may add to this sum. The plan is then also that of the next instruction and
  // step.
  std::optional<ir::ValueId> sum;
};

// A step that waits for the signal which came `lag` before the latest.
struct Wait {
  int step = kNoStep;
  int64_t lag = 0;
};

struct Start {
  int64_t signal = 0;
  int step = kNoStep;       // for a remote exchange
  int fill_step = kNoStep;  // for a ragged one
};

// One phase of an exchange.
struct PullPlan {
  const BodyFrame* body_frame = nullptr;
  Exchange exchange;
  bool is_second_phase = false;
  const Shards* from = nullptr;
  const Shards* to = nullptr;
  const Relay* relay = nullptr;            // if the mesh spans processes
  const RaggedExchange* ragged = nullptr;  // if there is one, it replaces all the above
  int fill_step = kNoStep;

  int step = 0;
  Wait sources;        // until the teams that this team reads from have written
  Wait readers;        // until the teams that read from this team have pulled
  int64_t pulled = 0;  // the signal that a team gives once it has pulled

  std::vector<std::vector<bool>> reads;  // by team: which teams it reads
};

// What one core found while it bound its share.
struct Tally {
  int64_t scratch_bytes = 0;
  int64_t shared_scratch_bytes = 0;
  int64_t bytes_exchanged = 0;
};

bool is_unstored_iota(const Program& program, const Instruction& instruction) {
  return program.graph.node(instruction.nodes.back()).is(ir::ops::iota) &&
         program.storage[instruction.results[0]].kind == Storage::Kind::None;
}

class ProgramBinder {
 public:
  ProgramBinder(const Program& program, KernelBinder binder, const Thresholds& thresholds,
                BoundProgram& bound)
      : body_frames_{BodyFrame(program)},
        binder_(binder),
        thresholds_(thresholds),
        bound_(bound),
        teams_(bound.teams),
        spans_processes_(!partners_on(program.mesh).empty()),
        team_of_(program.mesh.size()) {
    for (size_t device = 0; device < bound.positions.size(); ++device) {
      team_of_[bound.positions[device]] = teams_.team_of[device];
    }
  }

  // Lays out the steps, with no tasks yet but the signals.
  void plan() {
    bound_.constants = body_frames_.front().program().constants;
    plan_steps(body_frames_.front());
  }

  // Binds one thread's share. The threads of a team take the kernels and pulls in turn.
  Tally bind_share(const Teams::Seat& seat) {
    Tally tally;
    for (size_t i = seat.thread; i < kernels_.size(); i += teams_.team_size) {
      bind_kernels(kernels_[i], seat.team, tally);
    }
    for (size_t i = seat.thread; i < pulls_.size(); i += teams_.team_size) {
      if (pulls_[i].ragged != nullptr) {
        bind_ragged(pulls_[i], seat.team);
      } else {
        bind_pulls(pulls_[i], seat.team, tally);
      }
    }
    return tally;
  }

  // Runs after all pulls are bound, since only they tell which team reads from which.
  void bind_waits() {
    if (is_one_team()) return;
    for (const PullPlan& plan : pulls_) {
      for (int team = 0; team < teams_.team_count(); ++team) {
        std::vector<Progress*> sources;
        std::vector<Progress*> readers;
        for (int other = 0; other < teams_.team_count(); ++other) {
          if (other == team) continue;
          if (plan.reads[team][other]) sources.push_back(&bound_.team_states[other].progress);
          if (plan.reads[other][team]) readers.push_back(&bound_.team_states[other].progress);
        }
        add_wait(plan.sources, team, std::move(sources));
        add_wait(plan.readers, team, std::move(readers));
      }
    }
  }

 private:
  bool is_one_team() const { return teams_.team_count() == 1; }

  int add_step(const Purpose& purpose = {}, bool is_shared = false) {
    bound_.steps.push_back({purpose, is_shared});
    bound_.steps.back().tasks.resize(teams_.team_count());
    return static_cast<int>(bound_.steps.size()) - 1;
  }

  int add_work(Role role, const BodyFrame& body_frame, const Instruction& instruction) {
    const bool is_shared =
        teams_.team_size > 1 &&
        estimated_nanoseconds(body_frame.program(), instruction) >= thresholds_.step_nanoseconds;
    return add_step({role, &body_frame.program(), &instruction}, is_shared);
  }

  int64_t add_signal() {
    if (is_one_team()) return 0;
    signals_ = saturating_add(signals_, 1);
    for (auto& tasks : bound_.steps[add_step()].tasks) tasks.push_back(signal_task());
    return signals_;
  }

  Wait add_wait_step(const BodyFrame& body_frame, const Instruction& instruction, int64_t signal) {
    if (is_one_team()) return {};
    return {add_step({Role::AwaitDevices, &body_frame.program(), &instruction}), signals_ - signal};
  }

  void plan_steps(const BodyFrame& body_frame) {
    std::unordered_map<ir::NodeId, Start> starts;
    const std::vector<Instruction>& instructions = body_frame.program().instructions;
    for (size_t index = 0; index < instructions.size(); ++index) {
      const Instruction& instruction = instructions[index];
      const ir::NodeId node = instruction.nodes.back();
      const bool is_ragged = body_frame.program().graph.node(node).is(ir::ops::ragged_exchange);
      if (instruction.kind == Instruction::Kind::ExchangeStart) {
        const int fill_step = is_ragged ? add_work(Role::Pull, body_frame, instruction) : kNoStep;
        const Purpose send{Role::Send, &body_frame.program(), &instruction};
        starts[node] = {add_signal(), spans_processes_ ? add_step(send) : kNoStep, fill_step};
      } else if (is_ragged) {
        plan_ragged_exchange(body_frame, instruction, starts.at(node));
      } else if (instruction.kind == Instruction::Kind::ExchangeWait) {
        plan_exchange(body_frame, instruction, starts.at(node));
      } else if (instruction.kind == Instruction::Kind::Repeat) {
        plan_repeat(body_frame, instruction);
      } else if (!is_unstored_iota(body_frame.program(), instruction)) {
        kernels_.push_back({&body_frame, &instruction,
                            add_work(Role::Kernel, body_frame, instruction),
                            sum_added_to(body_frame.program(), index)});
        if (kernels_.back().sum) add_work(Role::Kernel, body_frame, instructions[++index]);
      }
    }
  }

  void plan_repeat(const BodyFrame& body_frame, const Instruction& repeat) {
    const int64_t trips = ir::fixed_trips(body_frame.program().graph.node(repeat.nodes[0]));
    if (trips == 0) return;
    std::vector<std::byte>& constants = bound_.constants;
    const BodyFrame& body = body_frames_.emplace_back(body_frame, repeat, std::ssize(constants));
    constants.insert(constants.end(), repeat.body->constants.begin(), repeat.body->constants.end());

    const int head = add_step();
    const int64_t signals_before = std::exchange(signals_, 0);
    plan_steps(body);
    signals_ = saturating_add(signals_before, saturating_multiply(signals_, trips));
    bound_.steps[head].body_steps = static_cast<int>(bound_.steps.size()) - head - 1;
    if (!ir::is_conditional(body_frame.program().graph.node(repeat.nodes[0]))) {
      bound_.steps[head].trips = trips;
      return;
    }
    // The number of trips is unknown, so none is counted. A wait that looks back past the loop then
    // waits for more than it must, which is safe.
    signals_ = signals_before;
    for (const Range& positions : teams_.positions) {
      bound_.steps[head].conditions.push_back(
          Address::of(body_frame.locate(repeat.results[0], bound_.positions[positions.begin])));
    }
  }

  void plan_exchange(const BodyFrame& body_frame, const Instruction& instruction,
                     const Start& start) {
    const ir::Graph& graph = body_frame.program().graph;
    const ir::Node& node = graph.node(instruction.nodes.back());
    const Exchange exchange = exchange_of(graph, node);
    const Shards* operand = &bound_.exchanged.emplace_back(body_frame, instruction.operands[0]);
    const Shards* result = &bound_.exchanged.emplace_back(body_frame, instruction.results[0]);
    const Relay* relay =
        spans_processes_
            ? &relays_.emplace_back(relay_of(exchange, process_index(), process_count()))
            : nullptr;

    const int64_t number = ++exchange_count_;
    const size_t first = pulls_.size();
    plan_pull(instruction, {&body_frame, exchange, false, operand, result, relay}, start.signal);
    if (relay != nullptr && !(relay->first.empty() && relay->second.empty())) {
      plan_remote(std::make_unique<RemoteExchange>(*relay, exchange, *operand, *result, number,
                                                   node.source),
                  start, add_step({Role::AwaitProcesses, &body_frame.program(), &instruction}));
    }
    pulls_.back().pulled = add_signal();
    if (relay != nullptr ? relay->has_copies_of_results() : exchange.has_second_phase()) {
      plan_pull(instruction, {&body_frame, exchange, true, result, result, relay},
                pulls_.back().pulled);
      pulls_.back().pulled = add_signal();
    }
    for (size_t i = first; i < pulls_.size(); ++i) {
      pulls_[i].readers = add_wait_step(body_frame, instruction, pulls_[i].pulled);
    }
  }

  void plan_ragged_exchange(const BodyFrame& body_frame, const Instruction& instruction,
                            const Start& start) {
    const RaggedExchange& exchange = bound_.ragged_exchanges.emplace_back(body_frame, instruction);
    plan_pull(instruction,
              {.body_frame = &body_frame, .ragged = &exchange, .fill_step = start.fill_step},
              start.signal);
    const int64_t number = ++exchange_count_;
    if (spans_processes_) {
      const Source source = body_frame.program().graph.node(instruction.nodes[0]).source;
      auto remote = std::make_unique<RemoteRaggedExchange>(exchange, number, source);
      if (remote->has_partners()) {
        plan_remote(std::move(remote), start,
                    add_step({Role::AwaitProcesses, &body_frame.program(), &instruction}));
      }
    }
    PullPlan& plan = pulls_.back();
    plan.pulled = add_signal();
    plan.readers = add_wait_step(body_frame, instruction, plan.pulled);
  }

  void plan_pull(const Instruction& instruction, PullPlan plan, int64_t written) {
    plan.sources = add_wait_step(*plan.body_frame, instruction, written);
    plan.step = add_work(Role::Pull, *plan.body_frame, instruction);
    plan.reads.resize(teams_.team_count());
    pulls_.push_back(std::move(plan));
  }

  void plan_remote(std::unique_ptr<RemoteTransfer> remote, const Start& start, int wait) {
    RemoteTasks tasks = remote_tasks(std::move(remote), teams_.team_count());
    for (int team = 0; team < teams_.team_count(); ++team) {
      bound_.steps[start.step].tasks[team].push_back(std::move(tasks.starts[team]));
      bound_.steps[wait].tasks[team].push_back(std::move(tasks.waits[team]));
    }
  }

  static std::vector<LocalView> locate_all(const BodyFrame& body_frame, const ir::Values& values,
                                           int position) {
    std::vector<LocalView> views;
    views.reserve(values.size());
    for (ir::ValueId value : values) views.push_back(body_frame.locate(value, position));
    return views;
  }

  void bind_kernels(const KernelPlan& plan, int team, Tally& tally) {
    const Range devices = teams_.positions[team];
    for (int device = devices.begin; device < devices.end; ++device) {
      const int position = bound_.positions[device];
      const ir::Values& results = plan.instruction->results;
      if (!plan.sum) {
        bind_on(position, plan, results, binder_, team, tally);
        continue;
      }
      const KernelPlan add{plan.body_frame, plan.instruction + 1, plan.step + 1};
      const ir::Values& sums = add.instruction->results;
      if (adds_in_place(*plan.body_frame, *add.instruction, *plan.sum, position) &&
          bind_on(position, plan, sums, bind_adding_dot, team, tally)) {
        continue;
      }
      bind_on(position, plan, results, binder_, team, tally);
      bind_on(position, add, sums, binder_, team, tally);
    }
  }

  // Returns false if `binder` has no kernel for it.
  bool bind_on(int position, const KernelPlan& plan, const ir::Values& written, KernelBinder binder,
               int team, Tally& tally) {
    const BodyFrame& body_frame = *plan.body_frame;
    const Instruction& instruction = *plan.instruction;
    BoundProgram::Step& step = bound_.steps[plan.step];
    std::vector<LocalView> results = locate_all(body_frame, written, position);
    const auto is_empty = [](const LocalView& view) { return element_count(view.box) == 0; };
    if (std::all_of(results.begin(), results.end(), is_empty)) return true;
    const Binding binding{body_frame.program().graph, instruction,
                          locate_all(body_frame, instruction.operands, position),
                          std::move(results), step.is_shared ? teams_.team_size : 1};
    KernelPtr kernel = binder(binding);
    if (!kernel) return false;
    tally.scratch_bytes = std::max(tally.scratch_bytes, kernel->scratch_bytes());
    const int64_t shared = kernel->shared_scratch_bytes();
    const BodyFrame::Scratch planned = body_frame.scratch_of(instruction, position);
    std::optional<int64_t> offset;
    if (shared > 0 && shared <= planned.bytes) {
      offset = planned.offset;
    } else {
      tally.shared_scratch_bytes = std::max(tally.shared_scratch_bytes, shared);
    }
    const ir::NodeId node = body_frame.launched_node(instruction.nodes.back());
    step.tasks[team].push_back(kernel_task(std::move(kernel), binding, node, position, offset));
    return true;
  }

  std::vector<Piece> pieces_of(const PullPlan& plan, int device) const {
    if (plan.relay != nullptr) {
      const Relay::Device& part = plan.relay->devices[device];
      return plan.is_second_phase ? part.from_results : part.from_operands;
    }
    const int position = bound_.positions[device];
    return plan.is_second_phase ? plan.exchange.second_phase(position)
                                : plan.exchange.pieces(position);
  }

  // The bytes of the whole exchange are counted in its first phase.
  static int64_t relayed_bytes(const PullPlan& plan, int device) {
    if (plan.is_second_phase) return 0;
    return plan.relay->devices[device].elements_received * size_of(plan.to->dtype());
  }

  void bind_pulls(PullPlan& plan, int team, Tally& tally) {
    const Exchange& exchange = plan.exchange;
    std::vector<bool>& reads = plan.reads[team];
    reads.resize(teams_.team_count());
    const Range devices = teams_.positions[team];
    for (int device = devices.begin; device < devices.end; ++device) {
      const int position = bound_.positions[device];
      const std::vector<Piece> pieces = pieces_of(plan, device);
      for (const Piece& piece : pieces) {
        for (int source : piece.sources) reads[team_of_[source]] = true;
      }
      Pull pull(pieces, exchange.reducer, *plan.from, *plan.to, position);
      const int64_t bytes =
          plan.relay != nullptr ? relayed_bytes(plan, device) : pull.bytes_received();
      if (pieces.empty() && bytes == 0) continue;
      TaskPtr task = pull_task(std::move(pull));
      if (plan.body_frame->is_uncounted()) {
        task = metered(std::move(task), bytes);
      } else {
        tally.bytes_exchanged = saturating_add(tally.bytes_exchanged,
                                               saturating_multiply(bytes, plan.body_frame->runs()));
      }
      task->position = position;
      bound_.steps[plan.step].tasks[team].push_back(std::move(task));
    }
  }

  void bind_ragged(PullPlan& plan, int team) {
    const Mesh& mesh = plan.body_frame->program().mesh;
    plan.reads[team].resize(teams_.team_count());
    const Range devices = teams_.positions[team];
    for (int device = devices.begin; device < devices.end; ++device) {
      const int position = bound_.positions[device];
      std::vector<int> sources = plan.ragged->peers_of(position);
      for (int& source : sources) {
        if (is_local(mesh, source)) {
          plan.reads[team][team_of_[source]] = true;
        } else {
          source = -1;
        }
      }
      const auto add = [&](int step, TaskPtr task) {
        task->position = position;
        bound_.steps[step].tasks[team].push_back(std::move(task));
      };
      add(plan.fill_step, fill_task(*plan.ragged, position));
      add(plan.step, pull_task(*plan.ragged, position, std::move(sources)));
    }
  }

  void add_wait(const Wait& wait, int team, std::vector<Progress*> others) {
    if (others.empty()) return;
    bound_.steps[wait.step].tasks[team].push_back(await_task(std::move(others), wait.lag));
  }

  std::deque<BodyFrame> body_frames_;  // the launched Program's is the first
  KernelBinder binder_;
  const Thresholds& thresholds_;
  BoundProgram& bound_;
  const Teams& teams_;
  bool spans_processes_;
  std::vector<int> team_of_;  // by position; set for this process's devices only

  std::deque<Relay> relays_;
  int64_t exchange_count_ = 0;  // so far; it numbers them alike in all processes
  std::vector<KernelPlan> kernels_;
  std::vector<PullPlan> pulls_;
  int64_t signals_ = 0;  // since the start of the Program or trip that is being planned
};

}  // namespace

std::unique_ptr<BoundProgram> bind_program(const Program& program, Workers& workers,
                                           KernelBinder binder, const Thresholds& thresholds) {
  auto bound = std::make_unique<BoundProgram>();
  bound->positions = local_positions(program.mesh);
  bound->teams = divide_cores(workers.cores(), static_cast<int>(bound->positions.size()),
                              most_local_devices(program.mesh));
  const Teams& teams = bound->teams;
  for (int team = 0; team < teams.team_count(); ++team) {
    bound->team_states.emplace_back().size = teams.team_size;
  }

  ProgramBinder program_binder(program, binder, thresholds, *bound);
  program_binder.plan();
  std::vector<Tally> tallies(teams.seats.size());
  workers.run([&](int core) {
    const Teams::Seat& seat = teams.seats[core];
    if (seat.team >= 0) tallies[core] = program_binder.bind_share(seat);
  });
  program_binder.bind_waits();

  for (const Tally& tally : tallies) {
    bound->scratch_bytes = std::max(bound->scratch_bytes, tally.scratch_bytes);
    bound->shared_scratch_bytes = std::max(bound->shared_scratch_bytes, tally.shared_scratch_bytes);
    bound->bytes_exchanged = saturating_add(bound->bytes_exchanged, tally.bytes_exchanged);
  }
  return bound;
}

}  // namespace shardwise::cpu
