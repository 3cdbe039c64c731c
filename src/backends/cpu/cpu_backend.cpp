#include "backends/cpu/cpu_backend.h"

#include <new>
#include <utility>

#include "backends/cpu/exchange/progress_thread.h"
#include "backends/cpu/kernels/linalg/contraction.h"
#include "backends/cpu/memory/admission.h"
#include "backends/cpu/memory/host_copy.h"
#include "backends/cpu/rates.h"
#include "backends/cpu/run/engine.h"
#include "backends/cpu/run/pipeline_work.h"
#include "backends/cpu/run/work_items.h"
#include "base/error.h"
#include "base/job.h"
#include "mesh/hardware.h"
#include "mesh/residence.h"
#include "runtime/counters.h"
#include "runtime/processes/process.h"
#include "runtime/spans.h"

namespace shardwise::cpu {
namespace {

// Kernels trust their addresses, so a mismatch must not get as far as them.
template <class ProgramOrPipeline>
void check_inputs(const ProgramOrPipeline& program, const std::vector<ArrayPtr>& inputs,
                  const std::vector<std::byte>& packed) {
  ensure(inputs.size() == program.inputs.size(), "a launch has the wrong number of inputs");
  ensure(packed.size() >= program.packed_bytes, "a launch lacks packed inputs");
  for (size_t i = 0; i < inputs.size(); ++i) {
    const Program::Port& port = program.inputs[i];
    if (port.packed_offset && !inputs[i]) continue;
    ensure(inputs[i] && inputs[i]->type() == port.type &&
               (port.packed_offset || has_same_boxes(inputs[i]->layout(), port.layout)),
           "an input is not laid out as its Program expects");
  }
}

class CpuBackend final : public Backend {
 public:
  explicit CpuBackend(const Settings& settings) : engine_(settings) {
    // The progress thread inherits its starter's cores, so a pinned worker must not start it.
    if (is_in_job()) ProgressThread::instance();
  }

  const Target& target() const override { return target_; }

  ArrayPtr upload(const HostSource& source, const Layout& layout) override {
    begin_device_use();
    ArrayPtr array = new_array("upload", source.type(), layout);
    write(source, array);
    return array;
  }

  void upload_into(const HostSource& source, const ArrayPtr& destination) override {
    begin_device_use();
    ensure(source.type() == destination->type(), "an upload changes its destination's type");
    CpuArray& array = as_cpu(destination);
    array.wait_until_unused();
    try {
      write(source, destination);
    } catch (...) {
      array.set_failure(std::current_exception());  // it may be half written
      throw;
    }
    array.set_failure(nullptr);
  }

  void download(const ArrayPtr& array, const Box& box, std::byte* out,
                const Ints& byte_strides) override {
    array->wait();
    const HostSpan span("download");
    const int64_t bytes = element_count(box) * size_of(array->type().dtype);
    const Download copy(as_cpu(array), box, out, byte_strides);
    share_copy(bytes, [&](int part, int parts) { copy.run(part, parts); });
    counters().bytes_downloaded += bytes;
  }

  void gather(const ArrayPtr& array, std::byte* out, const Ints& byte_strides) override {
    const Shape& shape = array->type().shape;
    if (is_whole_in_every_process(array->layout(), shape)) {
      return download(array, whole_box(shape), out, byte_strides);
    }
    begin_device_use();
    gather_to_host(engine_, array, out, byte_strides);
    counters().bytes_downloaded += array->type().bytes();
  }

  void download_shard(const ArrayPtr& array, int position, std::byte* out) override {
    array->wait();
    const Mesh& mesh = array->layout().mesh;
    ensure(position >= 0 && position < mesh.size() && is_local(mesh, position),
           "a shard is outside its mesh, or its process");
    const HostSpan span("download");
    const std::byte* shard = as_cpu(array).shard(position);
    const int64_t bytes = as_cpu(array).shard_bytes(position);
    const StridedCopy copy({1}, {1}, {bytes}, 1);
    share_copy(bytes, [&](int part, int parts) { copy.run(out, shard, part, parts); });
    counters().bytes_downloaded += bytes;
  }

  ArrayPtr transfer(const ArrayPtr& source, const Layout& layout) override {
    begin_device_use();
    ArrayPtr destination = new_array("transfer", source->type(), layout);
    allocate_if_next("transfer", {&destination, 1});
    submit_transfer(engine_, source, destination);
    return destination;
  }

  void transfer_into(const ArrayPtr& source, const ArrayPtr& destination) override {
    begin_device_use();
    ensure(source->type() == destination->type(), "a transfer changes its destination's type");
    if (source != destination) submit_transfer(engine_, source, destination);
  }

  std::shared_ptr<Executable> load(std::shared_ptr<const Program> program) override {
    check_not_forked();
    return std::make_shared<CpuExecutable>(std::move(program), engine_);
  }

