#include "backends/cpu/jobs.h"

#include <new>
#include <utility>

#include "backends/cpu/host_copy.h"
#include "backends/cpu/room.h"
#include "base/error.h"
#include "runtime/counters.h"

namespace shardwise::cpu {
namespace {

// Reads some arrays and writes others. Null stands for an input that is packed. A donor is
// both an input and an output.
class ArrayJob : public Job {
 public:
  ArrayJob(Engine& engine, const char* name, std::vector<ArrayPtr> inputs,
           std::vector<ArrayPtr> outputs)
      : engine_(engine), name_(name), inputs_(std::move(inputs)), outputs_(std::move(outputs)) {}

  void on_queued(Event end) noexcept final {
    for (const ArrayPtr& input : inputs_) {
      if (input) as_cpu(input).read_until(end);
    }
    for (const ArrayPtr& output : outputs_) as_cpu(output).write_until(end);
  }

  void run() noexcept final {
    try {
      check_not_abandoned();
      for (const ArrayPtr& output : outputs_) as_cpu(output).allocate();
      execute();
      check_not_abandoned();
    } catch (const std::bad_alloc&) {
      fail_outputs(std::make_exception_ptr(out_of_memory(name_, outputs_, engine_.allocator)));
    } catch (...) {
      fail_outputs(std::current_exception());
    }
  }

 protected:
  virtual void execute() = 0;

  Engine& engine_;
  const char* name_;
  std::vector<ArrayPtr> inputs_;
  std::vector<ArrayPtr> outputs_;

 private:
  void check_not_abandoned() const {
    if (!engine_.queue.is_abandoning()) return;
    fail<StateError>("{}: the process began to exit before this was done. Sync before exit.",
                     name_);
  }

  void fail_outputs(const std::exception_ptr& failure) {
    for (const ArrayPtr& output : outputs_) as_cpu(output).set_failure(failure);
  }
};

class LaunchJob final : public ArrayJob {
 public:
  LaunchJob(Engine& engine, std::shared_ptr<CpuExecutable> executable, std::vector<ArrayPtr> inputs,
            std::vector<std::byte> packed, std::vector<ArrayPtr> outputs)
      : ArrayJob(engine, "launch", std::move(inputs), std::move(outputs)),
        executable_(std::move(executable)),
        packed_(std::move(packed)) {}

 private:
  void execute() override {
    const Program& program = executable_->program();
    const Settings& settings = engine_.settings;
    Workers& workers = engine_.workers(executable_->is_brief);
    std::unique_ptr<Script>& script = executable_->script;
    if (!script) script = bind_script(program, workers, settings.binder, settings.thresholds);

    const std::vector<FailedInput> failed_inputs = find_failed_inputs();
    pack_arrays(program);
    const Lease lease(engine_.allocator, executable_->arenas, Allocator::Use::Arena);
    const Frame frame{inputs_, outputs_, executable_->arenas, packed_.data(),
                      script->constants.data()};
    std::vector<BadIndex> bad_indices =
        engine_.executor.run(*script, frame, workers, engine_.queue.is_abandoning());
    counters().bytes_exchanged += script->bytes_exchanged;

    if (failed_inputs.empty() && bad_indices.empty()) return;
    const auto failures = failures_of_outputs(program, failed_inputs, std::move(bad_indices));
    for (size_t i = 0; i < outputs_.size(); ++i) as_cpu(outputs_[i]).set_failure(failures[i]);
  }

  void pack_arrays(const Program& program) {
    for (size_t i = 0; i < inputs_.size(); ++i) {
      const Program::Port& port = program.inputs[i];
      if (!port.packed_offset || !inputs_[i]) continue;
      const Download copy(as_cpu(inputs_[i]), whole_box(port.type.shape),
                          packed_.data() + *port.packed_offset,
                          dense_strides(port.type.shape, size_of(port.type.dtype)));
      copy.run(0, 1);
    }
  }

  // They are read like the others, so one that failed for want of memory is given some now.
  std::vector<FailedInput> find_failed_inputs() const {
    std::vector<FailedInput> failed;
    for (int i = 0; i < inputs_.size(); ++i) {
      std::exception_ptr failure = inputs_[i] ? as_cpu(inputs_[i]).failure() : nullptr;
      if (!failure) continue;
      as_cpu(inputs_[i]).allocate();
      failed.push_back({i, std::move(failure)});
    }
    return failed;
  }

  std::shared_ptr<CpuExecutable> executable_;
  std::vector<std::byte> packed_;
};

// The source is whole before it starts, so devices pull without waiting for each other.
class TransferJob final : public ArrayJob {
 public:
  TransferJob(Engine& engine, const ArrayPtr& source, const ArrayPtr& destination, bool is_brief)
      : ArrayJob(engine, "transfer", {source}, {destination}), is_brief_(is_brief) {}

 private:
  void execute() override {
    const CpuArray& source = as_cpu(inputs_[0]);
    CpuArray& destination = as_cpu(outputs_[0]);
    destination.set_failure(source.failure());
    if (source.failure()) return;

    const Exchange exchange{source.layout(), destination.layout()};
    const Shards from(source, Storage::Kind::Input);
    const Shards to(destination, Storage::Kind::Output);
    const Frame frame{inputs_, outputs_};
    Workers& workers = engine_.workers(is_brief_);
    const Division division = divide_cores(workers.cores(), exchange.to.mesh.size());
    workers.run([&](int core) {
      const Division::Seat seat = division.seats[core];
      if (seat.crew < 0) return;
      Pull::Terms terms;
      const Range positions = division.positions[seat.crew];
      for (int position = positions.begin; position < positions.end; ++position) {
        const Pull pull(exchange.pieces(position), exchange.reducer, from, to, position);
        pull.run(frame, seat.thread, division.crew_size, terms);
        if (seat.thread == 0) counters().bytes_exchanged += pull.bytes_received();
      }
    });
  }

  bool is_brief_;
};

}  // namespace

CpuExecutable::CpuExecutable(std::shared_ptr<const Program> program, const Engine& engine)
    : source(std::move(program)), is_brief(engine.is_brief(estimated_nanoseconds(*source))) {
  const std::vector<int>& devices = source->mesh.devices();
  for (size_t position = 0; position < devices.size(); ++position) {
    arenas.push_back({devices[position], source->classes[source->class_of[position]].arena_bytes});
    needed_bytes = saturating_add(needed_bytes, arenas.back().bytes);
  }
  for (const Program::Port& output : source->outputs) {
    if (output.donor) continue;
    needed_bytes = saturating_add(needed_bytes, total_bytes(output.type.dtype, output.layout));
  }
}

void submit_launch(Engine& engine, std::shared_ptr<CpuExecutable> executable,
                   std::vector<ArrayPtr> inputs, std::vector<std::byte> packed,
                   std::vector<ArrayPtr> outputs) {
  const bool is_brief = executable->is_brief;
  engine.queue.submit(std::make_unique<LaunchJob>(engine, std::move(executable), std::move(inputs),
                                                  std::move(packed), std::move(outputs)),
                      is_brief);
}

void submit_transfer(Engine& engine, const ArrayPtr& source, const ArrayPtr& destination) {
  const bool is_brief = engine.is_brief(
      copy_nanoseconds(as_cpu(destination).bytes(), destination->layout().mesh.size()));
  engine.queue.submit(std::make_unique<TransferJob>(engine, source, destination, is_brief),
                      is_brief);
}

}  // namespace shardwise::cpu
