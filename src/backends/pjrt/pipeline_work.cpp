#include "backends/pjrt/pipeline_work.h"

#include <algorithm>
#include <deque>
#include <map>
#include <utility>

#include "backends/pjrt/runs.h"
#include "base/error.h"
#include "base/job.h"
#include "mesh/stages.h"
#include "runtime/counters.h"
#include "runtime/processes/peers.h"
#include "runtime/processes/roll_call.h"
#include "runtime/processes/shared_failures.h"
#include "runtime/processes/watchdog.h"
#include "runtime/spans.h"
#include "runtime/stage_spans.h"

namespace shardwise::pjrt {
namespace {

// A stage has its next task while it runs one. Each may already hold the memory of its results.
constexpr int kTasksAhead = 2;

class PipelineWork final : public WorkItem, private StageDevices {
 public:
  PipelineWork(const Client& client, WorkQueue& queue, Sender& sender,
               std::shared_ptr<const LoadedPipeline> loaded, std::vector<ArrayPtr> inputs,
               std::vector<std::byte> packed, std::vector<ArrayPtr> outputs)
      : client_(client),
        queue_(queue),
        sender_(sender),
        loaded_(std::move(loaded)),
        inputs_(std::move(inputs)),
        packed_(std::move(packed)),
        outputs_(std::move(outputs)),
        stages_(stage_count(loaded_->pipeline().mesh)) {}

  void on_queued(Event end) noexcept override {
    for (const ArrayPtr& output : outputs_) as_pjrt(output).write_until(end);
  }

  void run() noexcept override {
    std::vector<std::exception_ptr> failures;
    try {
      failures = take_steps();
    } catch (const std::exception& error) {
      if (!loaded_->partners().empty()) leave_job(error);
      failures.assign(outputs_.size(), std::current_exception());
      wait_for_the_rest();
    }
    for (size_t i = 0; i < outputs_.size(); ++i) as_pjrt(outputs_[i]).set_failure(failures[i]);
  }

 private:
  // What the plugin has been given, and may not have finished: a task, or a wait for another stage.
  struct Pending {
    const Step* step = nullptr;
    Step::Kind kind = Step::Kind::Run;  // which a profile shows
    Run run;
    std::shared_ptr<const void> code;

    // When it was given and when it ended, if a profile is recorded.
    int64_t given = 0;
    std::shared_ptr<std::atomic<int64_t>> ended;
  };

  struct Stage {
    std::deque<Pending> pending;
    int tasks = 0;           // among them
    int64_t free_since = 0;  // in a profile
  };

  std::vector<std::exception_ptr> take_steps() {
    const std::vector<FailedInput> failed_inputs = failed_among(inputs_);
    const Pipeline& pipeline = loaded_->pipeline();
    if (std::ranges::any_of(pipeline.mesh.devices(), is_own_device)) {
      pack_arrays(pipeline.inputs, inputs_, packed_);
      loaded_->take_steps(*this, inputs_, outputs_, packed_);
    }
    for (Stage& stage : stages_) {
      while (!stage.pending.empty()) finish_oldest(stage);
    }
    for (const ArrayPtr& output : outputs_) await_buffers(output);
    std::vector<std::exception_ptr> failures =
        loaded_->failures_of_outputs(failed_inputs, std::move(faults_));
    if (!loaded_->partners().empty()) {
      share_failures(loaded_->partners(), Channel::Plugins, failures, source_);
    }
    return failures;
  }

  ArrayPtr new_array(const TensorType& type, const Layout& layout) override {
    return counted_array(type, layout, client_, queue_);
  }

  void discard(const ArrayPtr& donor) override {
    for (const int device : donor->layout().mesh.devices())
      as_pjrt(donor).buffer_on(device)->reset();
  }

  void run_task(const Step& step, const std::vector<ArrayPtr>& inputs,
                const std::vector<ArrayPtr>& outputs, const std::byte* packed) override {
    Stage& stage = stages_[loaded_->pipeline().tasks[step.index].stage];
    while (stage.tasks >= kTasksAhead) finish_oldest(stage);
    const std::shared_ptr<const CompiledProgram> compiled = compiled_for(step);
    const Arguments arguments = arguments_of(client_, *compiled, inputs, packed);
    const Watchdog watchdog(loaded_->partners());
    Pending task = begin(step, Step::Kind::Run);
    task.run = client_.execute("launch", compiled->loaded, arguments.lists);
    take_results(compiled->loaded, task.run, outputs);
    counters().bytes_exchanged += compiled->bytes_exchanged;
    stamp_end(task);
    stage.pending.push_back(std::move(task));
    ++stage.tasks;
  }

  void send(const Step& step, std::vector<ArrayPtr> sources,
            std::vector<ArrayPtr> results) override {
    const Pipeline::Transfer& transfer = loaded_->pipeline().transfers[step.index];
    const Watchdog watchdog(loaded_->partners());
    Pending wait = begin(step, results.empty() ? Step::Kind::Departure : Step::Kind::Arrival);
    std::optional<Sender::Started> permute = sender_.send(*loaded_, transfer, sources, results);
    for (const ArrayPtr& result : results) counters().bytes_exchanged += local_bytes(*result);
    if (permute) {
      wait.run.ends = std::move(permute->ends);
      wait.code = std::move(permute->code);
      stamp_end(wait);
      stages_[results.empty() ? transfer.from_stage : transfer.to_stage].pending.push_back(
          std::move(wait));
    } else if (wait.given != 0) {
      for (const ArrayPtr& result : results) add_ready_events(result, wait.run.ends);
      stamp_end(wait);
      copies_[{step.index, step.microbatch}] = std::move(wait);
    }
  }

