#include "compiler/pipeline/choose_schedule.h"

#include <fmt/format.h>

#include <algorithm>
#include <list>
#include <utility>

#include "base/error.h"
#include "mesh/residence.h"
#include "mesh/stages.h"

namespace shardwise::compiler {
namespace {

// A schedule with more tasks must save this share of the time, since each task has its overhead.
constexpr double kWorthwhileShare = 0.005;

constexpr int kMostRounds = 8;

struct Choice {
  Schedule schedule = Schedule::OneForwardOneBackward;
  int rounds = 1;
};

// GPipe is as fast as 1F1B at best, and never leaner.
std::vector<Choice> choices_for(const Request& request, const FlatGraph& flat, const Units& units,
                                bool has_open_units) {
  const std::optional<Schedule>& asked = request.schedule;
  if (flat.loops.empty()) return {{}};
  if (!asked && request.memory_limit == kLeanest) return {{}};
  if (asked && asked != Schedule::Interleaved) return {{*asked}};
  std::vector<Choice> choices;
  if (!asked) choices.push_back({Schedule::OneForwardOneBackward});
  if (!asked && units.has_backward) choices.push_back({Schedule::ZeroBubble});
  const int64_t most = std::ssize(units.units) / stage_count(request.mesh);
  for (int rounds = 2; has_open_units && rounds <= std::min<int64_t>(most, kMostRounds);
       rounds *= 2) {
    choices.push_back({Schedule::Interleaved, rounds});
  }
  if (choices.empty()) choices.push_back({Schedule::Interleaved});
  return choices;
}

// Anything else, such as one op outside jit, simply runs on as many stages as it can use.
bool is_a_step(const Request& request, const Units& units) {
  return request.schedule || (units.has_backward && request.microbatches != 1) ||
         std::ranges::any_of(request.inputs,
                             [](const Input& input) { return input.donated_to || input.is_batch; });
}

void check_enough_work(const Request& request, const Units& units, const StageAssigner& assigner) {
  const int stages = stage_count(request.mesh);
  const int64_t count = std::ssize(units.units);
  const ir::Node* scan = assigner.dominant_scan(stages);
  if (scan != nullptr && is_a_step(request, units)) {
    fail<ShardingError>(
        "pipeline: most of the work is in the loop{} over a stack of layers. A stack is one "
        "weight, "
        "and lives on one of the {} stages. Give each layer weights of its own, and loop in "
        "Python.",
        scan->source.is_known() ? " at " + scan->source.to_string() : "", stages);
  }
  if (count == 0 || count >= stages) return;
  if (count + units.weights_in_loops >= stages) {
    fail<ShardingError>(
        "pipeline: the model's {} weights are read inside a loop or a branch, which runs on one of "
        "the {} stages. Write the loop in Python or, if it adds up gradients, give jit "
        "`microbatches` in its place.",
        count + units.weights_in_loops, stages);
  }
  if (!is_a_step(request, units)) return;
  fail<ShardingError>(
      "pipeline: the mesh has {} stages, but the step has only {} weight{} to deal out. Weights "
      "that are stacked or joined count as one. Use fewer stages, or keep them apart.",
      stages, count, count == 1 ? "" : "s");
}

// An order that earlier work has left is none of the user's doing, and is run as well as it can be.
void check_order(const FlatGraph& flat, const Assignment& assignment) {
  std::vector<int> stages = assignment.stages;
  stages.resize(assignment.model_chunks);
  if (flat.loops.empty() || period_of(stages)) return;
  constexpr size_t kShown = 16;
  const bool is_long = stages.size() > kShown;
  stages.resize(std::min(stages.size(), kShown));
  fail<ShardingError>(
      "pipeline: the model reads its weights from the stages {}{}, in that order, which no "
      "schedule can run. Pin them so that the layers go round the stages in one order, once or "
      "several times; or leave their stages to the compiler; or use no microbatches.",
      fmt::join(stages, ", "), is_long ? ", ..." : "");
}

double link_rate(const Rates& rates, const Mesh& mesh) {
  if (rates.shares_cores()) {
    const bool crosses = processes_of(stage_of(mesh, 0)) != processes_of(mesh);
    return crosses ? rates.inter_host : rates.memory_bandwidth;
  }
  return mesh.size() > rates.devices_per_host ? rates.inter_host : rates.intra_host;
}

}  // namespace

bool is_better(const FittedPipeline& one, const FittedPipeline& other,
               std::optional<int64_t> memory_limit) {
  const int64_t limit = memory_limit.value_or(INT64_MAX);
  return std::pair(std::max(one.peak_bytes, limit), one.seconds * (1 + kWorthwhileShare)) <
         std::pair(std::max(other.peak_bytes, limit), other.seconds);
}

std::optional<FittedPipeline> choose_schedule(const Unscheduled& step, const Request& request,
                                              const Pins& pins, TaskCompiler& compiler,
                                              double seconds_to_beat) {
  const Target& target = compiler.target();
  const int stages = stage_count(request.mesh);
  FlatGraph flat = flatten(step, target);
  const Units units = find_units(flat);
  const StageAssigner assigner(flat, units, request.inputs, pins, stages,
                               link_rate(target.rates, request.mesh));
  const bool is_provisional = assigner.is_all_open() && std::ssize(units.units) < stages;
  if (assigner.is_all_open()) check_enough_work(request, units, assigner);

  int64_t microbatches = 1;
  for (const FlatGraph::Loop& loop : flat.loops) microbatches = loop.first_microbatch + loop.trips;
  std::list<PipelineFitter> fitters;
  for (const Choice& choice : choices_for(request, flat, units, assigner.has_open_units())) {
    // More chunks have stopped paying once they are slower than fewer.
    const auto seconds = [](const PipelineFitter& fitter) { return fitter.unlimited().seconds; };
    if (choice.rounds > 4 && seconds(fitters.back()) > seconds(*std::prev(fitters.end(), 2))) break;
    Assignment assignment = assigner.assign(
        {stages, choice.rounds, request.memory_limit,
         microbatches_in_flight(choice.schedule, stages, choice.rounds, microbatches)});
    if (std::ranges::any_of(request.inputs, &Input::is_pinned)) check_order(flat, assignment);
    const bool goes_round = assignment.model_chunks > stages;
    const bool is_1f1b = choice.schedule == Schedule::OneForwardOneBackward;
    fitters.emplace_back(flat, units, std::move(assignment),
                         goes_round && is_1f1b ? Schedule::Interleaved : choice.schedule,
                         request.mesh, compiler);
  }

  const std::optional<int64_t>& limit = request.memory_limit;
  std::optional<FittedPipeline> best;
  PipelineFitter* winner = nullptr;
  // Fitting only adds time, so it is spared for those that cannot win. Those that need none go
  // first, and of the others the fastest.
  fitters.sort([&](const PipelineFitter& one, const PipelineFitter& other) {
    const auto rank = [&](const FittedPipeline& fitted) {
      const bool fits = fitted.peak_bytes <= limit.value_or(INT64_MAX);
      return fits ? 0 : fitted.seconds;
    };
    return rank(one.unlimited()) < rank(other.unlimited());
  });
  for (PipelineFitter& fitter : fitters) {
    if (fitter.unlimited().seconds >= seconds_to_beat) continue;
    FittedPipeline fitted = fitter.within(limit.value_or(INT64_MAX), request.may_recompute);
    if (best && !is_better(fitted, *best, limit)) continue;
    if (fitted.peak_bytes <= limit.value_or(INT64_MAX)) seconds_to_beat = fitted.seconds;
    best = std::move(fitted);
    winner = &fitter;
  }
  if (!best) return std::nullopt;
  FittedPipeline result = std::move(*best);
  if (limit) result = winner->with_more_overlap(std::move(result), *limit);
  const auto provisional = [&](const ir::Values& ports,
                               const std::vector<std::optional<int>>& pinned) {
    std::vector<bool> flags;
    flags.reserve(ports.size());
    for (size_t i = 0; i < ports.size(); ++i) {
      flags.push_back(is_provisional || (!pinned[i] && assigner.is_adrift(ports[i])));
    }
    return flags;
  };
  result.pipeline.provisional_inputs = provisional(flat.graph.inputs(), pins.inputs);
  result.pipeline.provisional_outputs = provisional(flat.graph.outputs(), pins.outputs);
  return result;
}

}  // namespace shardwise::compiler
