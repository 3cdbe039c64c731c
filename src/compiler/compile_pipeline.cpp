// From a request on a mesh with stages to a Pipeline. The step is laid out and partitioned for one
// stage, as if that did all the work, and only then cut. So every other axis, and microbatches,
// mean just what they do without stages.
#include <algorithm>
#include <cstdio>
#include <limits>
#include <set>
#include <utility>

#include "base/dtype.h"
#include "base/error.h"
#include "compiler/compile.h"
#include "compiler/debug.h"
#include "compiler/lowered.h"
#include "compiler/pipeline/choose_schedule.h"
#include "compiler/sharding/defer_reductions.h"
#include "compiler/sharding/lay_out.h"
#include "compiler/sharding/partition.h"
#include "compiler/sharding/partition_bodies.h"
#include "compiler/sharding/propagate.h"
#include "compiler/splitting/microbatches.h"
#include "ir/batch.h"
#include "mesh/stages.h"

namespace shardwise::compiler {
namespace {

// With this many microbatches for each stage, a pipeline is idle for less than a fifth of the time.
constexpr int64_t kUsualMicrobatchesPerStage = 4;

// A graph of this many nodes is compiled for at most three counts of microbatches.
constexpr int64_t kManyNodes = 10'000;

class PipelineCompiler {
 public:
  PipelineCompiler(const Request& request, const Target& target)
      : request_(request),
        own_(on_first_stage(request)),
        pins_(pins_of(request)),
        target_(target),
        tasks_(target) {}

  FittedPipeline run() {
    if (request_.microbatches != 1) batcher_.emplace(own_, /*has_stages=*/true);
    if (request_.microbatches == ir::kFastestCount) {
      try_counts();
    } else {
      try_count(batcher_ ? batcher_->checked_count(request_.microbatches) : 1);
    }
    return std::move(best_.value());
  }

 private:
  bool wants_leanest() const { return request_.memory_limit == kLeanest; }

  bool fits(const FittedPipeline& fitted) const {
    return fitted.peak_bytes <= request_.memory_limit.value_or(INT64_MAX);
  }

  bool fits_as_it_is(const FittedPipeline& fitted) const {
    return fits(fitted) && fitted.pipeline.recomputed_flops == 0;
  }

  bool has_fit() const { return best_ && fits(*best_); }

  // There is no result if it cannot beat the best so far.
  std::optional<FittedPipeline> scheduled(const Unscheduled& step) {
    const double to_beat = has_fit() ? best_->seconds : std::numeric_limits<double>::infinity();
    return choose_schedule(step, request_, pins_, tasks_, to_beat);
  }

  void keep_if_better(FittedPipeline other) {
    if (!best_ || is_better(other, *best_, request_.memory_limit)) best_ = std::move(other);
  }

  // More microbatches shrink the bubble and the residuals, until their products get too thin.
  void try_counts() {
    const Ints counts = batcher_->counts_to_try();
    const int64_t last = std::ssize(counts) - 1;
    const int64_t usual = kUsualMicrobatchesPerStage * stage_count(request_.mesh);
    int64_t index = std::ranges::lower_bound(counts, usual) - counts.begin();
    if (wants_leanest() || index > last) index = last;
    try_count(counts[index]);
    int64_t tries = own_.graph.node_count() > kManyNodes ? 2 : last;
    std::set<int64_t> tried = {index};
    const auto moves_to = [&](int64_t other) {
      if (other < 0 || other > last || !tried.insert(other).second || tries-- <= 0) return false;
      try_count(counts[other]);
      if (best_->pipeline.microbatches != counts[other]) return false;
      index = other;
      return true;
    };
    if (!fits_as_it_is(best_.value())) moves_to(last);
    while (has_fit() && (moves_to(index + 1) || moves_to(index - 1))) {
    }
  }

  // Weights are cast once for all microbatches, unless that takes room that the step needs. They
  // are also gathered once, if a limit says that there is room.
  void try_count(int64_t count) {
    if (count == 1) {
      try_graph(own_);
      return;
    }
    const int64_t gathered = batcher_->bytes_of_gathering_once() / stage_count(request_.mesh);
    const bool may_have_room = !wants_leanest() && gathered <= request_.memory_limit.value_or(0);
    if (!may_have_room || !try_graph(batcher_->split(count, true))) {
      try_graph(batcher_->split(count, false));
    }
  }