  // The plugin has each run wait for its buffers, so only a profile needs this.
  void wait_for_arrival(const Step& step) override {
    auto copy = copies_.extract({step.index, step.microbatch});
    if (!copy) return;
    stages_[loaded_->pipeline().transfers[step.index].to_stage].pending.push_back(
        std::move(copy.mapped()));
  }

  void wait_for_departure(const Step& /*step*/) override {}

  std::shared_ptr<const CompiledProgram> compiled_for(const Step& step) const {
    return static_cast<Launchable&>(*loaded_->executables()[step.index]).compiled();
  }

  static int64_t local_bytes(const Array& array) {
    const Layout& layout = array.layout();
    int64_t elements = 0;
    for (int position = 0; position < layout.mesh.size(); ++position) {
      if (is_own_device(layout.mesh.devices()[position]))
        elements += layout.element_count(position);
    }
    return elements * size_of(array.type().dtype);
  }

  void add_ready_events(const ArrayPtr& array, std::vector<Completion>& events) const {
    for (const int device : array->layout().mesh.devices()) {
      if (is_own_device(device)) events.push_back(client_.ready(as_pjrt(array).written_on(device)));
    }
  }

  // An output may be a copy that no task has waited for.
  void await_buffers(const ArrayPtr& output) const {
    std::vector<Completion> events;
    add_ready_events(output, events);
    for (const Completion& event : events) await("launch", event);
  }

  static Pending begin(const Step& step, Step::Kind kind) {
    return {.step = &step, .kind = kind, .given = is_logging_spans() ? now_in_nanoseconds() : 0};
  }

  static void stamp_end(Pending& pending) {
    if (pending.given == 0) return;
    pending.ended = std::make_shared<std::atomic<int64_t>>();
    for (const Completion& end : pending.run.ends) {
      on_ready(end, [ended = pending.ended] { *ended = now_in_nanoseconds(); });
    }
  }

  void finish_oldest(Stage& stage) {
    const Pending oldest = std::move(stage.pending.front());
    stage.pending.pop_front();
    {
      const Watchdog watchdog(loaded_->partners());
      for (const Completion& end : oldest.run.ends) await("launch", end);
    }
    if (oldest.given != 0) record(oldest, stage);
    if (oldest.kind != Step::Kind::Run) return;
    --stage.tasks;
    std::vector<BadIndex> bad = bad_indices_of(client_, *compiled_for(*oldest.step), oldest.run);
    if (!bad.empty()) faults_.push_back({oldest.step, std::move(bad)});
  }

  // A plugin tells only when work ends. It began when it was given, or when its stage became free.
  void record(const Pending& pending, Stage& stage) const {
    const int64_t begin = std::max(pending.given, stage.free_since);
    const int64_t end = *pending.ended != 0 ? pending.ended->load() : now_in_nanoseconds();
    if (end <= begin && pending.kind != Step::Kind::Run) return;
    Step shown = *pending.step;
    shown.kind = pending.kind;
    stage.free_since = std::max(begin, end);
    log_stage_span(loaded_->pipeline(), shown, source_, begin, stage.free_since);
  }

  // No run may outlive its executable.
  void wait_for_the_rest() {
    for (Stage& stage : stages_) {
      while (!stage.pending.empty()) {
        try {
          finish_oldest(stage);
        } catch (const std::exception&) {
          // The outputs have the first failure.
        }
      }
    }
  }

  // The others would wait for ever. The plugin may have failed because one of them has gone.
  [[noreturn]] void leave_job(const std::exception& error) const try {
    const std::vector<int> gone =
        RollCall(loaded_->partners(), Channel::Plugins, "pipeline").call();
    if (gone.empty()) end_job(error);
    end_job(PeerError(fmt::format("pipeline: {} has failed, and {} does not answer: {}",
                                  name_processes({process_index()}), name_processes(gone),
                                  error.what())));
  } catch (const PeerError& lost) {
    end_job(lost);
  }

  const Client& client_;
  WorkQueue& queue_;
  Sender& sender_;
  std::shared_ptr<const LoadedPipeline> loaded_;
  std::vector<ArrayPtr> inputs_;
  std::vector<std::byte> packed_;
  std::vector<ArrayPtr> outputs_;
  Source source_ = callers_line();

  std::vector<Stage> stages_;
  std::map<std::pair<int, int>, Pending> copies_;  // by transfer and microbatch
  std::vector<TaskFaults> faults_;
};

}  // namespace

std::unique_ptr<WorkItem> pipeline_work(const Client& client, WorkQueue& queue, Sender& sender,
                                        std::shared_ptr<const LoadedPipeline> pipeline,
                                        std::vector<ArrayPtr> inputs, std::vector<std::byte> packed,
                                        std::vector<ArrayPtr> outputs) {
  return std::make_unique<PipelineWork>(client, queue, sender, std::move(pipeline),
                                        std::move(inputs), std::move(packed), std::move(outputs));
}

}  // namespace shardwise::pjrt
