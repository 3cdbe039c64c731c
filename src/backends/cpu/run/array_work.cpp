#include "backends/cpu/run/array_work.h"

#include <new>
#include <utility>

#include "backends/cpu/memory/admission.h"
#include "backends/cpu/memory/host_copy.h"
#include "base/error.h"
#include "mesh/residence.h"
#include "runtime/processes/peers.h"
#include "runtime/processes/rendezvous.h"
#include "runtime/processes/shared_failures.h"
#include "runtime/spans.h"

namespace shardwise::cpu {

ArrayWork::ArrayWork(Engine& engine, const char* name, std::vector<ArrayPtr> inputs,
                     std::vector<ArrayPtr> outputs, std::vector<int> partners)
    : engine_(engine),
      name_(name),
      inputs_(std::move(inputs)),
      outputs_(std::move(outputs)),
      partners_(std::move(partners)),
      source_(callers_line()) {}

// The caller's thread never waits for other processes here, where Ctrl-C would not reach it.
void ArrayWork::submit(std::unique_ptr<ArrayWork> item, bool is_brief) {
  WorkQueue& queue = item->engine_.queue;
  const bool is_alone = item->partners_.empty();
  queue.submit(std::move(item), is_brief && is_alone);
}

void ArrayWork::on_queued(Event end) noexcept {
  for (const ArrayPtr& input : inputs_) {
    if (input) as_cpu(input).read_until(end);
  }
  for (const ArrayPtr& output : outputs_) as_cpu(output).write_until(end);
}

void ArrayWork::run() noexcept {
  try {
    const int64_t begin = is_logging_spans() ? now_in_nanoseconds() : 0;
    check_not_abandoned();
    execute();
    if (begin != 0) record(begin);
    check_not_abandoned();
  } catch (const std::bad_alloc&) {
    fail_outputs(std::make_exception_ptr(out_of_memory(name_, outputs_, engine_.allocator)));
  } catch (...) {
    fail_outputs(std::current_exception());
  }
}

void ArrayWork::allocate_outputs() const {
  for (const ArrayPtr& output : outputs_) as_cpu(output).allocate();
}

void ArrayWork::check_not_abandoned() const {
  if (!engine_.queue.is_abandoning()) return;
  fail<StateError>("{}: the process began to exit before this was done. Sync before exit.", name_);
}

std::vector<FailedInput> ArrayWork::find_failed_inputs() const {
  std::vector<FailedInput> failed;
  for (int i = 0; i < inputs_.size(); ++i) {
    std::exception_ptr failure = inputs_[i] ? as_cpu(inputs_[i]).failure() : nullptr;
    if (!failure) continue;
    as_cpu(inputs_[i]).allocate();
    failed.push_back({i, std::move(failure)});
  }
  return failed;
}

void ArrayWork::pack_arrays(const std::vector<Program::Port>& ports,
                            std::vector<std::byte>& packed) const {
  for (size_t i = 0; i < inputs_.size(); ++i) {
    const Program::Port& port = ports[i];
    if (!port.packed_offset || !inputs_[i]) continue;
    const Download copy(as_cpu(inputs_[i]), whole_box(port.type.shape),
                        packed.data() + *port.packed_offset,
                        dense_strides(port.type.shape, size_of(port.type.dtype)));
    copy.run(0, 1);
  }
}

void ArrayWork::set_failures(std::vector<std::exception_ptr> failures) const {
  if (!partners_.empty()) share_failures(partners_, Channel::Queue, failures, source_);
  for (size_t i = 0; i < outputs_.size(); ++i) as_cpu(outputs_[i]).set_failure(failures[i]);
}

void ArrayWork::record(int64_t begin) const {
  const int64_t end = now_in_nanoseconds();
  const auto activity = std::make_shared<Activity>(Activity{name_, category(), source_});
  std::vector<Span> spans;
  for (int position : local_positions(mesh())) {
    spans.push_back({activity, mesh().devices()[position], begin, end});
  }
  log_spans(spans);
}

void ArrayWork::fail_outputs(const std::exception_ptr& failure) {
  try {
    if (!partners_.empty()) std::rethrow_exception(failure);
  } catch (const std::exception& error) {
    end_job(error);
  }
  for (const ArrayPtr& output : outputs_) as_cpu(output).set_failure(failure);
}

}  // namespace shardwise::cpu
