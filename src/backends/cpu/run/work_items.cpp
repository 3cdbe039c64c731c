#include "backends/cpu/run/work_items.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "backends/cpu/exchange/standalone.h"
#include "backends/cpu/run/array_work.h"
#include "base/job.h"
#include "mesh/residence.h"
#include "runtime/counters.h"
#include "runtime/processes/shared_failures.h"

namespace shardwise::cpu {
namespace {

class LaunchWork final : public ArrayWork {
 public:
  LaunchWork(Engine& engine, std::shared_ptr<CpuExecutable> executable,
             std::vector<ArrayPtr> inputs, std::vector<std::byte> packed,
             std::vector<ArrayPtr> outputs)
      : ArrayWork(engine, "launch", std::move(inputs), std::move(outputs), executable->partners),
        executable_(std::move(executable)),
        packed_(std::move(packed)) {}

 private:
  const Mesh& mesh() const override { return executable_->program().mesh; }
  const char* category() const override { return "program"; }

  void execute() override {
    allocate_outputs();
    if (!executable_->has_local_devices) return;
    const Program& program = executable_->program();
    const std::vector<FailedInput> failed_inputs = find_failed_inputs();
    pack_arrays(program.inputs, packed_);
    std::vector<BadIndex> bad_indices =
        run_program(engine_, *executable_, inputs_, outputs_, packed_.data());
    const bool has_faults = !failed_inputs.empty() || !bad_indices.empty();
    set_failures(has_faults ? failures_of_outputs(program, failed_inputs, std::move(bad_indices))
                            : std::vector<std::exception_ptr>(outputs_.size()));
  }

  std::shared_ptr<CpuExecutable> executable_;
  std::vector<std::byte> packed_;
};

// The processes that take part in a copy, if they are several and this process is among them. A
// process that holds all that it needs copies for itself, without the others.
std::vector<int> partners_in_copy(const Layout& from, const Layout& to) {
  if (!is_in_job() || is_everywhere(from.mesh) || has_same_boxes(from, to)) return {};
  const std::vector<int> senders = processes_of(from.mesh);
  const std::vector<int> takers = processes_of(to.mesh);
  std::vector<int> all;
  std::set_union(senders.begin(), senders.end(), takers.begin(), takers.end(),
                 std::back_inserter(all));
  if (all.size() == 1 || !contains(all, process_index())) all.clear();
  return all;
}

class CopyWork : public ArrayWork {
 public:
  CopyWork(Engine& engine, const char* name, const ArrayPtr& source, std::vector<ArrayPtr> outputs,
           const Layout& layout, bool is_brief)
      : ArrayWork(engine, name, {source}, std::move(outputs),
                  partners_in_copy(source->layout(), layout)),
        exchange_{source->layout(), layout},
        is_brief_(is_brief) {}

 protected:
  // Returns the source's failure. Only the processes that hold a shard know of it beforehand, so
  // they send their shards all the same, and share the failure afterwards. That rendezvous also
  // sees to it that no process leaves a message in its buffers.
  std::exception_ptr copy(const Shards& to, const Frame& frame) {
    CpuArray& source = as_cpu(inputs_[0]);
    std::vector<std::exception_ptr> failure = {source.failure()};
    if (failure.front() && partners_.empty()) return failure.front();
    if (failure.front()) source.allocate();
    bytes_received_ = move_shards(exchange_, Shards(source, Storage::Kind::Input), to, frame,
                                  engine_.workers(is_brief_), source_);
    if (!partners_.empty()) share_failures(partners_, Channel::Queue, failure, source_);
    return failure.front();
  }

  int64_t bytes_received_ = 0;

 private:
  const Mesh& mesh() const override { return exchange_.to.mesh; }
  const char* category() const override { return "exchange"; }

  Exchange exchange_;
  bool is_brief_;
};

class TransferWork final : public CopyWork {
 public:
  TransferWork(Engine& engine, const ArrayPtr& source, const ArrayPtr& destination, bool is_brief)
      : CopyWork(engine, "transfer", source, {destination}, destination->layout(), is_brief) {}

