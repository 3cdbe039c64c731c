#include "backends/cpu/script.h"

#include <algorithm>
#include <unordered_map>
#include <utility>

#include "backends/cpu/site.h"
#include "backends/cpu/timings.h"
#include "base/saturating.h"
#include "ir/while_loop.h"
#include "program/work.h"

namespace shardwise::cpu {
namespace {

constexpr int kNoStep = -1;

struct KernelPlan {
  const Site* site = nullptr;
  const Instruction* instruction = nullptr;
  int step = 0;
};

// A step that waits for the signal which came `lag` before the latest.
struct Wait {
  int step = kNoStep;
  int64_t lag = 0;
};

// One phase of an exchange.
struct PullPlan {
  const Site* site = nullptr;
  Exchange exchange;
  bool is_second_phase = false;
  const Shards* from = nullptr;
  const Shards* to = nullptr;

  int step = 0;
  Wait sources;        // until those that the crew reads have written
  Wait readers;        // until those that read the crew have pulled
  int64_t pulled = 0;  // the signal that says so

  std::vector<std::vector<bool>> reads;  // by crew: which crews it reads
};

// What one core found while it bound its share.
struct Tally {
  int64_t scratch_bytes = 0;
  int64_t shared_scratch_bytes = 0;
  int64_t bytes_exchanged = 0;
};

class ScriptBinder {
 public:
  ScriptBinder(const Program& program, KernelBinder binder, const Thresholds& thresholds,
               Script& script)
      : sites_{Site(program)},
        binder_(binder),
        thresholds_(thresholds),
        script_(script),
        division_(script.division) {}

  // Lays out the steps, with no tasks yet but the signals.
  void plan() {
    script_.constants = sites_.front().program().constants;
    plan_steps(sites_.front());
  }

  // The threads of a crew take turns.
  Tally bind_share(const Division::Seat& seat) {
    Tally tally;
    for (size_t i = seat.thread; i < kernels_.size(); i += division_.crew_size) {
      bind_kernels(kernels_[i], seat.crew, tally);
    }
    for (size_t i = seat.thread; i < pulls_.size(); i += division_.crew_size) {
      bind_pulls(pulls_[i], seat.crew, tally);
    }
    return tally;
  }

  // Once all pulls are bound, it is known who reads whom.
  void bind_waits() {
    if (is_one_crew()) return;
    for (const PullPlan& plan : pulls_) {
      for (int crew = 0; crew < division_.crew_count(); ++crew) {
        std::vector<Progress*> sources;
        std::vector<Progress*> readers;
        for (int other = 0; other < division_.crew_count(); ++other) {
          if (other == crew) continue;
          if (plan.reads[crew][other]) sources.push_back(&script_.crews[other].progress);
          if (plan.reads[other][crew]) readers.push_back(&script_.crews[other].progress);
        }
        add_wait(plan.sources, crew, std::move(sources));
        add_wait(plan.readers, crew, std::move(readers));
      }
    }
  }

 private:
  bool is_one_crew() const { return division_.crew_count() == 1; }

  int add_step(bool is_shared, bool is_work) {
    script_.steps.push_back({is_shared, is_work});
    script_.steps.back().tasks.resize(division_.crew_count());
    return static_cast<int>(script_.steps.size()) - 1;
  }

  int add_work(const Site& site, const Instruction& instruction) {
    const bool is_shared =
        division_.crew_size > 1 &&
        estimated_nanoseconds(site.program(), instruction) >= thresholds_.step_nanoseconds;
    return add_step(is_shared, true);
  }

  int add_sync_step() { return is_one_crew() ? kNoStep : add_step(false, false); }

  int64_t add_signal() {
    if (is_one_crew()) return 0;
    signals_ = saturating_add(signals_, 1);
    for (auto& tasks : script_.steps[add_sync_step()].tasks) tasks.push_back(signal_task());
    return signals_;
  }