  std::vector<ArrayPtr> launch(const std::shared_ptr<Executable>& loaded,
                               std::vector<ArrayPtr> inputs,
                               std::vector<std::byte> packed) override {
    begin_device_use();
    auto executable = std::static_pointer_cast<CpuExecutable>(loaded);
    const Program& program = executable->program();
    check_inputs(program, inputs, packed);
    check_fits(program, executable->needed_bytes, engine_.allocator, engine_.queue);

    std::vector<ArrayPtr> outputs;
    outputs.reserve(program.outputs.size());
    for (const Program::Port& port : program.outputs) {
      outputs.push_back(port.donor ? inputs[*port.donor]
                                   : std::make_shared<CpuArray>(port.type, port.layout,
                                                                engine_.allocator, engine_.queue));
    }
    allocate_if_next("launch", outputs);
    submit_launch(engine_, std::move(executable), std::move(inputs), std::move(packed), outputs);
    ++counters().executions;
    if (program.packed_bytes > 0) count_upload(program.packed_bytes);
    return outputs;
  }

  void wait_for_turn(Executable& loaded) override {
    begin_device_use();
    const auto& executable = static_cast<CpuExecutable&>(loaded);
    check_fits(executable.program(), executable.needed_bytes, engine_.allocator, engine_.queue);
    engine_.queue.wait_for_all_but(WorkQueue::kMaxOutstanding - 1);
  }

  std::vector<ArrayPtr> launch(const std::shared_ptr<const LoadedPipeline>& loaded,
                               std::vector<ArrayPtr> inputs,
                               std::vector<std::byte> packed) override {
    begin_device_use();
    const Pipeline& pipeline = loaded->pipeline();
    check_inputs(pipeline, inputs, packed);
    check_fits(*loaded, engine_.allocator, engine_.queue);
    spread_packed_inputs(*this, pipeline, inputs);
    std::vector<ArrayPtr> outputs =
        loaded->outputs_for(inputs, [&](const TensorType& type, const Layout& layout) {
          return std::make_shared<CpuArray>(type, layout, engine_.allocator, engine_.queue);
        });
    submit_pipeline(engine_, loaded, std::move(inputs), std::move(packed), outputs);
    ++counters().executions;
    if (pipeline.packed_bytes > 0) count_upload(pipeline.packed_bytes);
    return outputs;
  }

  void wait_for_turn(const LoadedPipeline& loaded) override {
    begin_device_use();
    check_fits(loaded, engine_.allocator, engine_.queue);
    engine_.queue.wait_for_all_but(WorkQueue::kMaxOutstanding - 1);
  }

  void wait_for_queue(int unfinished) override {
    check_not_forked();
    engine_.queue.wait_for_all_but(unfinished);
  }

  // In a job the queue is drained and not abandoned, since other processes may need what is in it.
  void stop() {
    const InterruptPause pause;
    is_in_job() ? engine_.queue.drain() : engine_.queue.abandon();
  }

 private:
  static void count_upload(int64_t bytes) {
    ++counters().uploads;
    counters().bytes_uploaded += bytes;
  }

  ArrayPtr new_array(std::string_view op, const TensorType& type, const Layout& layout) {
    check_can_run(op, layout.mesh);
    check_fits(op, type, layout, engine_.allocator, engine_.queue);
    return std::make_shared<CpuArray>(type, layout, engine_.allocator, engine_.queue);
  }

  void allocate(std::string_view op, std::span<const ArrayPtr> arrays) const {
    try {
      for (const ArrayPtr& array : arrays) as_cpu(array).allocate();
    } catch (const std::bad_alloc&) {
      throw out_of_memory(op, arrays, engine_.allocator);
    }
  }

  // Allocates on the caller's thread if the work is the next to run. On the queue's thread, that
  // would race with the caller dropping its last results, and a training loop would need one more
  // generation of them at some unforeseeable step.
  void allocate_if_next(std::string_view op, std::span<const ArrayPtr> results) const {
    if (engine_.queue.is_idle()) allocate(op, results);
  }

  // No queued work may be using `destination`.
  void write(const HostSource& source, const ArrayPtr& destination) {
    const HostSpan span("upload");
    allocate("upload", {&destination, 1});
    const CpuArray& array = as_cpu(destination);
    const Upload copy(source, array);
    share_copy(array.bytes(), [&](int part, int parts) { copy.run(part, parts); });
    count_upload(array.bytes());
  }

  // A copy to or from the host never waits behind the queue: it uses the workers if it is large and
  // they are free, and otherwise the calling thread.
  template <class Copy>
  void share_copy(int64_t bytes, const Copy& copy) {
    const auto on_all_workers = [&] {
      const int parts = static_cast<int>(engine_.pool.cores().size());
      engine_.pool.run([&](int core) { copy(core, parts); });
    };
    if (engine_.is_brief(copy_nanoseconds(bytes, 1)) ||
        !engine_.queue.run_if_idle(on_all_workers)) {
      copy(0, 1);
    }
  }

  Target target_{.name = "cpu",
                 .support = support,
                 .rates = typical_rates(),
                 .measured_rates = measured_rates,
                 .scratch_bytes = planned_scratch_bytes};
  Engine engine_;
};

}  // namespace

std::unique_ptr<Backend> make_backend(const Settings& settings) {
  return std::make_unique<CpuBackend>(settings);
}

Backend& backend() {
  // The backend is never destroyed, since arrays may outlive every static destructor.
  static CpuBackend* const instance = [] {
    auto* created = new CpuBackend(Settings{});
    stop_at_exit([] { static_cast<CpuBackend&>(backend()).stop(); });
    return created;
  }();
  return *instance;
}

}  // namespace shardwise::cpu