 private:
  void execute() override {
    allocate_outputs();
    CpuArray& destination = as_cpu(outputs_[0]);
    destination.set_failure(copy(Shards(destination, Storage::Kind::Output), {inputs_, outputs_}));
    counters().bytes_exchanged += bytes_received_;
  }
};

class GatherWork final : public CopyWork {
 public:
  GatherWork(Engine& engine, const ArrayPtr& source, std::byte* out, const Ints& byte_strides,
             std::exception_ptr& failure, bool is_brief)
      : CopyWork(engine, "read", source, {}, Layout::replicated(Mesh(), source->type().shape),
                 is_brief),
        to_(source->type(), byte_strides),
        out_(out),
        failure_(failure) {}

 private:
  void execute() override { failure_ = copy(to_, {.inputs = inputs_, .packed = out_}); }

  Shards to_;
  std::byte* out_;
  std::exception_ptr& failure_;
};

}  // namespace

CpuExecutable::CpuExecutable(std::shared_ptr<const Program> program, const Engine& engine)
    : source(std::move(program)),
      nanoseconds(estimated_nanoseconds(*source)),
      is_brief(engine.is_brief(nanoseconds)),
      partners(partners_on(source->mesh)) {
  const std::vector<int>& devices = source->mesh.devices();
  arenas.resize(devices.size());
  for (int position : local_positions(source->mesh)) {
    has_local_devices = true;
    arenas[position] = {devices[position], source->classes[source->class_of[position]].arena_bytes};
    needed_bytes = saturating_add(needed_bytes, arenas[position].bytes);
  }
  for (const Program::Port& output : source->outputs) {
    if (output.donor) continue;
    needed_bytes = saturating_add(needed_bytes, total_bytes(output.type.dtype, output.layout));
  }
}

std::vector<BadIndex> run_program(Engine& engine, CpuExecutable& executable,
                                  std::span<const ArrayPtr> inputs,
                                  std::span<const ArrayPtr> outputs, const std::byte* packed) {
  const Settings& settings = engine.settings;
  Workers& workers = engine.workers(executable.is_brief);
  std::unique_ptr<BoundProgram>& bound = executable.bound;
  if (!bound) {
    bound = bind_program(executable.program(), workers, settings.binder, settings.thresholds);
  }
  const Lease lease(engine.allocator, executable.arenas, Allocator::Use::Arena);
  const Frame frame{inputs, outputs, executable.arenas, packed, bound->constants.data()};
  std::vector<BadIndex> bad_indices =
      engine.executor.run(*bound, frame, workers, engine.queue.is_abandoning());
  counters().bytes_exchanged += bound->bytes_exchanged;
  return bad_indices;
}

void submit_launch(Engine& engine, std::shared_ptr<CpuExecutable> executable,
                   std::vector<ArrayPtr> inputs, std::vector<std::byte> packed,
                   std::vector<ArrayPtr> outputs) {
  const bool is_brief = executable->is_brief;
  ArrayWork::submit(std::make_unique<LaunchWork>(engine, std::move(executable), std::move(inputs),
                                                 std::move(packed), std::move(outputs)),
                    is_brief);
}

void submit_transfer(Engine& engine, const ArrayPtr& source, const ArrayPtr& destination) {
  const bool is_brief = engine.is_brief(
      copy_nanoseconds(as_cpu(destination).bytes(), destination->layout().mesh.size()));
  ArrayWork::submit(std::make_unique<TransferWork>(engine, source, destination, is_brief),
                    is_brief);
}

void gather_to_host(Engine& engine, const ArrayPtr& array, std::byte* out,
                    const Ints& byte_strides) {
  // The work item writes to the caller's memory, so only the wait for earlier ones can be
  // interrupted.
  engine.queue.drain();
  const InterruptPause pause;
  const bool is_brief = engine.is_brief(copy_nanoseconds(as_cpu(array).bytes(), 1));
  std::exception_ptr failure;
  engine.queue.submit(
      std::make_unique<GatherWork>(engine, array, out, byte_strides, failure, is_brief), is_brief);
  engine.queue.drain();
  if (failure) std::rethrow_exception(failure);
}

}  // namespace shardwise::cpu