  Wait add_wait_step(int64_t signal) { return {add_sync_step(), signals_ - signal}; }

  void plan_steps(const Site& site) {
    std::unordered_map<ir::NodeId, int64_t> start_signals;
    for (const Instruction& instruction : site.program().instructions) {
      const ir::NodeId node = instruction.nodes.back();
      if (instruction.kind == Instruction::Kind::ExchangeStart) {
        start_signals[node] = add_signal();
      } else if (instruction.kind == Instruction::Kind::ExchangeWait) {
        plan_exchange(site, instruction, start_signals.at(node));
      } else if (instruction.kind == Instruction::Kind::Repeat) {
        plan_repeat(site, instruction);
      } else {
        kernels_.push_back({&site, &instruction, add_work(site, instruction)});
      }
    }
  }

  void plan_repeat(const Site& site, const Instruction& repeat) {
    const int64_t trips = trips_of(site.program().graph, repeat);
    if (trips == 0) return;
    std::vector<std::byte>& constants = script_.constants;
    const Site& body = sites_.emplace_back(site, repeat, std::ssize(constants));
    constants.insert(constants.end(), repeat.body->constants.begin(), repeat.body->constants.end());

    const int head = add_step(false, false);
    const int64_t signals_before = std::exchange(signals_, 0);
    plan_steps(body);
    signals_ = saturating_add(signals_before, saturating_multiply(signals_, trips));
    script_.steps[head].body_steps = static_cast<int>(script_.steps.size()) - head - 1;
    if (!ir::is_conditional(site.program().graph.node(repeat.nodes[0]))) {
      script_.steps[head].trips = trips;
      return;
    }
    // Counting no trip makes a wait that looks back past the loop wait for more than it must.
    signals_ = signals_before;
    for (const Range& positions : division_.positions) {
      script_.steps[head].conditions.push_back(
          Address::of(site.locate(repeat.results[0], static_cast<int>(positions.begin))));
    }
  }

  void plan_exchange(const Site& site, const Instruction& instruction, int64_t started) {
    const ir::Graph& graph = site.program().graph;
    const Exchange exchange = exchange_of(graph, graph.node(instruction.nodes.back()));
    const Shards* operand = &script_.exchanged.emplace_back(site, instruction.operands[0]);
    const Shards* result = &script_.exchanged.emplace_back(site, instruction.results[0]);

    const size_t first = pulls_.size();
    plan_pull(instruction, {&site, exchange, false, operand, result}, started);
    if (exchange.has_second_phase()) {
      plan_pull(instruction, {&site, exchange, true, result, result}, pulls_.back().pulled);
    }
    for (size_t i = first; i < pulls_.size(); ++i) {
      pulls_[i].readers = add_wait_step(pulls_[i].pulled);
    }
  }

  void plan_pull(const Instruction& instruction, PullPlan plan, int64_t written) {
    plan.sources = add_wait_step(written);
    plan.step = add_work(*plan.site, instruction);
    plan.pulled = add_signal();
    plan.reads.resize(division_.crew_count());
    pulls_.push_back(std::move(plan));
  }

  static std::vector<LocalView> locate_all(const Site& site, const ir::Values& values,
                                           int position) {
    std::vector<LocalView> views;
    views.reserve(values.size());
    for (ir::ValueId value : values) views.push_back(site.locate(value, position));
    return views;
  }

