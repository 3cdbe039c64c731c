#include "backends/pjrt/plugin_backend.h"

#include <algorithm>

#include "backends/pjrt/launchable.h"
#include "backends/pjrt/module/padding.h"
#include "backends/pjrt/pipeline_work.h"
#include "backends/pjrt/pjrt_backend.h"
#include "backends/pjrt/running_target.h"
#include "backends/pjrt/runs.h"
#include "base/error.h"
#include "base/job.h"
#include "mesh/residence.h"
#include "mesh/slabs.h"
#include "runtime/counters.h"
#include "runtime/processes/rendezvous.h"
#include "runtime/processes/shared_failures.h"
#include "runtime/processes/watchdog.h"
#include "runtime/strided_copy.h"

namespace shardwise::pjrt {
namespace {

// Each run that has been handed over may already hold the memory of its results.
constexpr Event kMaxRunsAhead = 8;
constexpr size_t kMaxTransfers = 1024;
constexpr int64_t kRendezvousBytes = int64_t{4} << 20;

void count_upload(int64_t bytes) {
  ++counters().uploads;
  counters().bytes_uploaded += bytes;
}

// Waits, and throws in every process if the array has failed in any, as one outside its mesh cannot
// know.
void wait_together(const Array& array) {
  std::string mine;
  try {
    array.wait();
  } catch (const Error&) {
    mine = encode_failure(std::current_exception());
  }
  for (const std::string& failure : rendezvous(Channel::Main, "read", std::move(mine))) {
    if (failure.empty()) continue;
    array.wait();
    std::rethrow_exception(decode_failure(failure));
  }
}

}  // namespace

// One module over the devices of both layouts. Those that lack an argument get a blank one.
struct PluginBackend::Transfer {
  Loaded copy;
  std::optional<Loaded> blank_sources;
  std::optional<Loaded> blank_destinations;
  int64_t bytes_exchanged = 0;
};

// Threads that need the same transfer wait for one of them to compile it, and no others do.
struct PluginBackend::TransferSlot {
  std::mutex mutex;
  std::shared_ptr<const Transfer> transfer;
};

// The end of a run: of a launch, or else of a transfer from the one input to the one output.
class PluginBackend::Ending final : public WorkItem {
 public:
  Ending(const Client& client, std::vector<ArrayPtr> inputs, std::vector<ArrayPtr> outputs,
         std::shared_ptr<const CompiledProgram> launched, std::shared_ptr<const Transfer> transfer)
      : op(launched ? "launch" : "transfer"),
        outputs(std::move(outputs)),
        client_(client),
        inputs_(std::move(inputs)),
        launched_(std::move(launched)),
        transfer_(std::move(transfer)) {}

  void on_queued(Event end) noexcept override {
    for (const ArrayPtr& output : outputs) as_pjrt(output).write_until(end);
  }

  void run() noexcept override {
    std::vector<std::exception_ptr> failures;
    try {
      await_ends();
      failures = launched_ ? failures_of_launch() : std::vector{as_pjrt(inputs_[0]).failure()};
    } catch (...) {
      failures.assign(outputs.size(), std::current_exception());
    }
    for (size_t i = 0; i < outputs.size(); ++i) as_pjrt(outputs[i]).set_failure(failures[i]);
  }

  const char* op;
  std::vector<ArrayPtr> outputs;
  Run started;
  bool waits_for_peers = false;

 private:
  void await_ends() const {
    const Watchdog watchdog(op, waits_for_peers);
    for (const Completion& end : started.ends) await(op, end);
  }

  std::vector<std::exception_ptr> failures_of_launch() const {
    const std::vector<FailedInput> failed = failed_among(inputs_);
    std::vector<BadIndex> bad = bad_indices_of(client_, *launched_, started);
    if (failed.empty() && bad.empty()) return std::vector<std::exception_ptr>(outputs.size());
    return failures_of_outputs(*launched_->program, failed, std::move(bad));
  }

