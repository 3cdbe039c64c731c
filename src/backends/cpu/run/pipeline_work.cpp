#include "backends/cpu/run/pipeline_work.h"

#include <map>
#include <optional>
#include <utility>

#include "backends/cpu/exchange/progress_thread.h"
#include "backends/cpu/exchange/shard_messages.h"
#include "backends/cpu/run/array_work.h"
#include "backends/cpu/run/work_items.h"
#include "base/job.h"
#include "mesh/residence.h"
#include "runtime/counters.h"
#include "runtime/stage_spans.h"
#include "runtime/strided_copy.h"

namespace shardwise::cpu {
namespace {

using Direction = ShardMessages::Direction;

CpuExecutable& executable_of(const LoadedPipeline& loaded, const Pipeline::Step& step) {
  return static_cast<CpuExecutable&>(*loaded.executables()[step.index]);
}

double transfer_nanoseconds(const LoadedPipeline& loaded, const Pipeline::Step& step) {
  const Pipeline& pipeline = loaded.pipeline();
  double nanoseconds = 0;
  for (const int buffer : pipeline.transfers[step.index].writes) {
    const Layout& layout = loaded.layout(buffer);
    nanoseconds += copy_nanoseconds(total_bytes(pipeline.buffers[buffer].type.dtype, layout),
                                    layout.mesh.size());
  }
  return nanoseconds;
}

// If the whole is brief then so is each step, and none needs the pool's threads.
bool is_brief(const Engine& engine, const LoadedPipeline& loaded) {
  double nanoseconds = 0;
  for (const Pipeline::Step* step : loaded.local_steps()) {
    if (step->kind == Pipeline::Step::Kind::Run) {
      nanoseconds += executable_of(loaded, *step).nanoseconds;
    } else if (step->kind == Pipeline::Step::Kind::Send) {
      nanoseconds += transfer_nanoseconds(loaded, *step);
    }
    if (!engine.is_brief(nanoseconds)) return false;
  }
  return true;
}

class PipelineWork final : public ArrayWork, private StageDevices {
 public:
  PipelineWork(Engine& engine, std::shared_ptr<const LoadedPipeline> loaded,
               std::vector<ArrayPtr> inputs, std::vector<std::byte> packed,
               std::vector<ArrayPtr> outputs)
      : ArrayWork(engine, "launch", std::move(inputs), std::move(outputs), loaded->partners()),
        loaded_(std::move(loaded)),
        packed_(std::move(packed)) {}

 private:
  // By transfer and microbatch.
  using InFlight = std::map<std::pair<int, int>, ShardMessages>;

  // A shard that stays in this process.
  struct Copy {
    std::byte* to = nullptr;
    const std::byte* from = nullptr;
    int64_t bytes = 0;
  };

  const Mesh& mesh() const override { return loaded_->pipeline().mesh; }
  const char* category() const override { return "program"; }

  void execute() override {
    if (local_positions(mesh()).empty()) return;
    const std::vector<FailedInput> failed_inputs = find_failed_inputs();
    pack_arrays(loaded_->pipeline().inputs, packed_);
    std::optional<ProgressThread::Group> group;
    if (!partners_.empty()) group.emplace(partners_);
    loaded_->take_steps(*this, inputs_, outputs_, packed_);
    for (InFlight* rest : {&arriving_, &departing_}) {
      for (auto& [key, messages] : *rest) ProgressThread::instance().wait(messages, 1);
    }
    set_failures(loaded_->failures_of_outputs(failed_inputs, std::move(faults_)));
  }

  ArrayPtr new_array(const TensorType& type, const Layout& layout) override {
    return std::make_shared<CpuArray>(type, layout, engine_.allocator, engine_.queue);
  }

  void discard(const ArrayPtr& donor) override { as_cpu(donor).deallocate(); }

  void run_task(const Step& step, const std::vector<ArrayPtr>& inputs,
                const std::vector<ArrayPtr>& outputs, const std::byte* packed) override {
    check_not_abandoned();
    timed(step, [&] {
      for (const ArrayPtr& output : outputs) as_cpu(output).allocate();
      std::vector<BadIndex> bad =
          run_program(engine_, executable_of(*loaded_, step), inputs, outputs, packed);
      if (!bad.empty()) faults_.push_back({&step, std::move(bad)});
    });
  }