  void bind_kernels(const KernelPlan& plan, int crew, Tally& tally) {
    const Site& site = *plan.site;
    const Instruction& instruction = *plan.instruction;
    const ir::NodeId node = site.launched_node(instruction.nodes.back());
    Script::Step& step = script_.steps[plan.step];
    const Range positions = division_.positions[crew];
    for (int position = positions.begin; position < positions.end; ++position) {
      std::vector<LocalView> results = locate_all(site, instruction.results, position);
      const auto is_empty = [](const LocalView& view) { return element_count(view.box) == 0; };
      if (std::all_of(results.begin(), results.end(), is_empty)) continue;
      const Binding binding{site.program().graph, instruction,
                            locate_all(site, instruction.operands, position), std::move(results),
                            step.is_shared ? division_.crew_size : 1};
      KernelPtr kernel = binder_(binding);
      tally.scratch_bytes = std::max(tally.scratch_bytes, kernel->scratch_bytes());
      tally.shared_scratch_bytes =
          std::max(tally.shared_scratch_bytes, kernel->shared_scratch_bytes());
      TaskPtr task = kernel_task(std::move(kernel), binding, node, position);
      if (timings_are_on()) task = timed(std::move(task), label_of(binding));
      step.tasks[crew].push_back(std::move(task));
    }
  }

  void bind_pulls(PullPlan& plan, int crew, Tally& tally) {
    const Exchange& exchange = plan.exchange;
    std::vector<bool>& reads = plan.reads[crew];
    reads.resize(division_.crew_count());
    const Range positions = division_.positions[crew];
    for (int position = positions.begin; position < positions.end; ++position) {
      const std::vector<Piece> pieces =
          plan.is_second_phase ? exchange.second_phase(position) : exchange.pieces(position);
      if (pieces.empty()) continue;
      for (const Piece& piece : pieces) {
        for (int source : piece.sources) reads[division_.crew_of[source]] = true;
      }
      Pull pull(pieces, exchange.reducer, *plan.from, *plan.to, position);
      const int64_t bytes = pull.bytes_received();
      TaskPtr task = pull_task(std::move(pull));
      if (plan.site->is_uncounted()) {
        task = metered(std::move(task), bytes);
      } else {
        tally.bytes_exchanged =
            saturating_add(tally.bytes_exchanged, saturating_multiply(bytes, plan.site->runs()));
      }
      if (timings_are_on()) task = timed(std::move(task), std::string(exchange.kind()));
      script_.steps[plan.step].tasks[crew].push_back(std::move(task));
    }
  }

  void add_wait(const Wait& wait, int crew, std::vector<Progress*> others) {
    if (others.empty()) return;
    TaskPtr task = await_task(std::move(others), wait.lag);
    if (timings_are_on()) task = timed(std::move(task), "waiting for other devices");
    script_.steps[wait.step].tasks[crew].push_back(std::move(task));
  }

  std::deque<Site> sites_;  // the launched Program's is the first
  KernelBinder binder_;
  const Thresholds& thresholds_;
  Script& script_;
  const Division& division_;

  std::vector<KernelPlan> kernels_;
  std::vector<PullPlan> pulls_;
  int64_t signals_ = 0;  // since the start of the Program or trip that is being planned
};

}  // namespace

std::unique_ptr<Script> bind_script(const Program& program, Workers& workers, KernelBinder binder,
                                    const Thresholds& thresholds) {
  auto script = std::make_unique<Script>();
  script->division = divide_cores(workers.cores(), program.mesh.size());
  const Division& division = script->division;
  for (int crew = 0; crew < division.crew_count(); ++crew) {
    script->crews.emplace_back().size = division.crew_size;
  }

  ScriptBinder script_binder(program, binder, thresholds, *script);
  script_binder.plan();
  std::vector<Tally> tallies(division.seats.size());
  workers.run([&](int core) {
    const Division::Seat& seat = division.seats[core];
    if (seat.crew >= 0) tallies[core] = script_binder.bind_share(seat);
  });
  script_binder.bind_waits();

  for (const Tally& tally : tallies) {
    script->scratch_bytes = std::max(script->scratch_bytes, tally.scratch_bytes);
    script->shared_scratch_bytes =
        std::max(script->shared_scratch_bytes, tally.shared_scratch_bytes);
    script->bytes_exchanged = saturating_add(script->bytes_exchanged, tally.bytes_exchanged);
  }
  return script;
}

}  // namespace shardwise::cpu