  // Returns false if a leaner form of the graph might do better.
  bool try_graph(Request request) {
    if (std::optional<ir::Graph> graph = without_batch_markers(request.graph)) {
      request.graph = std::move(*graph);
    }
    const ir::Graph laid_out = lay_out(request, target_);
    const ir::Graph partitioned = defer_reductions(
        partition_bodies(partition(laid_out, target_.platform), request.mesh, target_));
    std::optional<FittedPipeline> whole =
        scheduled(lowered(request, target_, laid_out, partitioned, Thrift::Fastest));
    if (!whole) return true;
    const bool is_enough = fits_as_it_is(*whole);
    const double least_flops = total_flops(whole->pipeline) - whole->pipeline.recomputed_flops;
    const Ints sizes = is_enough ? Ints() : part_sizes_in(*whole);
    keep_if_better(std::move(*whole));
    if (is_enough || !request.may_recompute) return is_enough;

    // The same last resorts as without stages: logits in parts, and fewer keys at once.
    const auto consider = [&](const std::optional<Unscheduled>& step) {
      std::optional<FittedPipeline> other = step ? scheduled(*step) : std::nullopt;
      if (!other) return;
      other->pipeline.recomputed_flops = std::max(total_flops(other->pipeline) - least_flops, 0.0);
      keep_if_better(std::move(*other));
    };
    const auto try_parts = [&](Thrift thrift) {
      for (const int64_t bytes : sizes) {
        consider(lowered_in_parts(request, target_, laid_out, bytes, thrift));
        if (has_fit()) break;
      }
    };
    try_parts(Thrift::Fastest);
    if (!has_fit() && spread_attention_bytes(partitioned, target_, Thrift::Leanest) <
                          spread_attention_bytes(partitioned, target_, Thrift::Fastest)) {
      consider(lowered(request, target_, laid_out, partitioned, Thrift::Leanest));
      if (!has_fit()) try_parts(Thrift::Leanest);
    }
    return false;
  }

  // Only the task that ends the model has the logits. Parts are of no use if its stage has room.
  Ints part_sizes_in(const FittedPipeline& fitted) const {
    Ints sizes;
    for (const Pipeline::Task& task : fitted.pipeline.tasks) {
      if (task.chunk + 1 != fitted.pipeline.chunks || task.kind == Pipeline::Task::Kind::Other)
        continue;
      if (fits(fitted) && task.program->recomputed_flops == 0) continue;
      if (sizes.empty()) sizes = part_sizes_for(*task.program);
    }
    if (wants_leanest() && !sizes.empty()) sizes = {sizes.back()};
    if (sizes.size() > 2) sizes = {sizes[1], sizes.back()};
    return sizes;
  }

  const Request& request_;
  const Request own_;  // for one stage
  const Pins pins_;
  const Target& target_;
  TaskCompiler tasks_;
  std::optional<Microbatcher> batcher_;
  std::optional<FittedPipeline> best_;
};

// Whether the inputs alone pass the limit, however evenly the stages share them.
bool cannot_fit(const Request& request) {
  double bytes = 0;
  for (size_t i = 0; i < request.inputs.size(); ++i) {
    if (request.inputs[i].packed) continue;
    const TensorType& type = request.graph.type(request.graph.inputs()[i]);
    const std::optional<Sharding>& sharding = request.inputs[i].sharding;
    const bool is_known = sharding && std::ranges::none_of(sharding->spec(), &Split::any);
    if (is_known)
      bytes += static_cast<double>(sharding->layout().element_count(0)) * size_of(type.dtype);
  }
  return request.memory_limit &&
         bytes / stage_count(request.mesh) > static_cast<double>(*request.memory_limit);
}

// The stages are balanced for the limit. The leanest pipeline, which is the last resort, does not
// depend on it, so a peak that was once reported is a limit that can be met.
Pipeline best_or_leanest(Request request, const Target& target) {
  if (!cannot_fit(request)) {
    FittedPipeline best = PipelineCompiler(request, target).run();
    const int64_t limit = request.memory_limit.value_or(INT64_MAX);
    if (best.peak_bytes <= limit || limit == kLeanest) return std::move(best.pipeline);
  }
  request.memory_limit = kLeanest;
  return PipelineCompiler(request, target).run().pipeline;
}

}  // namespace

Pipeline compile_pipeline(const Request& request, const Target& target) {
  if (request.is_automatic) {
    fail<ShardingError>(
        "jit: `auto` searches the layouts of one stage's mesh, and {} has several stages. Search "
        "on a mesh without them, and give the layouts that it finds to the pipeline.",
        request.mesh.to_string());
  }
  const BodyCache cache;
  Pipeline pipeline = best_or_leanest(request, target);
  if (is_dumping()) std::fprintf(stderr, "pipeline:\n%s\n", to_string(pipeline).c_str());
  return pipeline;
}

}  // namespace shardwise::compiler