  void send(const Step& step, std::vector<ArrayPtr> sources,
            std::vector<ArrayPtr> results) override {
    const Pipeline::Transfer& transfer = loaded_->pipeline().transfers[step.index];
    const std::vector<int>& senders = loaded_->stage(transfer.from_stage).devices();
    const std::vector<int>& receivers = loaded_->stage(transfer.to_stage).devices();
    for (const ArrayPtr& result : results) {
      as_cpu(result).allocate();
      counters().bytes_exchanged += as_cpu(result).bytes();
    }
    const std::pair key(step.index, step.microbatch);
    std::vector<Copy> copies;
    for (int position = 0; position < std::ssize(senders); ++position) {
      const int from = process_of(senders[position]);
      const int to = process_of(receivers[position]);
      for (size_t i = 0; i < transfer.reads.size(); ++i) {
        if (from == process_index() && to == from) {
          copies.push_back({as_cpu(results[i]).shard(position), as_cpu(sources[i]).shard(position),
                            as_cpu(results[i]).shard_bytes(position)});
        } else if (from == process_index()) {
          departing_.try_emplace(key, Direction::Outgoing, source_)
              .first->second.add(sources[i], position, to);
        } else if (to == process_index()) {
          arriving_.try_emplace(key, Direction::Incoming, source_)
              .first->second.add(results[i], position, from);
        }
      }
    }
    start(arriving_, key);
    start(departing_, key);
    if (!copies.empty()) timed(step, [&] { copy(copies, transfer_nanoseconds(*loaded_, step)); });
  }

  void wait_for_arrival(const Step& step) override { wait(arriving_, step); }
  void wait_for_departure(const Step& step) override { wait(departing_, step); }

  void copy(const std::vector<Copy>& copies, double nanoseconds) {
    Workers& workers = engine_.workers(engine_.is_brief(nanoseconds));
    const int parts = static_cast<int>(workers.cores().size());
    workers.run([&](int part) {
      for (const Copy& each : copies) {
        StridedCopy({1}, {1}, {each.bytes}, 1).run(each.to, each.from, part, parts);
      }
    });
  }

  static void start(InFlight& in_flight, const InFlight::key_type& key) {
    const auto found = in_flight.find(key);
    if (found == in_flight.end()) return;
    if (found->second.empty()) {
      in_flight.erase(found);
    } else {
      ProgressThread::instance().start(found->second, {});
    }
  }

  void wait(InFlight& in_flight, const Step& step) {
    const auto found = in_flight.find({step.index, step.microbatch});
    if (found == in_flight.end()) return;
    ShardMessages& messages = found->second;
    if (messages.runs_finished == 0) {
      timed(step, [&] { ProgressThread::instance().wait(messages, 1); });
    }
    in_flight.erase(found);
  }

  template <class Action>
  void timed(const Step& step, const Action& action) const {
    const int64_t begin = is_logging_spans() ? now_in_nanoseconds() : 0;
    action();
    if (begin != 0) log_stage_span(loaded_->pipeline(), step, source_, begin, now_in_nanoseconds());
  }

  std::shared_ptr<const LoadedPipeline> loaded_;
  std::vector<std::byte> packed_;
  InFlight arriving_;
  InFlight departing_;
  std::vector<TaskFaults> faults_;
};

}  // namespace

void submit_pipeline(Engine& engine, std::shared_ptr<const LoadedPipeline> pipeline,
                     std::vector<ArrayPtr> inputs, std::vector<std::byte> packed,
                     std::vector<ArrayPtr> outputs) {
  const bool brief = is_brief(engine, *pipeline);
  ArrayWork::submit(std::make_unique<PipelineWork>(engine, std::move(pipeline), std::move(inputs),
                                                   std::move(packed), std::move(outputs)),
                    brief);
}

}  // namespace shardwise::cpu
