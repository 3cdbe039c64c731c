#include "backends/cpu/script.h"

#include <algorithm>
#include <unordered_map>
#include <utility>

#include "backends/cpu/timings.h"

namespace shardwise::cpu {
namespace {

constexpr int kNoStep = -1;

struct KernelPlan {
  const Instruction* instruction = nullptr;
  int step = 0;
};

// One phase of an exchange.
struct PullPlan {
  Exchange exchange;
  bool is_second_phase = false;
  const Shards* from = nullptr;
  const Shards* to = nullptr;

  int step = 0;
  int sources_step = kNoStep;  // waits for the signal `written` of those that the crew reads
  int readers_step = kNoStep;  // waits for the signal `pulled` of those that read the crew
  int64_t written = 0;
  int64_t pulled = 0;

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
      : program_(program),
        binder_(binder),
        thresholds_(thresholds),
        script_(script),
        division_(script.division) {}

  // Lays out the steps, with no tasks yet but the signals.
  void plan() {
    std::unordered_map<ir::NodeId, int64_t> start_signals;
    for (const Instruction& instruction : program_.instructions) {
      const ir::NodeId node = instruction.nodes.back();
      if (instruction.kind == Instruction::Kind::ExchangeStart) {
        start_signals[node] = add_signal();
      } else if (instruction.kind == Instruction::Kind::ExchangeWait) {
        plan_exchange(instruction, start_signals.at(node));
      } else {
        kernels_.push_back({&instruction, add_work(instruction)});
      }
    }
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
        add_wait(plan.sources_step, crew, std::move(sources), plan.written);
        add_wait(plan.readers_step, crew, std::move(readers), plan.pulled);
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

  int add_work(const Instruction& instruction) {
    const bool is_shared =
        division_.crew_size > 1 &&
        estimated_nanoseconds(program_.graph, instruction) >= thresholds_.step_nanoseconds;
    return add_step(is_shared, true);
  }

  int add_sync_step() { return is_one_crew() ? kNoStep : add_step(false, false); }

  int64_t add_signal() {
    if (is_one_crew()) return 0;
    ++signals_;
    for (auto& tasks : script_.steps[add_sync_step()].tasks) tasks.push_back(signal_task(signals_));
    return signals_;
  }

  void plan_exchange(const Instruction& instruction, int64_t started) {
    const ir::Node& node = program_.graph.node(instruction.nodes.back());
    const Exchange exchange = exchange_of(program_.graph, node);
    const Shards* operand = &script_.exchanged.emplace_back(program_, instruction.operands[0]);
    const Shards* result = &script_.exchanged.emplace_back(program_, instruction.results[0]);

    const size_t first = pulls_.size();
    plan_pull(instruction, {exchange, false, operand, result}, started);
    if (exchange.has_second_phase()) {
      plan_pull(instruction, {exchange, true, result, result}, pulls_.back().pulled);
    }
    for (size_t i = first; i < pulls_.size(); ++i) pulls_[i].readers_step = add_sync_step();
  }

  void plan_pull(const Instruction& instruction, PullPlan plan, int64_t written) {
    plan.written = written;
    plan.sources_step = add_sync_step();
    plan.step = add_work(instruction);
    plan.pulled = add_signal();
    plan.reads.resize(division_.crew_count());
    pulls_.push_back(std::move(plan));
  }

  std::vector<LocalView> locate_all(const ir::Values& values, int position) const {
    std::vector<LocalView> views;
    views.reserve(values.size());
    for (ir::ValueId value : values) views.push_back(locate(program_, value, position));
    return views;
  }

  void bind_kernels(const KernelPlan& plan, int crew, Tally& tally) {
    const Instruction& instruction = *plan.instruction;
    Script::Step& step = script_.steps[plan.step];
    const Range positions = division_.positions[crew];
    for (int position = positions.begin; position < positions.end; ++position) {
      std::vector<LocalView> results = locate_all(instruction.results, position);
      const auto is_empty = [](const LocalView& view) { return element_count(view.box) == 0; };
      if (std::all_of(results.begin(), results.end(), is_empty)) continue;
      const Binding binding{program_.graph, instruction, locate_all(instruction.operands, position),
                            std::move(results), step.is_shared ? division_.crew_size : 1};
      KernelPtr kernel = binder_(binding);
      tally.scratch_bytes = std::max(tally.scratch_bytes, kernel->scratch_bytes());
      tally.shared_scratch_bytes =
          std::max(tally.shared_scratch_bytes, kernel->shared_scratch_bytes());
      TaskPtr task = kernel_task(std::move(kernel), binding, position);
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
      tally.bytes_exchanged += pull.bytes_received();
      TaskPtr task = pull_task(std::move(pull));
      if (timings_are_on()) task = timed(std::move(task), std::string(exchange.kind()));
      script_.steps[plan.step].tasks[crew].push_back(std::move(task));
    }
  }

  void add_wait(int step, int crew, std::vector<Progress*> others, int64_t count) {
    if (others.empty()) return;
    TaskPtr task = await_task(std::move(others), count);
    if (timings_are_on()) task = timed(std::move(task), "waiting for other devices");
    script_.steps[step].tasks[crew].push_back(std::move(task));
  }

  const Program& program_;
  KernelBinder binder_;
  const Thresholds& thresholds_;
  Script& script_;
  const Division& division_;

  std::vector<KernelPlan> kernels_;
  std::vector<PullPlan> pulls_;
  int64_t signals_ = 0;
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
    script->bytes_exchanged += tally.bytes_exchanged;
  }
  return script;
}

}  // namespace shardwise::cpu