  const Client& client_;
  std::vector<ArrayPtr> inputs_;
  std::shared_ptr<const CompiledProgram> launched_;  // these two keep the executable while it runs
  std::shared_ptr<const Transfer> transfer_;
};

PluginBackend::PluginBackend(const std::string& path, const PjrtBackend::Options& options,
                             int number)
    : client_(path, options, number), target_(target_of(client_)) {}

ArrayPtr PluginBackend::new_array(const TensorType& type, const Layout& layout) {
  begin_device_use();
  return counted_array(type, layout, client_, queue_);
}

ArrayPtr PluginBackend::upload(const HostSource& source, const Layout& layout) {
  ArrayPtr array = new_array(source.type(), layout);
  count_upload(as_pjrt(array).upload(source, false));
  return array;
}

void PluginBackend::upload_into(const HostSource& source, const ArrayPtr& destination) {
  begin_device_use();
  ensure(source.type() == destination->type(), "an upload changes its destination's type");
  const auto staged =
      std::make_shared<PjrtArray>(source.type(), destination->layout(), client_, queue_);
  count_upload(staged->upload(source, true));
  move(staged, destination, true);
}

void PluginBackend::download(const ArrayPtr& array, const Box& box, std::byte* out,
                             const Ints& byte_strides) {
  array->wait();
  as_pjrt(array).download(box, out, byte_strides);
  counters().bytes_downloaded += element_count(box) * size_of(array->type().dtype);
}

// Each box comes from the process of its first holder.
void PluginBackend::gather(const ArrayPtr& array, std::byte* out, const Ints& byte_strides) {
  const Layout& layout = array->layout();
  const Box whole = whole_box(array->type().shape);
  if (is_whole_in_every_process(layout, array->type().shape)) {
    return download(array, whole, out, byte_strides);
  }
  wait_together(*array);
  const int64_t size = size_of(array->type().dtype);
  for (const std::vector<int>& holders : holders_of(layout)) {
    const int owner = process_of(layout.mesh.devices()[holders[0]]);
    for (const Box& slab : slabs_of(layout.box(holders[0]), kRendezvousBytes / size)) {
      const Ints dense = dense_strides(extents(slab), size);
      std::string mine(owner == process_index() ? element_count(slab) * size : 0, '\0');
      if (!mine.empty()) download(array, slab, reinterpret_cast<std::byte*>(mine.data()), dense);
      const std::vector<std::string> given = rendezvous(Channel::Main, "read", std::move(mine));
      copy_strided(out + offset_within(whole, byte_strides, slab), byte_strides,
                   reinterpret_cast<const std::byte*>(given[owner].data()), dense, extents(slab),
                   size);
    }
  }
}

void PluginBackend::download_shard(const ArrayPtr& array, int position, std::byte* out) {
  array->wait();
  const Box box = array->layout().box(position);
  const int64_t size = size_of(array->type().dtype);
  as_pjrt(array).download_from(position, box, out, dense_strides(extents(box), size));
  counters().bytes_downloaded += element_count(box) * size;
}

ArrayPtr PluginBackend::transfer(const ArrayPtr& source, const Layout& layout) {
  ArrayPtr destination = new_array(source->type(), layout);
  move(source, destination, false);
  return destination;
}

void PluginBackend::transfer_into(const ArrayPtr& source, const ArrayPtr& destination) {
  begin_device_use();
  ensure(source->type() == destination->type(), "a transfer changes its destination's type");
  if (source != destination) move(source, destination, true);
}

std::shared_ptr<const PluginBackend::Transfer> PluginBackend::transfer_for(const Array& source,
                                                                           const Array& destination,
                                                                           bool reuses) {
  const DType dtype = source.type().dtype;
  const Layout& from = source.layout();
  const Layout& to = destination.layout();
  Hasher hasher;
  hasher.add(from.hash()).add(to.hash()).add(static_cast<int>(dtype)).add(reuses);
  const std::shared_ptr<TransferSlot> slot = slot_for(hasher.digest());
  const std::lock_guard lock(slot->mutex);
  if (slot->transfer) return slot->transfer;
  const Module module = transfer_module(dtype, from, to, reuses);
  const auto blanks_for = [&](const Layout& layout) -> std::optional<Loaded> {
    std::vector<int> outside = module.devices;
    std::erase_if(outside, [&](int device) { return contains(layout.mesh.devices(), device); });
    if (outside.empty()) return std::nullopt;
    return client_.compile("transfer", blank_module({{dtype, padded_shape(layout)}}, outside));
  };
  slot->transfer = std::make_shared<const Transfer>(Transfer{
      client_.compile("transfer", module), blanks_for(from), reuses ? blanks_for(to) : std::nullopt,
      Exchange{from, to}.elements_received() * size_of(dtype) / process_count()});
  return slot->transfer;
}

std::shared_ptr<PluginBackend::TransferSlot> PluginBackend::slot_for(const Digest& key) {
  const std::lock_guard lock(transfers_mutex_);
  if (const auto found = transfers_.find(key); found != transfers_.end()) return found->second;
  if (transfers_.size() >= kMaxTransfers) transfers_.erase(transfers_.begin());
  return transfers_[key] = std::make_shared<TransferSlot>();
}

void PluginBackend::move(const ArrayPtr& source, const ArrayPtr& destination, bool reuses) {
  const std::shared_ptr<const Transfer> transfer = transfer_for(*source, *destination, reuses);
  const std::vector<int>& devices = transfer->copy.devices;
  std::vector<std::vector<abi::Buffer*>> arguments(devices.size());
  std::vector<Run> blanks;
  const auto add_argument = [&](const ArrayPtr& array, const std::optional<Loaded>& blank) {
    if (blank) {
      const std::vector<std::vector<abi::Buffer*>> none(blank->devices.size());
      blanks.push_back(client_.execute("transfer", *blank, none));
    }
    for (size_t i = 0, next = 0; i < devices.size(); ++i) {
      const bool is_own = as_pjrt(array).buffer_on(devices[i]) != nullptr;
      arguments[i].push_back(
          (is_own ? as_pjrt(array).written_on(devices[i]) : blanks.back().results[next++][0])
              .get());
    }
  };
  const std::unique_lock lock = lock_for_dispatch();
  add_argument(source, transfer->blank_sources);
  if (reuses) add_argument(destination, transfer->blank_destinations);
  dispatch(transfer->copy, arguments,
           std::make_unique<Ending>(client_, std::vector{source}, std::vector{destination}, nullptr,
                                    transfer));
  counters().bytes_exchanged += transfer->bytes_exchanged;
}

std::shared_ptr<Executable> PluginBackend::load(std::shared_ptr<const Program> program) {
  return load_within(std::move(program), std::nullopt);
}

std::shared_ptr<Executable> PluginBackend::load_within(std::shared_ptr<const Program> program,
                                                       std::optional<int64_t> memory_limit) {
  check_not_forked();
  return std::make_shared<Launchable>(client_, std::move(program),
                                      memory_limit ? memory_limit : usable_memory_of(client_));
}

void PluginBackend::compile(Executable& executable) {
  begin_device_use();
  static_cast<Launchable&>(executable).compiled();
}

std::vector<ArrayPtr> PluginBackend::launch(const std::shared_ptr<Executable>& executable,
                                            std::vector<ArrayPtr> inputs,
                                            std::vector<std::byte> packed) {
  begin_device_use();
  const Program& program = executable->program();
  const auto launched = static_cast<Launchable&>(*executable).compiled();
  queue_.wait(last_pipeline_);
  pack_arrays(program.inputs, inputs, packed);
  std::vector<ArrayPtr> outputs;
  outputs.reserve(program.outputs.size());
  for (const Program::Port& port : program.outputs) {
    outputs.push_back(port.donor ? inputs[*port.donor] : new_array(port.type, port.layout));
  }

  const std::unique_lock lock = lock_for_dispatch();
  const Arguments arguments = arguments_of(client_, *launched, inputs, packed.data());
  dispatch(launched->loaded, arguments.lists,
           std::make_unique<Ending>(client_, std::move(inputs), outputs, launched, nullptr));
  ++counters().executions;
  counters().bytes_exchanged += launched->bytes_exchanged;
  if (program.packed_bytes > 0) count_upload(program.packed_bytes);
  return outputs;
}

std::unique_lock<std::mutex> PluginBackend::lock_for_dispatch() {
  while (true) {
    queue_.wait(std::max<Event>(dispatched_ - kMaxRunsAhead, last_pipeline_));
    std::unique_lock lock(dispatch_mutex_);
    if (queue_.has_happened(last_pipeline_)) return lock;
  }
}

void PluginBackend::dispatch(const Loaded& loaded,
                             const std::vector<std::vector<abi::Buffer*>>& arguments,
                             std::unique_ptr<Ending> ending) {
  const InterruptPause pause;  // once the plugin has the run, the queue must get it too
  ending->waits_for_peers = loaded.spans_processes;
  {
    // A plugin connects to the other processes inside the first call that needs them.
    const Watchdog watchdog(ending->op, loaded.spans_processes);
    ending->started = client_.execute(ending->op, loaded, arguments);
  }
  take_results(loaded, ending->started, ending->outputs);
  queue_.submit(std::move(ending), false);
  ++dispatched_;
}

void PluginBackend::wait_for_turn(Executable& executable) {
  compile(executable);
  // The CPU's plugin runs a small module on the calling thread, once all earlier runs have ended.
  const bool may_block = target_.platform.kind == Platform::Kind::XlaCpu;
  queue_.wait(std::max<Event>(dispatched_ - (may_block ? 0 : kMaxRunsAhead), last_pipeline_));
}

void PluginBackend::wait_for_turn(const LoadedPipeline& loaded) {
  for (const std::shared_ptr<Executable>& task : loaded.executables()) compile(*task);
  for (const Pipeline::Transfer& transfer : loaded.pipeline().transfers) {
    sender_.prepare(loaded, transfer);
  }
  queue_.wait(dispatched_ - kMaxRunsAhead);
  // The pipelines of all plugins share one channel to the other processes.
  for (Backend* other : all_backends()) {
    if (other != this && !loaded.partners().empty()) other->drain();
  }
}

std::vector<ArrayPtr> PluginBackend::launch(const std::shared_ptr<const LoadedPipeline>& loaded,
                                            std::vector<ArrayPtr> inputs,
                                            std::vector<std::byte> packed) {
  begin_device_use();
  const Pipeline& pipeline = loaded->pipeline();
  wait_for_turn(*loaded);
  spread_packed_inputs(*this, pipeline, inputs);
  std::vector<ArrayPtr> outputs = loaded->outputs_for(
      inputs,
      [&](const TensorType& type, const Layout& layout) { return new_array(type, layout); });
  const std::lock_guard lock(dispatch_mutex_);
  const InterruptPause pause;
  queue_.submit(pipeline_work(client_, queue_, sender_, loaded, std::move(inputs),
                              std::move(packed), outputs),
                false);
  last_pipeline_ = ++dispatched_;
  ++counters().executions;
  if (pipeline.packed_bytes > 0) count_upload(pipeline.packed_bytes);
  return outputs;
}

void PluginBackend::wait_for_queue(int unfinished) {
  check_not_forked();
  queue_.wait_for_all_but(unfinished);
}

}  // namespace shardwise::pjrt
